"""Safetensors: TensorRT-LLM's expert statistics, or named arrays."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file

from moesim.base.documents import read_document
from moesim.base.errors import InputError
from moesim.routing.formats.arrays import from_named
from moesim.routing.formats.recording import Hints, Recording, check_files, merge, zero_counts

META_FILE = "meta_info.json"
_ITERATION_AND_LAYER = re.compile(r"(\d+)_(\d+)")


def read_safetensors(paths: Sequence[Path], hints: Hints) -> Recording:
    check_files(paths)
    try:
        ranks = [load_file(path) for path in paths]
    except SafetensorError as error:
        raise InputError(f"it is not whole safetensors ({error}). Copy or record it again.") from None
    if not ranks[0] or not all(_ITERATION_AND_LAYER.fullmatch(key) for key in ranks[0]):
        return merge([from_named(arrays, hints) for arrays in ranks])
    loads: list[tuple[Any, ...]] = [
        (*map(int, key.split("_")), load) for arrays in ranks for key, load in arrays.items()
    ]
    step_of, row_of = ({at: n for n, at in enumerate(sorted({each[axis] for each in loads}))} for axis in (0, 1))
    meta_path = paths[0].with_name(META_FILE)
    meta = read_document(meta_path) if meta_path.is_file() else {}
    counts = zero_counts(len(step_of), len(row_of), int(meta.get("num_experts") or loads[0][2].size))
    for iteration, layer, load in loads:
        if load.shape != counts.shape[2:]:
            raise InputError(
                f"{iteration}_{layer} has {load.size} counts, not {counts.shape[2]}. Keep one run's files."
            )
        counts[step_of[iteration], row_of[layer]] += load
    return Recording(counts, layer_ids=tuple(row_of), top_k=meta.get("num_experts_per_token"))
