"""How far to trust a prediction."""

from moesim.cost.job import Job


def interval_of(job: Job, step_time_s: float) -> tuple[tuple[float, float], list[str]]:
    return (step_time_s / 1.5, step_time_s * 1.5), ["no whole run has been fitted"]
