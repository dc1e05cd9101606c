"""How far the gap between a measured and a simulated step carries over from one run to another.

The logarithm of the gap is a Student-t process. It sums a slowdown of each part of the step, weighted by the part's
share; an overhead in every step, which weighs less in a longer one; something that runs of one job with a similar
breakdown have in common; and something of a plan's own settings.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.base.documents import read_document
from moesim.base.units import setting
from moesim.hardware.constants import FOLDER
from moesim.hardware.unexplained import RunTraits

if TYPE_CHECKING:
    from moesim.train.job import Job

Floats = NDArray[np.float64]
PRIORS_FILE = FOLDER / "unexplained.yaml"
PARTS = (
    *("attention", "dense_gemm", "expert_gemm", "elementwise", "all_to_all", "tp", "dp", "offload"),
    *("waiting", "host", "bubble"),
)
FREEDOM = 4  # degrees of it: some clusters are far from the simulation in everything
REPEAT_SPREAD = 0.002  # between two timings of one run
# So that each measured run is matched even where a like one disagrees with it.
MATCH_SPREAD = 0.015
MATCH_REACH = 0.01  # in shares
_COUNTED_AS = {"cp": "tp", "pp": "bubble"}
_KERNELS = PARTS[:4]
_SHAPE = ("tp", "cp", "pp", "ep", "micro_batch", "seq_len", "offload")
_SETTINGS = (
    *_SHAPE,
    *("vp", "schedule", "dispatcher", "a2a_overlap", "recompute"),
    *("precision", "cuda_graphs", "compile", "attention_kernel", "expert_kernel", "zero", "lora_rank", "release"),
)


class Priors(NamedTuple):
    """Spreads are of logarithms. A likeness falls by e to the power of each `per_` value."""

    parts: Mapping[str, float]
    overhead_s: float
    job: float
    per_job_trait: float
    per_share: float
    settings: float
    per_setting: float


@cache
def shipped_priors() -> Priors:
    return Priors(**read_document(PRIORS_FILE))


def run_traits(job: "Job", breakdown_s: Mapping[str, float]) -> RunTraits:
    """Recomputation and lost SMs count as more of the kernels that they repeat or slow."""
    parts_s = dict.fromkeys(PARTS, 0.0)
    for part, seconds in breakdown_s.items():
        if part == "optimizer":
            part = "offload" if job.plan.host_share else "elementwise"
        if (name := _COUNTED_AS.get(part, part)) in parts_s:
            parts_s[name] += max(seconds, 0)
    kernels_s = sum(parts_s[name] for name in _KERNELS)
    repeated_s = sum(max(breakdown_s.get(part, 0), 0) for part in ("recompute", "sm_contention"))
    parts_s |= {name: parts_s[name] * (1 + repeated_s / kernels_s) for name in _KERNELS}
    model, topology, total_s = job.model, job.topology, sum(parts_s.values())
    own = {
        "model": f"{model.layers}x{model.hidden}x{model.experts}",
        "gpu": topology.preset or topology.generation,
        "framework": job.plan.framework,
    }
    settings = {"gpus": job.gpus} | {name: getattr(job.plan, name) for name in _SETTINGS}
    shares = tuple((name, round(seconds / total_s, 6)) for name, seconds in parts_s.items())
    return RunTraits(job=_words(own), settings=_words(settings), shares=shares)


def _words(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={setting(value)}" for name, value in values.items())


def has_same_shape(one: RunTraits, other: RunTraits) -> bool:
    """Whether one job is split over its GPUs in the same way, so that only its software or hardware differs."""
    differing = set(one.settings.split()) ^ set(other.settings.split())
    return one.job == other.job and not any(word.partition("=")[0] in ("gpus", *_SHAPE) for word in differing)


class Pairs(NamedTuple):
    """How far apart each two of some runs are."""

    shares: Floats
    """[run, part]."""
    simulated_s: Floats
    job_traits: Floats
    """[run, run], as are the rest: how many differ."""
    settings: Floats
    share_distance: Floats

    @classmethod
    def of(cls, runs: Sequence[RunTraits], simulated_s: Sequence[float]) -> "Pairs":
        shares = np.array([[own.get(part, 0.0) for part in PARTS] for own in (dict(run.shares) for run in runs)])
        distance = np.abs(shares[:, None] - shares).sum(-1)
        jobs, settings = _differing([run.job for run in runs]), _differing([run.settings for run in runs])
        return cls(shares, np.array(simulated_s), jobs, settings, distance)

    def lasting(self, priors: Priors) -> Floats:
        """The covariance that survives a change of settings."""
        overhead = priors.overhead_s / (priors.overhead_s + self.simulated_s)
        scaled = np.column_stack([self.shares * [priors.parts[part] for part in PARTS], overhead])
        apart = priors.per_job_trait * self.job_traits + priors.per_share * self.share_distance
        return scaled @ scaled.T + priors.job**2 * np.exp(-apart) + REPEAT_SPREAD**2 * np.eye(len(scaled))

    def covariance(self, priors: Priors) -> Floats:
        apart = priors.per_setting * (self.settings + self.job_traits)
        return self.lasting(priors) + priors.settings**2 * np.exp(-apart)


def _differing(texts: Sequence[str]) -> Floats:
    words = [set(text.split()) for text in texts]
    has = np.array([[word in own for word in set.union(*words)] for own in words], float)
    return (has @ (1 - has).T + (1 - has) @ has.T) / 2


class Transfer:
    """From measured runs to one more, which is the last of `pairs`."""

    def __init__(self, pairs: Pairs, priors: Priors) -> None:
        self._pairs, self._priors = pairs, priors
        # Settings widen the interval, but stay out of the estimate: a switch that does nothing must gain nothing.
        is_same = np.exp(-pairs.share_distance / MATCH_REACH) * (pairs.settings + pairs.job_traits == 0)
        alike = pairs.lasting(priors) + MATCH_SPREAD**2 * is_same
        weights = np.linalg.solve(alike[:-1, :-1], alike[:-1, -1])
        # An unlike run shares a cause wholly or not at all, so its usual gap is less than the mean that these give.
        correlation = np.sqrt(weights @ alike[:-1, -1] / alike[-1, -1])
        self._weights = correlation * weights

    def gap(self, gaps: Floats) -> float:
        """In logarithms. It stays within the measured gaps and none."""
        return float(np.clip(self._weights @ gaps, gaps.min(initial=0), gaps.max(initial=0)))

    def doubt(self, gaps: Floats) -> tuple[float, float]:
        """The half-width of the gap's 90% interval, and the share of the prior's spread that is left."""
        from scipy.special import stdtrit

        covariance, error = self._pairs.covariance(self._priors), np.append(-self._weights, 1)
        variance, freedom = error @ covariance @ error, FREEDOM + len(gaps)
        surprise = (FREEDOM + gaps @ np.linalg.solve(covariance[:-1, :-1], gaps)) / freedom
        left = min(np.sqrt(variance / covariance[-1, -1]), 1)
        return float(stdtrit(freedom, 0.95) * np.sqrt(variance * surprise)), float(left)
