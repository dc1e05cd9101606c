"""A sweep's rows as a CSV or Parquet file, which is also the record from which it resumes."""

import csv
import io
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any

from moesim.base.errors import InputError
from moesim.base.files import atomic_output, check_output, is_stream, require_file
from moesim.base.schema import field_name
from moesim.base.spreadsheets import Table, read_table

MAX_FILE_BYTES = 2**28
FIGURES = (
    *("step_time_s", "step_time_low_s", "step_time_high_s", "tokens_per_s_per_gpu", "mfu", "peak_memory_gib"),
    *("peak_reserved_gib", "fits", "all_to_all_s", "gpu_hours", "days", "cost_usd", "host_memory_gib"),
)
LATENCIES = ("tokens_per_s_per_user", "ttft_ms", "tpot_ms", "e2e_ms", "ttft_p99_ms", "tpot_p99_ms")
"""Each is empty where it has no meaning."""
SERVING_FIGURES = (
    *("gpus_used", "tokens_per_s_per_gpu", "requests_per_s", "usd_per_million_tokens", *LATENCIES),
    *("fits", "overloaded"),
)
SWITCHES = ("fits", "overloaded")
TEXTS = ("simulated_plan", "error", "caveats")
CAVEAT_SEPARATOR = " | "
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_ADVICE = "Choose another name, or replace it with --overwrite."

Row = dict[str, Any]


def flat(row: Row) -> Row:
    """With one value in each cell."""
    return row | {"caveats": CAVEAT_SEPARATOR.join(row["caveats"])}


@dataclass
class SweepFile:
    """Rows are only ever added, so whatever else the user has put in the file stays as it is."""

    path: Path
    sweep_id: str
    """Ends every row, so that a row of another sweep or one that was cut short is noticed."""
    points: int
    inputs: list[Path]
    overwrite: bool
    """Whether the next save discards what the file holds."""
    figures: tuple[str, ...] = FIGURES

    def __post_init__(self) -> None:
        if self.path.suffix.lower() not in (".csv", ".parquet"):
            raise InputError(f"{self.path}: the name should end in .csv or .parquet.")
        check_output(self.path, self.inputs)
        self.is_parquet, self.is_stream = self.path.suffix.lower() == ".parquet", is_stream(self.path)

    def outcomes(self) -> dict[int, Row]:
        """The figures and texts of each point that the file holds."""
        if self.overwrite or not self.path.is_file():
            return {}
        try:
            rows = _parquet_rows(self.path) if self.is_parquet else _csv_rows(self.path)
            if rows and all(row["sweep_id"] == self.sweep_id for row in rows):
                outcomes = {int(row["point"]): _outcome(row, self.figures) for row in rows}
                if len(outcomes) < len(rows) or not all(0 <= point < self.points for point in outcomes):
                    raise ValueError("its point numbers were changed")
                return outcomes
        except (KeyError, ValueError, TypeError, OSError) as error:
            cause = f"it has no column {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise InputError(f"{self.path} cannot be resumed: {cause}. {_ADVICE}") from None
        raise InputError(
            f"{self.path} is cut short or not from this sweep: its scenario, values or moesim differ. {_ADVICE}"
        )

    def save(self, rows: list[Row]) -> None:
        """Add those that the file lacks. It is read anew, since it may have been edited while the sweep ran."""
        held = self.outcomes()
        added = [flat(row) | {"sweep_id": self.sweep_id} for row in rows if row["point"] not in held]
        if not added:
            return
        with atomic_output(self.path, self.inputs) as scratch:
            if self.is_parquet:
                _write_parquet(scratch, added, self.path if held else None)
            elif held:
                scratch.write_bytes(_extended_csv(self.path, added).encode())
            else:
                lines = [_csv_line(cells, ",") for cells in (added[0].keys(), *(row.values() for row in added))]
                scratch.write_bytes("".join(lines).encode())
        self.overwrite = False


def _write_parquet(path: Path, rows: list[Row], earlier: Path | None) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.Table.from_pylist(rows)
    if earlier:
        table = pa.concat_tables([pq.read_table(earlier), table], promote_options="permissive").sort_by("point")
    pq.write_table(table, path)


def _csv_line(cells: Any, separator: str, decimal_mark: str = ".") -> str:
    def text(cell: Any) -> Any:
        if isinstance(cell, float):
            return str(cell).replace(".", decimal_mark)
        # A leading apostrophe keeps a spreadsheet from running text as a formula.
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell

    csv.writer(line := io.StringIO(), delimiter=separator).writerow(map(text, cells))
    return line.getvalue()


def _extended_csv(path: Path, rows: list[Row]) -> str:
    """The file's own text, with `rows` among its rows by point, in its order of columns and its style of numbers."""
    table, lines = _csv_table(path), path.read_bytes().decode().splitlines(keepends=True)
    assert table
    if not lines[-1].endswith(("\n", "\r")):
        lines[-1] += "\r\n"
    start = max(at for at, line in enumerate(lines[: table.lines[0] - 1]) if "sweep_id" in field_name(line)) + 1
    separator = max(",;\t|", key=lines[start - 1].count)
    header = next(csv.reader([lines[start - 1].removeprefix("\ufeff")], delimiter=separator, skipinitialspace=True))
    names = [field_name(cell) for cell in header]
    records = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    small = "mfu" if "mfu" in names else "usd_per_million_tokens"  # too small for a comma between thousands
    has_decimal_commas = any("," in dict(zip(names, cells, strict=False)).get(small, "") for cells in records)

    pieces, highest = [(-1, "".join(lines[:start]))], -1
    for row, end in zip(table.rows, table.lines, strict=True):
        highest = max(highest, int(row["point"]))  # rows that the user sorted keep their order
        pieces.append((highest, "".join(lines[start:end])))
        start = end
    for added in rows:
        cells = {field_name(name): value for name, value in added.items()}
        pieces.append((added["point"], _csv_line(map(cells.get, names), separator, "," if has_decimal_commas else ".")))
    return "".join([text for _, text in sorted(pieces, key=lambda piece: piece[0])] + lines[start:])


def _parquet_rows(path: Path) -> list[Row]:
    import pyarrow.parquet as pq

    require_file(path, MAX_FILE_BYTES)
    return pq.read_table(path).to_pylist() if "sweep_id" in pq.read_schema(path).names else []


def _csv_table(path: Path) -> Table | None:
    return read_table(path, lambda header: "sweep_id" in header, MAX_FILE_BYTES)


def _csv_rows(path: Path) -> list[Row]:
    table = _csv_table(path)
    return [{name: cell.removeprefix("'") or None for name, cell in row.items()} for row in table.rows] if table else []


def _outcome(row: Row, figures: tuple[str, ...]) -> Row:
    def figure(name: str) -> float | bool | None:
        if row["error"] or (name in LATENCIES and row[name] is None):
            return None
        if row[name] is None or (name not in SWITCHES and not isfinite(float(row[name]))):
            raise ValueError(f"point {row['point']} has no {name}")
        return bool(("false", "true").index(str(row[name]).lower())) if name in SWITCHES else float(row[name])

    texts = {name: row[name] or "" for name in TEXTS}
    caveats = texts["caveats"].split(CAVEAT_SEPARATOR) if texts["caveats"] else []
    return {name: figure(name) for name in figures} | texts | {"caveats": caveats}
