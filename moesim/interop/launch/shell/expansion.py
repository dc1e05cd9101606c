"""Turns words into text and arguments: quotes, parameters, substitutions, braces and splitting."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from moesim.interop.launch.shell.arithmetic import calculate
from moesim.interop.launch.shell.syntax import ESCAPE_OR_EXPANSION, Node
from moesim.interop.launch.shell.unknowns import Truth, in_doubt, is_unset, marks
from moesim.interop.launch.shell.variables import ARGUMENTS, Variables, is_empty

Quoting = Literal["none", "double", "heredoc"]

_EXPANSIONS = ("expansion", "command_substitution", "arithmetic_expansion", "process_substitution")
_QUOTES = ("string", "raw_string", "ansi_c_string")
_SPECIAL = re.compile(ESCAPE_OR_EXPANSION + r"|(?P<unparsed>\$[({]|`)")
_ESCAPABLE = {"double": '$`"\\', "heredoc": "$`\\"}
_PARAMETER = re.compile(
    r"\$\{?(?P<prefix>[#!](?=[\w@*]))?(?P<name>[A-Za-z_]\w*|[0-9]+|[-@*#?$!])(?:\[(?P<index>(?:[^][]|\[[^][]*\])*)\])?"
    r"(?P<operator>:?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:)?"
)
_BRACES = re.compile(
    r"\{(?:(-?[0-9]{1,9})\.\.(-?[0-9]{1,9})(?:\.\.([1-9][0-9]{0,8}))?|([^{}]*,[^{}]*)|([a-z])\.\.([a-z]))\}"
)
_CASES: dict[str, Callable[[str], str]] = {
    "^^": str.upper,
    ",,": str.lower,
    "^": lambda text: text[:1].upper() + text[1:],
    ",": lambda text: text[:1].lower() + text[1:],
}


class Piece(NamedTuple):
    text: str
    kind: Literal["quoted", "literal", "expanded", "between items"]


class Expander:
    def __init__(self, variables: Variables, output_of: Callable[[str], str]) -> None:
        self.variables = variables
        self.output_of = output_of

    def text(self, word: Node, quoting: Quoting = "none") -> str:
        return _joined(self._pieces(word, word.start, word.end, quoting))

    def pattern(self, word: Node) -> str:
        return _as_pattern(self._pieces(word, word.start, word.end, "none"))

    def number(self, node: Node, start: int, end: int) -> str:
        return calculate(_joined(self._pieces(node, start, end, "double")).replace('"', ""), self.variables)

    def fields(self, words: Iterable[Node]) -> list[str]:
        """The arguments that words become. A glob stays as it is, as if no file matched."""
        return [
            field
            for word in words
            for pieces in self._with_braces(list(self._pieces(word, word.start, word.end, "none")))
            for field in self._split(pieces)
        ]

    def key(self, name: str, node: Node, start: int, end: int) -> str:
        if self.variables.has("A", name):
            return re.sub(r"""^(["'])(.*)\1$""", r"\2", _joined(self._pieces(node, start, end, "none")))
        index = self.number(node, start, end)
        if index.startswith("-"):
            return str(next_index(self.variables.get(name) or {}) + int(index))
        return index

    def _pieces(self, node: Node, start: int, end: int, quoting: Quoting) -> Iterator[Piece]:
        """Of the node's text from `start` to `end`."""
        nested = _EXPANSIONS + {"none": _QUOTES, "double": _QUOTES[:1], "heredoc": ()}[quoting]
        for child in node.find(nested):
            if start <= child.start and child.end <= end:
                yield from self._plain(node.source, start, child.start, quoting)
                yield from self._quoted(child) if child.kind in _QUOTES else self._expansion(child, quoting)
                start = child.end
        yield from self._plain(node.source, start, end, quoting)

    def _plain(self, source: str, start: int, end: int, quoting: Quoting) -> Iterator[Piece]:
        self.variables.spend(end - start + 10)
        kind: Literal["literal", "quoted"] = "literal" if quoting == "none" else "quoted"
        for found in _SPECIAL.finditer(source, start, end):
            if start < found.start():
                yield Piece(source[start : found.start()], kind)
            start = found.end()
            if found["unparsed"]:
                yield Piece(self.variables.unknown_output(source[found.start() : end]), kind)
                return
            if not found[0].startswith("\\"):
                yield from self._expansion(Node("expansion", source, *found.span()), quoting)
            elif found[0] != "\\\n":
                yield Piece(
                    found[0][1] if quoting == "none" or found[0][1] in _ESCAPABLE[quoting] else found[0], "quoted"
                )
        if start < end:
            yield Piece(source[start:end], kind)

    def _quoted(self, node: Node) -> Iterator[Piece]:
        if node.kind == "raw_string":
            yield Piece(node.text[1:-1], "quoted")
        elif node.kind == "ansi_c_string":
            yield Piece(unescaped(node.text[2:-1]), "quoted")
        else:
            if not re.fullmatch(r'"\$(@|\{(@|!?\w+\[@\]).*\})"', node.text):  # an empty array gives no argument
                yield Piece("", "quoted")
            yield from self._pieces(node, node.start + 1, node.end - 1, "double")

    def _expansion(self, node: Node, quoting: Quoting) -> list[Piece]:
        text = node.text
        with self.variables.deeper():
            if text.startswith("$((") and text.endswith("))"):
                items = [self.number(node, node.start + 3, node.end - 2)]
            elif text.startswith("$["):
                items = [self.number(node, node.start + 2, node.end - 1)]
            elif text.startswith(("$(", "`")):
                items = [self.output_of(text)]
            elif found := _PARAMETER.match(node.source, node.start, node.end):
                return self._parameter(node, found, quoting)
            else:
                items = [self.variables.unknown_output(text)]
        return self._as_pieces(items, quoting)

    def _as_pieces(self, items: list[str], quoting: Quoting) -> list[Piece]:
        self.variables.spend(sum(map(len, items)) + len(items))
        pieces = []
        for item in items:
            pieces += [Piece(" ", "between items"), Piece(item, "expanded" if quoting == "none" else "quoted")]
        return pieces[1:]

    def _parameter(self, node: Node, found: re.Match[str], quoting: Quoting) -> list[Piece]:
        name, sign = found["name"], found["operator"] or ""
        items = self._items(node, found)
        if sign.lstrip(":") in ("-", "=", "+"):
            text = " ".join(items or [])
            missing: Truth = not items or (is_empty(text) if sign[0] == ":" else is_unset(text) or marks(text) or False)
            if missing is (sign[-1] == "+"):
                return self._as_pieces([] if missing else items or [], quoting)
            operand = list(self._pieces(node, found.end(), node.end - 1, quoting))
            if isinstance(missing, str):
                other = in_doubt(_joined(operand), missing)
                items = [
                    other if sign[-1] == "+" else f"{text} {other}" if "--" in text + other else marks(text, other)
                ]
                operand = self._as_pieces(items, quoting)
            if sign[-1] == "=":
                self.variables.set_text(name, self.variables.unknowns.named_after(name, _joined(operand)))
                return self._as_pieces([(self.variables.get(name) or {}).get("0", "")], quoting)
            return [Piece(piece.text, "expanded") if piece.kind == "literal" else piece for piece in operand]
        every = name in "@*" or found["index"] in ("@", "*")
        if items is None:
            unset = self.variables.unset_value(name)
            items = [unset] if unset or not every else []
        if found["prefix"] == "#":
            self.variables.emptiness_tests += 1
            items = [marks(*items) or str(len(items) if every else len(items[0]))]
        elif sign == ":":
            items = self._slice(node, found, items, every)
        elif sign and sign[-1] != "?":
            items = [self._edited(node, found, item) for item in items]
        elif not sign and found.end() < node.end - 1:
            items = [self.variables.unknown_output(node.text)]
        if "*" in (name, found["index"]) and quoting != "none":
            items = [self.variables.text("IFS", " ")[:1].join(items)]
        return self._as_pieces(items, quoting)

    def _items(self, node: Node, found: re.Match[str]) -> list[str] | None:
        name, index = found["name"], found["index"]
        if name in "@*":
            return self.variables.arguments()
        if name == "#":
            self.variables.emptiness_tests += 1
            return [self.variables.arguments_doubt() or str(len(self.variables.arguments()))]
        if name in "-$!":
            return [self.variables.unknown_output(node.text)]
        if (value := self.variables.get(name)) is None:
            return None
        self.variables.spend(len(value))
        if index in ("@", "*"):
            keys = list(value) if self.variables.has("A", name) else sorted(value, key=int)
            return keys if found["prefix"] == "!" else [value[key] for key in keys]
        key = "0" if index is None else self.key(name, node, *found.span("index"))
        if cause := marks(key):
            return [in_doubt(" ".join(value.values()), cause)]
        if index is not None and not self.variables.has("A", name):  # an unknown item may stand for several, or none
            earlier = [
                item for at, item in value.items() if int(at) < int(key) and marks(item[:1]) and not is_unset(item)
            ]
            if earlier:
                return [marks(*earlier, value.get(key, ""))]
        if key not in value:
            return None if index is None and not value else []
        if found["prefix"] == "!" and not marks(value[key]):
            target = self.variables.get(value[key])
            return [self.variables.unset_value(value[key]) if target is None else target.get("0", "")]
        return [value[key]]

    def _slice(self, node: Node, found: re.Match[str], items: list[str], every: bool) -> list[str]:
        colon = node.source.find(":", found.end(), node.end)
        offset = self.number(node, found.end(), colon if colon > 0 else node.end - 1)
        length = self.number(node, colon + 1, node.end - 1) if colon > 0 else None
        if cause := marks(offset, length or "") or marks(*items):  # an unknown item may stand for several, or none
            return [in_doubt(item, cause) for item in items]
        if found["name"] in (ARGUMENTS, "*"):
            items = [self.variables.text("0"), *items]
        whole = items if every else "".join(items)
        part = (
            whole[int(offset) :][: None if length is None else int(length)] if -int(offset) <= len(whole) else whole[:0]
        )
        return part if isinstance(part, list) else [part]

    def _edited(self, node: Node, found: re.Match[str], text: str) -> str:
        """`${name#pattern}`, `${name/pattern/text}`, `${name^^}` and their kin."""
        sign, start, end = found["operator"], found.end(), node.end - 1
        slash = re.compile(r"(?<!\\)/").search(node.source, start, end) if sign[0] == "/" else None
        pattern = _as_pattern(self._pieces(node, start, slash.start() if slash else end, "none"))
        new = _joined(self._pieces(node, slash.end(), end, "none")) if slash else ""
        is_literal = sign in ("/", "//") and pattern and not glob.has_magic(pattern) and not marks(pattern)
        if is_literal and ("--" in text or not marks(text)):
            self.variables.spend(text.count(pattern) * len(new))
            return text.replace(pattern, new, 1 if sign == "/" else -1)
        if cause := marks(text, pattern):
            return cause
        if sign in _CASES and not pattern:
            return _CASES[sign](text)
        if sign in _CASES or not is_plain_pattern(pattern):
            return self.variables.unknown_output(node.text)
        self.variables.spend(len(text) ** 2 if sign in ("/", "//") else len(text) ** 2 // 100)
        return _replaced(text, sign, pattern, new)

    def _with_braces(self, pieces: list[Piece]) -> Iterator[list[Piece]]:
        for at, piece in enumerate(pieces):
            if piece.kind == "literal" and (found := _BRACES.search(piece.text)):
                for choice in _choices(found):
                    self.variables.spend(20 * len(pieces) + len(piece.text))
                    text = piece.text[: found.start()] + choice + piece.text[found.end() :]
                    with self.variables.deeper():
                        yield from self._with_braces([*pieces[:at], Piece(text, "literal"), *pieces[at + 1 :]])
                return
        yield pieces

    def _split(self, pieces: list[Piece]) -> list[str]:
        separators = self.variables.text("IFS", " \t\n")
        fields: list[list[str]] = [[]]
        for text, kind in pieces:
            if kind == "between items":
                fields.append([])
            elif kind == "expanded" and separators:
                for at, part in enumerate(re.split(f"([{re.escape(separators)}])", text)):
                    if at % 2:
                        fields[-1] += [] if part.isspace() else [""]
                        fields.append([])
                    elif part:
                        fields[-1].append(part)
            elif text or kind == "quoted":
                fields[-1].append(text)
        return ["".join(field) for field in fields if field]


def next_index(keys: Iterable[str]) -> int:
    return max((int(key) for key in keys if key.isdecimal()), default=-1) + 1


def unescaped(text: str) -> str:
    return re.sub(r"""\\([nt\\'"])""", lambda found: {"n": "\n", "t": "\t"}.get(found[1], found[1]), text)


def is_plain_pattern(pattern: str) -> bool:
    """Whether it is free of character classes and extended globs, which fnmatch lacks."""
    return not re.search(r"\[:|[?*+@!]\(", pattern)


def _joined(pieces: Iterable[Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def _as_pattern(pieces: Iterable[Piece]) -> str:
    return "".join(glob.escape(text) if kind == "quoted" else text.replace("[^", "[!") for text, kind in pieces)


def _choices(braces: re.Match[str]) -> Iterable[str]:
    if braces[4]:
        return braces[4].split(",")
    if braces[5]:
        low, high = sorted(map(ord, braces.group(5, 6)))
        return sorted(map(chr, range(low, high + 1)), reverse=braces[5] > braces[6])
    first, last, step = int(braces[1]), int(braces[2]), int(braces[3] or 1)
    ends = braces.group(1, 2)
    width = max(map(len, ends)) if any(re.match("-?0.", end) for end in ends) else 1
    numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    return (f"{number:0{width}}" for number in numbers)


def _replaced(text: str, sign: str, pattern: str, new: str) -> str:
    cuts = range(len(text) + 1)
    if sign in ("#", "##", "/#"):
        ends = [cut for cut in cuts if fnmatchcase(text[:cut], pattern)]
        return new + text[ends[0 if sign == "#" else -1] :] if ends else text
    if sign in ("%", "%%", "/%"):
        starts = [cut for cut in cuts if fnmatchcase(text[cut:], pattern)]
        return text[: starts[-1 if sign == "%" else 0]] + new if starts else text
    result, start = "", 0
    while start < len(text):
        end = next((cut for cut in range(len(text), start, -1) if fnmatchcase(text[start:cut], pattern)), None)
        if end and sign == "/":
            return result + new + text[end:]
        result, start = (result + new, end) if end else (result + text[start], start + 1)
    return result
