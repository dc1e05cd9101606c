"""Overrides: dotted fields and their values, as `--set` takes them. Their order never matters."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from moesim.base.documents import parse_yaml
from moesim.base.errors import InputError
from moesim.base.files import is_confined
from moesim.base.schema import field_name, tidy_keys
from moesim.base.units import setting
from moesim.routing.spec import routing_fields

Overrides = Mapping[str, Any] | Iterable[str]
"""`{"plan.ep": 32}` or `["plan.ep=32"]`."""
_PATH_FIELDS = {
    "model",
    "topology",
    "routing",
    "placement",
    "prefill_placement",
    "base",
    "trace",
    "topology_conf",
    "document_lens",
}


def parts_of(dotted: str) -> list[str]:
    parts = [field_name(part) for part in str(dotted).split(".")]
    if parts[1:2] == ["constants"] and parts[2:]:  # a constant's own name may hold a dot or a hyphen
        return [*parts[:2], dotted.split(".", 2)[2].strip().lower()]
    return parts


def dotted_name(written: str) -> str:
    return ".".join(parts_of(written))


def parse_assignments(assignments: Iterable[str], option: str = "--set") -> dict[str, Any]:
    pairs = []
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip() or not value.strip():
            raise InputError(f"{option} {assignment!r} needs a field and a value, as in {option} plan.ep=32.")
        pairs.append((key, parse_yaml(value, f"{option} {key}")))
    return merged(pairs)


def merged(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """By dotted name, each section before its fields, which win over it. Two values for one field are an error."""
    changes: dict[str, Any] = {}
    for written, value in sorted(pairs, key=lambda pair: len(parts_of(pair[0]))):
        name = dotted_name(written)
        rivals = {other: given for other, given in changes.items() if other == name or not isinstance(given, Mapping)}
        for earlier in _values_given(rivals, name):
            if earlier != value:
                raise InputError(f"{name} is given twice, as {setting(earlier)} and as {setting(value)}. Keep one.")
        changes[name] = value
    return changes


def changes_of(overrides: Overrides) -> dict[str, Any]:
    """An override is typed in the working directory, so a path that exists there wins over the scenario's folder."""
    changes = merged(overrides.items()) if isinstance(overrides, Mapping) else parse_assignments(overrides)
    return {
        name: os.path.abspath(value) if _is_path_from_here(name, value) else value for name, value in changes.items()
    }


def layered(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """`later`, with the `earlier` fields of each section that it replaces. Its own values win, and None clears."""
    sections = tuple(f"{name}." for name, value in later.items() if value is not None)
    kept = {name: value for name, value in earlier.items() if name.startswith(sections)}
    return {name: value for name, value in kept.items() if not _values_given(later, name)} | dict(later)


def apply_changes(document: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    changed = tidy_keys(document)  # sections are copied as they are changed
    for name, value in changes_of(changes).items():
        *parents, leaf = parts_of(name)
        section: Any = changed
        for key in parents:
            at: Any = _position(section, key, name) if isinstance(section, list) else key
            inside = section[at] if isinstance(section, list) else section.get(at)
            is_list = key == "phases" and isinstance(inside, list | tuple)
            section[at] = list(inside) if is_list else _long_form(key, inside)
            section = section[at]
        if isinstance(section, list):
            place = _position(section, leaf, name)
            section[place : place + 1] = [] if value is None else [value]
        elif value is None:
            section.pop(leaf, None)
        else:
            section[leaf] = value
    return changed


def _position(phases: list[Any], key: str, name: str) -> int:
    if key not in map(str, range(len(phases))):
        raise InputError(f"{name}: there is no phase {key!r}. The scenario's {len(phases)} are numbered from 0.")
    return int(key)


def _long_form(key: str, value: Any) -> dict[str, Any]:
    if key == "routing":
        value = routing_fields(value)
    if isinstance(value, Mapping):
        return dict(value) if key == "constants" else tidy_keys(value)
    return {"base": value} if key in ("model", "topology") and value is not None else {}


def _stated_fields(key: str, value: Any) -> dict[str, Any]:
    """To name a policy is to rule out a trace, and the other way round."""
    implied = {"policy": "natural", "trace": None} if key == "routing" and isinstance(value, str | Path) else {}
    return implied | _long_form(key, value)


def _values_given(changes: Mapping[str, Any], name: str) -> list[Any]:
    """What `changes` gives for a field, by its name or inside a section: `topology=h100` gives `topology.base`."""
    parts = parts_of(name)
    values: list[Any] = []
    for depth in range(1, len(parts) + 1):
        inside = [_stated_fields(parts[depth - 2], value) for value in values]
        values = [section[parts[depth - 1]] for section in inside if parts[depth - 1] in section]
        if (prefix := ".".join(parts[:depth])) in changes:
            values.append(changes[prefix])
    return values


def _is_path_from_here(name: str, value: Any) -> bool:
    if is_confined() or parts_of(name)[-1] not in _PATH_FIELDS or not isinstance(value, str | Path):
        return False
    text = str(value)
    return os.path.exists(text) and (os.path.isfile(text) or os.sep in text or os.path.isfile(f"{text}/config.json"))
