"""Scenarios that travel: the model and the cluster written out, and a trace or a placement packed beside them."""

import io
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from moesim.hardware.topology import Topology, load_topology, topology_presets
from moesim.model.architecture import Model
from moesim.model.load import load_model, model_presets
from moesim.routing.formats import trace_files
from moesim.routing.formats.tensorrt import META_FILE
from moesim.scenario.either import AnyScenario
from moesim.scenario.serving import ServingScenario
from moesim.serve.experts import SERVED_PLACEMENTS

SCENARIO_FILE = "scenario.yaml"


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


def named_files(scenario: AnyScenario) -> dict[str, Path]:
    """By the section that names each."""
    named = {"routing": scenario.routing.trace, "placement": scenario.placement}
    if isinstance(scenario, ServingScenario):
        named |= {"workload": scenario.workload.trace, "prefill_placement": scenario.prefill_placement}
    return {
        field: Path(each)
        for field, each in named.items()
        if isinstance(each, str | Path) and each not in SERVED_PLACEMENTS
    }


def _job(scenario: AnyScenario) -> dict[str, Any]:
    """The sections that only its kind has. Documents' lengths stand in place of their file."""
    if isinstance(scenario, ServingScenario):
        serve = {"engine": scenario.serve.engine} | scenario.serve.given()
        named = {"prefill_placement": scenario.prefill_placement} if scenario.prefill_placement else {}
        return {"serve": serve, "workload": scenario.workload.given(), **named}
    kept = {"train_tokens": scenario.train_tokens} if "train_tokens" in scenario.document else {}
    return {
        "plan": scenario.plan.given(),
        **kept,
        **({"budget": budget} if (budget := scenario.budget.given()) else {}),
    }


def _document(scenario: AnyScenario, names: Mapping[str, str]) -> dict[str, Any]:
    """`names` are those of its files, by section."""
    routing = scenario.routing.given() | ({"trace": names["routing"]} if "routing" in names else {})
    document = {
        "model": model_entry(load_model(scenario.document["model"], scenario.folder)),
        "topology": topology_entry(scenario.topology),
        "gpus": scenario.gpus,
        **_job(scenario),
        "routing": routing if routing.keys() - {"policy"} else scenario.routing.policy,
        "placement": scenario.placement,
        **({"name": scenario.name} if "name" in scenario.document else {}),
    }
    if "workload" in names:
        document["workload"]["trace"] = names["workload"]
    return document | {field: name for field, name in names.items() if field.endswith("placement")}


def portable_document(scenario: AnyScenario, folder: Path | None = None) -> dict[str, Any]:
    """Plain data with the same numbers. Only traces and placements are named by a path, from `folder` or its own."""
    files, folder = named_files(scenario), folder or scenario.folder
    return _document(scenario, {field: path.relative_to(folder).as_posix() for field, path in files.items()})


def served_document(scenario: AnyScenario, folder: Path) -> dict[str, Any]:
    """The scenario that the server was started on, with its traces and placements linked into a visitor's folder."""
    names = {}
    for field, path in named_files(scenario).items():
        files = trace_files(path) if field == "routing" else [path]
        beside = files[0].with_name(META_FILE)
        for file in {*files, *([beside] if beside.is_file() else [])}:
            (folder / field).mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (folder / field / file.name).symlink_to(file)
        names[field] = f"{field}/{files[0].name}" if len(files) == 1 else field
    return _document(scenario, names)


def bundle(scenario: AnyScenario) -> bytes:
    """A ZIP file of the scenario and the files that it names."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(SCENARIO_FILE, scenario.to_yaml())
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
