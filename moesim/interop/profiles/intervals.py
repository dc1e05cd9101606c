"""Sets of moments, such as all in which some kernel runs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Intervals:
    """In order, and apart from one another."""

    start_s: Times
    end_s: Times

    @classmethod
    def union(cls, start_s: Times, end_s: Times) -> "Intervals":
        """Only how many have started and how many have ended counts, so the two are sorted apart."""
        start_s, end_s = np.sort(start_s, kind="stable"), np.sort(end_s, kind="stable")
        opens = np.ones(len(start_s), bool)
        opens[1:] = start_s[1:] > end_s[:-1]
        return cls(start_s[opens], end_s[np.roll(opens, -1)])

    def __or__(self, other: "Intervals") -> "Intervals":
        if not len(other.start_s):
            return self
        return self.union(np.append(self.start_s, other.start_s), np.append(self.end_s, other.end_s))

    @property
    def seconds(self) -> float:
        return float((self.end_s - self.start_s).sum())

    def within(self, start_s: Times, end_s: Times) -> Times:
        """For each start and end: how much of the time between them belongs to the set."""
        if not len(self.start_s):
            return np.zeros(len(start_s))
        edges_s, after_s = np.stack([self.start_s, self.end_s], 1).ravel(), np.cumsum(self.end_s - self.start_s)
        passed_s = np.stack([np.append(0, after_s[:-1]), after_s], 1).ravel()
        return np.interp(end_s, edges_s, passed_s) - np.interp(start_s, edges_s, passed_s)

    def gaps(self) -> "Intervals":
        return Intervals(self.end_s[:-1], self.start_s[1:])
