"""Shell variables and their expansion. What only running the script would tell is marked, never guessed."""

import re
from collections.abc import Mapping

from moesim.base.errors import InputError
from moesim.interop.launch.arithmetic import calculate
from moesim.interop.launch.words import Part, Word, read_word

MAX_EXPANDED_CHARACTERS = 2**22
MAX_DEPTH = 32

_MARK = re.compile("\0([^\0]*)\0")
_PARAMETER = re.compile(r"([A-Za-z_0-9]+|[@*])(?:\[([@*]|[0-9]{1,6})\])?(?:(:?)([-=+?])(.*))?", re.DOTALL)


def unknown(cause: str) -> str:
    """Stands in a word for a value that the script does not settle. It holds no blank, so it stays in one piece."""
    return "\0" + re.sub(r"\s+", "\1", cause.replace("\0", "")[:60]) + "\0"


def cause_of(word: str) -> str | None:
    mark = _MARK.search(word)
    return mark[1].replace("\1", " ") if mark else None


def without_marks(word: str) -> str:
    return _MARK.sub("", word)


class Variables:
    def __init__(self, defaults: Mapping[str, str], fixed: Mapping[str, str]) -> None:
        """`fixed` values win over the script's own assignments."""
        self.values: dict[str, list[str]] = {name: [value] for name, value in {**defaults, **fixed}.items()}
        self.fixed = set(fixed)
        self.read: set[str] = set()
        self._before: list[dict[str, list[str]]] = []
        self._expanded = 0

    def assign(self, name: str, value: list[str]) -> None:
        if name not in self.fixed:
            self.spend(value)
            if self._before:
                self._before[-1].setdefault(name, self.values.get(name, []))
            self.values[name] = value

    def begin_doubt(self) -> None:
        """What follows may or may not run."""
        self._before.append({})

    def end_doubt(self, cause: str) -> None:
        for name, before in self._before.pop().items():
            old, new = (" ".join(value).split() for value in (before, self.values[name]))
            after, self.values[name] = self.values[name], before
            if old != new:
                kept, doubtful = (old, new[len(old) :]) if new[: len(old)] == old else ([], old + new)
                mark = unknown(f"${name}, which is set under {cause}")
                after = [" ".join(kept + [word if cause_of(word) else mark + word for word in doubtful])]
            self.assign(name, after)

    def spend(self, texts: list[str]) -> None:
        self._expanded += sum(map(len, texts)) + len(texts)
        if self._expanded > MAX_EXPANDED_CHARACTERS:
            raise InputError(f"its variables expand past {MAX_EXPANDED_CHARACTERS:,} characters. Check the script.")

    def fields(self, word: Word) -> list[str]:
        """The arguments that one word becomes."""
        fields: list[list[str]] = []
        open_field = False
        for part in word:
            pieces = self._expand(part, 0)
            if part.kind != "text" and not part.quoted:
                pieces = re.split(r"\s+", " ".join(pieces))
            for at, piece in enumerate(pieces):
                open_field = open_field and not at
                if piece or part.quoted:
                    fields += [] if open_field else [[]]
                    fields[-1].append(piece)
                    open_field = True
        return ["".join(pieces) for pieces in fields]

    def text(self, word: Word, depth: int = 0) -> str:
        return "".join(" ".join(self._expand(part, depth)) for part in word)

    def _expand(self, part: Part, depth: int) -> list[str]:
        if depth > MAX_DEPTH:
            raise InputError(f"its variables are nested over {MAX_DEPTH} deep. Check the script.")
        self.spend([part.text] if depth else [])
        if part.kind == "text":
            return [part.text]
        if part.kind == "command":
            return [unknown(f"$({part.text})")]
        value = [self._sum(part.text, depth)] if part.kind == "sum" else self._parameter(part.text, depth)
        self.spend(value)
        return value

    def _inner(self, text: str, depth: int) -> str:
        return self.text(read_word(text, whole=True)[0], depth + 1)

    def _sum(self, text: str, depth: int) -> str:
        if not cause_of(text := self._inner(text, depth)):
            text = re.sub(r"[A-Za-z_][A-Za-z_0-9]*", lambda name: self._inner(f"${name[0]}", depth), text)
        result = calculate(text)
        return str(result) if isinstance(result, int) else unknown(cause_of(text) or f"$({text})")

    def _parameter(self, text: str, depth: int) -> list[str]:
        if not (parameter := _PARAMETER.fullmatch(text)):
            return [unknown("${" + text + "}")]
        name, index, or_empty, operator, operand = parameter.groups()
        if name in "@*":
            return []
        self.read.add(name)
        value = self.values.get(name)
        if value is not None and index not in ("@", "*"):
            value = value[int(index or 0) :][:1]
        missing = value is None or bool(or_empty and not any(value))
        if operator == "+":
            return [] if missing else [self._inner(operand, depth)]
        if missing and operator in ("-", "="):
            value = [self._inner(operand, depth)]
            if operator == "=":
                self.assign(name, value)
        return [unknown(f"${name}")] if value is None else value
