"""A record of real routing, whatever file it came from."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Trace:
    """MoE layers only, with logical expert ids."""

    name: str
    counts: NDArray[np.float64]
    """[steps, layers, experts]: picks of each expert, in time order where the source keeps it."""
    layer_ids: tuple[int, ...] | None = None
    """The decoder layer of each row, from 0, where the source tells."""
    top_k: int | None = None
    ids: NDArray[np.integer] | None = None
    """[tokens, layers, k] in token order, or None for counts alone. May be a memory map, so slice before converting.
    An id outside 0..experts-1 is no pick."""
    seq_lens: NDArray[np.int64] | None = None
    notes: tuple[str, ...] = ()
    """What the reader changed or found suspect."""

    @property
    def layers(self) -> int:
        return self.counts.shape[1]

    @property
    def experts(self) -> int:
        return self.counts.shape[2]
