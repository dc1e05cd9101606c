"""A cost as a function of a count, priced at powers of two and interpolated between them."""

from collections.abc import Callable
from math import log2


class Curve(dict[int, float]):
    """`curve[n]` follows a power law between two priced points, which is exact for a floor and for a steady rate."""

    def __init__(self, price: Callable[[int], float]) -> None:
        self._price = price

    def __missing__(self, count: int) -> float:
        low = 1 << (count.bit_length() - 1)
        if count == low:
            value = self._price(count)
        elif at_low := self[low]:
            value = at_low * (self[2 * low] / at_low) ** log2(count / low)
        else:
            value = self[2 * low] * (count / low - 1)
        self[count] = value
        return value


class Curves(dict[int, Curve]):
    """A curve for each value of a second count."""

    def __init__(self, price: Callable[[int, int], float]) -> None:
        self._price = price

    def __missing__(self, other: int) -> Curve:
        curve = self[other] = Curve(lambda count: self._price(count, other))
        return curve


SHORTEST_SPAN = 128


def span_of(context_len: float) -> tuple[int, int]:
    """The lengths between which attention's cost counts as linear: neighbouring powers of two."""
    if context_len < SHORTEST_SPAN:
        return 0, SHORTEST_SPAN
    low = 1 << (int(context_len).bit_length() - 1)
    return low, 2 * low
