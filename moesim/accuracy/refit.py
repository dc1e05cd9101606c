"""Fits the shipped constants to the shipped tables from the bottom up, and cross-validates each fit."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from moesim.accuracy.fit import Free, Problem
from moesim.accuracy.rows import Row, read_rows, shipped_tables
from moesim.accuracy.tables import KINDS
from moesim.accuracy.validate import report_row
from moesim.hardware.constants import declared, fitted, priors

PRIOR_SPREAD = 0.5
# DeepSeek's own step tests what its profile teaches, and the outlier's cause is not known. Both are still scored.
NEVER_FITTED = ("deepseek-v3-h800-1", "qwen3-235b-a22b-h100-4")


class Refit(NamedTuple):
    constants: dict[str, float]
    cross_validated: list[dict[str, Any]]
    """Each row as predicted by a fit that did not see its group."""


def shipped_free(table: str) -> list[Free]:
    free = []
    for name, constant in declared().items():
        for scope in constant.fit.get(table, ()):
            key = name if scope == "all" else f"{scope}.{name}"
            prior = priors().get(key) or priors().get(f"{scope.partition('-')[0]}.{name}") or priors()[name]
            free.append(
                Free(
                    key,
                    prior,
                    (constant.spread or PRIOR_SPREAD) if table == "runs" else max(constant.spread, PRIOR_SPREAD),
                )
            )
    return free


def _group(row: Row) -> object:
    group = row.kind.group(row.inputs)
    return (group, row.hardware) if row.kind.name == "runs" else group


def refit(tables: Iterable[str] = KINDS, say: Callable[[str], None] = print, cross_validate: bool = True) -> Refit:
    """Constants of other tables keep their shipped values."""
    every_row, _ = read_rows(shipped_tables())
    constants, cross_validated = priors() | fitted(), []
    for table in tables:
        rows, free = [row for row in every_row if row.kind.name == table], shipped_free(table)
        if not rows:
            continue
        say(f"{table}: {len(rows)} rows, {len(free)} constants")
        problem = Problem([row for row in rows if row.id not in NEVER_FITTED], free, dict(constants), as_defaults=True)
        point = problem.solve() if free else problem.prior
        constants |= {key: float(f"{value:.4g}") for key, value in problem.values(point).items()}
        folds = dict.fromkeys(map(_group, rows), point)
        if cross_validate and free and len(folds) > 1:
            # Slopes of whole runs are slow to find, so each fold starts from the full fit and keeps its slopes.
            start, slopes = (point, problem.slopes(point, problem.errors(point))) if table == "runs" else (None, None)
            groups = list(map(_group, problem.rows))
            for group in dict.fromkeys(groups):
                folds[group] = problem.solve(start, np.array([each != group for each in groups]), slopes)
        cross_validated += [report_row(row, problem.topology(row, folds[_group(row)])) for row in rows]
    keys = [each.key for table in KINDS for each in shipped_free(table)]
    return Refit({key: constants[key] for key in keys if key in constants}, cross_validated)
