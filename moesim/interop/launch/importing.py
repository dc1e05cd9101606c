"""Turns a Megatron launch script into a scenario."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from moesim.base.documents import parse_json
from moesim.base.errors import InputError
from moesim.base.files import read_text
from moesim.base.schema import Count, Record, field_name, parse
from moesim.hardware.topology import MAX_GPUS, TopologySource
from moesim.interop.launch.dispatcher_flags import launched_sms
from moesim.interop.launch.flags import ASSUMED, ASSUMED_WITH_EXPERTS, Arguments
from moesim.interop.launch.launcher import Allocation, allocation_of, binds_ranks
from moesim.interop.launch.model_flags import matching_preset, read_model
from moesim.interop.launch.offload_flags import offloads_activations, read_activation_offload
from moesim.interop.launch.plan_flags import companion_flags, read_capacity, read_plan
from moesim.interop.launch.questions import require_answers
from moesim.interop.launch.script import MAX_SCRIPT_BYTES, Launch, Script
from moesim.interop.launch.spelling import harmless_flags, megatron_flag_names
from moesim.interop.launch.switch_flags import attention_is_unfused, read_switches
from moesim.model.architecture import Model
from moesim.model.load import load_model
from moesim.scenario.overrides import apply_changes, parse_assignments
from moesim.scenario.scenario import Scenario, load
from moesim.train.job import Job
from moesim.train.plan.defaults import complete_plan
from moesim.train.plan.fields import Plan

_REMARK = re.compile(r"^[ \t]*# moesim: (\{.*)$", re.MULTILINE)
DOCUMENT_FIELDS = ("mean_document_len", "document_lens")
_UNFUSED_ATTENTION = (
    "the script runs attention without a fused kernel. It is priced as PyTorch's eager attention, which makes more "
    "passes over the scores than Megatron's, so the real step may be somewhat faster and smaller"
)
_NO_PRECISION = (
    "the script has neither --bf16 nor --fp16, so Megatron would train in FP32, which moesim cannot cost. The scenario "
    "is BF16: right if the flag is given elsewhere, and otherwise far too fast and too small"
)


class Remark(Record):
    """What no flag can tell. An exported script carries it in a comment."""

    version: Literal[1] = 1
    topology: Any = None
    model: dict[str, Any] = Field({}, description="Fields that Megatron lacks.")
    parts_per_layer: list[Count] = Field([], description="Megatron makes a layer of each part of a hybrid.")
    routing: dict[str, Any] = Field({}, description="Without the capacity, which has flags.")
    documents: dict[str, Any] = Field({}, description="The plan's fields on the lengths of packed documents.")
    release: str = "latest"
    train_tokens: float | None = None
    budget: dict[str, Any] = Field({}, description="Its ramp and phases too, though the flags are those of one plan.")

    def comment(self) -> str:
        return "# moesim: " + json.dumps({"version": self.version} | self.given())


@dataclass(frozen=True)
class ImportedLaunch:
    scenario: Scenario
    unmodelled_flags: tuple[str, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    """Why the scenario may be another job altogether."""
    measured: dict[str, Any] | None = None
    """Of a log: its step time and memory."""

    @property
    def costly_flags(self) -> list[str]:
        """The unmodelled flags that can change step time or memory: all but those on the harmless list."""
        return [flag for flag in self.unmodelled_flags if flag[2:] not in harmless_flags()]

    def flag_notes(self) -> list[str]:
        costly = self.costly_flags
        foreign = [flag for flag in costly if flag[2:] not in megatron_flag_names()]
        groups = {
            "not modelled, and can change time or memory": [flag for flag in costly if flag not in foreign],
            "not modelled, not known as Megatron's, and can change time or memory": foreign,
            "no effect on a step": [flag for flag in self.unmodelled_flags if flag not in costly],
        }
        return [f"{title}: {' '.join(flags)}" for title, flags in groups.items() if flags]

    def to_dict(self) -> dict[str, Any]:
        return {
            "scenario": self.scenario.document,
            "unmodelled_flags": list(self.unmodelled_flags),
            "costly_flags": self.costly_flags,
            "notes": list(self.notes),
            "warnings": list(self.warnings),
        } | ({} if self.measured is None else {"measured": self.measured})


def import_launch(
    path: str | Path,
    gpus: int | None = None,
    topology: TopologySource | None = None,
    overrides: Mapping[str, Any] | Iterable[str] = (),
    variables: Mapping[str, str] | None = None,
    arguments: Sequence[str] | None = None,
    skip_unread: bool = False,
) -> ImportedLaunch:
    """`gpus` and `topology` replace what the script tells, `variables` its shell variables, `overrides` any field.

    `arguments` are the script's own. With `skip_unread`, a sourced file that is missing is taken to set nothing.
    """
    text = read_text(Path(path), MAX_SCRIPT_BYTES)
    try:
        return parse_launch(text, gpus, topology, overrides, variables, arguments, skip_unread, Path(path))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_launch(
    text: str,
    gpus: int | None = None,
    topology: TopologySource | None = None,
    overrides: Mapping[str, Any] | Iterable[str] = (),
    variables: Mapping[str, str] | None = None,
    script_arguments: Sequence[str] | None = None,
    skip_unread: bool = False,
    path: Path | None = None,
) -> ImportedLaunch:
    changes = dict(overrides) if isinstance(overrides, Mapping) else parse_assignments(overrides)
    script = Script(path, variables or {}, skip_unread)
    launch = script.find_launch(text, script_arguments)
    arguments, allocation = Arguments(launch.arguments), allocation_of(launch.launcher, launch.sbatch)
    comment = _REMARK.search(text)
    remark = parse(Remark, parse_json(comment[1], "its moesim comment") if comment else {}, "its moesim comment")

    gpus = allocation.gpus if gpus is None else gpus
    topology = topology or remark.topology or allocation.topology
    unknown = launch.doubt + arguments.unknown + (allocation.unknown if gpus is None else "")
    require_answers(script.unknowns.within(unknown), gpus is None and not allocation.unknown, topology is None)
    assert gpus is not None
    if not 0 < gpus <= MAX_GPUS:
        raise InputError(f"{gpus:,} GPUs are outside the limits of 1 to {MAX_GPUS:,}. Give --gpus.")

    notes = list(script.notes)
    model, written = named_model(read_model(arguments, remark.parts_per_layer) | remark.model, changes, notes)
    recompute_is_set = "plan.recompute" in map(field_name, changes)
    document: dict[str, Any] = {"model": written, "topology": None, "gpus": gpus}
    document |= read_job(arguments, launch.environment, model, gpus, notes, recompute_is_set, remark.routing)
    plan = document["plan"]
    plan["cpu_binding"] = binds_ranks(launch.launcher)
    plan |= {} if remark.release == "latest" else {"release": remark.release}
    if plan.get("packed"):
        plan |= {name: remark.documents[name] for name in DOCUMENT_FIELDS if name in remark.documents}
    if remark.budget:
        document["budget"] = remark.budget
    if remark.train_tokens:
        document["train_tokens"] = remark.train_tokens
    scenario = load_job(apply_changes(document, {"topology": topology}), arguments, changes, notes)

    unmodelled = unmodelled_flags(arguments, scenario, model)
    warnings: tuple[str, ...] = () if arguments.names("bf16") or arguments.names("fp16") else (_NO_PRECISION,)
    if attention_is_unfused(arguments, launch.environment):
        warnings += (_UNFUSED_ATTENTION,)
    return ImportedLaunch(scenario, tuple(unmodelled), (*notes, *_launch_notes(launch, allocation, scenario)), warnings)


def read_job(
    arguments: Arguments,
    environment: Mapping[str, str],
    model: Model,
    gpus: int,
    notes: list[str],
    recompute_is_set: bool,
    routing: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """A scenario's `plan` and `routing`, as far as they can be told without the cluster."""
    plan: dict[str, Any] = read_plan(arguments, model, gpus, notes, recompute_is_set) | {"framework": "megatron"}
    plan |= read_switches(arguments, environment, model, plan, notes)
    if not model.experts:
        return {"plan": plan}
    if arguments.has("moe-router-force-load-balancing"):
        routing = {"policy": "balanced"}
    return {"plan": plan, "routing": {**(routing or {}), **read_capacity(arguments)} or "natural"}


def load_job(
    document: Mapping[str, Any], arguments: Arguments, changes: Mapping[str, Any], notes: list[str]
) -> Scenario:
    """With the fields that follow from the job on its cluster."""
    plan = dict(document["plan"])
    named_sms = plan.pop("dispatcher_sms", 0)
    scenario = load({**document, "plan": plan}, changes)
    job = Job(scenario, _completed(scenario))
    rest: dict[str, Any] = launched_sms(named_sms, job, notes)
    if offloads_activations(arguments):
        rest |= read_activation_offload(arguments, job, notes)
    return load({**document, "plan": plan | rest}, changes) if rest else scenario


def unmodelled_flags(arguments: Arguments, scenario: Scenario, model: Model) -> list[str]:
    return arguments.unused(ASSUMED | ASSUMED_WITH_EXPERTS | companion_flags(_completed(scenario), model))


def _completed(scenario: Scenario) -> Plan:
    return complete_plan(scenario.plan, scenario.model, scenario.topology, scenario.gpus)


def named_model(fields: dict[str, Any], changes: Mapping[str, Any], notes: list[str]) -> tuple[Model, Any]:
    """The model, and the shortest way to write it."""
    if "model.vocab" in changes:
        fields["vocab"] = changes["model.vocab"]
    model = parse(Model, {"vocab": 1} | fields, "model")
    preset = matching_preset(model, any_vocab="vocab" not in fields)
    if "vocab" not in fields:
        if not preset:
            raise InputError("only the tokenizer's files tell the vocabulary's size. Give --set model.vocab=SIZE.")
        notes.append(f"no vocabulary size is given, so it is that of {preset}, whose other sizes match")
    return (load_model(preset), preset) if preset else (model, model.given())


def document_notes(plan: Plan) -> Iterable[str]:
    if plan.packed and not (plan.mean_document_len or plan.document_lens):
        yield (
            "only the data tell how long the packed documents are, and longer ones take more time in attention. Set "
            "plan.mean_document_len or plan.document_lens"
        )


def _launch_notes(launch: Launch, allocation: Allocation, scenario: Scenario) -> Iterable[str]:
    per_node = scenario.topology.gpus_per_node
    if allocation.gpus_per_node not in (None, per_node, scenario.gpus):
        yield f"the script starts {allocation.gpus_per_node} ranks a node, but the topology has {per_node} GPUs a node"
    yield from document_notes(scenario.plan)
    if scenario.plan.a2a_overlap and launch.environment["CUDA_DEVICE_MAX_CONNECTIONS"] == "1":
        yield "CUDA_DEVICE_MAX_CONNECTIONS=1 holds back the all-to-all overlap that moesim prices; raise it to 32"
