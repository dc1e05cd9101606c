"""Placement files of moesim, SGLang and TensorRT-LLM. A file is known by its keys, whatever its name."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import yaml
from numpy.typing import NDArray
from pydantic import Field

from moesim.base.documents import read_document, to_comments
from moesim.base.errors import InputError, suggest_name
from moesim.base.files import check_output, require_file, write_text
from moesim.base.schema import AnyCase, Count, CountOrZero, Record, field_name, parse, tidy_keys
from moesim.model.architecture import MAX_EXPERTS, Model

FORMATS = ("moesim", "sglang", "trtllm")
MAX_PLACEMENT_BYTES = 2**23
MAX_SLOTS = 2 * MAX_EXPERTS

Row = Annotated[list[CountOrZero], Field(max_length=MAX_SLOTS)]


class MoesimFile(Record):
    format: Annotated[Literal["moesim-placement"], AnyCase]
    version: Count
    experts: Count
    ep: Count
    layers: dict[CountOrZero, Row]


class SglangFile(Record):
    physical_to_logical_map: list[Row]


class TrtllmFile(Record):
    num_slots: Count
    initial_global_assignments: dict[CountOrZero, Row]
    layer_updates_per_iter: CountOrZero = 0
    ep_size: Count | None = None


class Stored(NamedTuple):
    slots: NDArray[np.int64]
    """[MoE layers, slots]."""
    ep: int | None
    """What it was made for, where the file tells."""


def read_placement_file(path: Path, model: Model) -> Stored:
    require_file(path, MAX_PLACEMENT_BYTES)
    return _read(path, model, path.stat().st_mtime_ns, path.stat().st_size, path.stat().st_ino)


@lru_cache(maxsize=8)
def _read(path: Path, model: Model, *_stamp: int) -> Stored:
    """Cached, because a search asks once for every plan."""
    if path.suffix.lower() == ".pt":
        raise InputError(f"{path}: a placement is read from JSON or YAML. Save its physical_to_logical_map as JSON.")
    document = read_document(path, MAX_PLACEMENT_BYTES)
    try:
        rows, ep = _rows_by_layer(tidy_keys(document), model)
        return Stored(_moe_rows(rows, model), ep)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _rows_by_layer(document: dict[str, Any], model: Model) -> tuple[dict[int, list[int]], int | None]:
    for outer in ("moe_config", "load_balancer"):  # TensorRT-LLM's options may hold the placement in line
        if isinstance(document.get(outer), Mapping):
            document = tidy_keys(document[outer])
    if "physical_to_logical_map" in document:
        rows = parse(SglangFile, document).physical_to_logical_map
        if len(rows) not in (model.layers, len(model.moe_layer_ids)):
            raise InputError(
                f"{len(rows)} rows, but {model.name} has {model.layers} layers, {len(model.moe_layer_ids)} of them "
                "MoE. Use a placement made for this model."
            )
        return dict(enumerate(rows) if len(rows) == model.layers else zip(model.moe_layer_ids, rows, strict=True)), None
    if "initial_global_assignments" in document:
        trtllm = parse(TrtllmFile, document)
        if odd := {len(row) for row in trtllm.initial_global_assignments.values()} - {trtllm.num_slots}:
            raise InputError(f"num_slots is {trtllm.num_slots}, but a layer lists {min(odd)}. Check that it is whole.")
        return trtllm.initial_global_assignments, trtllm.ep_size
    if "format" in document:
        if str(version := document.get("version", 1)) != "1":
            raise InputError(f"version {str(version)[:20]} is not known; this moesim reads version 1. Upgrade it.")
        own = parse(MoesimFile, document)
        if own.experts != model.experts:
            raise InputError(
                f"made for {own.experts} experts, but {model.name} has {model.experts}. Run `moesim place` again."
            )
        return own.layers, own.ep
    if "logical_count" in document:
        raise InputError("these are loads, not a placement. Give the file as `routing`, and run `moesim place`.")
    raise InputError(
        "not a placement. It needs moesim's `format`, SGLang's `physical_to_logical_map` or TensorRT-LLM's "
        "`initial_global_assignments`."
    )


def _moe_rows(rows: dict[int, list[int]], model: Model) -> NDArray[np.int64]:
    """Rows of dense and MTP layers are passed over."""
    if missing := [layer for layer in model.moe_layer_ids if layer not in rows]:
        raise InputError(
            f"no row for layer {missing[0]}, an MoE layer of {model.name} (layers count from 0). Check that the file "
            "is whole, and made for this model."
        )
    if max(rows) >= model.layers + model.mtp_layers:
        raise InputError(
            f"a row for layer {max(rows)}, but {model.name} has {model.layers} layers. Use a placement made for it."
        )
    if len(sizes := {len(rows[layer]) for layer in model.moe_layer_ids}) > 1:
        raise InputError(f"layers have from {min(sizes)} to {max(sizes)} slots. Give every layer the same number.")
    slots = np.array([rows[layer] for layer in model.moe_layer_ids], np.int64)
    slots.flags.writeable = False
    return slots


def check_placement_output(path: Path, format: str, inputs: Iterable[Path] = ()) -> str:
    """Raise, before long work, on a file that its reader would not open. Returns the format's own spelling."""
    check_output(path, inputs)
    name, suffix = field_name(format).replace("tensorrt_llm", "trtllm"), path.suffix.lower()
    if name not in FORMATS:
        raise InputError(f"format: {format!r} is not known. {suggest_name(format, FORMATS)}")
    if name == "sglang" and path.suffix != ".json":
        raise InputError(f"{path}: SGLang opens a placement by its ending. End the name in .json.")
    if name == "trtllm" and suffix == ".json":
        raise InputError(f"{path}: TensorRT-LLM's placement is YAML. End the name in .yaml.")
    if suffix == ".pt":
        raise InputError(f"{path}: a placement is written as text. End the name in .json or .yaml.")
    return name


def write_placement_file(
    path: Path,
    slots: NDArray[np.int64],
    model: Model,
    ep: int,
    format: str = "moesim",
    inputs: Iterable[Path] = (),
    caveats: Iterable[str] = (),
) -> None:
    """`slots` has a row for each MoE layer, or one for all."""
    format, size = check_placement_output(path, format, inputs), slots.shape[1]
    layer_ids = model.moe_layer_ids
    rows = dict(zip(layer_ids, np.broadcast_to(slots, (len(layer_ids), size)).tolist(), strict=True))
    document: dict[str, Any]
    if format == "sglang":  # it takes no other key, and wants a row for each dense layer too
        in_order = (np.arange(size) % model.experts).tolist()
        document = {"physical_to_logical_map": [rows.get(layer, in_order) for layer in range(model.layers)]}
    elif format == "trtllm":  # it looks up an MTP layer by the number after the last decoder layer
        rows |= {model.layers + extra: list(rows[layer_ids[-1]]) for extra in range(model.mtp_layers)}
        document = {"num_slots": size, "layer_updates_per_iter": 0, "initial_global_assignments": rows}
    else:
        document = {"format": "moesim-placement", "version": 1, "experts": model.experts, "ep": ep, "layers": rows}
    if path.suffix.lower() == ".json":
        text = json.dumps(document).replace("], ", "],\n ") + "\n"
    else:
        text = yaml.dump(document, Dumper=yaml.CSafeDumper, sort_keys=False, default_flow_style=None, width=2**20)
        text = to_comments(f"Caveat: {caveat}" for caveat in caveats) + text
    write_text(path, text)
