"""Fits the shipped constants of whole serving runs, on top of the kernels' own, and cross-validates them."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from moesim.accuracy.fit import Problem
from moesim.accuracy.refit import shipped_free
from moesim.accuracy.rows import Row, read_rows
from moesim.accuracy.validate import report_row
from moesim.base.files import shipped
from moesim.hardware.constants import fitted, priors

PRIOR_SPREAD = 0.7
ROUNDS = 3  # a queue makes each run's slopes noisy, so those of all rounds are averaged
MOST_FITTED_REQUESTS = 3000  # larger runs take too long to predict again and again, so they are only scored
FOLDS: dict[str, Callable[[Row], Hashable]] = {
    "model": lambda row: row.inputs.model,
    "GPU and engine": lambda row: (row.hardware, row.inputs.engine),
}


class ServingRefit(NamedTuple):
    constants: dict[str, float]
    rows: list[Row]
    cross_validated: dict[str, list[dict[str, Any]]]
    """For each of `FOLDS`, every row as predicted by a fit that did not see its group."""


def is_small(row: Row) -> bool:
    cells = row.inputs
    return int(cells.requests or 10 * int(cells.concurrency or MOST_FITTED_REQUESTS)) <= MOST_FITTED_REQUESTS


def refit_serving(say: Callable[[str], None] = print) -> ServingRefit:
    """Starts from the shipped values. A fold is solved on the full fit's slopes, and its rows are then simulated."""
    rows, _ = read_rows([shipped("validation") / "serving_runs.csv"])
    free = [each._replace(spread=PRIOR_SPREAD) for each in shipped_free("serving_runs")]
    problem = Problem(list(filter(is_small, rows)), free, {})
    point = np.log([fitted().get(each.key) or priors().get(each.key, each.prior) for each in free])
    errors, every_row = problem.errors(point), np.ones(len(problem.rows), bool)
    probed = []
    for _ in range(ROUNDS):
        probed.append(problem.slopes(point, errors))
        slopes = np.mean(probed, axis=0)
        point = problem.solve_linear(point, errors, slopes, every_row)
        errors = problem.errors(point)
        say(
            f"serving_runs: {len(problem.rows)} rows, {len(free)} constants, mean log error {np.abs(errors).mean():.3f}"
        )
    cross_validated = {}
    for name, group_of in FOLDS.items():
        groups = list(map(group_of, problem.rows))
        folds = {
            group: problem.solve_linear(point, errors, slopes, np.array([each != group for each in groups]))
            for group in dict.fromkeys(map(group_of, rows))
        }
        cross_validated[name] = [report_row(row, problem.topology(row, folds[group_of(row)]), False) for row in rows]
    constants = {key: float(f"{value:.4g}") for key, value in problem.values(point).items()}
    return ServingRefit(constants, rows, cross_validated)
