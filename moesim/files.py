"""Reading and writing users' files: size limits, duplicate keys, atomic output."""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from moesim.errors import InputError
from moesim.schema import field_name

MAX_DOCUMENT_BYTES = 2**20
MAX_NESTING = 32
MAX_VALUES = 200_000
MAX_TABLE_BYTES = 2**25
MAX_TITLE_LINES = 30
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_CONFINED_TO: ContextVar[Path | None] = ContextVar("confined_to", default=None)
_READ: ContextVar[list[Path] | None] = ContextVar("read", default=None)


def shipped(folder: str) -> Path:
    """`topologies`, `validation` or `examples`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / "_data" / folder if (package / "_data").is_dir() else package.parent / folder


@contextmanager
def confined_to(folder: Path) -> Iterator[None]:
    """For input from strangers: in this thread, a name may lead to a preset or into `folder`, and nowhere else."""
    token = _CONFINED_TO.set(folder.absolute())
    try:
        yield
    finally:
        _CONFINED_TO.reset(token)


@contextmanager
def noting_reads() -> Iterator[list[Path]]:
    """Collects the text files that the block reads, so that no output replaces one."""
    read: list[Path] = []
    token = _READ.set(read)
    try:
        yield read
    finally:
        _READ.reset(token)


def is_confined() -> bool:
    return _CONFINED_TO.get() is not None


def locate(name: str | Path, folder: Path) -> Path:
    """The path that a name in one of `folder`'s files stands for. A refusal does not tell whether it exists."""
    if (allowed := _CONFINED_TO.get()) is None:
        return folder / os.path.expanduser(name)
    path = Path(os.path.abspath(folder / name))
    if allowed not in path.parents:
        raise InputError(f"{str(name)[:80]!r} is neither a preset nor an uploaded file. Pick a preset, or upload it.")
    return path


def require_file(path: Path, limit_bytes: int) -> None:
    if not os.path.isfile(path):
        raise InputError(f"{path}: {'is not a file' if os.path.exists(path) else 'no such file'}. Check the path.")
    if (size := path.stat().st_size) > limit_bytes:
        raise InputError(
            f"{path}: {size / 2**20:,.1f} MiB is over the limit of {limit_bytes / 2**20:,.0f} MiB for this kind of "
            "file. Check that it is the right file."
        )


def read_text(path: Path, limit_bytes: int = MAX_DOCUMENT_BYTES) -> str:
    require_file(path, limit_bytes)
    if (read := _READ.get()) is not None:
        read.append(path.absolute())
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise InputError(f"the key {key!r} is given twice. Keep one.")
        mapping[key] = value
    return mapping


class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


def _check_extent(text: str) -> None:
    """Refuse deep nesting and alias bombs before anything is built."""
    opened: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    values = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        values += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor] = values - before
        if len(opened) > MAX_NESTING or values > MAX_VALUES:
            raise InputError(f"over the limit of {MAX_NESTING} levels or {MAX_VALUES:,} values. Check the file.")


def parse_yaml(text: str, where: str) -> Any:
    try:
        _check_extent(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{where}, line {line}: {error.problem}. Write `key: value`, indent with spaces, and start notes with #."
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where}: {error}") from None


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where}, line {error.lineno}: not valid JSON ({error.msg}). Check that the file is whole."
        ) from None
    except RecursionError:
        raise InputError(f"{where} is nested too deeply. Check that it is the right file.") from None
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None


def read_document(path: Path, limit_bytes: int = MAX_DOCUMENT_BYTES) -> dict[Any, Any]:
    """A YAML or JSON file whose top level is a mapping."""
    parser = parse_json if path.suffix.lower() == ".json" else parse_yaml
    document = parser(read_text(path, limit_bytes), str(path))
    if not isinstance(document, dict):
        raise InputError(f"{path} {'is empty' if document is None else 'holds no keys'}. It needs `key: value` lines.")
    return document


def to_yaml(document: Any) -> str:
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=False, allow_unicode=True)


def check_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse an output that is one of `inputs` or cannot be created. Call it before long work."""
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is an input of this command. Choose another name for the output.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file. Give a file name.")
    if not path.parent.is_dir():
        raise InputError(f"{path} cannot be written: there is no folder {path.parent}. Create it first.")


@contextmanager
def atomic_output(path: Path, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """A scratch path that becomes `path` only if the block finishes."""
    check_output(path, inputs)
    scratch = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield scratch
        scratch.replace(path)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str, inputs: Iterable[Path] = ()) -> None:
    with atomic_output(path, inputs) as scratch:
        scratch.write_text(text, encoding="utf-8")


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
