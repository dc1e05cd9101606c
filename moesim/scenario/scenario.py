"""A training scenario: one model, one cluster, one plan, one routing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from moesim.base.errors import InputError, suggest_name
from moesim.base.files import locate, noting_reads
from moesim.base.schema import Count, Positive, Record, parse, tidy_keys
from moesim.hardware.constants import declared
from moesim.hardware.topology import MAX_GPUS, Topology, load_topology
from moesim.model.architecture import Model
from moesim.model.load import Derivation, load_model
from moesim.routing.placement import NAMED_PLACEMENTS
from moesim.routing.spec import Routing, load_routing, routed_model
from moesim.scenario.overrides import Overrides, parts_of
from moesim.scenario.written import Source, Written, is_serving, placement_source, read_scenario
from moesim.serve.fields import Deployment, Workload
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
    "serve": [*Deployment.model_fields],
    "workload": [*Workload.model_fields],
}
NOT_TRAINING = (
    "this is a serving scenario, and only a training one will do here. Give one with a `plan`, or use simulate, "
    "compare, search, sweep, what-if, place or export."
)


@dataclass(frozen=True)
class Scenario(Written, Setup):
    train_tokens: float
    budget: Budget

    def _reread(self, document: Mapping[str, Any]) -> "Scenario":
        return from_document(document, self.folder, self.path)

    def with_plan(self, plan: Plan) -> "Scenario":
        others = {name: value for name, value in self.overrides.items() if name.partition(".")[0] != "plan"}
        return replace(self, plan=plan, document={**self.document, "plan": plan.given()}, overrides=others)


def load(source: Source, overrides: Overrides = ()) -> Scenario:
    """A training scenario, for what takes no other kind."""
    if isinstance(source, Written) and is_serving(source.document):
        raise InputError(NOT_TRAINING)
    return read_scenario(source, overrides, from_document)


def from_document(document: Mapping[str, Any], folder: Path, path: Path | None = None) -> Scenario:
    keys = tidy_keys(document).keys()
    if keys & {"model_type", "architectures", "hidden_size"}:
        raise InputError("this is a model's config, not a scenario. Name it as `model:` in one, or use `moesim model`.")
    if is_serving(document):
        raise InputError(NOT_TRAINING)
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
        placement=placement_source(written.placement, folder, NAMED_PLACEMENTS),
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


def require_field(name: str, file: type[Record] = ScenarioFile) -> None:
    """Raise unless some scenario of that kind has this dotted field. Its value is not looked at."""
    section, *inside = parts_of(name)
    if section not in file.model_fields:
        own = [each for each in ("plan", "serve", "workload") if each in file.model_fields]
        known = [*file.model_fields, *(f"{each}.{field}" for each in own for field in SECTION_FIELDS[each])]
        raise InputError(f"unknown key {section!r}. {suggest_name(section, known)}")
    if inside and inside[0] not in (known := SECTION_FIELDS.get(section, [])):
        advice = suggest_name(inside[0], known) if known else f"Give {section} alone."
        raise InputError(f"{section}: unknown key {inside[0]!r}. {advice}")
    if inside[:1] == ["constants"] and inside[1:] and inside[1].rpartition(".")[2] not in declared():
        raise InputError(f"unknown constant {inside[1]!r}. {suggest_name(inside[1], declared())}")
