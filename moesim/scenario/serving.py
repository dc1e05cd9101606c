"""A serving scenario: one model, one cluster, one deployment, one workload."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from moesim.base.errors import InputError
from moesim.base.files import locate, noting_reads
from moesim.base.schema import Count, Record, parse, tidy_keys
from moesim.hardware.topology import MAX_GPUS, load_topology
from moesim.model.load import load_model
from moesim.routing.spec import load_routing, routed_model
from moesim.scenario.written import Written, is_serving, placement_source
from moesim.serve.experts import BALANCER, SERVED_PLACEMENTS
from moesim.serve.fields import Deployment, Workload
from moesim.serve.service import ServingSetup


class ServingFile(Record):
    version: Literal[1] = Field(1, description="Version of the file format.")
    name: Any = Field("", description="Shown in reports; the file's name by default.")
    model: Any = Field(description="A preset, a config.json or its folder, a Hugging Face id, or model fields.")
    topology: Any = Field(description="A preset, a topology file, or topology fields.")
    gpus: Count = Field(le=MAX_GPUS, description="GPUs of all pools.")
    serve: Deployment = Field(default_factory=Deployment, description="Deployment fields.")
    workload: Workload = Field(default_factory=Workload, description="Workload fields.")
    routing: Any = Field(
        "natural", description="A policy, a trace file, or routing fields. `eplb` is `natural` with that placement."
    )
    placement: Any = Field(
        "contiguous", description="`contiguous`, `round-robin`, `eplb` for the engine's balancer, or a placement file."
    )
    prefill_placement: Any = Field(
        None, description="That of the prefill pool; by default `placement`, if it is a name."
    )


@dataclass(frozen=True)
class ServingScenario(Written, ServingSetup):
    def _reread(self, document: Mapping[str, Any]) -> "ServingScenario":
        return serving_from_document(document, self.folder, self.path)

    def with_serve(self, serve: Deployment, gpus: int | None = None) -> "ServingScenario":
        gpus = gpus or self.gpus
        others = {
            name: value for name, value in self.overrides.items() if name.partition(".")[0] not in ("serve", "gpus")
        }
        document = {**self.document, "gpus": gpus, "serve": serve.given()}
        return replace(self, gpus=gpus, serve=serve, document=document, overrides=others)


def serving_from_document(document: Mapping[str, Any], folder: Path, path: Path | None = None) -> ServingScenario:
    is_serving(document)
    sections = tidy_keys(document)
    for section, record in (("serve", Deployment), ("workload", Workload)):
        if misplaced := sorted(sections.keys() & record.model_fields.keys()):
            name = misplaced[0]
            raise InputError(f"{name} belongs to {section}. Write {section}.{name}, or indent it under `{section}:`.")
    written = parse(ServingFile, _with_routing_resolved(sections))
    routing, workload = load_routing(written.routing, folder), written.workload
    with noting_reads() as named_files:
        model = routed_model(routing, load_model(written.model, folder))
        topology = load_topology(written.topology, folder)
    if workload.trace:
        trace = locate(str(workload.trace).strip(), folder).absolute()
        if not trace.is_file():
            raise InputError(f"workload.trace: there is no file {trace}. Check the path.")
        workload, named_files = workload.model_copy(update={"trace": trace}), [*named_files, trace]
    prefill_placement = written.prefill_placement
    return ServingScenario(
        name=str(written.name) or (path.stem if path else model.name),
        model=model,
        topology=topology,
        gpus=written.gpus,
        serve=written.serve,
        workload=workload,
        routing=routing,
        placement=placement_source(written.placement, folder, SERVED_PLACEMENTS),
        prefill_placement=prefill_placement and placement_source(prefill_placement, folder, SERVED_PLACEMENTS),
        document=sections,
        folder=folder,
        path=path,
        named_files=tuple(named_files),
    )


def _with_routing_resolved(sections: dict[str, Any]) -> dict[str, Any]:
    """In a table of runs, `routing` stands among the columns of `serve`, and may name the balancer."""
    sections = dict(sections)
    if isinstance(sections.get("serve"), Mapping) and "routing" in (serve := tidy_keys(sections["serve"])):
        if "routing" in sections:
            raise InputError("routing is given twice, in `serve` and outside it. Keep one.")
        sections |= {"routing": serve.pop("routing"), "serve": serve}
    if str(sections.get("routing")).strip().lower() == BALANCER:
        sections = {"placement": BALANCER} | sections | {"routing": "natural"}
    return sections
