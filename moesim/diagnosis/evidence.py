"""What a profile shows of each cause, in seconds of one step. Each rule reads a mark that the others leave alone."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np

from moesim.base import units
from moesim.diagnosis.findings import Finding, candidate, shown
from moesim.diagnosis.observed import Observed, Rank
from moesim.diagnosis.parts import TENSOR_CORE_PARTS, TITLES
from moesim.diagnosis.traffic import traffic_findings
from moesim.interop.profiles.collectives import Series
from moesim.interop.profiles.names import COMPUTE

LEAST_SHARE = 0.03  # of the step
LEAST_SLOWDOWN = 1.06  # healthy GPUs differ by a few percent
LEAST_LOAD = 1.1
MOST_NAMED = 8
_STALLS = {
    "allocator": ("memory", "the allocator frees and maps memory"),
    "data_loader": ("data_loader", "the host fetches a batch"),
    "garbage_collection": ("garbage_collection", "Python collects garbage"),
}
_MAKE_OTHERS_WAIT = ("straggler", "skew", "host", *(cause for cause, _ in _STALLS.values()))


class Skew(NamedTuple):
    waited_s: float = 0.0
    """By the average rank for the most loaded one, in a step."""
    load: float = 1.0
    """The most loaded rank's expert GEMMs over the mean, layer by layer."""


def from_profile(observed: Observed) -> list[Finding]:
    """The largest first."""
    skew = max(_skews(observed), default=Skew())
    found = [*_straggler(observed), *_host(observed), *_stalls(observed), *_kernels(observed)]
    found += traffic_findings(observed, found, _skew(observed, skew), skew.load)
    found += _other_waiting(observed, found)
    notable = (finding for finding in found if finding.seconds >= LEAST_SHARE * observed.step_s)
    return sorted(notable, key=lambda finding: -finding.seconds)


def _other_waiting(observed: Observed, found: list[Finding]) -> list[Finding]:
    explained_s = sum(max(each.seconds, 0) for each in found if each.has_evidence and each.cause in _MAKE_OTHERS_WAIT)
    seconds = fmean(rank.gap_s("waiting") for rank in observed.ranks) - explained_s
    detail = "ranks wait for one another, and neither a slow GPU nor the experts' load accounts for it"
    return [candidate("jitter", seconds, detail, "compare the ranks' sequence lengths, and look for busy CPU cores")]


def _straggler(observed: Observed) -> Iterator[Finding]:
    slow = {rank: slowdown for rank, slowdown in observed.slowdowns.items() if slowdown >= LEAST_SLOWDOWN}
    if slow:
        slowest, *others = sorted(slow, key=lambda rank: -slow[rank])
        evidence = f"rank {slowest.trace.rank} runs the same kernels at {1 / slow[slowest]:.0%} of the others' speed"
        if others:
            evidence += f"; also slow: {', '.join(f'rank {rank.trace.rank}' for rank in others[:MOST_NAMED])}"
            evidence += f" and {len(others) - MOST_NAMED} more" if len(others) > MOST_NAMED else ""
        yield shown("straggler", slowest.measured(*COMPUTE) * (1 - 1 / slow[slowest]), evidence)


def _host(observed: Observed) -> Iterator[Finding]:
    """Other ranks may stand idle because they wait. The one that they wait for does so only for its host."""
    rank = observed.critical
    idle_s = max(rank.measured("host") - sum(rank.stalls_s.values()), 0)
    has_sends = rank.measured("pp", "send_receive")
    usual_s = rank.predicted("host") + (0 if has_sends else rank.predicted("pp", "bubble"))
    evidence = f"nothing runs on rank {rank.trace.rank} for {units.seconds(idle_s)} a step"
    yield shown(
        "host", idle_s - usual_s, evidence + (f", against {units.seconds(usual_s)} predicted" if usual_s else "")
    )


def _stalls(observed: Observed) -> Iterator[Finding]:
    for stall, (cause, activity) in _STALLS.items():
        rank = max(observed.ranks, key=lambda rank: rank.stalls_s.get(stall, 0.0))
        if seconds := rank.stalls_s.get(stall, 0.0):
            yield shown(
                cause, seconds, f"rank {rank.trace.rank} is idle for {units.seconds(seconds)} a step while {activity}"
            )


def _kernels(observed: Observed) -> Iterator[Finding]:
    """Of the average rank, had it the usual speed: skew only moves work between ranks."""
    if not observed.result:
        return

    def gap_s(*parts: str) -> float:
        return fmean(
            rank.measured(*parts) / max(slowdown, 1) - rank.predicted(*parts)
            for rank, slowdown in observed.slowdowns.items()
        )

    kinds = {"GEMMs": ("dense_gemm", "expert_gemm"), TITLES["attention"]: ("attention",)}
    kinds["the other kernels"] = tuple(part for part in COMPUTE if part not in TENSOR_CORE_PARTS)
    most = max(kinds, key=lambda name: gap_s(*kinds[name]))
    seconds, usual_s = gap_s(*COMPUTE), fmean(rank.predicted(*COMPUTE) for rank in observed.ranks)
    most_s = gap_s(*kinds[most])
    evidence = f"kernels take {seconds / usual_s:.0%} longer than predicted, {units.seconds(most_s)} of it in {most}"
    if len(observed.ranks) > 1 or observed.result.gpus == 1:
        yield shown("kernels", seconds, evidence)
        return
    for cause in ("kernels", "straggler"):
        yield candidate(
            cause, seconds, f"on this rank {evidence}", "profile a second rank, and see whether it is as slow"
        )


def _skews(observed: Observed) -> Iterator[Skew]:
    """For each expert-parallel group."""
    rank_of, groups = {rank.trace: rank for rank in observed.ranks}, dict[frozenset[Rank], Series]()
    for series in observed.profile.collectives:
        if series.kernel.kind in ("all_to_all", "send_receive"):
            groups.setdefault(frozenset(map(rank_of.__getitem__, series.rows)), series)
    if observed.result and observed.result.step.job.plan.ep == 1:
        return
    for ranks, series in groups.items():
        # Attention kernels mark the layers in each rank's own order, whatever overlaps.
        marks_s = [rank.trace.start_s[rank.trace.of("attention")] for rank in ranks]
        if len(set(map(len, marks_s))) > 1 or not len(marks_s[0]):
            marks_s = [rank.trace.start_s[series.rows[rank.trace]] for rank in ranks]
        gemms = "expert_gemm" if all(rank.measured("expert_gemm") for rank in ranks) else "dense_gemm"
        gemms_s, others_s = (
            np.array(
                [_between(rank, own, kind) / observed.slowdowns[rank] for rank, own in zip(ranks, marks_s, strict=True)]
            )
            for kind in (gemms, "elementwise")
        )
        if gemms_s.any() and (load := float(gemms_s.max(0).sum() / gemms_s.mean(0).sum())) >= LEAST_LOAD:
            # Activations and permutes grow with the load too. Whatever they differ by beyond that is not routing's.
            others_waited_s = min((others_s.max(0) - others_s.mean(0)).sum(), (load - 1) * others_s.mean(0).sum())
            yield Skew(float((load - 1) * gemms_s.mean(0).sum() + others_waited_s) / observed.steps, load)


def _between(rank: Rank, marks_s: np.ndarray, kind: str) -> np.ndarray:
    edges_s = np.concatenate([[0], marks_s, [rank.trace.end_s.max()]])
    return rank.trace.running(rank.trace.of(kind)).within(edges_s[:-1], edges_s[1:])


def _skew(observed: Observed, skew: Skew) -> Finding:
    result = observed.result
    usual_s = max(min(result.imbalance.cost_s, result.breakdown_s["waiting"]), 0) if result else 0.0
    evidence = f"the most loaded rank's expert GEMMs take {skew.load:.2f} times the mean, and the others wait for it"
    return shown("skew", skew.waited_s - usual_s, evidence)
