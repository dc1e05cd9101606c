"""Fits named constants to measured rows: robust Gauss-Newton on logarithms, held near where they started."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from moesim.accuracy.rows import Row
from moesim.hardware.constants import declared
from moesim.hardware.topology import Topology

Floats = NDArray[np.float64]
MAX_ITERATIONS = 25
LARGEST_MOVE = 0.7
LEAST_GROWTH = 0.05
FAR_OFF = (1.4, 2, 3, 4, 8)  # times slower


class Free(NamedTuple):
    """A constant to fit."""

    key: str
    prior: float
    spread: float
    """Of its logarithm, before the data is seen."""


def fitted_columns(row: Row) -> list[str]:
    if row.error or not row.measured or row.labels.get("doubt"):
        return []
    wanted = row.kind.fitted(row.inputs)
    return [column for column in row.measured if wanted is None or column in wanted]


def scopes_of(row: Row) -> tuple[str, ...]:
    """The scopes whose constants can move this row's prediction, general first."""
    return ("", *row.topology.scopes, row.predictor.framework)


def with_constants(topology: Topology, values: Mapping[str, float]) -> Topology:
    return topology.model_copy(update={"constants": tuple(sorted((dict(topology.constants) | dict(values)).items()))})


class Problem:
    """`fixed` holds other constants. With `as_defaults`, a topology's own constants win over all of them.

    `most_noise` caps the noise that the rows' kinds declare.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        free: Sequence[Free],
        fixed: Mapping[str, float],
        as_defaults: bool = False,
        most_noise: float = np.inf,
    ) -> None:
        self.rows = [row for row in rows if fitted_columns(row) and row.predict()]
        self.free, self.fixed, self.as_defaults = free, fixed, as_defaults
        self.prior = np.log([each.prior for each in free])
        self.spread = np.array([each.spread for each in free])
        self.low, self.high = np.log([declared()[each.key.rpartition(".")[2]].range for each in free]).reshape(-1, 2).T
        self.row_of = np.array([at for at, row in enumerate(self.rows) for _ in fitted_columns(row)])
        noises = [row.kind.noise * row.kind.noisier.get(name, 1) for row in self.rows for name in fitted_columns(row)]
        self.probe = max((row.kind.probe for row in self.rows), default=0)
        self.noise = np.minimum(noises, most_noise)
        # Runs of one document share a cluster and a stack, so n of them count as the square root of n.
        rows_of = Counter(row.labels.get("document") for row in self.rows)
        rows_of[None] = 1
        self.weight = np.array([rows_of[self.rows[at].labels.get("document")] ** -0.25 for at in self.row_of])

    def values(self, point: Floats) -> dict[str, float]:
        return {each.key: float(value) for each, value in zip(self.free, np.exp(point), strict=True)}

    def topology(self, row: Row, point: Floats) -> Topology:
        values = {**self.fixed, **self.values(point)}
        if self.as_defaults:
            own = dict(row.topology.constants)
            values = {key: value for key, value in values.items() if key.rpartition(".")[2] not in own}
        return with_constants(row.topology, values)

    def _errors(self, row: Row, point: Floats, topologies: dict[int, Topology]) -> list[float]:
        if id(row.topology) not in topologies:
            topologies[id(row.topology)] = self.topology(row, point)
        predicted = row.predict(topologies[id(row.topology)])
        return [np.log(max(predicted.get(column, 0), 1e-12) / row.measured[column]) for column in fitted_columns(row)]

    def errors(self, point: Floats) -> Floats:
        topologies: dict[int, Topology] = {}
        return np.array([error for row in self.rows for error in self._errors(row, point, topologies)])

    def slopes(self, point: Floats, errors: Floats) -> Floats:
        slopes = np.zeros((len(errors), len(self.free)))
        probes = np.where(point + self.probe > self.high, -self.probe, self.probe)
        topologies: list[dict[int, Topology]] = [{} for _ in self.free]
        for at, row in enumerate(self.rows):
            cells, scopes = self.row_of == at, scopes_of(row)
            for column, each in enumerate(self.free):
                if each.key.rpartition(".")[0] in scopes:
                    moved = point + probes * (np.arange(len(point)) == column)
                    slopes[cells, column] = (self._errors(row, moved, topologies[column]) - errors[cells]) / probes[
                        column
                    ]
        return slopes

    def _weighed(self, point: Floats, errors: Floats, used: NDArray[np.bool_]) -> Floats:
        """Squared, these sum to a loss that is gentle on outliers among the rows and quadratic in the priors."""
        scaled = (errors / self.noise)[used]
        softened = np.sign(scaled) * np.sqrt(2 * (np.sqrt(1 + scaled**2) - 1))
        return np.concatenate([softened * self.weight[used], (point - self.prior) / self.spread])

    def solve(
        self, start: Floats | None = None, used: NDArray[np.bool_] | None = None, slopes: Floats | None = None
    ) -> Floats:
        """`used` marks the rows to fit. Given `slopes` stand in for fresh ones, which are slow to find."""
        cells = np.ones(len(self.row_of), bool) if used is None else used[self.row_of]
        point = np.clip(self.prior if start is None else start, self.low + 1e-9, self.high - 1e-9)
        errors = self.errors(point)
        loss = np.square(self._weighed(point, errors, cells)).sum()
        for _ in range(MAX_ITERATIONS):
            move = self._best_move(point, errors, self.slopes(point, errors) if slopes is None else slopes, cells)
            for share in (1, 0.5, 0.2):
                moved = np.clip(point + share * move, self.low, self.high)
                moved_errors = self.errors(moved)
                moved_loss = np.square(self._weighed(moved, moved_errors, cells)).sum()
                if moved_loss < loss:
                    break
            else:
                break
            point, errors, loss, gain = moved, moved_errors, moved_loss, 1 - moved_loss / loss
            if gain < 0.002:
                break
        return point

    def solve_linear(self, point: Floats, errors: Floats, slopes: Floats, used: NDArray[np.bool_]) -> Floats:
        """From the errors and slopes at a nearby `point`, for rows that are too slow to predict again.

        Predictions are taken to be linear in the constants themselves, as a sum of times is.
        """
        shares, cells = slopes * (self.probe / np.expm1(self.probe)), used[self.row_of]

        def weighed(moved: Floats) -> Floats:
            growth = np.maximum(1 + shares @ np.expm1(moved - point), LEAST_GROWTH)
            return self._weighed(moved, errors + np.log(growth), cells)

        return least_squares(weighed, np.clip(point, self.low + 1e-9, self.high - 1e-9), bounds=(self.low, self.high)).x

    def best_start(self) -> Floats:
        """The priors, or the priors with one constant far off.

        A limit that is not the largest has no slope, so a fit from the priors could never find, say, a slow NIC.
        """
        cells, points = np.ones(len(self.row_of), bool), [self.prior]
        points += [self.prior + jump * unit for unit in np.eye(len(self.free)) for jump in -np.log(FAR_OFF)]
        points = [np.clip(point, self.low, self.high) for point in points]
        return min(points, key=lambda point: np.square(self._weighed(point, self.errors(point), cells)).sum())

    def _best_move(self, point: Floats, errors: Floats, slopes: Floats, cells: NDArray[np.bool_]) -> Floats:
        bounds = (
            np.maximum(self.low - point, -LARGEST_MOVE) - 1e-12,
            np.minimum(self.high - point, LARGEST_MOVE) + 1e-12,
        )
        return least_squares(
            lambda move: self._weighed(point + move, errors + slopes @ move, cells), np.zeros(len(point)), bounds=bounds
        ).x
