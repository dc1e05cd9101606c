"""Tables in CSV, Parquet or JSON Lines: a row for each token and layer, for each pick, or for each expert's count."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.base.files import read_text
from moesim.base.schema import field_name
from moesim.base.spreadsheets import is_comment, read_table
from moesim.routing.formats.arrays import COUNT_KEYS, EXPERTS_KEYS, ID_KEYS, from_bare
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
from moesim.routing.trace import Trace

MAX_CSV_BYTES = 2**26
CELL_BYTES = 4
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
_NUMBERED = re.compile(r"(?:e|k|top|topk|pick|expert|expert_id)?_?(\d+)")
_ADVICE = "Use the columns token, layer, expert_0, expert_1, ...; or layer, expert, count."

Columns = dict[str, NDArray[Any]]


def _named(names: Iterable[str]) -> dict[str, str]:
    """The columns that matter, from our name to the file's. The first of two synonyms is taken."""
    ours = [(_CANONICAL.get(field_name(name), field_name(name)), name) for name in names]
    wanted = [pair for pair in ours if pair[0] in (*_NAMES, "rank") or _NUMBERED.fullmatch(pair[0])]
    return dict(sorted(wanted, key=lambda pair: pair[1] == "token_id", reverse=True))


def _is_header(cells: list[str]) -> bool:
    names = _named(cells).keys()
    numbered = [name for name in names if _NUMBERED.fullmatch(name)]
    # pandas writes a matrix under an empty cell and its column numbers.
    if len(cells) > 2 and cells == ["", *map(str, range(len(cells) - 1))]:
        return True
    worded = "layer" in names or not all(name.isdigit() for name in numbered)
    return len(names) > 1 and worded and bool(numbered or {"expert", "topk_ids"} & names)


def read_csv(path: Path, hints: Hints) -> Recording:
    table = read_table(path, _is_header, MAX_CSV_BYTES)
    if table is None:
        return from_bare(_matrix(path), hints)
    columns: Columns = {}
    for name, source in _named(table.columns).items():
        cells = [row.get(source, "") for row in table.rows]
        if name == "sequence":
            columns[name] = np.array(cells, object)
        elif name == "topk_ids":
            picks = [re.split(r"[\s,;|]+", cell.strip("[]() ")) for cell in cells]
            columns[name] = numbers(
                [_parsed(row, [n] * len(row), source) for row, n in zip(picks, table.lines, strict=True)], source
            )
        else:
            columns[name] = _parsed(cells, table.lines, source)
    return _from_columns(columns, hints)


def _parsed(cells: list[str], lines: list[int], column: str) -> NDArray[np.float64]:
    values = np.empty(len(cells))
    for at, cell in enumerate(cells):
        try:
            # 1.234 may be a thousand times what it seems, depending on who saved it.
            if "." in cell and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell):
                raise ValueError(cell)
            values[at] = float(cell)
        except ValueError:
            raise InputError(
                f"line {lines[at]}: {cell[:30]!r} in {column} is not a plain number. Write every cell in digits, "
                "without thousands separators or units."
            ) from None
    return values


def _matrix(path: Path) -> NDArray[Any]:
    """Counts without a header: a line for each layer."""
    lines = enumerate(read_text(path, MAX_CSV_BYTES).splitlines(), 1)
    rows = [(number, text) for number, line in lines if (text := line.replace('"', "").strip(",;| \t"))]
    rows = [(number, text) for number, text in rows if not is_comment(text)]
    first = next((at for at, (_, text) in enumerate(rows) if re.fullmatch(r"[-+.\deE,;|\s]+", text)), None)
    if first is None or any(len(re.split("[,;|\t]", text)) > 1 for _, text in rows[:first]):
        raise InputError(f"it has no known header, and is not a plain matrix of counts. {_ADVICE}")
    separator = next((mark for mark in ";\t|," if mark in rows[first][1]), None)
    cells = [(number, [c.strip().replace(",", ".") for c in text.split(separator)]) for number, text in rows[first:]]
    matrix = numbers([_parsed(row, [number] * len(row), "the matrix") for number, row in cells], "the matrix")
    return matrix[1:] if len(matrix) > 1 and np.array_equal(matrix[0], np.arange(matrix.shape[1])) else matrix


def from_rows(rows: Iterable[Any], hints: Hints) -> Recording:
    """Records that hold no routing, such as a first line of metadata, are passed over."""
    values: dict[str, list[Any]] = {}
    names: dict[str, str] = {}
    for row in rows:
        if not values:
            names = _named(row)
            if "topk_ids" in names and np.isscalar(row[names["topk_ids"]]):
                names["num_experts"] = names.pop("topk_ids")
            if not ({"expert", "topk_ids", "count"} & names.keys() or any(map(_NUMBERED.fullmatch, names))):
                continue
        if names.get("topk_ids") in row or "topk_ids" not in names:
            for name, source in names.items():
                value = row[source]
                nested = isinstance(value, list) and value and isinstance(value[0], list)
                values.setdefault(name, []).append(numbers(value, source) if nested else value)
    if (picks := values.get("topk_ids")) and np.ndim(picks[0]) == 3:  # a sequence a line
        return Recording(ids=Stream.of(*picks), seq_lens=np.array([len(each) for each in picks]))
    if picks and np.ndim(picks[0]) == 2 and "layer" in values:  # a layer's tokens a line
        lengths = [len(each) for each in picks]
        return _from_columns({"layer": np.repeat(values["layer"], lengths), "topk_ids": np.concatenate(picks)}, hints)
    return _from_columns(
        {name: np.array(each, object) if name == "sequence" else numbers(each, name) for name, each in values.items()},
        hints,
    )


def read_parquet(path: Path, hints: Hints) -> Recording:
    with pq.ParquetFile(path) as file:
        names, meta = _named(file.schema_arrow.names), file.metadata
        groups = [meta.row_group(at) for at in range(meta.num_row_groups)]
        chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
        used = [chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in names.values()]
        check_size(
            "unpacked, it", sum(max(chunk.num_values * CELL_BYTES, chunk.total_uncompressed_size) for chunk in used)
        )
    table = pq.read_table(path, columns=list(names.values()), read_dictionary=[names.get("sequence", "")])
    return _from_columns(
        {name: _dense(table[source].combine_chunks(), source) for name, source in names.items()}, hints
    )


def _dense(column: Any, name: str) -> NDArray[Any]:
    if column.null_count:
        raise InputError(f"the column {name} has empty cells. Fill them, or drop their rows.")
    if pa.types.is_dictionary(column.type):
        column = column.indices if pa.types.is_string(column.type.value_type) else column.dictionary_decode()
    if not pa.types.is_nested(column.type):
        return column.to_numpy(zero_copy_only=False)
    if len(pc.unique(pc.list_value_length(column))) > 1:
        raise InputError(f"the lists in {name} differ in length. Save a row for each token, padded with -1.")
    inner = _dense(column.flatten(), name)
    return inner.reshape(len(column), -1, *inner.shape[1:])


def _from_columns(columns: Columns, hints: Hints) -> Recording:
    if not columns or not (size := len(next(iter(columns.values())))):
        raise InputError(f"it has no rows of routing. {_ADVICE}")
    layer_ids, row = np.unique(whole_numbers(columns.get("layer", np.zeros(size)), "layer"), return_inverse=True)
    stated = tuple(layer_ids.tolist()) if "layer" in columns else None
    experts = int(whole_numbers(columns["num_experts"], "num_experts").max()) if "num_experts" in columns else None
    numbered = sorted((int(match[1]), name) for name in columns if (match := _NUMBERED.fullmatch(name)))
    if numbered and numbered[-1][0] - numbered[0][0] + 1 != len(numbered):
        raise InputError(
            f"the columns from {numbered[0][1]} to {numbered[-1][1]} have a gap or a repeat. Correct them."
        )
    wide = np.stack([columns[name] for _, name in numbered], axis=1) if numbered else None
    step = np.unique(numbers(columns.get("step", np.zeros(size)), "step"), return_inverse=True)[1]
    if wide is not None and not {"layer", "token"} & columns.keys():
        return from_bare(wide, hints)
    if "token" not in columns and "topk_ids" not in columns:
        if "count" in columns and columns["count"].ndim == 2:
            wide = columns["count"]
        elif "count" in columns and "expert" in columns:
            return Recording(_long_counts(columns, step, row, experts or hints.experts), layer_ids=stated)
        if wide is not None and not _turns(_key(columns, ("step", "rank", "layer"), size)).any():
            counts = zero_counts(step.max() + 1, len(layer_ids), wide.shape[1])
            np.add.at(counts, (step, row), numbers(wide, "the counts"))
            return Recording(counts, layer_ids=stated)
    picks = next((each for each in (columns.get("topk_ids"), wide, columns.get("expert")) if each is not None), None)
    if picks is None or (picks.ndim == 1 and "token" not in columns):
        raise InputError(f"its columns ({', '.join(columns)}) do not describe routing. {_ADVICE}")
    picks = whole_numbers(picks, "the expert ids")
    if picks.ndim == 4:  # sequences of one length
        return Recording(ids=Stream.of(*picks), experts=experts, seq_lens=np.full(size, picks.shape[1]))
    recording = Recording(ids=Stream.of(picks)) if picks.ndim == 3 else _by_token(columns, picks, row)
    return replace(recording, layer_ids=stated, experts=experts)


def _long_counts(columns: Columns, step: NDArray[Any], row: NDArray[Any], experts: int | None) -> NDArray[np.float64]:
    expert = whole_numbers(columns["expert"], "expert")
    if expert.min() < 0 or expert.max() >= (experts or np.inf):
        raise InputError(f"its experts run from {expert.min()} to {expert.max()}. Number them from 0.")
    if _turns(_key(columns, ("step", "rank", "sequence", "layer", "expert"), len(row))).any():
        raise InputError("an expert of one layer is counted twice. Keep one row, or add a step column.")
    counts = zero_counts(step.max() + 1, row.max() + 1, experts or int(expert.max()) + 1)
    np.add.at(counts, (step, row, expert), numbers(columns["count"], "the counts"))
    ends_early = np.ravel_multi_index((step, row, expert), counts.shape).max() + 1 == len(row) < counts.size
    if ends_early and counts[-1, -1].sum() < counts[-1, 0].sum():
        raise InputError(f"it stops after {len(row):,} of {counts.size:,} counts. Check that the file is whole.")
    return counts


def _key(columns: Columns, names: tuple[str, ...], size: int) -> NDArray[np.int64]:
    """Numbers the distinct values of those columns, in their order; text by first appearance."""
    key = np.zeros(size, np.int64)
    for values in (columns[name] for name in names if name in columns):
        codes, distinct = pd.factorize(values, sort=values.dtype != object, use_na_sentinel=False)
        key = pd.factorize(key * len(distinct) + codes, sort=True)[0]
    return key


def _turns(key: NDArray[np.int64]) -> NDArray[np.int64]:
    """How often each row's key came before it."""
    return pd.Series(key).groupby(key).cumcount().to_numpy()


def _by_token(columns: Columns, picks: NDArray[Any], row: NDArray[Any]) -> Recording:
    token, rows = _key(columns, ("step", "rank", "sequence", "token"), len(row)), row.max() + 1
    turn = _turns(token * rows + row)
    if picks.ndim == 1:  # a row for each pick
        shape, cells = (token.max() + 1, rows, turn.max() + 1), (token, row, turn)
    else:
        if turn.any():  # positions that restart do not tell tokens apart, so the order of rows does
            token = _turns(row)
        shape, cells = (token.max() + 1, rows, picks.shape[1]), (token, row)  # type: ignore[assignment]
    if picks.size != prod(map(int, shape)):
        raise InputError(
            f"it holds {picks.size:,} picks, not {shape[0]:,} tokens x {shape[1]} layers x {shape[2]}. Some rows are "
            "missing or repeated: check that the file is whole, and write -1 for a dropped pick."
        )
    ids = np.empty(shape, picks.dtype)
    ids[cells] = picks
    if "sequence" not in columns:
        return Recording(ids=Stream.of(ids))
    sequence = np.empty(len(ids), np.int64)
    sequence[token] = _key(columns, ("step", "rank", "sequence"), len(row))
    return Recording(ids=Stream.of(ids), seq_lens=np.diff(np.flatnonzero(np.diff(sequence, prepend=-1, append=-1))))


def _tables(trace: Trace) -> Iterator[Any]:
    layer_ids = np.array(trace.layer_ids or range(trace.layers))
    if trace.ids is None:
        step, row, expert = np.indices(trace.counts.shape).reshape(3, -1)
        yield pa.table({"step": step, "layer": layer_ids[row], "expert": expert, "count": trace.counts.ravel()})
        return
    first = 0
    for block in trace.blocks():
        token, row = np.indices(block.shape[:2]).reshape(2, -1)
        picks = np.where(block < trace.experts, block.astype(np.int16), -1).reshape(len(token), block.shape[2])
        columns = {"token": token + first, "layer": layer_ids[row]}
        if trace.seq_lens is not None:
            columns = {"sequence": np.searchsorted(np.cumsum(trace.seq_lens), token + first, side="right"), **columns}
        yield pa.table(columns | {f"expert_{at}": each for at, each in enumerate(picks.T)})
        first += len(block)


def _write(trace: Trace, path: Path, writer: Any, limit_bytes: int) -> None:
    cells = (
        trace.counts.size * 4 if trace.ids is None else (trace.tokens or 0) * trace.layers * (trace.ids.shape[2] + 3)
    )
    if cells * CELL_BYTES > limit_bytes:
        raise InputError(f"{trace.name} would make a table of {cells:,} cells, too large to read back. Write .npz.")
    tables = _tables(trace)
    first = next(tables)
    with writer(str(path), first.schema) as file:
        for table in chain([first], tables):
            file.write_table(table)


def write_csv(trace: Trace, path: Path) -> None:
    _write(trace, path, pyarrow.csv.CSVWriter, MAX_CSV_BYTES)


def write_parquet(trace: Trace, path: Path) -> None:
    _write(trace, path, pq.ParquetWriter, MAX_LOADED_BYTES)
