"""Reading and writing users' files: size limits, duplicate keys, atomic output."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from moesim.errors import InputError

MAX_DOCUMENT_BYTES = 2**20
MAX_NESTING = 32
MAX_VALUES = 200_000


def shipped(folder: str) -> Path:
    """`topologies`, `validation` or `examples`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / "_data" / folder if (package / "_data").is_dir() else package.parent / folder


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
