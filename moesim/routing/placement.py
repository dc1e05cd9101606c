"""Which expert each physical slot holds. Slot s is on rank s // (slots / ep)."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError, suggest_name
from moesim.model.architecture import Model
from moesim.routing.placement_files import Stored, read_placement_file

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


def contiguous(experts: int, ep: int, slots: int = 0) -> Placement:
    """Experts in order. Slots past the last expert start again from the first, as in SGLang."""
    return Placement(np.arange(slots or experts + -experts % ep)[None] % experts)


def count_slots(source: Placement | str, model: Model) -> int:
    """What EP must divide."""
    if source in NAMED_PLACEMENTS or not model.experts:
        return model.experts
    return _checked(source, model).slots.shape[1]


def resolve_placement(source: Placement | str, model: Model, ep: int) -> Placement:
    """From a name, a file's path or a placement in memory, checked against the model and EP."""
    if source == "contiguous":
        return contiguous(model.experts, ep)
    if source == "round-robin":
        return Placement(contiguous(model.experts, ep).slots.reshape(-1, ep).T.reshape(1, -1))
    slots, made_for = _checked(source, model)
    if made_for not in (None, ep):
        raise InputError(
            f"{source} was made for ep = {made_for}, but the plan has ep = {ep}. Set plan.ep to {made_for}, or run "
            "`moesim place` again."
        )
    if slots.shape[1] % ep:
        raise InputError(f"plan.ep = {ep} does not divide the placement's {slots.shape[1]} slots. Change one of them.")
    return Placement(slots[:1] if (slots == slots[0]).all() else slots)


def _checked(source: Placement | str, model: Model) -> Stored:
    layer_ids = model.moe_layer_ids
    if isinstance(source, Placement):
        where, stored = "placement", Stored(source.slots, None)
    elif os.path.exists(source):
        where, stored = source, read_placement_file(Path(source), model)
    else:
        advice = "Check the path." if Path(source).suffix else suggest_name(Path(source).name, NAMED_PLACEMENTS)
        raise InputError(f"placement: there is no file {source}. {advice}")
    if stored.slots.ndim != 2 or len(stored.slots) not in (1, len(layer_ids)):
        raise InputError(
            f"{where} has the shape {stored.slots.shape}. Give one row, or one for each of {len(layer_ids)} MoE layers."
        )
    for layer, row in zip(layer_ids, stored.slots, strict=False):
        if len(unknown := row[(row < 0) | (row >= model.experts)]):
            raise InputError(
                f"{where}: layer {layer} holds expert {unknown[0]}, but {model.name} has experts 0 to "
                f"{model.experts - 1}. Use a placement made for this model."
            )
        if not (replicas := np.bincount(row, minlength=model.experts)).all():
            raise InputError(
                f"{where}: no slot of layer {layer} holds expert {replicas.argmin()}. Give each of the "
                f"{model.experts} experts of {model.name} a slot."
            )
    return stored
