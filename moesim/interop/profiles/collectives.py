"""Finds the same collective on several ranks. The last to join it waits for nobody, so its time is the transfer.

Only durations are compared, so the nodes' clocks need not agree.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moesim.interop.profiles.intervals import Times
from moesim.interop.profiles.names import COMMUNICATION
from moesim.interop.profiles.trace import Kernel, Trace

LEAST_OVERLAPPING_SHARE = 0.8
MOST_UNMATCHED = 16  # launches that one rank's profile has at its edges, and another's lacks
SLACK_S = 20e-6  # short collectives end that far apart

Rows = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Series:
    """The launches of one kernel in one process group."""

    kernel: Kernel
    rows: dict[Trace, Rows]
    """For each member whose profile is given: equally many, in order."""

    def transfer_s(self) -> Times:
        return np.min([trace.end_s[rows] - trace.start_s[rows] for trace, rows in self.rows.items()], 0)


def match_collectives(traces: Sequence[Trace]) -> list[Series]:
    """Those that two ranks or more have. A pipeline's sends have other partners each time, and are left out."""
    launches = defaultdict[Kernel, dict[Trace, Rows]](dict)
    for trace in traces:
        for number in np.unique(trace.kernel[trace.of(*COMMUNICATION) & ~trace.of("pp")]):
            launches[trace.kernels[number]][trace] = np.flatnonzero(trace.kernel == number)
    return [Series(kernel, rows) for kernel, own in launches.items() for rows in _groups(kernel, own) if len(rows) > 1]


def _groups(kernel: Kernel, launches: dict[Trace, Rows]) -> Iterator[dict[Trace, Rows]]:
    """Where the profile names no group, its members are the ranks that run the kernel at the same times."""
    while launches:
        first = min(launches, key=lambda trace: len(launches[trace]))
        members = {first: launches.pop(first)}
        for trace in list(launches):
            rows = _aligned(trace, launches[trace], first.end_s[members[first]])
            if rows is not None and (kernel.group or _run_together(first, members[first], trace, rows)):
                members[trace] = rows
                del launches[trace]
        yield members


def _aligned(trace: Trace, rows: Rows, ends_s: Times) -> Rows | None:
    """The run of `rows` that keeps in step with `ends_s`."""
    if (spare := len(rows) - len(ends_s)) > min(MOST_UNMATCHED, len(ends_s) // 4):
        return None
    runs = (rows[skipped : skipped + len(ends_s)] for skipped in range(spare + 1))
    return min(runs, key=lambda run: float(np.std(trace.end_s[run] - ends_s)))


def _run_together(one: Trace, its_rows: Rows, other: Trace, rows: Rows) -> bool:
    offset_s = np.median(other.end_s[rows] - one.end_s[its_rows])
    start_s = np.maximum(one.start_s[its_rows], other.start_s[rows] - offset_s)
    end_s = np.minimum(one.end_s[its_rows], other.end_s[rows] - offset_s)
    return bool(np.mean(start_s < end_s + SLACK_S) >= LEAST_OVERLAPPING_SHARE)


def waits_s(trace: Trace, matched: Sequence[Series], transfers_s: Sequence[Times]) -> Times:
    """For each launch: how long it waited for the last rank."""
    waited_s = np.zeros(len(trace.kernel))
    for series, transfer_s in zip(matched, transfers_s, strict=True):
        if (rows := series.rows.get(trace)) is not None:
            waited_s[rows] = trace.end_s[rows] - trace.start_s[rows] - transfer_s
    return waited_s
