"""The 90% ranges of a whole run: the luck of its failures together with the doubt about its step time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.train.budget.leg import DAY_S, Leg
from moesim.train.budget.simulation import Runs, simulate_runs

ENDS = (0.05, 0.95)
STEP_QUANTILES = 200
# Where failures are many, luck matters little and a few runs tell enough.
FAILURES_IN_ALL = 10_000
FEWEST_RUNS, MOST_RUNS = 5, 400
MAX_SIMULATED_FAILURES = 50_000
Interval = tuple[float, float]


class PricedLeg(NamedTuple):
    leg: Leg
    usd_per_s: float
    step_interval: Interval
    """Over the predicted step time."""


@dataclass(frozen=True)
class Ranges:
    """All are None for a run that would hardly advance."""

    calendar_days_interval: Interval | None = None
    calendar_cost_interval_usd: Interval | None = None
    failures_interval: tuple[int, int] | None = None
    calendar_days_interval_at_step_time: Interval | None = None
    """From failures alone, if the step takes just as long as predicted."""


def ranges_of(priced: Sequence[PricedLeg], seed: int) -> Ranges:
    legs = [each.leg for each in priced]
    if any(leg.is_hopeless for leg in legs):
        return Ranges()
    runs, scales = _runs(legs, seed), _step_scales([each.step_interval for each in priced])
    days, usd = runs.calendar_s / DAY_S, runs.calendar_s * [each.usd_per_s for each in priced]
    fewest, most = _ends(runs.failures @ scales)
    return Ranges(_ends(days @ scales), _ends(usd @ scales), (round(fewest), round(most)), _ends(days.sum(1)))


def _runs(legs: Sequence[Leg], seed: int) -> Runs:
    failures = sum(leg.failures for leg in legs)
    if failures > MAX_SIMULATED_FAILURES:  # luck has averaged out
        return Runs(np.array([[leg.calendar_s for leg in legs]]), np.array([[leg.failures for leg in legs]]))
    runs = int(FAILURES_IN_ALL / (failures + len(legs)))
    return simulate_runs(legs, min(max(runs, FEWEST_RUNS), MOST_RUNS), seed)


def _step_scales(intervals: Sequence[Interval]) -> NDArray[np.float64]:
    """[legs, quantiles]: log-normal on each side of the prediction. A cluster that is slow is so in every leg."""
    from statistics import NormalDist

    score = NormalDist().inv_cdf
    reach = np.array([score((at + 0.5) / STEP_QUANTILES) for at in range(STEP_QUANTILES)]) / score(ENDS[1])
    return np.array([np.where(reach < 0, low, high) ** abs(reach) for low, high in intervals])


def _ends(samples: NDArray[np.float64]) -> Interval:
    low, high = np.quantile(samples, ENDS, method="hazen")
    return float(low), float(high)
