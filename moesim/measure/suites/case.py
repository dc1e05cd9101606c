"""One row to measure, and the routing that suites share."""

import json
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from moesim.measure.bench import Bench, Run
from moesim.routing.demand import share_out

Shape = TypeVar("Shape")


class Case(NamedTuple):
    table: str
    cells: dict[str, Any]
    """All that a prediction sees."""
    run: Callable[[Bench], Mapping[str, Any]]
    """Allocates and times, and returns the measured cells."""
    files: Mapping[str, str] = {}
    """Those that the cells name."""
    step: Callable[[Bench], Run] | None = None
    """For a training step: allocates, and returns the step to profile."""

    @property
    def id(self) -> str:
        """From the shape alone, so that a later run knows which rows it has."""
        return f"{self.table}-{sha256(json.dumps(self.cells).encode()).hexdigest()[:8]}"


def chosen(bench: Bench, always: Sequence[Shape], unless_quick: Sequence[Shape]) -> list[Shape]:
    return [*always, *(() if bench.quick else unless_quick)]


def spaced(numbers: NDArray[np.integer]) -> str:
    return " ".join(map(str, numbers))


def picks_per_expert(tokens: int, top_k: int, experts: int, skew: float) -> NDArray[np.int64]:
    """Load falls as an expert's place to the power `skew`, so the first ranks are the busiest."""
    shares = share_out(np.arange(1.0, experts + 1) ** -skew, top_k)  # type: ignore[arg-type]
    return np.diff(np.round(shares.cumsum() * tokens), prepend=0).astype(np.int64)


def ids_with(counts: NDArray[np.int64], top_k: int) -> NDArray[np.int64]:
    """[tokens, k] assignments with exactly these counts. No token chooses an expert twice."""
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts).reshape(top_k, -1).T)
