"""Where one rank's time went."""

from dataclasses import dataclass, fields
from statistics import fmean
from typing import Any

import numpy as np

from moesim.interop.profiles.intervals import Intervals, Times
from moesim.interop.profiles.names import COMMUNICATION, COMPUTE, KINDS
from moesim.interop.profiles.trace import Trace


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
    breakdown_s: dict[str, float]
    """Sums to the span. Idle time is `host`, and what collectives are known to have waited is `waiting`."""
    stalls_s: dict[str, float]
    """Idle while the host is in the allocator, the data loader or the garbage collector."""


def totals_of(trace: Trace, waited_s: Times) -> Totals:
    span_s, communicates = float(trace.end_s.max()), trace.of(*COMMUNICATION)
    busy, sums_s = trace.running(communicates) | trace.working, np.bincount(trace.kind, trace.duration_s, len(KINDS))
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
        exposed_communication_s=max(busy.seconds - trace.working.seconds, 0.0),
        breakdown_s=_breakdown_s(trace, waited_s) | {"host": idle.seconds},
        stalls_s=_stalls_s(trace, busy),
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
    """Each moment goes to the first part that runs in it. A pipeline's receive spins while anything else goes on."""
    layers = {kind: trace.running(trace.of(kind)) for kind in (*COMPUTE, "offload")}
    collectives = [kind for kind in COMMUNICATION if kind != "pp"]
    for kind in collectives:
        own = trace.of(kind)
        layers[kind] = Intervals.union(trace.start_s[own] + waited_s[own], trace.end_s[own])
    layers |= {"waiting": trace.running(trace.of(*collectives)), "pp": trace.running(trace.of("pp"))}
    parts_s, taken = {}, Intervals(np.empty(0), np.empty(0))
    for part, running in layers.items():
        before_s, taken = taken.seconds, taken | running
        parts_s[part] = max(taken.seconds - before_s, 0.0)
    return parts_s


def mean_of(totals: list[Totals]) -> Totals:
    def mean(values: list[Any]) -> Any:
        if not isinstance(values[0], dict):
            return values[0] if len(values) == 1 else fmean(values)
        names = dict.fromkeys(name for each in values for name in each)
        return {name: fmean(each.get(name, 0.0) for each in values) for name in names}

    return Totals(**{field.name: mean([getattr(each, field.name) for each in totals]) for field in fields(Totals)})
