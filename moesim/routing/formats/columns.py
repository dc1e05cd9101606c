"""The columns that a table of routing may have, and their values as arrays."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.base.schema import field_name
from moesim.routing.formats.arrays import COUNT_KEYS, EXPERTS_KEYS, ID_KEYS

_NAMES = {
    "layer": ("layer_id", "layer_idx", "layer_index"),
    "token": ("token_idx", "token_index", "position", "pos", "token_id"),
    "sequence": ("seq", "seq_id", "sequence_id", "request", "request_id", "req_id"),
    "step": ("iter", "iteration", "batch", "batch_id"),
    "expert": ("expert_id", "expert_idx", "expert_index"),
    "count": ("tokens", "picks", "num_tokens", "token_count", *(key for key in COUNT_KEYS if key != "weight")),
    "topk_ids": ID_KEYS,
    "num_experts": EXPERTS_KEYS,
}
_CANONICAL = {alias: name for name, aliases in _NAMES.items() for alias in aliases}
NUMBERED = re.compile(r"(?:e|k|top|topk|pick|expert|expert_id)?_?(\d+)")
ADVICE = "Use the columns token, layer, expert_0, expert_1, ...; or layer, expert, count."

Columns = dict[str, Any]
"""NumPy arrays of one length, by our names. A column of text may be an Arrow dictionary."""


def known_columns(names: Iterable[str]) -> dict[str, str]:
    """The columns that matter, from our name to the file's. The first of two synonyms is taken."""
    ours = [(_CANONICAL.get(field_name(name), field_name(name)), name) for name in names]
    wanted = [pair for pair in ours if pair[0] in (*_NAMES, "rank") or NUMBERED.fullmatch(pair[0])]
    return dict(sorted(wanted, key=lambda pair: pair[1] == "token_id", reverse=True))


def lists_tokens(names: Collection[str]) -> bool:
    """Whether these columns hold single tokens' experts, whatever their values."""
    return "token" in names or "topk_ids" in names


def expert_columns(columns: Columns) -> NDArray[Any] | None:
    """`expert_0, expert_1, ...` side by side."""
    numbered = sorted((int(match[1]), name) for name in columns if (match := NUMBERED.fullmatch(name)))
    if numbered and numbered[-1][0] - numbered[0][0] + 1 != len(numbered):
        raise InputError(
            f"the columns from {numbered[0][1]} to {numbered[-1][1]} have a gap or a repeat. Correct them."
        )
    return np.stack([columns[name] for _, name in numbered], axis=1) if numbered else None


def from_arrow(column: Any, name: str) -> NDArray[Any]:
    if column.null_count:
        raise InputError(f"the column {name} has empty cells. Fill them, or drop their rows.")
    if pa.types.is_dictionary(column.type):
        column = column.indices if pa.types.is_string(column.type.value_type) else column.dictionary_decode()
    if not pa.types.is_nested(column.type):
        return column.to_numpy(zero_copy_only=False)
    if len(pc.unique(pc.list_value_length(column))) > 1:
        raise InputError(f"the lists in {name} differ in length. Save a row for each token, padded with -1.")
    inner = from_arrow(column.flatten(), name)
    return inner.reshape(len(column), -1, *inner.shape[1:])
