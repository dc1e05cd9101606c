"""Scenarios that travel: the model and the cluster written out, and a trace or a placement packed beside them."""

import io
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from moesim.base.files import confined_to
from moesim.hardware.topology import Topology, load_topology, topology_presets
from moesim.model.architecture import Model
from moesim.model.load import load_model, model_presets
from moesim.routing.formats import trace_files
from moesim.routing.formats.tensorrt import META_FILE
from moesim.routing.placement import NAMED_PLACEMENTS
from moesim.scenario.overrides import apply_changes
from moesim.scenario.scenario import Scenario, from_document


def _changes(record: Model | Topology, base: Model | Topology) -> dict[str, Any]:
    return {"base": base.name, **record.changes_from(base)}


def model_entry(model: Model) -> str | dict[str, Any]:
    remarks = ("assumptions", "notes")
    if (preset := model.name.removesuffix(" (modified)")) not in model_presets():
        return model.given() | {name: list(getattr(model, name)) for name in remarks if getattr(model, name)}
    base = load_model(preset)
    changes = {key: value for key, value in _changes(model, base).items() if key != "name"}
    changes |= {name: list(getattr(model, name)) for name in remarks if getattr(model, name) != getattr(base, name)}
    return changes if len(changes) > 1 else preset


def topology_entry(topology: Topology) -> str | dict[str, Any]:
    if topology.preset not in topology_presets():
        return topology.given() | {"preset": ""}
    changes = _changes(topology, load_topology(topology.preset))
    return changes if len(changes) > 1 else topology.preset


def named_files(scenario: Scenario) -> dict[str, Path]:
    """By the field that names each."""
    placement = None if scenario.placement in NAMED_PLACEMENTS else Path(str(scenario.placement))
    named = {"routing": scenario.routing.trace, "placement": placement}
    return {field: path for field, path in named.items() if isinstance(path, Path)}


def portable_document(scenario: Scenario) -> dict[str, Any]:
    """Plain data with the same numbers, in which only a trace and a placement are named by a path."""
    files = {field: path.relative_to(scenario.folder).as_posix() for field, path in named_files(scenario).items()}
    routing = scenario.routing.given() | ({"trace": files["routing"]} if "routing" in files else {})
    kept: dict[str, Any] = {key: getattr(scenario, key) for key in ("name", "train_tokens") if key in scenario.document}
    if budget := scenario.budget.given():
        kept["budget"] = budget
    return {
        "model": model_entry(load_model(scenario.document["model"], scenario.folder)),
        "topology": topology_entry(scenario.topology),
        "gpus": scenario.gpus,
        "plan": scenario.plan.given(),
        "routing": routing if routing.keys() - {"policy"} else scenario.routing.policy,
        "placement": files.get("placement", scenario.placement),
        **kept,
    }


def served_document(scenario: Scenario, folder: Path) -> dict[str, Any]:
    """The scenario that the server was started on, with its trace and placement linked into a visitor's folder."""
    changes = {"model": model_entry(load_model(scenario.document["model"], scenario.folder))}
    changes["plan"] = scenario.plan.given()  # with the documents' lengths in place of their file
    for field, path in named_files(scenario).items():
        files = trace_files(path) if field == "routing" else [path]
        beside = files[0].with_name(META_FILE)
        for file in {*files, *([beside] if beside.is_file() else [])}:
            (folder / field).mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (folder / field / file.name).symlink_to(file)
        changes["routing.trace" if field == "routing" else field] = (
            f"{field}/{files[0].name}" if len(files) == 1 else field
        )
    with confined_to(folder):
        document = apply_changes(scenario.document, changes | {"topology": topology_entry(scenario.topology)})
        return portable_document(from_document(document, folder))


def bundle(scenario: Scenario) -> bytes:
    """A ZIP file of the scenario and the files that it names."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("scenario.yaml", scenario.to_yaml())
        batches = {
            scenario.folder / path.relative_to(scenario.folder).parts[0] for path in named_files(scenario).values()
        }
        for path in sorted(file for batch in batches for file in batch.rglob("*") if file.is_file()):
            archive.write(path, path.relative_to(scenario.folder))
    return packed.getvalue()


def written(write: Callable[[Path], None], name: str) -> bytes:
    """What `write` puts in a file of that name."""
    with TemporaryDirectory() as scratch:
        write(Path(scratch, name))
        return Path(scratch, name).read_bytes()
