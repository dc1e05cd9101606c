"""Unknown values. Each is one private-use character, a mark, so it survives splitting, joining and `eval`."""

import re
from itertools import takewhile
from typing import NamedTuple

from moesim.base.errors import InputError

MAX_UNKNOWNS = 20_000
_FIRST_MARK = 0xF0002
MARK = re.compile("[\U000f0000-\U000fffff]")
OPAQUE = chr(_FIRST_MARK - 1)
"""The output of a program, until the `$(...)` around it gives it a name."""
OUTPUT_PREFIX, RESULT_PREFIX = "output_of_", "result_of_"

Truth = bool | str
"""A condition's outcome, or the marks that it depends on."""


class Unknown(NamedTuple):
    name: str
    """What --var takes."""
    origin: str = ""
    provisional: bool = False
    """Whether a variable that receives it has a better name."""
    unread: str = ""
    """The file or command that may set it, and that cannot be read."""

    @property
    def is_argument(self) -> bool:
        return self.origin.startswith("argument ")


class Unknowns:
    """Each has two marks: an even one for a variable that nothing sets, and an odd one for any other unknown value."""

    def __init__(self) -> None:
        self._numbers: dict[Unknown, int] = {}
        self._unknowns: list[Unknown] = []

    def mark(self, unknown: Unknown, unset: bool = False) -> str:
        if unknown not in self._numbers:
            if len(self._unknowns) == MAX_UNKNOWNS:
                raise InputError(f"over {MAX_UNKNOWNS:,} of its values are unknown. Check that it is a launch script.")
            self._numbers[unknown] = len(self._unknowns)
            self._unknowns.append(unknown)
        return chr(_FIRST_MARK + 2 * self._numbers[unknown] + (not unset))

    def within(self, text: str) -> list[Unknown]:
        return [self._unknowns[(ord(mark) - _FIRST_MARK) // 2] for mark in marks(text) if mark != OPAQUE]

    def named_after(self, name: str, value: str) -> str:
        """After `TP=$1` or `TP=$(...)`, it is TP that is asked for."""
        unknowns = self.within(value)
        if "--" in value or not any(unknown.provisional for unknown in unknowns):
            return value
        origin = unknowns[0].origin if len(value) == 1 and not unknowns[0].name.startswith(RESULT_PREFIX) else ""
        unread = next((unknown.unread for unknown in unknowns if unknown.unread), "")
        return self.mark(Unknown(name, origin, unread=unread), unset=is_unset(value))


def marks(*texts: str) -> str:
    """The marks for whatever is computed from these texts."""
    return "".join(dict.fromkeys(chr(ord(mark) | 1) for text in texts for mark in MARK.findall(text)))


def without_marks(text: str) -> str:
    return MARK.sub("", text)


def is_unset(text: str) -> bool:
    return bool(text) and all(MARK.match(char) and ord(char) % 2 == 0 for char in text)


def negated(truth: Truth) -> Truth:
    return truth if isinstance(truth, str) else not truth


def both(first: Truth, second: Truth) -> Truth:
    if first is False or second is False:
        return False
    return marks(str(first), str(second)) or True


def either(first: Truth, second: Truth) -> Truth:
    return negated(both(negated(first), negated(second)))


def in_doubt(text: str, cause: str) -> str:
    """Text that may not be there. Its flags stay legible, as those that are harmless need no question."""
    if "--" not in text:
        return marks(cause, text)
    return re.sub(r"(?<!\S)(?=[^\s\\])", cause, text)


def one_of(first: list[str], second: list[str], cause: str) -> list[str]:
    """The words of two alternatives: what they share, and the rest in doubt."""
    head = [word for word, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
    first, second = first[len(head) :], second[len(head) :]
    differing = [word for word in first + second if word.strip()]
    if not any("--" in word for word in differing):
        return [*head, marks(cause, *differing)] if differing else head
    return head + [in_doubt(word, cause) if "--" in word else _after(cause, word) for word in differing]


def _after(cause: str, word: str) -> str:
    return word if word == "\\" else "".join(mark for mark in cause if mark not in word) + word
