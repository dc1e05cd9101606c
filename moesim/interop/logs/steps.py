"""A series of step times, and which of its entries are steady."""

from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from math import isclose

import numpy as np

SHORT_SERIES = 5
SETTLED = 0.05
STILL_WARMING = 1.5


@dataclass
class Series:
    """An entry is the mean of the steps since the entry before."""

    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    batch: int = 0
    """The global batch of the latest entries, where they tell it."""
    ramp_entries: int = 0
    """Those at an earlier global batch."""

    def add(self, number: int, value: float, batch: int = 0) -> None:
        """Other ranks, loggers and progress bars repeat a step. Its first report counts."""
        if value <= 0 or (self.numbers and number <= self.numbers[-1]):
            return
        if batch and batch != self.batch:
            self.batch, self.ramp_entries = batch, len(self.values) if self.batch else 0
        self.numbers.append(number)
        self.values.append(value)

    def append(self, value: float) -> None:
        """An entry that has no number."""
        if not self.values or value != self.values[-1]:
            self.add(len(self.values) + 1, value)

    def is_redone(self, number: int, value: float) -> bool:
        """Whether an earlier step comes again with another time, as after a return to a checkpoint."""
        if not self.numbers or number >= self.numbers[-1]:
            return False
        at = bisect_left(self.numbers, number)
        return self.numbers[at] == number and self.values[at] != value


def warmup_entries(series: Series, seconds: np.ndarray, window: int, second_holds_first: bool) -> int:
    """The first two steps compile, allocate and connect. `window` is the length of a moving mean.

    With `second_holds_first`, the clock is not reset after a line for the first step alone.
    """
    skipped, gaps = 1, np.diff(series.numbers[:3])
    if len(gaps):
        first_is_extra = series.numbers[0] == 1 or gaps[0] < gaps[-1]
        if gaps[0] == 1 or (second_holds_first and first_is_extra):
            others = float(np.median(seconds[2:])) if len(seconds) > 2 else seconds[0]
            cannot_be_spared = len(seconds) <= SHORT_SERIES and isclose(seconds[1], others, rel_tol=SETTLED)
            skipped = 1 if cannot_be_spared else 2
        skipped = max(skipped, bisect_left(series.numbers, series.numbers[0] + window))
    skipped = min(max(skipped, series.ramp_entries), len(seconds))
    if len(rest := seconds[skipped:]):
        skipped += int(np.argmax(rest <= STILL_WARMING * np.median(rest)))
    return skipped
