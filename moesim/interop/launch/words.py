"""Cuts shell text into operators and words, keeping what is quoted and what is to be expanded."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from moesim.base.errors import InputError

_BLANK = re.compile(r"(?:[^\S\n]|\\[ \t]*\n|#[^\n]*)+")
_OPERATOR = re.compile(r"[0-9]?(?:<<<|<<-?|>>|[<>]&|&>>?|[<>])|;;|&&|\|\||\|&|[;&|()\n]")
_PLAIN = re.compile(r"""[^\s'"\\$`;&|()<>]+""")
_TEXT = re.compile(r"""[^'"\\$`]+""")
_NAME = re.compile(r"[A-Za-z_][A-Za-z_0-9]*|[0-9@*#?$!]")
_BRACKET = re.compile(r"""\\.|'[^'\n]*'|[(){}]""", re.DOTALL)
_CONTINUATION = re.compile(r"\\[ \t]*\n")


class Part(NamedTuple):
    kind: Literal["text", "variable", "sum", "command"]
    text: str
    quoted: bool


Word = tuple[Part, ...]
Token = str | Word


def cut_short(what: str) -> InputError:
    return InputError(f"{what} is never closed. The script may be cut short; give all of it.")


def tokens(text: str) -> Iterator[Token]:
    """Operators as strings, and words. Redirections are dropped, and a here-document becomes one word."""
    at = 0
    redirection, here_end = "", None
    while True:
        at = blank.end() if (blank := _BLANK.match(text, at)) else at
        if at == len(text):
            if text.rstrip().endswith("\\") and "#" not in text.rstrip().rpartition("\n")[2]:
                raise cut_short("a line that ends in \\")
            return
        if not (operator := _OPERATOR.match(text, at)):
            word, at = read_word(text, at)
            if redirection.endswith(("<<", "<<-")):
                here_end = "".join(part.text for part in word)
            elif not redirection:
                yield word
            redirection = ""
            continue
        at = operator.end()
        if operator[0] == "\n" and here_end is not None:
            end = re.compile(rf"^[ \t]*{re.escape(here_end)}[ \t]*$", re.MULTILINE).search(text, at)
            if not end:
                raise cut_short("a here-document")
            yield (Part("text", text[at : end.start()], True),)
            at, here_end = end.end(), None
        redirection = operator[0] if re.search("[<>]", operator[0]) else ""
        if not redirection:
            yield operator[0]


def read_word(text: str, at: int = 0, whole: bool = False) -> tuple[Word, int]:
    """The word that starts at `at`, and where it ends. With `whole`, blanks and operators do not end it."""
    parts: list[Part] = []
    quoted = False
    while at < len(text):
        char = text[at]
        if plain := (_TEXT if quoted or whole else _PLAIN).match(text, at):
            parts.append(Part("text", plain[0], quoted))
            at = plain.end()
        elif char == '"':
            quoted, at = not quoted, at + 1
            parts += [Part("text", "", True)] if quoted else []
        elif joined := _CONTINUATION.match(text, at):
            at = joined.end()
        elif char == "\\":
            escaped = text[at + 1 : at + 2]
            parts.append(Part("text", "\\" + escaped if quoted and escaped not in '$`"\\' else escaped, True))
            at += 1 + len(escaped)
        elif char == "'" and quoted:
            parts.append(Part("text", char, True))
            at += 1
        elif char in "'`":
            if (end := text.find(char, at + 1)) < 0:
                raise cut_short(f"the quote {text[at : at + 30]!r}")
            inside, at = text[at + 1 : end], end + 1
            if char == "'" or not inside.lstrip().startswith("#"):  # `# ...` is a comment within a long command
                parts.append(Part("text", inside, True) if char == "'" else Part("command", inside, quoted))
        elif char == "$":
            part, at = _expansion(text, at + 1, quoted)
            parts.append(part)
        else:
            break
    if quoted:
        raise cut_short("a double quote")
    return tuple(parts), at


def _expansion(text: str, at: int, quoted: bool) -> tuple[Part, int]:
    if name := _NAME.match(text, at):
        return Part("variable", name[0], quoted), name.end()
    opening = text[at : at + 1]
    if opening not in ("(", "{"):
        return Part("text", "$", quoted), at
    depth = 0
    for bracket in _BRACKET.finditer(text, at):
        depth += (bracket[0] == opening) - (bracket[0] == (")" if opening == "(" else "}"))
        if not depth:
            inside = text[at + 1 : bracket.start()]
            if opening == "{":
                return Part("variable", inside, quoted), bracket.end()
            return Part("sum" if inside.startswith("(") else "command", inside, quoted), bracket.end()
    raise cut_short(repr(text[at - 1 : at + 30]))
