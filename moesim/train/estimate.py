"""A step on a cluster whose measured runs are not fully explained: its likely time, and its time under each cause."""

from math import exp
from statistics import median
from typing import TYPE_CHECKING

import numpy as np

from moesim.hardware.unexplained import Candidate, Unexplained
from moesim.train.breakdown import time_of
from moesim.train.likeness import Floats, Pairs, Priors, Transfer, has_same_shape, run_traits, shipped_priors

if TYPE_CHECKING:
    from moesim.train.step import Step

LEFT_AFTER_CALIBRATION = 0.4  # of a doubt, once the user has measured what is behind it; a judgement
_PARTS_BEHIND = {
    "fabric": ("all_to_all", "dp"),
    "nvlink": ("tp",),
    "kernels": ("attention", "dense_gemm", "expert_gemm"),
    "host": ("host",),
}


class Estimate:
    def __init__(self, step: "Step", unexplained: Unexplained, priors: Priors | None = None) -> None:
        self.step, self.unexplained, priors = step, unexplained, priors or shipped_priors()
        known = {part for cause in unexplained.benchmarked for part in _PARTS_BEHIND.get(cause, ())}
        narrower = {part: LEFT_AFTER_CALIBRATION * priors.parts[part] for part in known}
        runs, traits = unexplained.runs, run_traits(step.job, time_of(step).breakdown_s)
        pairs = Pairs.of(
            [*(run.traits for run in runs), traits], [*(run.predicted_s for run in runs), step.simulated_s]
        )
        self._transfer = Transfer(pairs, priors._replace(parts={**priors.parts, **narrower}))
        self._found_s: dict[Candidate | None, float] = {}
        self._followed = unexplained.candidates[0] if unexplained.narrowed else None
        self.seconds = self._seconds_with(self._followed)
        if unexplained.candidates and not self._followed:
            # The gap fades with any change. Unless the causes hold it, even a slower kernel or plan seems to gain.
            if any(has_same_shape(run.traits, traits) for run in runs):
                self.seconds = median(self.by_cause_s.values())
            elif any(run.traits.job == traits.job for run in runs):
                self.seconds = self._within_causes(self.seconds)

    def _within_causes(self, seconds: float) -> float:
        """It simulates only until there is a cause on either side."""
        by_cause_s = []
        for candidate in self.unexplained.candidates:
            by_cause_s.append(self._seconds_with(candidate))
            if min(by_cause_s) <= seconds <= max(by_cause_s):
                break
        return min(max(seconds, min(by_cause_s)), max(by_cause_s))

    def _gaps(self, candidate: Candidate | None) -> Floats:
        runs = self.unexplained.runs
        predicted_s = candidate.predicted_s if candidate else [run.predicted_s for run in runs]
        return np.log([run.step_time_s for run in runs]) - np.log(predicted_s)

    def _seconds_with(self, candidate: Candidate | None) -> float:
        """The floor keeps a search's bounds true."""
        if candidate not in self._found_s:
            step = self.step.with_fault(candidate.cause, candidate.size) if candidate else self.step
            seconds = step.simulated_s * exp(self._transfer.gap(self._gaps(candidate)))
            self._found_s[candidate] = max(seconds, self.unexplained.least_ratio * self.step.simulated_s)
        return self._found_s[candidate]

    @property
    def by_cause_s(self) -> dict[str, float]:
        """If that candidate is the true one. Each takes a simulation."""
        return {each.cause: self._seconds_with(each) for each in self.unexplained.candidates}

    def doubt(self) -> tuple[float, float]:
        """As `Transfer.doubt`."""
        return self._transfer.doubt(self._gaps(self._followed))
