"""Where one rank's time went."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, fields
from statistics import fmean
from typing import Any

import numpy as np

from moesim.interop.profiles.intervals import Intervals, Times
from moesim.interop.profiles.names import COMMUNICATION, COMPUTE, KINDS
from moesim.interop.profiles.trace import Trace

# Gradients travel, and a pipeline's receive spins, while anything else goes on.
_MOST_BLOCKING_FIRST = (("all_to_all", "tp", "cp", "send_receive"), ("dp", "collective"), ("pp",))


@dataclass(frozen=True)
class Totals:
    """Over the whole profile. Kernels, copies and memsets all count as GPU events."""

    gpu_events: float
    span_s: float
    """From the first GPU event to the last."""
    busy_s: float
    idle_s: float
    gemm_s: float
    """This and the next three add up durations, whatever overlaps."""
    attention_s: float
    communication_s: float
    other_s: float
    communication_union_s: float
    exposed_communication_s: float
    """While no other GPU event runs."""
    unwaited_s: dict[str, float]
    """`communication_s` by kind, less what each collective is known to have waited for its last rank."""
    breakdown_s: dict[str, float]
    """Sums to the span. Idle time is `host`, and what collectives are known to have waited is `waiting`."""
    stalls_s: dict[str, float]
    """Idle while the host is in the allocator, the data loader or the garbage collector."""


def totals_of(trace: Trace, waited_s: Times) -> Totals:
    span_s, communicates = float(trace.end_s.max()), trace.of(*COMMUNICATION)
    breakdown_s, sums_s = _breakdown_s(trace, waited_s), np.bincount(trace.kind, trace.duration_s, len(KINDS))
    working_s = trace.running(~communicates).seconds
    busy = Intervals.union(trace.start_s, trace.end_s)
    idle = busy.gaps()

    def sum_s(*kinds: str) -> float:
        return sum(float(sums_s[KINDS.index(kind)]) for kind in kinds)

    return Totals(
        gpu_events=len(trace.kind),
        span_s=span_s,
        busy_s=busy.seconds,
        idle_s=idle.seconds,
        gemm_s=sum_s("dense_gemm", "expert_gemm"),
        attention_s=sum_s("attention"),
        communication_s=sum_s(*COMMUNICATION),
        other_s=sum_s("elementwise", "optimizer", "unsorted", "offload"),
        communication_union_s=trace.running(communicates).seconds,
        exposed_communication_s=max(busy.seconds - working_s, 0.0),
        unwaited_s={kind: sum_s(kind) - float(waited_s[trace.of(kind)].sum()) for kind in COMMUNICATION},
        breakdown_s=breakdown_s | {"host": idle.seconds},
        stalls_s=_stalls_s(trace, busy) if trace.stalls else {},
    )


def _stalls_s(trace: Trace, busy: Intervals) -> dict[str, float]:
    """A gap that a stall mostly fills is all its own, as the host must then fill the GPU's queue again."""
    marks_s = np.append(trace.steps.start_s[:1], trace.steps.end_s[-1:])
    idle, found = (busy | Intervals(marks_s, marks_s)).gaps(), {}
    gaps_s = idle.end_s - idle.start_s
    for name, calls in trace.stalls.items():
        stalled_s = calls.within(idle.start_s, idle.end_s)
        found[name] = float(np.where(stalled_s > gaps_s / 2, gaps_s, stalled_s).sum())
    return found


def _breakdown_s(trace: Trace, waited_s: Times) -> dict[str, float]:
    """Each moment goes to the first part that runs in it."""
    parts_s, taken = defaultdict[str, float](float), Intervals(np.empty(0), np.empty(0))
    for part, running in _running_parts(trace, waited_s):
        before_s, taken = taken.seconds, taken | running
        parts_s[part] += max(taken.seconds - before_s, 0.0)
    return dict(parts_s)


def _running_parts(trace: Trace, waited_s: Times) -> Iterator[tuple[str, Intervals]]:
    for kind in (*COMPUTE, "offload"):
        yield kind, trace.running(trace.of(kind))
    for kinds in _MOST_BLOCKING_FIRST:
        for kind in kinds:
            own = trace.of(kind)
            yield kind, Intervals.union(trace.start_s[own] + waited_s[own], trace.end_s[own])
        yield "waiting", trace.running(trace.of(*kinds))


def mean_of(totals: list[Totals]) -> Totals:
    def mean(values: list[Any]) -> Any:
        if not isinstance(values[0], dict):
            return values[0] if len(values) == 1 else fmean(values)
        names = dict.fromkeys(name for each in values for name in each)
        return {name: fmean(each.get(name, 0.0) for each in values) for name in names}

    return Totals(**{field.name: mean([getattr(each, field.name) for each in totals]) for field in fields(Totals)})
