"""Writes a scenario that a search found, with paths that lead from the new file's folder."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from moesim.base.documents import to_comments
from moesim.base.errors import InputError
from moesim.base.files import is_stream, write_text
from moesim.hardware.topology import topology_presets
from moesim.model.load import model_presets
from moesim.routing.spec import POLICIES
from moesim.scenario.written import Written
from moesim.serve.experts import SERVED_PLACEMENTS

_PLACEMENT_KEYS = ("placement", "prefill_placement")
_NAMING_KEYS = ("model", "topology", "routing", "workload", *_PLACEMENT_KEYS)


def write_scenario(scenario: Written, target: Path, notes: Sequence[str]) -> None:
    """`notes` become comments, which JSON has not."""
    folder = Path.cwd() if is_stream(target) else target.absolute().parent.resolve()
    moved = replace(scenario, document=_moved(scenario, folder))
    if target.suffix.lower() == ".json":
        text = json.dumps({"version": 1, **moved.document}, indent=2) + "\n"
    else:
        text = to_comments(notes) + moved.to_yaml()
    write_text(target, text, scenario.input_files())


def _moved(scenario: Written, folder: Path) -> dict[str, Any]:
    presets = {*model_presets(), *topology_presets(), *POLICIES, *SERVED_PLACEMENTS}

    def named(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {
                key: named(each) if each is not None and str(key).lower() in ("base", "trace") else each
                for key, each in value.items()
            }
        if not isinstance(value, str | Path):
            raise InputError(f"the scenario holds a {type(value).__name__} made in memory. Save it, and name its file.")
        source = scenario.folder / os.path.expanduser(text := str(value).strip())
        if os.path.isabs(os.path.expanduser(text)) or text.lower() in presets or not os.path.exists(source):
            return text
        return os.path.join(os.curdir, os.path.relpath(source.parent.resolve() / source.name, folder))

    for key in _PLACEMENT_KEYS:
        if not isinstance(placement := getattr(scenario, key, None), str | None):
            named(placement)
    document = dict(scenario.document)
    return document | {key: named(document[key]) for key in _NAMING_KEYS if document.get(key) is not None}
