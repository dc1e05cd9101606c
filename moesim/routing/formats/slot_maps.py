"""The placement under which an engine counted physical slots."""

from dataclasses import replace
from pathlib import Path

from moesim.errors import InputError
from moesim.files import read_document
from moesim.routing.formats.recording import Recording, whole_numbers

MAX_MAP_BYTES = 2**24


def with_slot_map(recording: Recording, path: Path) -> Recording:
    """`path` is TensorRT-LLM's load balancer YAML or SGLang's expert location JSON."""
    document = read_document(path, MAX_MAP_BYTES)
    rows = document.get("physical_to_logical_map") or document.get("initial_global_assignments")
    if not rows:
        raise InputError(f"{path} holds no physical_to_logical_map or initial_global_assignments. Check the file.")
    if document.get("layer_updates_per_iter"):
        raise InputError(f"{path} moves experts during the run, so slots cannot be translated. Record with it off.")
    if isinstance(rows, dict):
        by_layer = {int(layer): slots for layer, slots in rows.items()}
        if missing := set(recording.layer_ids or ()) - by_layer.keys():
            raise InputError(f"{path} has no layer {min(missing)}. Give the map of this run.")
        rows = [by_layer[layer] for layer in recording.layer_ids or sorted(by_layer)]
    elif recording.layer_ids and len(rows) > max(recording.layer_ids):
        rows = [rows[layer] for layer in recording.layer_ids]
    return replace(recording, slots=whole_numbers(rows, "the slot map"))
