"""Follows a shell script on paper, and lists the commands that it would run with their words expanded."""

import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from moesim.base.errors import InputError
from moesim.interop.launch.variables import MAX_DEPTH, Variables, cause_of, unknown
from moesim.interop.launch.words import Token, Word, cut_short, tokens

Truth = bool | None
"""None where only running the script would tell."""

_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z_0-9]*)(\+?)=")
_DECLARATIONS = ("export", "declare", "local", "readonly", "typeset")
_KEYWORDS = ("if", "elif", "then", "else", "fi", "do", "done", "while", "until", "esac", "{", "}")
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "gt", "ge", "lt", "le")
}


@dataclass
class _Block:
    name: str
    runs: Truth = True
    """Whether the current branch runs."""
    taken: Truth = False
    """Whether an earlier branch did."""
    subject: str = ""


def _either(a: Truth, b: Truth) -> Truth:
    return True if a or b else None if None in (a, b) else False


def _not(truth: Truth) -> Truth:
    return None if truth is None else not truth


def _literal(token: Token) -> str | None:
    is_plain = not isinstance(token, str) and len(token) == 1 and token[0].kind == "text" and not token[0].quoted
    return token[0].text if is_plain and not isinstance(token, str) else None


def _test(words: list[str]) -> Truth:
    """The outcome of `[ ... ]`. A variable that nothing sets is empty to -z and -n, as it is to `${NAME:-default}`."""
    match [word for word in words if word not in ("[", "[[", "]", "]]", "test")]:
        case ["-z" | "-n" as check, *value] if len(value) < 2:
            cause = cause_of("".join(value))
            if cause is None or re.fullmatch(r"\$\w+", cause):
                return (cause is not None or not any(value)) == (check == "-z")
        case [left, _, right] if cause_of(left + right):
            return None
        case [left, "=" | "==" | "!=" as check, right] if not set(right) & set("*?["):
            return (left == right) == (check != "!=")
        case [left, check, right] if check in _COMPARISONS and re.fullmatch(r"(-?[0-9]{1,18} ){2}", f"{left} {right} "):
            return _COMPARISONS[check](int(left), int(right))
    return None


class _Reader:
    def __init__(self, text: str, variables: Variables) -> None:
        self.stream: Iterator[Token] = tokens(text)
        self.variables = variables
        self.commands: list[list[str]] = []
        self.blocks: list[_Block] = []
        self.status: Truth = True

    def read(self) -> list[list[str]]:
        joiner = ""
        while True:
            words, array, ending = self._next_command()
            words = self._keywords(words, ending)
            if words:
                self._run_after(joiner, words, array)
            if words or ending != "\n":
                joiner = ending
            if ending == ";;" and self.blocks and self.blocks[-1].name == "case":
                self._branch(False)
            if not ending:
                break
        if self.blocks:
            raise cut_short(f"a `{self.blocks[-1].name}` block")
        return self.commands

    def _next_command(self) -> tuple[list[Word], list[Word] | None, str]:
        """Words, the items of an array that the last of them is given, and the operator that ends them."""
        words: list[Word] = []
        array: list[Word] | None = None
        for token in self.stream:
            if not isinstance(token, str):
                words.append(token)
            elif token == "(" and words and re.fullmatch(_ASSIGNMENT, _literal(words[-1]) or ""):
                array = []
                for item in self.stream:
                    if item == ")":
                        return words, array, ";"
                    array += [] if isinstance(item, str) else [item]
                raise cut_short(f"the array {_literal(words[-1])}(")
            elif token != "|" or not self._expects_pattern():
                return words, array, token
        return words, array, ""

    def _expects_pattern(self) -> bool:
        return bool(self.blocks) and self.blocks[-1].name == "case" and self.blocks[-1].runs is False

    def _keywords(self, words: list[Word], ending: str) -> list[Word]:
        """Open and close blocks, and return the command that is left."""
        for at, word in enumerate(words):
            keyword = _literal(word)
            if keyword == "case" and len(words) > at + 1:
                self._open("case").subject = self.variables.text(words[at + 1])
                self.blocks[-1].runs = False
                return self._keywords(words[at + 3 :][:MAX_DEPTH], ending) if ending == ")" else []
            if keyword == "for" and len(words) > at + 1:
                name = _literal(words[at + 1]) or ""
                self.variables.assign(name, [unknown(f"${name}, which a loop sets")])
                return []
            if keyword == "function" and _literal(words[-1]) == "{":
                self._keyword("{")
                return []
            if keyword not in _KEYWORDS:
                if ending == ")" and self._expects_pattern():
                    self._match_case([self.variables.text(pattern) for pattern in words[at:]])
                    return []
                return words[at:]
            self._keyword(keyword)
        return []

    def _keyword(self, keyword: str) -> None:
        if keyword == "if":
            self._open("if")
        elif keyword in ("do", "{"):  # a loop or a function may run any number of times
            self._open(keyword)
            self._branch(None)
        elif keyword in ("while", "until"):
            return
        elif not self.blocks:
            raise InputError(f"`{keyword}` closes nothing. Give the whole script.")
        elif keyword in ("then", "else"):
            self._branch(self.status if keyword == "then" else True)
        else:
            self._branch(False)
            if keyword == "elif":
                self.blocks[-1].runs = True  # for its condition
            else:
                self.blocks.pop()

    def _open(self, name: str) -> _Block:
        if len(self.blocks) == MAX_DEPTH:
            raise InputError(f"its blocks are nested over {MAX_DEPTH} deep. Check the script.")
        self.blocks.append(_Block(name))
        return self.blocks[-1]

    def _branch(self, condition: Truth) -> None:
        block = self.blocks[-1]
        if block.runs is None:
            self.variables.end_doubt("a condition, loop or function")
        block.runs = _not(_either(_not(condition), block.taken))
        block.taken = _either(block.taken, condition)
        if block.runs is None:
            self.variables.begin_doubt()

    def _match_case(self, patterns: list[str]) -> None:
        subject = self.blocks[-1].subject
        if cause_of(subject + "".join(patterns)):
            self._branch(None)
        else:
            self._branch(any(fnmatchcase(subject[:200], pattern[:200]) for pattern in patterns))

    def _run_after(self, joiner: str, words: list[Word], array: list[Word] | None) -> None:
        runs = self.status if joiner == "&&" else _not(self.status) if joiner == "||" else True
        if runs is False or any(block.runs is False for block in self.blocks):
            return
        if runs:
            self.status = self._run(words, array)
            return
        self.variables.begin_doubt()
        status = self._run(words, array)
        self.variables.end_doubt("a condition")
        self.status = status if status is (joiner == "||") else None

    def _run(self, words: list[Word], array: list[Word] | None) -> Truth:
        declares = _literal(words[0]) in _DECLARATIONS
        rest: list[Word] = []
        for word in words[declares:]:
            first = word[0] if word else None
            assignment = first and first.kind == "text" and not first.quoted and _ASSIGNMENT.match(first.text)
            if not first or not assignment or (rest and not declares):
                rest.append(word)
                continue
            before = self.variables.values.get(assignment[1], []) if assignment[2] else []
            if array is not None and word is words[-1]:
                value = before + [field for item in array for field in self.variables.fields(item)]
            else:
                text = self.variables.text((first._replace(text=first.text[assignment.end() :]), *word[1:]))
                value = ["".join(before[:1]) + text, *before[1:]]
            self.variables.assign(assignment[1], value)
        command = [field for word in rest for field in self.variables.fields(word)]
        if declares or not command:
            return True
        if command[0] in ("[", "[[", "test") or command[-1] == "]]":
            return _test(command)
        if command[0].startswith("--") and self.commands:  # arguments pasted without their backslashes
            self.commands[-1] += command
        else:
            self.commands.append(command)
        return {"true": True, "false": False}.get(command[0])


def read_commands(text: str, variables: Variables) -> list[list[str]]:
    return _Reader(text, variables).read()
