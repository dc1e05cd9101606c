"""A sweep's rows as a CSV or Parquet file, which is also the record from which it resumes."""

import csv
from collections.abc import Iterable
from math import isfinite
from pathlib import Path
from typing import Any

from moesim.base.errors import InputError
from moesim.base.files import atomic_output, require_file
from moesim.base.spreadsheets import read_table

MAX_FILE_BYTES = 2**28
FIGURES = (
    *("step_time_s", "step_time_low_s", "step_time_high_s", "tokens_per_s_per_gpu", "mfu", "peak_memory_gib", "fits"),
    *("all_to_all_s", "gpu_hours", "days", "cost_usd"),
)
TEXTS = ("simulated_plan", "error")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")

Row = dict[str, Any]


def is_parquet(path: Path) -> bool:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"{path}: the name should end in .csv or .parquet.")
    return path.suffix.lower() == ".parquet"


def _inert(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def write_rows(path: Path, columns: list[str], rows: list[Row], sweep_id: str, inputs: Iterable[Path] = ()) -> None:
    """`sweep_id` ends every row, so a row that was cut short is noticed."""
    header, cells = [*columns, "sweep_id"], [[*(row[name] for name in columns), sweep_id] for row in rows]
    with atomic_output(path, inputs) as scratch:
        if is_parquet(path):
            import pandas as pd

            pd.DataFrame(cells, columns=header).to_parquet(scratch, index=False)
        else:
            with scratch.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows(map(_inert, line) for line in (header, *cells))


def read_outcomes(path: Path, sweep_id: str, points: int) -> dict[int, Row]:
    """The figures and texts of each point that the file holds."""
    advice = "Choose another name, or replace it with --overwrite."
    try:
        rows = _parquet_rows(path) if is_parquet(path) else _csv_rows(path)
        if rows is not None and all(row["sweep_id"] == sweep_id for row in rows):
            outcomes = {int(row["point"]): _outcome(row) for row in rows}
            if len(outcomes) < len(rows) or not all(0 <= point < points for point in outcomes):
                raise ValueError("its point numbers were changed")
            return outcomes
    except (KeyError, ValueError, OSError) as error:
        cause = f"it has no column {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(f"{path} cannot be resumed: {cause}. {advice}") from None
    raise InputError(f"{path} is cut short or not from this sweep: its scenario, values or moesim differ. {advice}")


def _parquet_rows(path: Path) -> list[Row] | None:
    import pyarrow.parquet as pq

    require_file(path, MAX_FILE_BYTES)
    return pq.read_table(path).to_pylist() if "sweep_id" in pq.read_schema(path).names else None


def _csv_rows(path: Path) -> list[Row] | None:
    table = read_table(path, lambda header: "sweep_id" in header, MAX_FILE_BYTES)
    if table is None:
        return None
    return [{name: cell.removeprefix("'") or None for name, cell in row.items()} for row in table.rows]


def _outcome(row: Row) -> Row:
    def figure(name: str) -> float | bool | None:
        if row["error"]:
            return None
        if row[name] is None or (name != "fits" and not isfinite(float(row[name]))):
            raise ValueError(f"point {row['point']} has no {name}")
        return bool(("false", "true").index(str(row[name]).lower())) if name == "fits" else float(row[name])

    return {name: figure(name) for name in FIGURES} | {name: row[name] or "" for name in TEXTS}
