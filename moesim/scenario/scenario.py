"""A scenario: one model, one cluster, one plan, one routing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field
from yaml.representer import RepresenterError

from moesim.base.documents import read_document, to_yaml
from moesim.base.errors import InputError, suggest_name
from moesim.base.files import locate, noting_reads
from moesim.base.schema import Count, Positive, Record, parse, tidy_keys
from moesim.hardware.constants import declared
from moesim.hardware.topology import MAX_GPUS, Topology, load_topology
from moesim.model.architecture import Model
from moesim.model.load import Derivation, load_model
from moesim.routing.placement import NAMED_PLACEMENTS, Placement
from moesim.routing.spec import Routing, load_routing, routed_model
from moesim.scenario.overrides import Overrides, apply_changes, changes_of, layered, parts_of
from moesim.train.budget.fields import Budget
from moesim.train.job import Setup
from moesim.train.plan.documents import read_lengths
from moesim.train.plan.fields import Plan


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
    budget: Budget = Field(default_factory=Budget, description="Failures, checkpoints, spares, a ramp and phases.")


SECTION_FIELDS = {
    "plan": [*Plan.model_fields],
    "topology": ["base", "topology_conf", *Topology.model_fields],
    "model": ["base", *Model.model_fields, *Derivation.model_fields],
    "routing": [*Routing.model_fields],
    "budget": [*Budget.model_fields],
}


@dataclass(frozen=True)
class Scenario(Setup):
    name: str
    train_tokens: float
    budget: Budget
    document: dict[str, Any] = field(repr=False, compare=False)
    """What the user wrote, with overrides applied. Its paths are relative to `folder`."""
    folder: Path = field(repr=False, compare=False)
    path: Path | None = field(default=None, repr=False, compare=False)
    named_files: tuple[Path, ...] = field(default=(), repr=False, compare=False)
    """Those that the model, the topology and the documents' lengths were read from."""
    overrides: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """Those in `document`, by dotted field."""

    def override(self, changes: Mapping[str, Any]) -> "Scenario":
        """A copy with dotted fields changed, as `--set` does: `{"plan.ep": 32}`. None removes a field.

        An earlier override of `topology.nic_gbps` outlasts a later one of `topology`, as it would in one mapping.
        """
        changes = changes_of(changes)
        applied = layered(self.overrides, changes)
        changed = from_document(apply_changes(self.document, applied), self.folder, self.path)
        made_in_memory = isinstance(self.placement, Placement) and "placement" not in changes
        placement = self.placement if made_in_memory else changed.placement
        replaced = tuple(f"{name}." for name in changes)
        untouched = {name: value for name, value in self.overrides.items() if not name.startswith(replaced)}
        return replace(changed, placement=placement, overrides=untouched | applied)

    def with_plan(self, plan: Plan) -> "Scenario":
        others = {name: value for name, value in self.overrides.items() if name.partition(".")[0] != "plan"}
        return replace(self, plan=plan, document={**self.document, "plan": plan.given()}, overrides=others)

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


def load(source: str | Path | Mapping[str, Any], overrides: Overrides = ()) -> Scenario:
    """Read a scenario from a YAML or JSON file, or from a mapping. `overrides` are as for `--set`, in any order."""
    changes = changes_of(overrides)
    if isinstance(source, Mapping):
        scenario = from_document(apply_changes(source, changes), Path.cwd())
    else:
        path = Path(source).absolute()
        scenario = from_document(apply_changes(read_document(Path(source)), changes), path.parent, path)
    return replace(scenario, overrides=changes)


def from_document(document: Mapping[str, Any], folder: Path, path: Path | None = None) -> Scenario:
    keys = tidy_keys(document).keys()
    if keys & {"model_type", "architectures", "hidden_size"}:
        raise InputError("this is a model's config, not a scenario. Name it as `model:` in one, or use `moesim model`.")
    if misplaced := sorted(keys & Plan.model_fields.keys()):
        raise InputError(f"{misplaced[0]} belongs to the plan. Write plan.{misplaced[0]}, or indent it under `plan:`.")
    with noting_reads() as named_files:
        written = parse(ScenarioFile, _with_lengths_read(document, folder))
    _check_phase_fields(written.budget)
    routing = load_routing(written.routing, folder)
    with noting_reads() as of_hardware_and_model:
        model = routed_model(routing, load_model(written.model, folder))
        topology = load_topology(written.topology, folder)
    names_mtp = isinstance(written.model, Mapping) and "mtp_layers" in tidy_keys(written.model)
    if model.mtp_layers and written.plan.software.runs_transformers and not names_mtp:
        notes = (*model.notes, "its MTP layers are left out, as transformers does not load them")
        model = model.replace(mtp_layers=0, mtp_pattern=(), tied_mtp=False, notes=notes)
    return Scenario(
        name=str(written.name) or (path.stem if path else model.name),
        model=model,
        topology=topology,
        gpus=written.gpus,
        plan=written.plan,
        routing=routing,
        placement=_placement_source(written.placement, folder),
        train_tokens=_train_tokens(written),
        budget=written.budget,
        document=tidy_keys(document),
        folder=folder,
        path=path,
        named_files=(*named_files, *of_hardware_and_model),
    )


@contextmanager
def errors_within(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}" if where else str(error)) from None


def _check_phase_fields(budget: Budget) -> None:
    for at, phase in enumerate(budget.phases):
        with errors_within(f"budget.phases.{at}"):
            for name in phase.changes:
                require_field(name)


def _train_tokens(written: ScenarioFile) -> float:
    if not written.budget.phases:
        return written.train_tokens
    given = written.train_tokens if "train_tokens" in written.model_fields_set else None
    return sum(written.budget.phase_tokens(given))


def _with_lengths_read(document: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    sections = tidy_keys(document)
    plan = tidy_keys(sections["plan"]) if isinstance(sections.get("plan"), Mapping) else {}
    if isinstance(name := plan.get("document_lens"), str | Path):
        sections["plan"] = plan | {"document_lens": read_lengths(locate(str(name).strip(), folder))}
    return sections


def require_field(name: str) -> None:
    """Raise unless some scenario has this dotted field. Its value is not looked at."""
    section, *inside = parts_of(name)
    if section not in ScenarioFile.model_fields:
        known = [*ScenarioFile.model_fields, *(f"plan.{field}" for field in Plan.model_fields)]
        raise InputError(f"unknown key {section!r}. {suggest_name(section, known)}")
    if inside and inside[0] not in (known := SECTION_FIELDS.get(section, [])):
        advice = suggest_name(inside[0], known) if known else f"Give {section} alone."
        raise InputError(f"{section}: unknown key {inside[0]!r}. {advice}")
    if inside[:1] == ["constants"] and inside[1:] and inside[1].rpartition(".")[2] not in declared():
        raise InputError(f"unknown constant {inside[1]!r}. {suggest_name(inside[1], declared())}")


def _placement_source(source: Any, folder: Path) -> str:
    if not isinstance(source, str | Path):
        raise InputError(f"placement should be {', '.join(NAMED_PLACEMENTS)} or a file's path.")
    name = str(source).strip().lower().replace("_", "-")
    return name if name in NAMED_PLACEMENTS else str(locate(str(source).strip(), folder).absolute())
