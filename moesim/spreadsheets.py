"""CSV tables as spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import NamedTuple

from moesim.errors import InputError
from moesim.files import read_text
from moesim.schema import field_name

MAX_TABLE_BYTES = 2**25
MAX_TITLE_LINES = 30
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")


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
        if separator != ",":
            cells = [cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell for cell in cells]
        table.rows.append({name: cell for name, cell in zip(header, cells, strict=False) if name})
        table.lines.append(line)
    return table
