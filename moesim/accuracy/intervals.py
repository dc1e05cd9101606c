"""Fits the widths of the 90% interval to cross-validated errors."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import minimize

from moesim.accuracy.fit import Floats
from moesim.results.confidence import SIDES, width_of

PRIOR_WIDTH = 0.2
TAIL = 0.05
SMOOTHING = 0.02  # of the loss's corner, so that a few runs do not pin a width


def fit_interval(runs: Sequence[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """For each side, the width of each exposure: a quantile regression in which documents weigh as in the main fit."""
    exposures = np.array([list(run["exposures"].values()) for run in runs])
    slower = -np.log1p([run["error"]["step_time_s"] for run in runs])
    runs_of = Counter(run["document"] for run in runs)
    weights = np.array([runs_of[run["document"]] ** -0.5 for run in runs])
    start = np.full(exposures.shape[1], np.log(PRIOR_WIDTH))

    def loss(logs: Floats, sign: int) -> float:
        beyond = sign * slower - np.linalg.norm(exposures * np.exp(logs), axis=1)
        pinball = SMOOTHING * np.logaddexp(0, beyond / SMOOTHING) / TAIL - beyond
        return pinball @ weights / weights.mean() + np.square(logs - start).sum() / 2

    widths = (np.exp(minimize(loss, start, args=sign).x).round(3).tolist() for sign in (-1, 1))
    return {side: dict(zip(runs[0]["exposures"], own, strict=True)) for side, own in zip(SIDES, widths, strict=True)}


def cross_validated_intervals(runs: Sequence[dict[str, Any]]) -> Floats:
    """[runs, 2]: each one's interval over its prediction, from the other documents alone."""
    documents = dict.fromkeys(run["document"] for run in runs)
    fits = {document: fit_interval([run for run in runs if run["document"] != document]) for document in documents}
    widths = [[width_of(fits[run["document"]][side], run["exposures"]) for side in SIDES] for run in runs]
    return np.exp(np.array(widths) * (-1, 1))
