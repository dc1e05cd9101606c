"""What a diagnosis concludes, and what a step time allows it to say without a profile."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from moesim.accuracy.causes import CAUSES, Explanation
from moesim.base import units
from moesim.diagnosis.measured import Measured
from moesim.results.result import Result
from moesim.train.faults import FULL_GPU_SHARE

TITLES = {name: cause.title for name, cause in CAUSES.items()} | {
    "data_loader": "a slow data loader",
    "garbage_collection": "Python's garbage collector",
    "jitter": "ranks that take turns being late",
    "pipeline": "uneven pipeline stages",
    "prediction": "the prediction's own error",
}
REMEDIES = {
    "fabric": CAUSES["fabric"].measurement,
    "straggler": "check that GPU's clock, temperature and power limit, or leave its node out",
    "skew": "record the routing and give it to `moesim place`, or balance the router more strongly",
    "host": "bind each process to cores near its GPU, and launch fewer kernels: CUDA graphs, or a larger micro-batch",
    "memory": "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or free memory by recomputing or sharding more",
    "kernels": "check that the scenario has the job's kernels and power limit; `moesim measure` times them on one GPU",
    "data_loader": "give the loader more workers, and let it prefetch",
    "garbage_collection": "collect on all ranks at the same steps (Megatron's --manual-gc)",
}


@dataclass(frozen=True)
class Finding:
    cause: str
    title: str
    seconds: float
    """Of one step. For a cause without evidence: what it would have to account for."""
    has_evidence: bool
    """False for a candidate, which the inputs cannot tell from the other candidates."""
    detail: str
    """The evidence, or how large a candidate would have to be."""
    next_step: str
    """The remedy, or the cheapest measurement that would confirm a candidate."""


def shown(cause: str, seconds: float, evidence: str) -> Finding:
    return Finding(cause, TITLES[cause], float(seconds), True, evidence, REMEDIES[cause])


def candidate(cause: str, seconds: float, detail: str, measurement: str) -> Finding:
    return Finding(cause, TITLES[cause], float(seconds), False, detail, measurement)


def retries_in_words(measured: Measured) -> str:
    return f"the log reports {measured.allocator_retries} retries of the allocator, each of which empties its cache"


def from_step_time(
    result: Result, measured: Measured, explanations: Iterable[Explanation]
) -> tuple[list[Finding], dict[str, str]]:
    """The causes that could each account for the whole gap, in no order of merit; and why the others could not."""
    assert measured.step_time_s
    gap_s, found, ruled_out = measured.step_time_s - result.step_time_s, {}, {}
    for each in explanations:
        if each.explains:
            found[each.cause] = candidate(each.cause, gap_s, each.words, each.measurement)
        else:
            ruled_out[each.cause] = each.words
    is_full = (measured.peak_reserved_gib or 0) >= FULL_GPU_SHARE * result.memory_limit_gib
    if "memory" in ruled_out and (is_full or measured.allocator_retries):  # the log knows better than the prediction
        stalls = f"the allocator stalls for {units.seconds(gap_s)} a step on a full GPU"
        found["memory"] = candidate("memory", gap_s, stalls, CAUSES["memory"].measurement)
        del ruled_out["memory"]
    if measured.allocator_retries:
        evidence = f"{retries_in_words(measured)}; a profile would show how much of the gap they take"
        found = {
            "memory": replace(found.pop("memory"), has_evidence=True, detail=evidence, next_step=REMEDIES["memory"])
        } | found
    if measured.step_time_s <= (high_s := result.step_time_interval_s[1]):
        detail = f"nothing is wrong: the prediction's 90% interval reaches {units.seconds(high_s)}"
        found["prediction"] = candidate(
            "prediction", gap_s, detail, "compare what `moesim simulate --assumptions` lists with the job"
        )
    return list(found.values()), ruled_out
