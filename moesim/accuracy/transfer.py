"""Learns how gaps carry over between the runs of one document, and scores a calibration on each one's first run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import minimize

from moesim.accuracy.steps import TimedStep, unexplained_of
from moesim.results.accounting import account
from moesim.results.confidence import interval_of
from moesim.train.breakdown import time_of
from moesim.train.estimate import Estimate
from moesim.train.likeness import FREEDOM, PARTS, Floats, Pairs, Priors, run_traits
from moesim.train.step import Step

# Judgements that the fit starts from and is held near. Hosts' links and CPUs differ far more than GPUs do.
START = Priors(
    dict.fromkeys(PARTS, 0.25) | {"offload": 0.7},
    overhead_s=0.1,
    job=0.15,
    per_job_trait=0.3,
    per_share=3,
    settings=0.1,
    per_setting=0.15,
)
START_SPREAD = 0.8
MOST_RUNS = 15  # of one document, so that none outweighs the rest
Evidence = tuple[Pairs, Floats]


def evidence_of(runs: Sequence[TimedStep]) -> Evidence:
    runs = runs[:: -(-len(runs) // MOST_RUNS)]
    traits = [run_traits(each.step.job, time_of(each.step).breakdown_s) for each in runs]
    return Pairs.of(traits, [each.step.simulated_s for each in runs]), np.array([each.gap for each in runs])


def fit_priors(documents: Sequence[Evidence]) -> Priors:
    """The most likely ones, with each document as one cluster."""
    start = np.log([*START.parts.values(), *START[1:]])

    def priors_at(values: Floats) -> Priors:
        return Priors(dict(zip(PARTS, values.tolist(), strict=False)), *values[len(PARTS) :].tolist())

    def loss(logs: Floats) -> float:
        total, priors = np.square((logs - start) / START_SPREAD).sum(), priors_at(np.exp(logs))
        for pairs, gaps in documents:
            covariance = pairs.covariance(priors)
            surprise = gaps @ np.linalg.solve(covariance, gaps)
            total += np.linalg.slogdet(covariance)[1] + (FREEDOM + len(gaps)) * np.log1p(surprise / FREEDOM)
        return total / 2

    return priors_at(np.exp(minimize(loss, start, method="L-BFGS-B").x).round(3))


def from_the_first_run(runs: Sequence[TimedStep], priors: Priors) -> Iterator[Mapping[str, Any]]:
    """For each other run: its errors uncalibrated, scaled as the first was, and calibrated; and the interval.

    As in `validate`, the file describes the first run's cluster, and leaves a run on another preset as it was.
    """
    first, unexplained = runs[0], unexplained_of(runs[:1])
    for run in runs[1:]:
        step, job = run.step, run.step.job
        if job.topology.preset == first.step.job.topology.preset:
            topology = job.topology.model_copy(update={"unexplained": unexplained})
            step = Step(job.with_setup(replace(job.setup, topology=topology)))
            step.estimate = Estimate(step, unexplained, priors)
        low_s, high_s = interval_of(step, account(step).breakdown_s)
        yield {
            "id": run.name,
            "uncalibrated": np.expm1(-run.gap),
            "scaled": np.expm1(first.gap - run.gap),
            "calibrated": step.seconds / run.measured_s - 1,
            "low": low_s / step.seconds - 1,
            "high": high_s / step.seconds - 1,
        }
