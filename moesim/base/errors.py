"""The one error that users see, and helpers that name the nearest remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the field, the cause and the remedy."""


def suggest_name(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or lists them all."""
    names = list(known)
    close = get_close_matches(str(word).lower()[:100], names, n=2, cutoff=0.6)
    return f"Did you mean {' or '.join(close)}?" if close else f"Choose from: {', '.join(names)}."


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
