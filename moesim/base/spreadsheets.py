"""CSV tables as spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from io import StringIO
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from moesim.base.errors import InputError
from moesim.base.files import read_text
from moesim.base.schema import field_name

MAX_TABLE_BYTES = 2**25
MAX_TITLE_LINES = 30
_DECIMAL = re.compile(r"[-+]?[0-9]+([.,])[0-9]+([eE][-+]?[0-9]+)?")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")


class Table(NamedTuple):
    columns: list[str]
    """Spelled as fields are."""
    rows: list[dict[str, str]]
    lines: list[int]
    """Where each row stands in the file."""


class Header(NamedTuple):
    names: list[str]
    """Spelled as fields are, and empty over a column that is passed over."""
    separator: str
    line: int


def read_table(path: Path, is_header: Callable[[list[str]], bool], limit_bytes: int = MAX_TABLE_BYTES) -> Table | None:
    """A CSV file, or None if no line passes `is_header`. Titles, comments, empty rows and columns are passed over."""
    text = read_text(path, limit_bytes)
    header = find_header(text, is_header)
    return parse_rows(path, header, lines_below(text, header.line), header.line + 1) if header else None


def find_header(text: str, is_header: Callable[[list[str]], bool], separators: str = ",;\t|") -> Header | None:
    """The first line that passes `is_header` under one of the separators."""
    for (number, line), separator in product(enumerate(islice(StringIO(text), MAX_TITLE_LINES), 1), separators):
        cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
        if is_header(names := [field_name(cell) for cell in cells]):
            return Header(names, separator, number)
    return None


def lines_below(text: str, line: int) -> str:
    return "".join(text.split("\n", line)[line:])


def is_comment(text: str) -> bool:
    """Not a spreadsheet's #N/A or #REF!, nor an id such as #12."""
    return bool(re.match(r"#(?![A-Z/0-9]+\b)", text))


def parse_rows(path: Path, header: Header, text: str, first_line: int) -> Table:
    """`text` is whole rows of the file, from `first_line` on."""
    names, table = header.names, Table([name for name in header.names if name], [], [])
    if repeated := [name for name, times in Counter(table.columns).items() if times > 1]:
        raise InputError(f"{path}: the column {repeated[0]} is given twice. Keep one.")
    reader = csv.reader(StringIO(text), delimiter=header.separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells, line = [cell.strip() for cell in row], first_line - 1 + reader.line_num
            if not any(cells) or is_comment(cells[0]) or [field_name(cell) for cell in cells] == names:
                continue
            if any(cells[len(names) :]) or any(names[len(cells) :]):
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells under {len(names)} columns. The file may be cut short, "
                    f"or a cell that holds {header.separator!r} may need quotes."
                )
            table.rows.append({name: cell for name, cell in zip(names, cells, strict=False) if name})
            table.lines.append(line)
    except csv.Error as error:
        raise InputError(
            f"{path} is not whole CSV ({error}). Check its quotes, and that it was saved to the end."
        ) from None
    if header.separator != ",":
        _resolve_decimal_marks(path, table, header.separator)
    return table


def _resolve_decimal_marks(path: Path, table: Table, separator: str) -> None:
    """1,154 and 1.154 may each be a fraction or a thousand. The file's other numbers must tell which."""
    numbers = [
        (line, row, name, found[1])
        for line, row in zip(table.lines, table.rows, strict=True)
        for name, cell in row.items()
        if (found := _DECIMAL.fullmatch(cell))
    ]
    marks = {mark for *_, mark in numbers}
    certain = {mark for _, row, name, mark in numbers if not _GROUPED.fullmatch(row[name])}
    comma_is_decimal = "," in certain or (separator == ";" and "." not in marks)
    for line, row, name, mark in numbers:
        if _GROUPED.fullmatch(row[name]) and (not comma_is_decimal if mark == "," else "," in marks):
            raise InputError(
                f"{path}, line {line}: {row[name]} under {name} may be a fraction or a thousand. Save the file without "
                "thousands separators, and with one decimal mark."
            )
        row[name] = row[name].replace(",", ".")
