"""YAML and JSON documents: bounded in size, with duplicate keys refused."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from textwrap import fill
from typing import Any

import yaml

from moesim.base.errors import InputError
from moesim.base.files import MAX_DOCUMENT_BYTES, read_text
from moesim.base.units import printable

MAX_NESTING = 32
MAX_VALUES = 200_000
_OCTOBER = re.compile(r"20\d\d\.10")  # kept as text: as a number, the release 2025.10 is 2025.1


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

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """YAML 1.1 would read 2:1 in base 60, and 016 in base 8. As text they are checked as what people mean."""
        if node.tag.endswith((":int", ":float")) and re.search(r":|^[-+]?0[0-9]", str(node.value)):
            return node.value
        if node.tag.endswith(":float") and _OCTOBER.fullmatch(str(node.value)):
            return node.value
        return super().construct_object(node, deep)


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


def _json_float(text: str) -> float | str:
    return text if _OCTOBER.fullmatch(text) else float(text)


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique, parse_float=_json_float)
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


def wrapped(note: str, first: str, rest: str) -> str:
    """In lines of 79 characters, which begin with `first` and then `rest`."""
    return fill(printable(note), 79, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)


def to_comments(notes: Iterable[str]) -> str:
    """For YAML, bash or Python."""
    return "".join(wrapped(note, "# ", "#   ") + "\n" for note in notes)


def to_yaml(document: Any) -> str:
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=False, allow_unicode=True)
