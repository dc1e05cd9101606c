"""The rows of a request trace as arrays, a batch of whole lines at a time."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from moesim.base.documents import parse_json
from moesim.base.errors import InputError
from moesim.base.schema import field_name
from moesim.base.spreadsheets import find_header, parse_rows
from moesim.serve.fields import MAX_TOKENS
from moesim.serve.request_formats import EXPECTED, columns_of, has_lengths

_DATE = re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.]+(?P<zone>Z|[-+][\d:]+)?")
_FLOAT = re.compile(r"\d+\.(?!000$)\d+([eE][-+]?\d+)?")  # 12.0 is twelve, but 12.000 may be thousands
_LENGTH_FAULT = f"is not a length. Give whole tokens, up to the limit of {MAX_TOKENS:,}, without separators."
_TIME_FAULT = "is not a time. Write all as numbers, or all as in 2024-05-10 18:15:46.68, all or none with a zone."


@dataclass(frozen=True)
class Batch:
    input_lens: NDArray[np.int64]
    output_lens: NDArray[np.int64]
    times: NDArray[Any]
    """Numbers or dates; empty where the file has none."""
    blocks: list[list[int]] = field(default_factory=list)


class _BadCell(Exception):
    def __init__(self, row: int, cells: Any, fault: str) -> None:
        super().__init__(f"{str(cells[row])[:40]!r} {fault}")
        self.row = row


def _cast(cells: Any, kind: Any, fault: str) -> Any:
    with suppress(pa.ArrowInvalid):
        return cells.cast(kind)
    good, bad = 0, len(cells)  # Arrow does not tell which cell it was
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            cells[good:middle].cast(kind)
            good = middle
        except pa.ArrowInvalid:
            bad = middle
    raise _BadCell(good, cells, fault)


def _lengths(cells: Any) -> NDArray[np.int64]:
    lens = np.from_dlpack(_cast(cells, pa.int64(), _LENGTH_FAULT))  # to_numpy would import pandas
    if (is_bad := (lens < 0) | (lens > MAX_TOKENS)).any():
        raise _BadCell(int(is_bad.argmax()), cells, _LENGTH_FAULT)
    return lens.astype(np.int64, copy=False)


def _in_digits(cell: str) -> str:
    return f"{float(cell):.0f}" if _FLOAT.fullmatch(cell) and float(cell).is_integer() else cell


def _times(cells: Any) -> NDArray[Any]:
    if date := _DATE.fullmatch(str(cells[0])):
        dates = _cast(cells, pa.timestamp("ns", "UTC" if date["zone"] else None), _TIME_FAULT)
        return np.from_dlpack(dates.view(pa.int64())).view("datetime64[ns]")
    times = np.from_dlpack(_cast(cells, pa.float64(), _TIME_FAULT))
    if not (is_finite := np.isfinite(times)).all():
        raise _BadCell(int(is_finite.argmin()), cells, _TIME_FAULT)
    return times


class CsvRows:
    def __init__(self, path: Path, head: str) -> None:
        if not (header := find_header(head, has_lengths)):
            raise InputError(f"{path} has no header with the lengths of prompts and answers. {EXPECTED}")
        parse_rows(path, header, "", header.line)  # checks the header
        self.path, self.header, self.header_lines = path, header, header.line
        self.columns = columns = columns_of(path, header.names)
        self.used = [name for name in (columns.input, columns.output, columns.time) if name]
        if columns.hashes:
            raise InputError(f"{path}: hash_ids are read from JSONL only. Save it as JSONL, or remove the column.")

    def read(self, text: str, first_line: int) -> Batch | None:
        return self._plain(text) or self._any(text, first_line)

    def _plain(self, text: str) -> Batch | None:
        """The quick way, for rows that hold nothing unusual. The other reads the rest, or names the line at fault."""
        if "#" in text and re.search(r"(?m)^\W*#", text):
            return None
        with suppress(pa.ArrowInvalid, _BadCell):
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data := text.encode()),
                pyarrow.csv.ReadOptions(column_names=self.header.names, use_threads=False, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(delimiter=self.header.separator),
                pyarrow.csv.ConvertOptions(
                    include_columns=self.used, column_types=dict.fromkeys(self.used, pa.string())
                ),
            )
            if len(table):
                return self._batch({name: table[name].combine_chunks() for name in self.used})
        return None

    def _any(self, text: str, first_line: int) -> Batch | None:
        table = parse_rows(self.path, self.header, text, first_line)
        if not table.rows:
            return None
        cells = {name: [row[name] for row in table.rows] for name in self.used}
        for name in (self.columns.input, self.columns.output):
            cells[name] = [cell if cell.isdigit() else _in_digits(cell) for cell in cells[name]]
        try:
            return self._batch({name: pa.array(column, pa.string()) for name, column in cells.items()})
        except _BadCell as error:
            raise InputError(f"{self.path}, line {table.lines[error.row]}: {error}") from None

    def _batch(self, cells: dict[str, Any]) -> Batch:
        times = _times(cells[self.columns.time]) if self.columns.time else np.empty(0)
        return Batch(_lengths(cells[self.columns.input]), _lengths(cells[self.columns.output]), times)


class JsonRows:
    header_lines = 0

    def __init__(self, path: Path, head: str) -> None:
        first = parse_json(head.lstrip().partition("\n")[0], f"{path} needs one request a line; its first")
        keys = {field_name(key): key for key in first}
        self.path, self.columns = path, columns_of(path, keys)
        length = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
        fields: list[Any] = [("input", length), ("output", length)]
        fields.append(("time", float | str) if self.columns.time else ("time", None, None))
        fields.append(("blocks", list[int], []))
        names = {
            "input": keys[self.columns.input],
            "output": keys[self.columns.output],
            "time": keys[self.columns.time] if self.columns.time else "arrival_s",
            "blocks": keys.get("hash_ids", "hash_ids"),
        }
        self.decoder = msgspec.json.Decoder(msgspec.defstruct("Row", fields, rename=names, gc=False), strict=False)

    def read(self, text: str, first_line: int) -> Batch | None:
        try:
            rows: list[Any] = self.decoder.decode_lines(text)
        except (msgspec.DecodeError, RecursionError):
            rows = [self._row(line, number) for number, line in _numbered(text, first_line)]
        if not rows:
            return None
        lens = (np.fromiter(map(attrgetter(name), rows), np.int64, len(rows)) for name in ("input", "output"))
        try:
            times = _json_times([row.time for row in rows]) if self.columns.time else np.empty(0)
        except _BadCell as error:
            line, _ = _numbered(text, first_line)[: error.row + 1][-1]
            raise InputError(f"{self.path}, line {line}: {error}") from None
        return Batch(next(lens), next(lens), times, [row.blocks for row in rows])

    def _row(self, text: str, line: int) -> Any:
        try:
            return self.decoder.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(
                f"{self.path}, line {line}: {error}. Each line needs one whole JSON object with the keys of the first, "
                f"and lengths of up to {MAX_TOKENS:,} tokens."
            ) from None


def _numbered(text: str, first_line: int) -> list[tuple[int, str]]:
    return [(number, line) for number, line in enumerate(text.split("\n"), first_line) if line.strip()]


def _json_times(times: list[float | str]) -> NDArray[Any]:
    return _times(pa.array(map(str, times), pa.string())) if str in set(map(type, times)) else np.array(times)
