"""What it takes to predict one kind of measured table."""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from moesim.base.schema import Record
from moesim.hardware.topology import Topology
from moesim.software.frameworks import BARE_KERNELS


class Predictor(NamedTuple):
    """One row, with whatever does not depend on constants worked out once."""

    values: Callable[[Topology], dict[str, float]]
    details: Callable[[Topology], dict[str, Any]] | None = None
    framework: str = BARE_KERNELS.name
    """The scope of the software constants that it uses."""


class TableKind(NamedTuple):
    name: str
    inputs: type[Record]
    """A row without its id and its measured cells: all that a prediction sees. Required fields identify the table."""
    measured: tuple[str, ...]
    predictor: Callable[[Any, Topology, Path], Predictor]
    """From the inputs, the hardware and the table's folder."""
    group: Callable[[Any], Hashable] = lambda row: None
    """Rows that form one fold of cross-validation."""
    section: Callable[[Any], str] = lambda row: ""
    """Rows that are scored together."""
    fitted: Callable[[Any], tuple[str, ...] | None] = lambda row: None
    """The measured columns of a row that calibration uses; None for all."""
    noise: float = 0.02
    """Relative scatter of one measurement, which weighs it against the constants' priors."""
    noisier: Mapping[str, float] = {}
    """The columns that scatter more, and how many times."""
    probe: float = 0.03
    """A step in a constant's logarithm that sees past the jumps which tiles, waves and queues make."""
    labels: tuple[str, ...] = ()
    """Columns that say how to fit or score a row, and that no prediction sees."""


def direct(predict: Callable[[Any, Topology], dict[str, float]]) -> Callable[[Any, Topology, Path], Predictor]:
    """For rows with nothing to work out in advance."""
    return lambda row, topology, folder: Predictor(lambda hardware: predict(row, hardware))
