"""The parts of each layer, as users write them: `[deltanet+moe*3, attention+moe]`, repeated to fill the model."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from moesim.base.errors import InputError

MAX_LAYERS = 1024
MAX_PARTS_OF_A_LAYER = 8
NAME = r"[a-z][a-z0-9_]{0,39}"
_ENTRY = re.compile(rf"({NAME}(?:\+{NAME}){{0,{MAX_PARTS_OF_A_LAYER - 1}}})(?:\*([1-9][0-9]{{0,3}}))?")


def tidy_pattern(value: Any) -> tuple[str, ...]:
    """From a list, or from text with commas."""
    entries = value if isinstance(value, list | tuple) else str(value).split(",")
    pattern = tuple(entry for each in entries if (entry := re.sub(r"\s*([+*])\s*", r"\1", str(each).lower()).strip()))
    for entry in pattern:
        if not _ENTRY.fullmatch(entry):
            raise InputError(
                f"{entry[:60]!r} is not a layer. Join up to {MAX_PARTS_OF_A_LAYER} names with +, and repeat them with "
                "*, as in attention+moe*3. A name has letters, digits and _, and commas part the layers."
            )
    if sum(int(entry.partition("*")[2] or 1) for entry in pattern) > MAX_LAYERS:
        raise InputError(f"it is over the limit of {MAX_LAYERS:,} layers. Check its repeat counts.")
    return pattern


def expand(pattern: Sequence[str]) -> list[tuple[str, ...]]:
    """The names in each layer of one repetition."""
    entries = (entry.partition("*") for entry in pattern)
    return [tuple(names.split("+")) for names, _, times in entries for _ in range(int(times or 1))]


def shortest_period(items: Sequence[Any]) -> Sequence[Any]:
    return next(items[:n] for n in range(1, len(items) + 1) if items[n:] == items[: len(items) - n])


def compact(layers: Sequence[str]) -> tuple[str, ...]:
    """The shortest pattern of these layers, each given as names joined by +."""
    runs = [(names, len(list(same))) for names, same in groupby(shortest_period(layers))]
    return tuple(f"{names}*{times}" if times > 1 else names for names, times in runs)
