"""The one error that users see, and helpers that name the nearest remedy."""

import re
from collections.abc import Iterable

# One letter turns anything shorter into another real name: dp and tp, v100 and h100.
LEAST_LETTERS_OF_A_NAME = 4
LEAST_LETTERS_OF_A_WORD = 3
MOST_TYPOS = 2
MOST_SUGGESTED = 3
EMPTY_WORDS = ("size", "length")


class InputError(ValueError):
    """Bad input. The message names the field, the cause and the remedy."""


def suggest_name(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the known names of which `word` is a typo, or lists them all."""
    names, typed = list(known), _words(str(word)[:100])
    close = [name for name in names if _is_typo(typed, _words(name))]
    if not close and len(typed) > 1:
        close = [name for name in names if _is_cut_short(typed, _words(name))][:MOST_SUGGESTED]
    return f"Did you mean {' or '.join(close)}?" if close else f"Choose from: {', '.join(names)}."


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", name.lower())


def _is_typo(typed: list[str], meant: list[str]) -> bool:
    """Another number, or a further word, makes another thing: fsdp is not fsdp2, nor h100-pcie h100."""
    if "".join(typed) == "".join(meant):
        return True
    if len(typed) != len(meant) or sum(map(str.isalpha, "".join(meant))) < LEAST_LETTERS_OF_A_NAME:
        return False
    unlike = [pair for pair in zip(typed, meant, strict=True) if pair[0] != pair[1]]
    return len(unlike) <= MOST_TYPOS and all(_is_one_slip(*pair) for pair in unlike)


def _is_cut_short(typed: list[str], meant: list[str]) -> bool:
    """After its size, as qwen3-235b is; or the other way round by a word that says nothing, as micro_batch_size."""
    return (typed[-1] == "b" and typed == meant[: len(typed)]) or (typed[:-1] == meant and typed[-1] in EMPTY_WORDS)


def _is_one_slip(typed: str, meant: str) -> bool:
    """Two letters swapped, or one that is added, lost or wrong."""
    if not meant.isalpha() or len(meant) < LEAST_LETTERS_OF_A_WORD:
        return False
    given, wanted = typed, meant
    while given and given[:1] == wanted[:1]:
        given, wanted = given[1:], wanted[1:]
    return given[1:] in (wanted, wanted[1:]) or given in (wanted[1:], wanted[1::-1] + wanted[2:])


def suggest_number(value: float, legal: Iterable[int]) -> str:
    """A sentence that offers the legal values on either side of `value`."""
    ordered = sorted(set(legal) - {value})
    nearest = [n for n in ordered if n < value][-1:] + [n for n in ordered if n > value][:1]
    if not nearest:
        return "No other value is legal unless another field changes."
    return f"Nearest legal: {' or '.join(map(str, nearest))}."


def suggest_multiple(value: int, step: int, least: int = 1) -> str:
    floor = max(value // step, -(-least // step)) * step
    return suggest_number(value, (floor, floor + step))


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
