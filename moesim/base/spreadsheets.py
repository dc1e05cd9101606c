"""CSV tables as spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from itertools import product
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


def read_table(path: Path, is_header: Callable[[list[str]], bool], limit_bytes: int = MAX_TABLE_BYTES) -> Table | None:
    """A CSV file as spreadsheets save it, or None if no line passes `is_header`.

    The header settles the separator. Titles above it, empty rows and empty columns are passed over.
    """
    lines = read_text(path, limit_bytes).splitlines(keepends=True)
    try:
        for start, separator in product(range(min(len(lines), MAX_TITLE_LINES)), ",;\t|"):
            header = [
                field_name(cell)
                for cell in next(csv.reader([lines[start]], delimiter=separator, skipinitialspace=True), [])
            ]
            if is_header(header):
                return _table(path, header, lines, start + 1, separator)
    except csv.Error as error:
        raise InputError(
            f"{path} is not whole CSV ({error}). Check its quotes, and that it was saved to the end."
        ) from None
    return None


def is_comment(text: str) -> bool:
    """Not a spreadsheet's #N/A or #REF!, nor an id such as #12."""
    return bool(re.match(r"#(?![A-Z/0-9]+\b)", text))


def _table(path: Path, header: list[str], lines: list[str], start: int, separator: str) -> Table:
    table = Table([name for name in header if name], [], [])
    if repeated := [name for name, times in Counter(table.columns).items() if times > 1]:
        raise InputError(f"{path}: the column {repeated[0]} is given twice. Keep one.")
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    for row in reader:
        cells, line = [cell.strip() for cell in row], start + reader.line_num
        if not any(cells) or is_comment(cells[0]) or [field_name(cell) for cell in cells] == header:
            continue
        if any(cells[len(header) :]) or any(header[len(cells) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} columns. The file may be cut short, or a "
                f"cell that holds {separator!r} may need quotes."
            )
        table.rows.append({name: cell for name, cell in zip(header, cells, strict=False) if name})
        table.lines.append(line)
    if separator != ",":
        _settle_decimal_marks(path, table, separator)
    return table


def _settle_decimal_marks(path: Path, table: Table, separator: str) -> None:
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
