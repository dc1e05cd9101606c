"""Which GPU holds which part of the model: Megatron's rank order, innermost dimension first."""

from collections.abc import Mapping
from math import lcm, prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

USUAL_ORDER = "tp-cp-ep-dp-pp"


class RankGrid(NamedTuple):
    """Attention and experts divide the GPUs of one pipeline rank in two ways. Strides count among those GPUs."""

    gpus: int
    tp: int
    cp: int
    etp: int
    ep: int
    pp: int
    cp_stride: int
    ep_stride: int
    pp_stride: int
    """Among all GPUs."""

    @property
    def group_size(self) -> int:
        """Of a rank group: ranks that wait for one another in every layer."""
        spans = [size * stride for size, stride in ((self.cp, self.cp_stride), (self.ep, self.ep_stride)) if size > 1]
        return lcm(self.tp, self.etp, *spans)

    @property
    def group_span(self) -> int:
        """The consecutive GPUs over which a rank group is spread."""
        return self.group_size * (self.pp if self.group_size > self.pp_stride else 1)

    def pipeline_ranks(self) -> NDArray[np.int64]:
        """[pipeline rank, its GPUs]."""
        return np.arange(self.gpus).reshape(-1, self.pp, self.pp_stride).swapaxes(0, 1).reshape(self.pp, -1)


def stride_of(dimension: str, order: str, sizes: Mapping[str, int]) -> int:
    """The product of the sizes inside `dimension`."""
    names = order.split("-")
    return prod(sizes.get(name, 1) for name in names[: names.index(dimension)])
