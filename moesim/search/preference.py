"""Which of several simulated plans comes first."""

from math import exp, log

from moesim.results.confidence import unmeasured_of
from moesim.results.result import Result
from moesim.train.job import Job

# Two plans share most of the model's error, so their ratio is taken to be this much surer than either time.
UNSHARED_ERROR = 0.25
RANKED_FIGURES = {"time": "step_time_s", "cost": "cost_usd", "calendar_days": "calendar_days"}


def too_close(result: Result, other: Result, rank_by: str) -> bool:
    """The model cannot tell which of the two is better."""
    width = max(log(each.step_time_interval_s[1] / each.step_time_s) for each in (result, other))
    less, more = sorted(getattr(each, RANKED_FIGURES[rank_by]) for each in (result, other))
    return bool(more <= less * exp(UNSHARED_ERROR * width))


def with_doubts(figure: float, job: Job) -> float:
    """A time or a cost, once each thing that no measurement covers has added its share of error.

    What two plans both lack cancels. So an uncalibrated option wins only by more than the error that it brings.
    """
    return figure * exp(UNSHARED_ERROR * sum(unmeasured_of(job)[0]))
