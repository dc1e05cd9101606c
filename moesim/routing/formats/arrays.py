"""Named or bare arrays, from any container: which are ids, which are counts, and what describes them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.base.schema import field_name
from moesim.model.architecture import MAX_EXPERTS, MAX_LAYERS
from moesim.routing.formats.recording import Hints, Recording, Stream, check_size, numbers, whole_numbers

VERSION_KEY, VERSION = "moesim_trace_version", 1
ID_KEYS = (
    *("topk_ids", "routed_experts", "expert_ids", "top_indices", "topk_indices", "topk_idx", "selected_experts"),
    *("ids", "experts"),
)
COUNT_KEYS = ("logical_count", "counts", "tokens_per_expert", "expert_counts", "expert_load", "loads", "load", "weight")
EXPERTS_KEYS = ("num_experts", "n_experts", "n_routed_experts")
WIDEST_TOP_K = 32


def from_named(arrays: Mapping[Any, Any], hints: Hints) -> Recording:
    """A value of `arrays` is loaded only if it is used, and may be a `Stream`."""
    keys = {field_name(key): key for key in arrays}

    def stated(*names: str) -> list[int] | None:
        name = next((name for name in names if name in keys and arrays[keys[name]] is not None), None)
        return None if name is None else whole_numbers(_loaded(arrays[keys[name]]), name).ravel().tolist()

    def size(*names: str) -> int | None:
        value = stated(*names)
        if value is not None and (len(value) != 1 or not 1 <= value[0] <= MAX_EXPERTS):
            raise InputError(f"{names[0]} must be one number from 1 to {MAX_EXPERTS:,}. Correct it.")
        return value[0] if value else None

    if (version := size(VERSION_KEY) or VERSION) > VERSION:
        raise InputError(f"it has format version {version}, and this moesim reads up to {VERSION}. Upgrade moesim.")
    counts_experts = "experts" in keys and np.isscalar(arrays[keys["experts"]])
    ids_key = next((key for key in ID_KEYS[: -1 if counts_experts else None] if key in keys), None)
    if ids_key:
        recording = from_ids(arrays[keys[ids_key]], hints)
    elif counts_key := next((key for key in COUNT_KEYS if key in keys), None):
        recording = from_counts(arrays[keys[counts_key]])
    elif len(keys) == 1 and not {"physical_to_logical_map", "router_logits"} & keys.keys():
        recording = from_bare(next(iter(arrays.values())), hints)
    else:
        raise InputError(
            f"it holds {', '.join(list(keys)[:6])[:200] or 'nothing'}, and no routing. Name the array topk_ids, as "
            "[tokens, layers, k], or logical_count, as [layers, experts]."
        )
    layer_ids, seq_lens = stated("layer_ids"), stated("seq_lens")
    physical = "physical_to_logical_map" in keys and "logical_count" not in keys
    return replace(
        recording,
        is_own=VERSION_KEY in keys,
        layer_ids=None if layer_ids is None else tuple(layer_ids),
        experts=size(*EXPERTS_KEYS, "experts") if counts_experts else size(*EXPERTS_KEYS),
        top_k=size("top_k", "topk", "num_experts_per_tok"),
        seq_lens=None if seq_lens is None else np.array(seq_lens, np.int64),
        decoder_layers=size("decoder_layers"),
        dense_layers=tuple(stated("dense_layers") or ()),
        slots=whole_numbers(arrays[keys["physical_to_logical_map"]], "the slot map") if physical else None,
    )


def _loaded(array: Any) -> Any:
    if not isinstance(array, Stream):
        return array
    check_size("an array that cannot be read in parts", int(np.prod(array.shape, dtype=float)) * 4)
    return array.load()


def _shaped(array: Any, what: str, axes: str, lift: Callable[[NDArray[Any]], NDArray[Any]]) -> NDArray[Any]:
    values = numbers(_loaded(array), what)
    if values.ndim not in (2, 3) or not values.size:
        raise InputError(f"{what} have shape {values.shape}. They must be {axes}, and not empty.")
    return values if values.ndim == 3 else lift(values)


def from_counts(array: Any) -> Recording:
    return Recording(_shaped(array, "the counts", "[layers, experts] or [steps, layers, experts]", lambda a: a[None]))


def from_ids(array: Any, hints: Hints) -> Recording:
    if not isinstance(array, Stream):
        array = Stream.of(_shaped(array, "the expert ids", "[tokens, layers, k]", lambda a: a[:, None]))
    first, second, _ = array.shape
    depths = (hints.model.layers, len(hints.model.moe_layer_ids)) if hints.model else ()
    if first <= MAX_LAYERS < second or (first in depths and second > max(depths) + 8):
        return Recording(
            ids=Stream.of(_loaded(array).swapaxes(0, 1)), notes=("Its axes were read as [layers, tokens, k].",)
        )
    return Recording(ids=array)


def from_bare(array: Any, hints: Hints) -> Recording:
    """An array without a telling name."""
    if not isinstance(array, Stream):
        array = numbers(array, "the array")
    if len(array.shape) not in (2, 3) or not all(array.shape):
        raise InputError(
            f"its array has shape {array.shape}. Save [tokens, layers, k] expert ids or [layers, experts] counts."
        )
    if _holds_ids(next(array.blocks()) if isinstance(array, Stream) else array, hints):
        return from_ids(array, hints)
    return from_counts(array)


def _holds_ids(head: NDArray[Any], hints: Hints) -> bool:
    width = head.shape[-1]
    if hints.model and width in (hints.model.top_k, hints.model.experts):
        return width != hints.model.experts
    if width > WIDEST_TOP_K or width == hints.experts or (head.ndim == 2 and len(head) <= MAX_LAYERS):
        return False
    if head.min() < 0:
        return True
    rows = head.reshape(-1, width)[:4096]
    rows = np.sort(rows[rows.any(1)])
    if not len(rows) or rows.max() >= MAX_EXPERTS or (rows != rows.round()).any():
        return not len(rows)
    # A token never chooses an expert twice, and the layers of one step all count the same tokens.
    repeats = (np.diff(rows) == 0).any(1).mean() > 0.5
    step = rows[: head.shape[1]]
    return not (repeats or (width > 2 and len(np.unique(step, axis=0)) > 2 and np.ptp(step.sum(1)) == 0))
