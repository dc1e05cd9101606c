"""The folder that `measure` writes: a CSV file for each table, and the files that its rows name."""

import csv
import io
import json
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from moesim.base.documents import read_document
from moesim.base.errors import InputError
from moesim.base.files import check_output, write_text
from moesim.base.spreadsheets import read_table
from moesim.measure.hardware import differences

VERSION = 1
ENVIRONMENT = "environment.json"
TOPOLOGY = "topology.yaml"
_LAST_COLUMNS = ("spread", "note")


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows = cache(self._read)

    def open(self, environment: dict[str, Any]) -> str | None:
        """Start a new folder, or check that an old one may be added to. Returns its draft topology, if it has one."""
        if (self.path / ENVIRONMENT).exists():
            before = read_document(self.path / ENVIRONMENT)
            if before.get("version") != VERSION:
                raise InputError(f"{self.path / ENVIRONMENT} is not of version {VERSION}. Choose another folder.")
            if differing := differences(before, environment):
                raise InputError(f"{self.path} was measured on another set-up: {differing}. Choose another folder.")
        elif self.path.is_dir() and (found := next(filter(_could_be_replaced, self.path.iterdir()), None)):
            raise InputError(f"{found} was not written by `moesim measure`. Choose a new or empty folder.")
        return (self.path / TOPOLOGY).read_text(encoding="utf-8") if (self.path / TOPOLOGY).exists() else None

    def start(self, environment: dict[str, Any], topology: str) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"the folder {self.path} cannot be made: {error.strerror}. Choose another.") from None
        write_text(self.path / ENVIRONMENT, json.dumps({"version": VERSION, **environment}, indent=2) + "\n")
        write_text(self.path / TOPOLOGY, topology)

    def check_writable(self, tables: Iterable[str]) -> None:
        for table in tables:
            check_output(self.path / f"{table}.csv")

    def _read(self, table: str) -> list[dict[str, Any]]:
        if not (path := self.path / f"{table}.csv").exists():
            return []
        if (found := read_table(path, lambda header: "id" in header)) is None:
            raise InputError(f"{path} has lost its id column. Remove the file to measure it again.")
        return found.rows

    def add(self, table: str, row: dict[str, Any], files: Mapping[str, str]) -> None:
        """The whole table is replaced at once, so that an interruption never leaves half a row."""
        for name, text in files.items():
            write_text(self.path / name, text)
        rows = self.rows(table)
        if earlier := next((each for each in rows if each["id"] == row["id"]), None):
            # Columns that the user added stay. A note or a spread belongs to the earlier timing.
            earlier.update(dict.fromkeys(earlier.keys() & _LAST_COLUMNS, "") | row)
        else:
            rows.append(row)
        columns = sorted(dict.fromkeys(name for each in rows for name in each), key=_LAST_COLUMNS.__contains__)
        writer = csv.DictWriter(buffer := io.StringIO(), columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_text(self.path / f"{table}.csv", buffer.getvalue())


def _could_be_replaced(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".json", ".yaml") and not path.name.startswith(".")
