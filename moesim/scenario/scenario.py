"""A scenario: one model, one cluster, one plan, one routing."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field
from yaml.representer import RepresenterError

from moesim.base.documents import parse_yaml, read_document, to_yaml
from moesim.base.errors import InputError
from moesim.base.files import is_confined, locate, noting_reads
from moesim.base.schema import Count, Positive, Record, field_name, parse, tidy_keys
from moesim.hardware.topology import MAX_GPUS, Topology, load_topology
from moesim.model.architecture import Model
from moesim.model.load import load_model
from moesim.routing.placement import NAMED_PLACEMENTS, Placement
from moesim.routing.spec import Routing, load_routing, routed_model, routing_fields
from moesim.train.plan.fields import Plan
from moesim.train.plan.frameworks import framework_objections


class ScenarioFile(Record):
    version: Literal[1] = Field(1, description="Version of the file format.")
    name: Any = Field("", description="Shown in reports; the file's name by default.")
    model: Any = Field(description="A preset, a config.json or its folder, a Hugging Face id, or model fields.")
    topology: Any = Field(description="A preset, a topology file, or topology fields.")
    gpus: Count = Field(le=MAX_GPUS, description="GPUs in the job.")
    plan: Plan = Field(description="Plan fields.")
    routing: Any = Field("natural", description="A policy, a trace file, or routing fields.")
    placement: Any = Field("contiguous", description="`contiguous`, `round-robin` or a placement file.")
    train_tokens: Positive = Field(1e12, description="The token budget behind GPU-hours, days and cost.")


@dataclass(frozen=True)
class Scenario:
    name: str
    model: Model
    topology: Topology
    gpus: int
    plan: Plan
    routing: Routing
    placement: Placement | str
    """A name, the absolute path of a file, or a placement made in memory."""
    train_tokens: float
    document: dict[str, Any] = field(repr=False, compare=False)
    """What the user wrote, with overrides applied. Its paths are relative to `folder`."""
    folder: Path = field(repr=False, compare=False)
    path: Path | None = field(default=None, repr=False, compare=False)
    named_files: tuple[Path, ...] = field(default=(), repr=False, compare=False)
    """Those that the model and the topology were read from."""

    def override(self, changes: Mapping[str, Any]) -> "Scenario":
        """A copy with dotted fields changed, as `--set` does: `{"plan.ep": 32}`. None removes a field."""
        changed = from_document(apply_changes(self.document, changes), self.folder, self.path)
        made_in_memory = isinstance(self.placement, Placement) and "placement" not in changes
        return replace(changed, placement=self.placement) if made_in_memory else changed

    def with_plan(self, plan: Plan) -> "Scenario":
        return replace(self, plan=plan, document={**self.document, "plan": plan.given()})

    def objections_to(self, plan: Plan) -> list[str]:
        """Why its framework cannot run the completed `plan` with this model, cluster and routing."""
        drops, pads = self.routing.capacity_factor is not None, self.routing.pad_to_capacity
        return framework_objections(plan, self.model, self.gpus, drops_tokens=drops, pads=pads)

    def to_yaml(self) -> str:
        try:
            return to_yaml({"version": 1, **self.document})
        except RepresenterError:
            raise InputError("the scenario holds an object made in memory. Save it to a file, and name that.") from None

    def input_files(self) -> list[Path]:
        """The files that an output must not replace."""
        files = [path for path in (self.path, *self.named_files) if path]
        if isinstance(self.placement, str) and self.placement not in NAMED_PLACEMENTS:
            files.append(Path(self.placement))
        if isinstance(self.routing.trace, Path):
            from moesim.routing.formats import trace_files

            files += trace_files(self.routing.trace)
        return files


def load(source: str | Path | Mapping[str, Any], overrides: Mapping[str, Any] | Iterable[str] = ()) -> Scenario:
    """Read a scenario from a YAML or JSON file, or from a mapping. `overrides` are as for `--set`."""
    changes = overrides if isinstance(overrides, Mapping) else parse_assignments(overrides)
    if isinstance(source, Mapping):
        return from_document(apply_changes(source, changes), Path.cwd())
    path = Path(source).absolute()
    return from_document(apply_changes(read_document(Path(source)), changes), path.parent, path)


def from_document(document: Mapping[str, Any], folder: Path, path: Path | None = None) -> Scenario:
    keys = tidy_keys(document).keys()
    if keys & {"model_type", "architectures", "hidden_size"}:
        raise InputError("this is a model's config, not a scenario. Name it as `model:` in one, or use `moesim model`.")
    if misplaced := sorted(keys & Plan.model_fields.keys()):
        raise InputError(f"{misplaced[0]} belongs to the plan. Write plan.{misplaced[0]}, or indent it under `plan:`.")
    written = parse(ScenarioFile, document)
    routing = load_routing(written.routing, folder)
    with noting_reads() as named_files:
        model = routed_model(routing, load_model(written.model, folder))
        topology = load_topology(written.topology, folder)
    return Scenario(
        name=str(written.name) or (path.stem if path else model.name),
        model=model,
        topology=topology,
        gpus=written.gpus,
        plan=written.plan,
        routing=routing,
        placement=_placement_source(written.placement, folder),
        train_tokens=written.train_tokens,
        document=tidy_keys(document),
        folder=folder,
        path=path,
        named_files=tuple(named_files),
    )


def _placement_source(source: Any, folder: Path) -> str:
    if not isinstance(source, str | Path):
        raise InputError(f"placement should be {', '.join(NAMED_PLACEMENTS)} or a file's path.")
    name = str(source).strip().lower().replace("_", "-")
    return name if name in NAMED_PLACEMENTS else str(locate(str(source).strip(), folder).absolute())


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    changes = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip() or not value.strip():
            raise InputError(f"--set {assignment!r} needs a field and a value, as in --set plan.ep=32.")
        changes[key] = parse_yaml(value, f"--set {key}")
    return changes


def _long_form(document: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = document.get(key)
    if key == "routing":
        value = routing_fields(value)
    if isinstance(value, Mapping):
        return tidy_keys(value)
    return {"base": value} if key in ("model", "topology") and value is not None else {}


_PATH_FIELDS = {"model", "topology", "routing", "placement", "base", "trace"}


def apply_changes(document: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    changed = tidy_keys(document)  # sections are copied as they are changed
    for dotted, value in changes.items():
        # A constant's own name may hold a dot.
        *parents, leaf = dotted.split(".", 2) if ".constants." in dotted else dotted.split(".")
        section = changed
        for key in map(field_name, parents):
            section[key] = dict(section.get(key) or {}) if key == "constants" else _long_form(section, key)
            section = section[key]
        leaf = leaf if "constants" in parents else field_name(leaf)
        if value is None:
            section.pop(leaf, None)
        elif leaf in _PATH_FIELDS and isinstance(value, str | Path) and _is_path_from_here(str(value)):
            section[leaf] = os.path.abspath(value)
        else:
            section[leaf] = value
    return changed


def _is_path_from_here(text: str) -> bool:
    """An override is typed in the working directory, so a path that exists there wins over the scenario's folder."""
    if is_confined():
        return False
    return os.path.exists(text) and (os.path.isfile(text) or os.sep in text or os.path.isfile(f"{text}/config.json"))
