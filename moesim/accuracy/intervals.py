"""Fits the widths of the 90% interval to cross-validated errors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import minimize

from moesim.accuracy.fit import Floats

PRIOR_WIDTH = 0.2
TAIL = 0.05


def _table(runs: Sequence[dict[str, Any]]) -> tuple[Floats, Floats]:
    """Each run's exposures, and the logarithm of its measured time over its predicted one."""
    exposures = np.array([list(run["exposures"].values()) for run in runs])
    return exposures, -np.log1p([run["error"]["step_time_s"] for run in runs])


def fit_interval(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The most likely widths of Laplace errors, and how many of them reach the 5th and 95th percentiles."""
    exposures, misses = _table(runs)

    def scales(logs: Floats) -> Floats:
        return np.linalg.norm(exposures * np.exp(logs), axis=1)

    def loss(logs: Floats) -> float:
        return (np.abs(misses) / scales(logs) + np.log(scales(logs))).sum() + np.square(logs - start).sum() / 2

    start = np.full(exposures.shape[1], np.log(PRIOR_WIDTH))
    logs = minimize(loss, start).x
    low, high = np.quantile(misses / scales(logs), [TAIL, 1 - TAIL])
    widths = dict(zip(runs[0]["exposures"], np.exp(logs).round(4).tolist(), strict=True))
    return {"widths": widths, "below": round(-float(low), 3), "above": round(float(high), 3)}


def cross_validated_intervals(runs: Sequence[dict[str, Any]]) -> list[tuple[float, float]]:
    """Each run's interval over its prediction, from the other documents alone."""
    documents = dict.fromkeys(run["document"] for run in runs)
    fits = {document: fit_interval([run for run in runs if run["document"] != document]) for document in documents}
    found = []
    for run in runs:
        fit = fits[run["document"]]
        width = np.linalg.norm([fit["widths"][name] * each for name, each in run["exposures"].items()])
        found.append((float(np.exp(-fit["below"] * width)), float(np.exp(fit["above"] * width))))
    return found
