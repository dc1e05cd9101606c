"""The placement under which an engine counted physical slots."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from moesim.base.errors import InputError
from moesim.model.architecture import Model
from moesim.routing.formats.recording import Recording
from moesim.routing.placement_files import read_placement_file


def with_slot_map(recording: Recording, path: Path, model: Model | None) -> Recording:
    if model is None:
        raise InputError("a slot map is read against a model. Give --model too.")
    slots, moe = read_placement_file(path, model).slots, model.moe_layer_ids
    layer_ids = recording.layer_ids or (moe if recording.rows == len(moe) else range(recording.rows))
    in_order = np.arange(slots.shape[1]) % model.experts
    rows = [slots[moe.index(layer)] if layer in moe else in_order for layer in layer_ids]
    return replace(recording, slots=np.array(rows))
