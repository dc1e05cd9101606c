"""Fits the shipped constants to the shipped tables from the bottom up, and cross-validates each fit."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from moesim.accuracy.fit import Floats, Free, Problem
from moesim.accuracy.rows import Row, read_rows, shipped_tables
from moesim.accuracy.tables import KINDS
from moesim.accuracy.validate import report_row
from moesim.hardware.constants import declared, fitted, priors

PRIOR_SPREAD = 0.5
LEAST_SLOPE = 0.02  # of a prediction against a constant, in logarithms, for its row to say anything about it
# DeepSeek's own step tests what its profile teaches, and the outlier's cause is not known. Both are still scored.
NEVER_FITTED = ("deepseek-v3-h800-1", "qwen3-235b-a22b-h100-4")


class Refit(NamedTuple):
    constants: dict[str, float]
    cross_validated: list[dict[str, Any]]
    """Each row as predicted by a fit that did not see its group. A run's group is its document, and its
    `error_by_model` comes from a fit that did not see its model."""
    documents: dict[str, list[str]]
    """For each constant that is fitted to runs, those with a run that depends on it."""


def shipped_free(table: str) -> list[Free]:
    free = []
    for name, constant in declared().items():
        for scope in constant.fit.get(table, ()):
            key = name if scope == "all" else f"{scope}.{name}"
            prior = priors().get(key) or priors()[name]
            free.append(
                Free(
                    key,
                    prior,
                    (constant.spread or PRIOR_SPREAD) if table == "runs" else max(constant.spread, PRIOR_SPREAD),
                )
            )
    return free


def _is_fitted(row: Row) -> bool:
    """No constant is fine-tuning's own, so its trainers' overheads would only bend those that all runs share."""
    return row.id not in NEVER_FITTED and row.kind.section(row.inputs) != "fine-tuning"


def _group(row: Row) -> object:
    return row.labels.get("document") or row.kind.group(row.inputs)


def refit(tables: Iterable[str] = KINDS, say: Callable[[str], None] = print, cross_validate: bool = True) -> Refit:
    """Constants of other tables keep their shipped values."""
    every_row, _ = read_rows(shipped_tables())
    constants, cross_validated, documents = priors() | fitted(), [], {}
    for table in tables:
        rows, free = [row for row in every_row if row.kind.name == table], shipped_free(table)
        if not rows or table == "serving_runs":  # those are `refit_serving`'s
            continue
        say(f"{table}: {len(rows)} rows, {len(free)} constants")
        problem = Problem([row for row in rows if _is_fitted(row)], free, dict(constants), as_defaults=True)
        point = problem.solve() if free else problem.prior
        constants |= {key: float(f"{value:.4g}") for key, value in problem.values(point).items()}
        if not cross_validate:
            continue
        # Slopes of whole runs are slow to find, so each fold starts from the full fit and keeps its slopes.
        slopes = problem.slopes(point, problem.errors(point)) if table == "runs" else None
        reports = _cross_validate(problem, rows, _group, point, slopes)
        if slopes is not None:
            by_model = _cross_validate(problem, rows, lambda row: row.inputs.model, point, slopes)
            reports = [
                report | {"error_by_model": other["error"]} for report, other in zip(reports, by_model, strict=True)
            ]
            for each, column in zip(free, slopes.T, strict=True):
                behind = problem.row_of[np.abs(column) > LEAST_SLOPE]
                documents[each.key] = sorted({problem.rows[at].labels["document"] for at in behind})
        cross_validated += reports
    keys = [each.key for table in KINDS for each in shipped_free(table)]
    return Refit({key: constants[key] for key in keys if key in constants}, cross_validated, documents)


def _cross_validate(
    problem: Problem, rows: Sequence[Row], group_of: Callable[[Row], object], point: Floats, slopes: Floats | None
) -> list[dict[str, Any]]:
    folds, groups = dict.fromkeys(map(group_of, rows), point), list(map(group_of, problem.rows))
    if problem.free and len(folds) > 1:
        for group in dict.fromkeys(groups):
            used = np.array([each != group for each in groups])
            folds[group] = problem.solve(None if slopes is None else point, used, slopes)
    return [report_row(row, problem.topology(row, folds[group_of(row)])) for row in rows]
