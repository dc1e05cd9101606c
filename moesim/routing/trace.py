"""A record of real routing, whatever file it came from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.integer]
Blocks = Callable[[], Iterator[Ids]]
"""Streams [tokens, layers, k] blocks in token order, afresh at each call."""
BLOCK_IDS = 2**21


@dataclass(frozen=True, eq=False)
class Trace:
    """MoE layers only, with logical expert ids."""

    name: str
    counts: NDArray[np.float64]
    """[steps, layers, experts]: routed tokens of each expert, in time order where the source keeps it."""
    layer_ids: tuple[int, ...] | None = None
    """The decoder layer of each row, from 0, where the source tells."""
    top_k: int | None = None
    ids: Ids | None = None
    """[tokens, layers, k] in token order, or None for counts alone. An id outside 0..experts-1 stands for no expert.
    Of a huge trace, evenly spread runs of consecutive tokens; `counts` still covers every token."""
    seq_lens: NDArray[np.int64] | None = None
    notes: tuple[str, ...] = ()
    """What the reader changed or assumed."""
    suspect: tuple[str, ...] = ()
    """What the reader found suspect, and kept."""
    experts_stated: bool = True
    """False if the number of experts is only the highest id plus one."""
    decoder_layers: int | None = None
    """Of the recorded model, dense ones included, where the source tells."""
    dense_layers: tuple[int, ...] = ()
    """The layers for which the source holds a row without routing, as it does for dense ones."""
    whole: tuple[int, Blocks] | None = None
    """The number of tokens and all their ids, where `ids` is a sample."""

    @property
    def layers(self) -> int:
        return self.counts.shape[1]

    @property
    def experts(self) -> int:
        return self.counts.shape[2]

    @property
    def tokens(self) -> int | None:
        if self.ids is not None:
            return self.whole[0] if self.whole else len(self.ids)
        return round(self.counts.sum((0, 2)).max() / self.top_k) if self.top_k else None

    def blocks(self) -> Iterator[Ids]:
        """The ids of every token, even where `ids` is a sample."""
        assert self.ids is not None
        return self.whole[1]() if self.whole else in_blocks(self.ids)


def block_tokens(shape: tuple[int, ...]) -> int:
    return max(BLOCK_IDS // max(shape[1] * shape[2], 1), 1)


def in_blocks(ids: Ids) -> Iterator[Ids]:
    step = block_tokens(ids.shape)
    return (ids[start : start + step] for start in range(0, len(ids), step))
