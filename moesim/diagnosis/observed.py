"""A profile by the step, each rank beside what is predicted for its pipeline stage."""

from dataclasses import dataclass
from functools import cached_property
from math import isclose
from statistics import fmean

import numpy as np

from moesim.diagnosis.parts import predicted_by_stage
from moesim.interop.profiles import Profile
from moesim.interop.profiles.names import COMMUNICATION
from moesim.interop.profiles.trace import Trace
from moesim.results.result import Result

# Routing changes neither. Documents' lengths change attention, and experts may hide among the GEMMs, so both must lag.
STEADY_PARTS = ("attention", "dense_gemm")
LEAST_STEADY_SHARE = 0.005
SAME_COUNT = 0.02  # a profile may lose a few kernels at its edges


@dataclass(frozen=True, eq=False)
class Rank:
    """Seconds are those of one step."""

    trace: Trace
    stage: int | None
    """Its pipeline rank, if the scenario has this GPU."""
    measured_s: dict[str, float]
    stalls_s: dict[str, float]
    predicted_s: dict[str, float]
    """Empty without a scenario."""

    def measured(self, *parts: str) -> float:
        return sum(self.measured_s.get(part, 0.0) for part in parts)

    def predicted(self, *parts: str) -> float:
        return sum(self.predicted_s.get(part, 0.0) for part in parts)

    def gap_s(self, *parts: str) -> float:
        return self.measured(*parts) - self.predicted(*parts)

    def pace(self, part: str) -> float:
        """Its time, over the predicted one if there is one, since the last stage also has the LM head."""
        hidden = ("expert_gemm",) if part == "dense_gemm" and not self.measured("expert_gemm") else ()
        return self.measured(part) / (self.predicted(part, *hidden) or 1)


class Observed:
    def __init__(self, profile: Profile, steps: float, result: Result | None) -> None:
        self.profile, self.steps, self.result = profile, steps, result
        self.step_s = profile.marked_s / steps
        by_stage = predicted_by_stage(result) if result else [{}]
        average_s = {part: fmean(stage[part] for stage in by_stage) for part in by_stage[0]}
        self.ranks = []
        for trace, totals in profile.ranks.items():
            stage = _stage_of(trace, result) if result else None
            around_s = max(trace.steps.seconds - totals.span_s, 0.0)  # before the first kernel, or after the last
            parts_s = totals.breakdown_s | {"host": totals.idle_s + around_s}
            measured_s, stalls_s = (
                {name: s / steps for name, s in each.items()} for each in (parts_s, totals.stalls_s)
            )
            self.ranks.append(Rank(trace, stage, measured_s, stalls_s, average_s if stage is None else by_stage[stage]))

    @property
    def measured_s(self) -> dict[str, float]:
        return {part: fmean(rank.measured(part) for rank in self.ranks) for part in self.ranks[0].measured_s}

    @property
    def predicted_s(self) -> dict[str, float]:
        return {part: fmean(rank.predicted(part) for rank in self.ranks) for part in self.ranks[0].predicted_s}

    @cached_property
    def critical(self) -> Rank:
        """The rank that the others wait for, since it spends the least time in communication."""
        return min(self.ranks, key=lambda rank: rank.measured(*COMMUNICATION, "waiting"))

    @cached_property
    def slowdowns(self) -> dict[Rank, float]:
        """How much longer each rank takes for the same work than its peers, which run as many attention kernels."""
        counts, found = {rank: int(rank.trace.of("attention").sum()) for rank in self.ranks}, {}
        for count in set(counts.values()):
            peers = [rank for rank in self.ranks if isclose(counts[rank], count, rel_tol=SAME_COUNT)]
            least_s = LEAST_STEADY_SHARE * self.step_s
            parts = [part for part in STEADY_PARTS if all(rank.measured(part) > least_s for rank in peers)]
            # The faster half sets the pace, so that a whole slow node of two stands out.
            usual = {
                part: float(np.quantile([rank.pace(part) for rank in peers], 0.25, method="lower")) for part in parts
            }
            for rank in peers:
                if counts[rank] == count:
                    found[rank] = min((rank.pace(part) / usual[part] for part in parts), default=1.0)
        return found


def _stage_of(trace: Trace, result: Result) -> int | None:
    stages, _ = np.nonzero(result.step.job.grid.pipeline_ranks() == trace.rank)
    return int(stages[0]) if len(stages) and trace.world_size in (None, result.gpus) else None
