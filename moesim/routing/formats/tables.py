"""Tables in CSV, Parquet or JSON Lines: a row for each token and layer, for each routed token, or for each count."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.routing.formats.arrays import from_bare
from moesim.routing.formats.columns import (
    ADVICE,
    NUMBERED,
    Columns,
    expert_columns,
    from_arrow,
    known_columns,
    lists_tokens,
)
from moesim.routing.formats.recording import (
    MAX_LOADED_BYTES,
    Hints,
    Recording,
    Stream,
    check_size,
    numbers,
    whole_numbers,
    zero_counts,
)
from moesim.routing.formats.token_rows import gather_tokens
from moesim.routing.trace import Ids, Trace

CELL_BYTES = 4


def from_rows(rows: Iterable[Any], hints: Hints) -> Recording:
    """Records that hold no routing, such as a first line of metadata, are passed over."""
    values: dict[str, list[Any]] = {}
    names: dict[str, str] = {}
    for row in rows:
        if not values:
            names = known_columns(row)
            if "topk_ids" in names and np.isscalar(row[names["topk_ids"]]):
                names["num_experts"] = names.pop("topk_ids")
            if not ({"expert", "topk_ids", "count"} & names.keys() or any(map(NUMBERED.fullmatch, names))):
                continue
        if names.get("topk_ids") in row or "topk_ids" not in names:
            for name, source in names.items():
                value = row[source]
                nested = isinstance(value, list) and value and isinstance(value[0], list)
                values.setdefault(name, []).append(numbers(value, source) if nested else value)
    if (ids := values.get("topk_ids")) and np.ndim(ids[0]) == 3:  # a sequence a line
        return Recording(ids=Stream.of(*ids), seq_lens=np.array([len(each) for each in ids]))
    if ids and np.ndim(ids[0]) == 2 and "layer" in values:  # a layer's tokens a line
        lengths = [len(each) for each in ids]
        return _from_columns({"layer": np.repeat(values["layer"], lengths), "topk_ids": np.concatenate(ids)}, hints)
    return _from_columns(
        {name: np.array(each, object) if name == "sequence" else numbers(each, name) for name, each in values.items()},
        hints,
    )


def read_parquet(path: Path, hints: Hints) -> Recording:
    with pq.ParquetFile(path) as file:
        names, meta = known_columns(file.schema_arrow.names), file.metadata
        groups = [meta.row_group(at) for at in range(meta.num_row_groups)]
        chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
        used = [chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in names.values()]
        check_size(
            "unpacked, it", sum(max(chunk.num_values * CELL_BYTES, chunk.total_uncompressed_size) for chunk in used)
        )
    table = pq.read_table(path, columns=list(names.values()), read_dictionary=[names.get("sequence", "")])
    return _from_columns(
        {name: from_arrow(table[source].combine_chunks(), source) for name, source in names.items()}, hints
    )


def from_batches(batches: Iterable[Columns], hints: Hints) -> Recording:
    """Consecutive parts of one table, whose cells are numbers or flat lists."""
    filled = filter(_size, batches)
    first = next(filled, {})
    if lists_tokens(first):
        return _from_tokens(chain([first], filled))
    parts = [first, *filled]
    return _from_columns({name: np.concatenate([part[name] for part in parts]) for name in first}, hints)


def _size(columns: Columns) -> int:
    return len(next(iter(columns.values()), ()))


def _from_columns(columns: Columns, hints: Hints) -> Recording:
    if not (size := _size(columns)):
        raise InputError(f"it has no rows of routing. {ADVICE}")
    if lists_tokens(columns):
        ids = _ids(columns)
        if ids.ndim == 4:  # sequences of one length
            return Recording(ids=Stream.of(*ids), experts=_experts(columns), seq_lens=np.full(size, ids.shape[1]))
        return Recording(ids=Stream.of(ids), experts=_experts(columns)) if ids.ndim == 3 else _from_tokens([columns])
    wide = expert_columns(columns)
    if wide is not None and "layer" not in columns:
        return from_bare(wide, hints)
    layer_ids, row = np.unique(whole_numbers(columns.get("layer", np.zeros(size)), "layer"), return_inverse=True)
    stated = tuple(layer_ids.tolist()) if "layer" in columns else None
    step = np.unique(numbers(columns.get("step", np.zeros(size)), "step"), return_inverse=True)[1]
    if "count" in columns and columns["count"].ndim == 2:
        wide = columns["count"]
    elif "count" in columns and "expert" in columns:
        return Recording(_long_counts(columns, step, row, _experts(columns) or hints.experts), layer_ids=stated)
    if wide is None or _repeats(columns, ("step", "rank", "layer")):
        return _from_tokens([columns])
    counts = zero_counts(step.max() + 1, len(layer_ids), wide.shape[1])
    np.add.at(counts, (step, row), numbers(wide, "the counts"))
    return Recording(counts, layer_ids=stated)


def _from_tokens(batches: Iterable[Columns]) -> Recording:
    experts = []

    def with_ids(columns: Columns) -> tuple[Columns, Ids]:
        experts.append(_experts(columns) or 0)
        return columns, _ids(columns)

    recording = gather_tokens(map(with_ids, batches))
    return replace(recording, experts=max(experts) or None)


def _experts(columns: Columns) -> int | None:
    return int(whole_numbers(columns["num_experts"], "num_experts").max()) if "num_experts" in columns else None


def _ids(columns: Columns) -> Ids:
    spellings = (columns.get("topk_ids"), expert_columns(columns), columns.get("expert"))
    ids = next((each for each in spellings if each is not None), None)
    if ids is None or (ids.ndim == 1 and "token" not in columns):
        raise InputError(f"its columns ({', '.join(columns)}) do not describe routing. {ADVICE}")
    return whole_numbers(ids, "the expert ids")


def _long_counts(columns: Columns, step: NDArray[Any], row: NDArray[Any], experts: int | None) -> NDArray[np.float64]:
    expert = whole_numbers(columns["expert"], "expert")
    if expert.min() < 0 or expert.max() >= (experts or np.inf):
        raise InputError(f"its experts run from {expert.min()} to {expert.max()}. Number them from 0.")
    if _repeats(columns, ("step", "rank", "sequence", "layer", "expert")):
        raise InputError("an expert of one layer is counted twice. Keep one row, or add a step column.")
    counts = zero_counts(step.max() + 1, row.max() + 1, experts or int(expert.max()) + 1)
    np.add.at(counts, (step, row, expert), numbers(columns["count"], "the counts"))
    ends_early = np.ravel_multi_index((step, row, expert), counts.shape).max() + 1 == len(row) < counts.size
    if ends_early and counts[-1, -1].sum() < counts[-1, 0].sum():
        raise InputError(f"it stops after {len(row):,} of {counts.size:,} counts. Check that the file is whole.")
    return counts


def _repeats(columns: Columns, names: tuple[str, ...]) -> bool:
    """Whether two rows agree in all of those columns that the table has."""
    keys = pd.DataFrame({name: columns[name] for name in names if name in columns})
    return _size(columns) > 1 if keys.empty else bool(keys.duplicated().any())


def _tables(trace: Trace) -> Iterator[Any]:
    """Layers without routing keep their rows: only a model can tell whether they are dense, or were not recorded."""
    layer_ids = np.array([*(trace.layer_ids or range(trace.layers)), *trace.dense_layers])
    empty_rows = ((0, 0), (0, len(trace.dense_layers)), (0, 0))
    if trace.ids is None:
        counts = np.pad(trace.counts, empty_rows)
        step, row, expert = np.indices(counts.shape).reshape(3, -1)
        yield pa.table({"step": step, "layer": layer_ids[row], "expert": expert, "count": counts.ravel()})
        return
    first = 0
    for block in trace.blocks():
        ids = np.pad(np.where(block < trace.experts, block.astype(np.int16), -1), empty_rows, constant_values=-1)
        token, row = np.indices(ids.shape[:2]).reshape(2, -1)
        columns = {"token": token + first, "layer": layer_ids[row]}
        if trace.seq_lens is not None:
            columns = {"sequence": np.searchsorted(np.cumsum(trace.seq_lens), token + first, side="right"), **columns}
        columns |= {f"expert_{at}": each for at, each in enumerate(ids.reshape(len(token), block.shape[2]).T)}
        if trace.experts_stated and not trace.counts[..., -1].any():  # the ids alone would suggest fewer
            columns["num_experts"] = np.full(len(token), trace.experts)
        yield pa.table(columns)
        first += len(block)


def write_table(trace: Trace, path: Path, writer: Any, limit_bytes: int) -> None:
    per_layer = trace.counts[:, 0].size * 4 if trace.ids is None else (trace.tokens or 0) * (trace.ids.shape[2] + 3)
    cells = per_layer * (trace.layers + len(trace.dense_layers))
    if cells * CELL_BYTES > limit_bytes:
        raise InputError(f"{trace.name} would make a table of {cells:,} cells, too large to read back. Write .npz.")
    tables = _tables(trace)
    first = next(tables)
    with writer(str(path), first.schema) as file:
        for table in chain([first], tables):
            file.write_table(table)


def write_parquet(trace: Trace, path: Path) -> None:
    write_table(trace, path, pq.ParquetWriter, MAX_LOADED_BYTES)
