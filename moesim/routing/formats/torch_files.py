"""PyTorch files: SGLang's recorder dumps, and plain tensors such as EPLB's loads."""

import pickle
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moesim.base.errors import InputError
from moesim.routing.formats.arrays import from_bare, from_named
from moesim.routing.formats.numpy_files import checked_members
from moesim.routing.formats.recording import Hints, Recording, Stream, check_files, merge, whole_numbers, zero_counts

MAX_TORCH_BYTES = 2**33
_UNSAFE = "it is a pickle that holds more than tensors and numbers, and could run code. Save plain tensors or arrays."


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if hasattr(value, "is_floating_point"):
        if value.numel() * value.element_size() > value.untyped_storage().nbytes():
            raise InputError("it holds an expanded view of a smaller tensor. Save it after .contiguous().")
        return (value.double() if value.is_floating_point() else value).detach().numpy()
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return [_plain(each) for each in value]
    return value


def _load(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path.name} is cut short, or is a bare pickle, which could run code. Use torch.save.")
    checked_members(path, MAX_TORCH_BYTES)
    try:
        import torch
    except ImportError:
        raise InputError("a .pt file needs PyTorch. Install it with: pip install torch") from None
    try:
        return _plain(torch.load(path, map_location="cpu", weights_only=True))
    except pickle.UnpicklingError:
        raise InputError(_UNSAFE) from None


def read_torch(paths: Sequence[Path], hints: Hints) -> Recording:
    check_files(paths, MAX_TORCH_BYTES)
    dumps = [_load(path) for path in paths]
    if all(isinstance(dump, dict) and "records" in dump for dump in dumps):
        return _from_passes(dumps)
    parts = [from_named(dump, hints) if isinstance(dump, dict) else from_bare(dump, hints) for dump in dumps]
    return parts[0] if len(parts) == 1 else merge(parts)


def _from_passes(dumps: list[dict[str, Any]]) -> Recording:
    """SGLang's per_pass and per_token modes, one dump for each rank."""
    slots = whole_numbers(dumps[0]["last_physical_to_logical_map"], "the slot map")
    if any(not np.array_equal(dump["last_physical_to_logical_map"], slots) for dump in dumps):
        raise InputError("its ranks hold different slot maps, so they are not one dump. Keep one dump in a folder.")
    passes = defaultdict(list)
    for record in (record for dump in dumps for record in dump["records"]):
        passes[record["forward_pass_id"]].append(record)
    if not passes:
        raise InputError("it holds no forward pass. Send requests between the start and the end of the recording.")
    ordered = [passes[number] for number in sorted(passes)]
    notes: tuple[str, ...] = ()
    if (slots != np.arange(slots.shape[1]) % (slots.max() + 1)).any():
        notes = ("SGLang keeps only its last slot map, so passes from before a rebalance would be mistranslated.",)
    if "topk_ids_of_layer" not in ordered[0][0]:
        counts = zero_counts(len(ordered), *slots.shape)
        for step, records in enumerate(ordered):
            counts[step] = sum(record["global_physical_count"] for record in records)
        return Recording(counts, slots=slots, notes=notes)
    # Tensor-parallel ranks route the same tokens.
    distinct = [{record["topk_ids_of_layer"].tobytes(): record for record in records}.values() for records in ordered]
    if repeats := sum(map(len, ordered)) - sum(map(len, distinct)):
        notes += (f"{repeats:,} records that repeat another rank's tokens were left out.",)
    parts = [record["topk_ids_of_layer"].swapaxes(0, 1) for records in distinct for record in records]
    return Recording(ids=Stream.of(*parts), slots=slots, notes=notes)
