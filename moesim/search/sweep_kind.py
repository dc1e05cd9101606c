"""What a sweep needs to know of one kind of scenario."""

from collections.abc import Callable
from typing import Any, NamedTuple

from moesim.base.schema import Record
from moesim.search.sweep_file import Row


class SweepKind(NamedTuple):
    file: type[Record]
    """Whose fields may be varied."""
    figures: tuple[str, ...]
    example: str
    """Of an argument of `--vary`."""
    settings: list[Any]
    """What decides its rows, besides the model, the cluster and the routing. Rows of other settings are not resumed."""
    row_of: Callable[[Any], Row]
    """From a point's scenario. It travels to other processes."""
