"""Gathers a table's rows, which come in batches and in any order, into [tokens, layers, k] ids.

A table may have a row for each of 100 million ids, so all of it is never held as plain columns: rows wait by layer,
packed, and one layer is sorted at a time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.model.architecture import MAX_LAYERS
from moesim.routing.formats.columns import Columns
from moesim.routing.formats.recording import Recording, Stream, whole_numbers
from moesim.routing.trace import Ids, block_tokens

KEY_COLUMNS = ("step", "rank", "sequence", "token")
_ADVICE = "Some rows are missing or repeated: check that the file is whole, and write -1 where a token was dropped."

Keys = NDArray[np.int64]
"""[key columns, rows]: what tells a token from the others."""


class _Rows(NamedTuple):
    """Of one layer in one batch."""

    packed_keys: bytes
    key_columns: int
    ids: Ids

    @classmethod
    def of(cls, keys: Keys, ids: Ids) -> "_Rows":
        # Keys go up in regular steps, so their differences pack to nearly nothing.
        return cls(pa.compress(np.diff(keys, prepend=0).tobytes(), "lz4", asbytes=True), len(keys), ids)

    def keys(self) -> Keys:
        steps = pa.decompress(self.packed_keys, 8 * self.key_columns * len(self.ids), "lz4")
        return np.frombuffer(steps, np.int64).reshape(self.key_columns, -1).cumsum(1)


def gather_tokens(batches: Iterable[tuple[Columns, Ids]]) -> Recording:
    """Each batch comes with its ids: [rows, k], or [rows] where each id has a row of its own."""
    waiting: dict[int, list[_Rows]] = defaultdict(list)
    texts: dict[Any, int] = {}
    dtype = np.dtype(np.uint8)
    for columns, ids in batches:
        keys = np.array([_numbered(columns[name], texts) for name in KEY_COLUMNS if name in columns], np.int64)
        keys = keys if len(keys) else np.zeros((1, len(ids)), np.int64)
        layers = _narrowed(whole_numbers(columns.get("layer", np.zeros(len(ids))), "layer"))
        narrow, order = _narrowed(ids), np.argsort(layers, kind="stable")
        dtype = np.result_type(dtype, narrow, np.int8 if ids.dtype.kind == "i" else np.uint8)
        for rows in np.split(order, _starts(layers[order][None])[1:]):
            waiting[int(layers[rows[0]])].append(_Rows.of(keys.take(rows, axis=1), narrow[rows]))
            if len(waiting) > MAX_LAYERS:
                raise InputError(f"it is over the limit of {MAX_LAYERS:,} layers. Check the column layer.")

    layer_ids = sorted(waiting)
    tokens, first = _in_token_order(waiting.pop(layer_ids[0]), layer_ids[0])
    by_layer = [first]
    for layer in layer_ids[1:]:
        keys, ids = _in_token_order(waiting.pop(layer), layer)
        if ids.shape != first.shape or not np.array_equal(keys, tokens):
            raise InputError(
                f"layer {layer_ids[0]} holds {len(first):,} tokens of {first.shape[1]} experts, and layer {layer} "
                f"others: {len(ids):,} of {ids.shape[1]}. {_ADVICE}"
            )
        by_layer.append(ids)
    shape = (len(first), len(by_layer), first.shape[1])

    def blocks() -> Iterator[Ids]:
        step = block_tokens(shape)
        for start in range(0, len(first), step):
            yield np.stack([ids[start : start + step] for ids in by_layer], axis=1, dtype=dtype)

    sequences = tokens[:-1] if "token" in columns else tokens
    return Recording(
        ids=Stream(shape, blocks),
        layer_ids=tuple(layer_ids) if "layer" in columns else None,
        seq_lens=np.diff(_starts(sequences), append=len(first)) if "sequence" in columns else None,
    )


def _numbered(values: Any, texts: dict[Any, int]) -> Ids:
    """Numbers as they are, and texts in the order of their first appearance."""
    if isinstance(values, pa.DictionaryArray):
        codes, distinct = values.indices.to_numpy(), values.dictionary.to_pylist()
    elif values.dtype.kind in "iuf":
        return whole_numbers(values, "the numbers of tokens, sequences, ranks and steps")
    else:
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
    return np.array([texts.setdefault(text, len(texts)) for text in distinct])[codes]


def _narrowed(values: Ids) -> Ids:
    least, most = int(values.min()), int(values.max())
    return values.astype(np.min_scalar_type(most if least >= 0 else min(least, -most - 1)))


def _starts(keys: NDArray[Any]) -> NDArray[np.intp]:
    """Where each run of equal keys begins."""
    return np.flatnonzero(np.append(True, (keys[:, 1:] != keys[:, :-1]).any(0)))


def _even_runs(keys: Keys) -> int | None:
    """The length of the runs of equal keys, if it is the same for all."""
    lengths = np.diff(_starts(keys), append=keys.shape[1])
    return int(lengths[0]) if lengths.min() == lengths.max() else None


def _in_token_order(parts: list[_Rows], layer: int) -> tuple[Keys, Ids]:
    """One layer's tokens, and their [tokens, k] ids."""
    if len({part.ids.shape[1:] for part in parts}) > 1:
        raise InputError(f"the lists of layer {layer} differ in length. Pad them with -1.")
    keys, ids = np.concatenate([part.keys() for part in parts], axis=1), np.concatenate([part.ids for part in parts])
    if ids.ndim == 1:
        if (top_k := _even_runs(keys)) in (None, 1):  # a token's rows do not stand together
            order = np.lexsort(keys[::-1])
            keys, ids = keys[:, order], ids[order]
            top_k = _even_runs(keys)
        if top_k is None:
            raise InputError(f"the tokens of layer {layer} have different numbers of experts. {_ADVICE}")
        keys, ids = keys[:, ::top_k], ids.reshape(-1, top_k)
    order = np.lexsort(keys[::-1])
    if _even_runs(keys[:, order]) != 1:  # positions that restart do not tell tokens apart, so the order of rows does
        return keys, ids
    return keys[:, order], ids[order]
