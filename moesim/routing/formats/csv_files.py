"""CSV: a table of routing, read in batches so that its size does not matter, or a bare matrix."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice
from math import isfinite
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.base.files import read_text, require_file
from moesim.base.spreadsheets import MAX_TITLE_LINES, Header, Table, find_header, is_comment, lines_below, parse_rows
from moesim.routing.formats.arrays import from_bare
from moesim.routing.formats.columns import ADVICE, NUMBERED, Columns, from_arrow, known_columns, lists_tokens
from moesim.routing.formats.recording import Hints, Recording, numbers, whole_numbers
from moesim.routing.formats.tables import from_batches, write_table
from moesim.routing.trace import Trace

MAX_TOKENS_BYTES = 2**32
MAX_COUNTS_BYTES = 2**26
BATCH_CHARACTERS = 2**22
MAX_CELL_LINES = 1000
_LIST_MARKS = bytes.maketrans(b"[](),;|", b"       ")


def read_csv(path: Path, hints: Hints) -> Recording:
    with path.open(encoding="utf-8-sig") as file:
        head = _next_rows(file)
        if (header := find_header(head, _is_header)) is None:
            return from_bare(_matrix(path), hints)
        names = known_columns(header.names)
        require_file(path, MAX_TOKENS_BYTES if lists_tokens(names) else MAX_COUNTS_BYTES)
        texts = chain([lines_below(head, header.line)], iter(lambda: _next_rows(file), ""))
        return from_batches(_batches(path, header, names, texts), hints)


def write_csv(trace: Trace, path: Path) -> None:
    write_table(trace, path, pyarrow.csv.CSVWriter, MAX_COUNTS_BYTES if trace.ids is None else MAX_TOKENS_BYTES)


def _is_header(cells: list[str]) -> bool:
    names = known_columns(cells).keys()
    numbered = [name for name in names if NUMBERED.fullmatch(name)]
    # pandas writes a matrix under an empty cell and its column numbers.
    if len(cells) > 2 and cells == ["", *map(str, range(len(cells) - 1))]:
        return True
    worded = "layer" in names or not all(name.isdigit() for name in numbered)
    return len(names) > 1 and worded and bool(numbered or {"expert", "topk_ids"} & names)


def _next_rows(file: IO[str]) -> str:
    text = file.read(BATCH_CHARACTERS) + file.readline(BATCH_CHARACTERS)
    if '"' in text and text.count('"') % 2:  # a quoted cell goes on, as a token's text may
        for line in islice(file, MAX_CELL_LINES):
            text += line
            if line.count('"') % 2:
                break
    return text


def _batches(path: Path, header: Header, names: dict[str, str], texts: Iterator[str]) -> Iterator[Columns]:
    parse_rows(path, header, "", header.line)  # checks the header
    line = header.line + 1
    for text in texts:
        yield _plain_batch(header, names, text) or _any_batch(parse_rows(path, header, text, line), names)
        line += text.count("\n")


def _plain_batch(header: Header, names: dict[str, str], text: str) -> Columns | None:
    """The quick way, for rows that hold nothing unusual. The other way reads the rest, or names the line at fault."""
    if not lists_tokens(names) or ("#" in text and re.search(r"(?m)^\W*#", text)):
        return None
    texts = {names[name]: pa.string() for name in ("sequence", "topk_ids") if name in names}
    with suppress(pa.ArrowInvalid, InputError):
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text.encode()),
            pyarrow.csv.ReadOptions(column_names=header.names, use_threads=False, block_size=16 * BATCH_CHARACTERS),
            pyarrow.csv.ParseOptions(delimiter=header.separator),
            pyarrow.csv.ConvertOptions(include_columns=list(names.values()), column_types=texts, null_values=[]),
        )
        columns: Columns = {}
        for name, source in names.items():
            column = table[source].combine_chunks()
            if name == "sequence":
                columns[name] = pc.utf8_trim_whitespace(column).dictionary_encode()
            else:
                columns[name] = whole_numbers(from_arrow(_lists(column) if name == "topk_ids" else column, name), name)
        return columns
    return None


def _lists(cells: Any) -> Any:
    """From texts such as `[3, 17]` or `3|17`. A regular expression would take several times as long."""
    _, offsets, characters = cells.buffers()
    spaced = pa.py_buffer(characters.to_pybytes().translate(_LIST_MARKS))
    words = pc.ascii_split_whitespace(
        pc.ascii_trim_whitespace(pa.StringArray.from_buffers(len(cells), offsets, spaced))
    )
    return words.cast(pa.list_(pa.int32()))


def _any_batch(table: Table, names: dict[str, str]) -> Columns:
    columns: Columns = {}
    for name, source in names.items():
        cells = [row[source] for row in table.rows]
        if name == "sequence":
            columns[name] = np.array(cells, object)
        elif name == "topk_ids":
            lists = [re.split(r"[\s,;|]+", cell.strip("[]() ")) for cell in cells]
            columns[name] = numbers(
                [_parsed(row, [n] * len(row), source) for row, n in zip(lists, table.lines, strict=True)], source
            )
        else:
            columns[name] = _parsed(cells, table.lines, source)
    return columns


def _parsed(cells: list[str], lines: list[int], column: str) -> NDArray[np.float64]:
    values = np.empty(len(cells))
    for at, cell in enumerate(cells):
        try:
            values[at] = value = float(cell)
            # 1.234 may be a thousand times what it seems, depending on who saved it.
            if not isfinite(value) or ("." in cell and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell)):
                raise ValueError(cell)
        except ValueError:
            raise InputError(
                f"line {lines[at]}: {cell[:30]!r} in {column} is not a plain number. Write every cell in digits, "
                "without thousands separators or units."
            ) from None
    return values


def _is_numbers(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return len(filled) > 1 and all(re.fullmatch(r"[+_]?[.,]?\d[+_.,\de]*", cell) for cell in filled)


def _matrix(path: Path) -> NDArray[Any]:
    """Counts without a header: a line for each layer."""
    text = read_text(path, MAX_COUNTS_BYTES)
    first = find_header(text, _is_numbers, separators=";\t|, ")
    above = first.line - 1 if first else MAX_TITLE_LINES
    for line, title in enumerate(text.split("\n", above)[:above], 1):
        if re.search("[,;|\t]", title := title.strip('",;| \t')) and not is_comment(title):
            raise InputError(f"line {line} is neither a known header nor a row of plain numbers. {ADVICE}")
    if first is None:
        raise InputError(f"it has no known header, and is not a plain matrix of counts. {ADVICE}")
    width = max(at for at, cell in enumerate(first.names, 1) if cell)
    header = first._replace(names=[f"column {at + 1}" for at in range(width)])
    table = parse_rows(path, header, lines_below(text, above), first.line)
    filled = dropwhile(lambda name: not any(row[name] for row in table.rows), table.columns)
    columns = [_parsed([row[name] for row in table.rows], table.lines, name) for name in filled]
    matrix = np.stack(columns, axis=1)
    return matrix[1:] if len(matrix) > 1 and np.array_equal(matrix[0], np.arange(matrix.shape[1])) else matrix
