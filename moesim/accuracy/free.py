"""Which constants a user's table may move, and the values that suit its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from moesim.accuracy.fit import Free, Problem, scopes_of
from moesim.accuracy.rows import Row
from moesim.accuracy.tables.network import wiring_of
from moesim.hardware.constants import ENGINE_SCOPES, declared, resolve_constants
from moesim.hardware.topology import Topology
from moesim.software.frameworks import FRAMEWORKS

# How far, in logarithms, a user's hardware may plausibly be from the shipped constants.
BENCHMARK_SPREAD = 0.4
RUN_SPREAD = 0.25
CPU_SPREAD = 3.0
# A run's memory tells this. Its step time tells no constant from the others, and goes to `unexplained`.
FITTED_TO_RUNS = "allocator_slack"
# A lone run that is far from its prediction is the user's cluster, and no outlier. Among many runs it may be one.
NOISE_PER_RUN = 0.005
# Traffic that crosses NICs cannot tell these from the fabric, which is far more often the slow part.
INSIDE_A_DOMAIN = ("nvlink_efficiency", "nccl_copy_gb_per_s", "switch_reduce_efficiency", "nccl_ll_gb_per_s")
# On one cluster, these only scale `small_kernel_share` and `step_request_us`.
REDUNDANT = ("small_kernel_slowdown", "old_release_overhead")
LEAST_SIGNAL = 1  # the rows' move over a constant's spread, in units of their noise, for them to tell it
FAR_MOVE = 0.7  # in logarithms; slopes from further away than this are found again


def leaves_its_domain(row: Row, base: Topology) -> bool:
    return bool(wiring_of(base, row.inputs.gpus, row.inputs.gpus_per_domain).domain(row.inputs.gpus - 1))


def free_constants(table: str, rows: Sequence[Row], base: Topology) -> list[Free]:
    """Software constants are fitted for the profile that was run; the others belong to the cluster."""
    spread = CPU_SPREAD if base.generation == "cpu" else RUN_SPREAD if table == "runs" else BENCHMARK_SPREAD
    spreads = {
        name: min(each.spread or spread, spread) if table == "runs" else max(each.spread, spread)
        for name, each in declared().items()
        if table in each.fit and name not in REDUNDANT and (table != "runs" or name == FITTED_TO_RUNS)
    }
    if table == "collectives" and all(leaves_its_domain(row, base) for row in rows):
        spreads = {name: each for name, each in spreads.items() if name not in INSIDE_A_DOMAIN}
    free = {}
    for scopes in dict.fromkeys(map(scopes_of, rows)):
        current = resolve_constants(scopes[1:], base.constants)
        for name, own_spread in spreads.items():
            constant = declared()[name]
            named = {*constant.by_scope, *(scope for each in constant.fit.values() for scope in each)}
            is_software = table == "serving_runs" or named.intersection((*FRAMEWORKS, *ENGINE_SCOPES))
            key = f"{scopes[-1]}.{name}" if is_software else name
            free[key] = Free(key, getattr(current, name), own_spread)
    return list(free.values())


def fitted_values(
    table: str, rows: Sequence[Row], free: Sequence[Free], fixed: Mapping[str, float]
) -> dict[str, float]:
    if table == "serving_runs":
        return _serving_values(rows, free, fixed)
    problem = Problem(rows, free, fixed, most_noise=NOISE_PER_RUN * len(rows) if table == "runs" else np.inf)
    return problem.values(problem.solve(problem.best_start() if table == "collectives" else None))


def _serving_values(rows: Sequence[Row], free: Sequence[Free], fixed: Mapping[str, float]) -> dict[str, float]:
    """Each slope simulates every request again, so slopes are found once or twice, and not at each move."""
    rows = [_with_predicted_cells(row) for row in rows]
    every = Problem(rows, free, fixed)
    start = np.clip(every.prior, every.low, every.high)
    slopes = every.slopes(start, every.errors(start))
    told = np.linalg.norm(slopes / every.noise[:, None], axis=0) * every.spread >= LEAST_SIGNAL
    if not told.any():
        return {}
    problem = Problem(rows, [each for each, is_told in zip(free, told, strict=True) if is_told], fixed)
    point = problem.solve(slopes=slopes[:, told])
    if np.abs(point - problem.prior).max() > FAR_MOVE:
        point = problem.solve(point, slopes=problem.slopes(point, problem.errors(point)))
    return problem.values(point)


def _with_predicted_cells(row: Row) -> Row:
    """A pool that is timed alone lacks some figures, whatever the constants."""
    predicted = row.predict()
    return replace(row, measured={name: value for name, value in row.measured.items() if name in predicted})
