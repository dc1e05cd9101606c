"""Time in communication beyond the prediction: the fabric's, or a wait for some other rank."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean, median

import numpy as np

from moesim.base import units
from moesim.diagnosis.findings import Finding, candidate, shown
from moesim.diagnosis.observed import Observed
from moesim.interop.profiles.names import COMMUNICATION
from moesim.results.timeline import transfers_s
from moesim.train.run import send_price

PROMPT_SENDS = 0.1  # the share of a pipeline's sends and receives that are taken to find their partner ready
SLOW_SEND_RATIO = 2.0
NOTABLE_WITHOUT_PREDICTION = 0.1  # of the step
MORE_RANKS = "profile the same steps on every rank, which tells transfer from waiting"


def traffic_findings(observed: Observed, others: list[Finding], skew: Finding, load: float) -> Iterator[Finding]:
    """`skew` comes back with its share of the all-to-alls, which last until the most loaded rank has its tokens."""
    result, explained_s = (
        observed.result,
        sum(max(each.seconds, 0) for each in (*others, skew) if each.cause != "kernels"),
    )
    collectives = [part for part in COMMUNICATION if part != "pp"]
    pipeline = ["pp", "bubble"]
    if result and result.plan["pp"] > 1 and observed.critical.measured("send_receive"):
        collectives.remove("send_receive")
        pipeline += ["send_receive"]
        if not observed.critical.measured("all_to_all"):
            collectives.remove("all_to_all")
            pipeline += ["all_to_all"]

    def gap_s(*parts: str) -> float:
        return fmean(rank.gap_s(*parts) for rank in observed.ranks)

    transfer_s = gap_s(*collectives) + (0 if observed.profile.collectives else gap_s("waiting"))
    if result:  # a transfer that used to hide behind kernels shows once they stop, though it takes no longer
        transfer_s = min(transfer_s, _longer_transfers_s(observed, collectives))
    if result and skew.seconds > 0:
        usual_s = fmean(rank.predicted("all_to_all") for rank in observed.ranks)
        longer_s = max(min(transfer_s, gap_s("all_to_all", "send_receive"), usual_s * (load - 1)), 0)
        skew, transfer_s = replace(skew, seconds=skew.seconds + longer_s), transfer_s - longer_s
    yield skew
    if not result:
        exposed = f"communication is exposed for {units.seconds(transfer_s)} a step, which may be usual for this job"
        if transfer_s >= NOTABLE_WITHOUT_PREDICTION * observed.step_s:
            yield candidate("fabric", transfer_s, exposed, "add the job's log or scenario, for a prediction")
        return

    # Whatever slows a stage lengthens the bubble too.
    bubble_share = fmean(rank.predicted("bubble") for rank in observed.ranks) / result.step_time_s
    slower_s = (
        explained_s + max(transfer_s, 0) + sum(max(each.seconds, 0) for each in others if each.cause == "kernels")
    )
    pipeline_s = observed.critical.gap_s(*pipeline) - slower_s * bubble_share / (1 - bubble_share)
    sends_ratio = _sends_ratio(observed)
    in_sends_s = max(pipeline_s, 0) if sends_ratio >= SLOW_SEND_RATIO else 0.0
    if not in_sends_s:
        detail = f"rank {observed.critical.trace.rank} waits {units.seconds(pipeline_s)} a step longer for other stages"
        yield candidate("pipeline", pipeline_s, detail, "profile a rank of each stage, and compare their kernels' time")

    evidence = f"collectives are exposed for {units.seconds(transfer_s)} a step more than predicted"
    if in_sends_s > transfer_s:
        evidence = f"even the quickest pipeline sends take {sends_ratio:.1f} times as long as predicted"
        yield shown("fabric", max(transfer_s, 0) + in_sends_s, evidence)
    elif _has_whole_groups(observed, max(collectives, key=gap_s)):
        yield shown("fabric", transfer_s + in_sends_s, f"{evidence}, after the last rank has joined them")
    else:
        detail = f"{evidence}: in transfer, or in waiting for a rank whose profile is not given"
        for cause in ("fabric", "straggler", "skew") if result.plan["ep"] > 1 else ("fabric", "straggler"):
            yield candidate(cause, transfer_s + in_sends_s, detail, MORE_RANKS)


def _longer_transfers_s(observed: Observed, kinds: list[str]) -> float:
    """Than predicted, in a step, hidden or not."""
    assert observed.result
    step = observed.result.step
    usual = [transfers_s(step, stage) for stage in range(step.job.plan.pp)]
    usual_s = [sum(stage.get(kind, 0.0) for kind in kinds) for stage in usual]
    return fmean(
        sum(observed.profile.ranks[rank.trace].unwaited_s[kind] for kind in kinds) / observed.steps
        - (fmean(usual_s) if rank.stage is None else usual_s[rank.stage])
        for rank in observed.ranks
    )


def _has_whole_groups(observed: Observed, part: str) -> bool:
    """Whether some group that runs this kind of collective has all of its members profiled."""
    assert observed.result
    plan, everyone = observed.result.step.job.plan, observed.profile.first.world_size or observed.result.gpus
    sizes = {"all_to_all": plan.ep, "send_receive": plan.ep, "tp": plan.tp, "cp": plan.cp}
    size, own = sizes.get(part, everyone // plan.pp), [s for s in observed.profile.collectives if s.kernel.kind == part]
    has_all = len(observed.ranks) >= everyone
    return any(has_all or len(series.rows) >= (series.kernel.group_size or size) for series in own)


def _sends_ratio(observed: Observed) -> float:
    """The quickest sends' time over the predicted time of the slowest hop."""
    assert observed.result
    job, pipeline = observed.result.step.job, observed.result.step.run.pipeline
    sends_s = [rank.trace.duration_s[rank.trace.of("pp")] for rank in observed.ranks]
    quickest_s = [float(np.quantile(each, PROMPT_SENDS)) for each in sends_s if len(each)]
    if job.plan.pp == 1 or not quickest_s:
        return 1.0
    return median(quickest_s) / max(send_price(job, pipeline, at, at + 1).seconds for at in range(job.plan.pp - 1))
