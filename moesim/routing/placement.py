"""Which expert each physical slot holds. Slot s is on rank s // (slots / ep)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moesim.errors import InputError, suggest_name
from moesim.model.architecture import Model

NAMED_PLACEMENTS = ("contiguous", "round-robin")


@dataclass(frozen=True, eq=False)
class Placement:
    slots: NDArray[np.int64]
    """[MoE layers, slots] of logical expert ids, or one row that serves every layer. Replicas share tokens evenly."""

    @property
    def slot_count(self) -> int:
        return self.slots.shape[1]

    @property
    def varies_by_layer(self) -> bool:
        return len(self.slots) > 1

    def of_layer(self, moe_layer: int) -> NDArray[np.int64]:
        return self.slots[min(moe_layer, len(self.slots) - 1)]


def resolve_placement(source: Placement | str, model: Model, ep: int) -> Placement:
    if isinstance(source, Placement):
        return source
    experts = np.arange(model.experts)
    if source == "contiguous":
        return Placement(experts[None])
    if source == "round-robin":
        return Placement(experts.reshape(-1, ep).T.reshape(1, -1))
    raise InputError(f"placement: {source!r} is not known. {suggest_name(source, NAMED_PLACEMENTS)}")
