"""Hands a scenario's plan to a framework's launcher, or its deployment to an inference engine."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from moesim.base.documents import to_comments
from moesim.base.errors import InputError, suggest_name
from moesim.interop.launch.dispatcher_flags import dispatcher_environment, dispatcher_flags
from moesim.interop.launch.flags import as_words
from moesim.interop.launch.megatron import (
    beyond_scripts,
    megatron_environment,
    megatron_flags,
    megatron_script,
    torch_environment,
)
from moesim.interop.launch.model_flags import beyond_flags
from moesim.interop.launch.offload_flags import activation_offload_flags, beyond_offload_flags
from moesim.interop.launch.torchtitan import (
    beyond_flavors,
    beyond_recipes,
    needs_flex,
    torchtitan_overrides,
    torchtitan_recipe,
)
from moesim.model.layout import COUNT_ENDS, EVEN, format_layout
from moesim.results.caveats import caveats_of
from moesim.scenario.either import AnyScenario, as_any_scenario
from moesim.scenario.scenario import Scenario
from moesim.scenario.written import Source
from moesim.train.job import Job
from moesim.train.plan.libraries import leaves_attention_open
from moesim.train.plan.support import TORCHTITAN_HYBRIDEP_SMS, missing_mechanisms, needs_hybrid_stack
from moesim.train.step import Step, prepare

EXPORT_FRAMEWORKS = ("megatron", "torchtitan")
_CONFIGURED_BY_HAND = ("transformers", "deepspeed", "fsdp2")  # too unlike Megatron for it to stand in unasked
MAX_REASONS = 8


class UnsupportedModel(InputError):
    """No plan of this model can be exported."""


@dataclass(frozen=True)
class ExportedLaunch:
    framework: str
    text: str
    """A bash script for Megatron, SGLang and vLLM; a Python module for torchtitan."""
    notes: list[str]
    caveats: list[str]
    """Of the simulated plan. `text` ends with them and the notes, as comments."""
    arguments: list[str] = field(default_factory=list)
    """Megatron's, word by word."""
    environment: dict[str, str] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)
    """torchtitan's config fields, by their dotted names."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def export_launch(
    scenario: AnyScenario | Source, framework: str | None = None, allow_oom: bool = False
) -> ExportedLaunch:
    """The launch of the plan that `simulate` prices under `framework`: by default the plan's own, or else Megatron.

    For a serving scenario, `framework` is `sglang` or `vllm`: by default its own engine. What does not fit in memory is
    an error, unless `allow_oom` is set.
    """
    scenario = as_any_scenario(scenario)
    if isinstance(scenario, Scenario):
        return _export_plan(scenario, framework, allow_oom)
    from moesim.interop.engines.export import export_service

    engine, script, notes = export_service(scenario, framework, allow_oom)
    return ExportedLaunch(engine, script + _closing_comments([], notes), notes, [])


def _closing_comments(caveats: list[str], notes: list[str]) -> str:
    comments = to_comments([*(f"Caveat: {caveat}" for caveat in caveats), *(f"Note: {note}" for note in notes)])
    return comments and f"\n{comments}"


def _export_plan(scenario: Scenario, framework: str | None, allow_oom: bool) -> ExportedLaunch:
    own = scenario.plan.framework
    default = own if own in (*EXPORT_FRAMEWORKS, *_CONFIGURED_BY_HAND) else "megatron"
    framework = (framework or default).strip().lower()
    if framework in _CONFIGURED_BY_HAND:
        raise InputError(
            f"there is no export for {framework}. Copy the plan that `moesim simulate` shows into your trainer's "
            "files, or move the job with --framework megatron or --framework torchtitan."
        )
    if framework not in EXPORT_FRAMEWORKS:
        raise InputError(f"there is no export for {framework!r}. {suggest_name(framework, EXPORT_FRAMEWORKS)}")
    if framework != own:
        scenario = scenario.with_plan(scenario.plan.replace(framework=framework, release=None))
    _check_model(scenario)
    step = prepare(scenario)
    layout = step.job.plan.layout.strip().lower()
    if framework != "megatron" or layout not in (EVEN, COUNT_ENDS) or needs_hybrid_stack(scenario.model):
        layout = format_layout(step.job.layout)
    resolved = replace(scenario, plan=step.job.plan.model_copy(update={"layout": layout}))
    if reasons := list(_unsupported(resolved, step.job)):
        raise InputError(
            f"{framework} cannot run this plan:\n"
            + "".join(f"  - {reason}\n" for reason in reasons)
            + f"Change those fields with --set, or run `moesim search` with --set plan.framework={framework}."
        )
    if not step.fits and not allow_oom:
        raise InputError(
            f"this plan does not fit in memory: it reserves {step.peak_reserved_gib:,.1f} of "
            f"{step.memory_limit_gib:.1f} GiB. Find one that does with `moesim search --open all`, or export it as it "
            "is with --allow-oom."
        )
    notes, caveats = list(_notes(step, resolved, own)), caveats_of(step)
    ending = _closing_comments(caveats, notes)
    if framework == "torchtitan":
        environment = torch_environment(resolved) | dispatcher_environment(step.job)
        recipe, overrides = torchtitan_recipe(resolved, environment) + ending, torchtitan_overrides(resolved)
        return ExportedLaunch(framework, recipe, notes, caveats, environment=environment, overrides=overrides)
    flags = megatron_flags(resolved) | dispatcher_flags(step.job) | activation_offload_flags(step.job)
    environment = megatron_environment(resolved) | dispatcher_environment(step.job)
    arguments = [word for name, value in flags.items() for word in as_words(name, value)]
    script = megatron_script(resolved, flags, environment) + ending
    return ExportedLaunch(framework, script, notes, caveats, arguments, environment)


def _check_model(scenario: Scenario) -> None:
    framework, model = scenario.plan.framework, scenario.model
    lost = beyond_flags(model, scenario.plan.seq_len) if framework == "megatron" else beyond_flavors(model)
    if reasons := missing_mechanisms(framework, model) or [
        f"no launch of {framework} can state {each}" for each in lost
    ]:
        raise UnsupportedModel(
            f"the launch would train another model than {model.name}:\n"
            + "".join(f"  - {reason}\n" for reason in reasons[:MAX_REASONS])
            + "Change the model with --set, or write the launch by hand from the plan that `moesim simulate` shows."
        )


def _unsupported(scenario: Scenario, job: Job) -> Iterator[str]:
    """What the framework lacks in the release that exports are written for, and what no launch can express."""
    plan = scenario.plan.model_copy(update={"release": "latest"})
    yield from scenario.unsupported(plan)
    if plan.framework == "torchtitan":
        yield from beyond_recipes(scenario)
    else:
        yield from beyond_scripts(scenario)
        yield from beyond_offload_flags(job)
    if scenario.placement != "contiguous":
        yield f"{plan.framework} has no placement but contiguous"


def _notes(step: Step, resolved: Scenario, own_framework: str) -> Iterator[str]:
    plan, model = step.job.plan, step.job.model
    if plan.framework != own_framework:
        yield f"the scenario names {own_framework}; simulate with --set plan.framework={plan.framework} for this launch"
    if model.experts and step.job.routing.policy == "balanced":
        yield "the launch does not force balanced routing, which would ruin training; a real router runs slower"
    if plan.packed and plan.framework == "megatron":
        yield "documents are told apart by the end-of-document token; for chat data, give --sft in place of the masking"
    if plan.packed and plan.framework == "torchtitan":
        yield "your recipe's dataloader must pack documents, as torchtitan's own text loaders do"
    if plan.lora_rank:
        yield "choose LoRA's alpha and load the base checkpoint in your recipe"
    if plan.framework == "megatron" and "mamba" in model.modules:
        yield "a model names no activation or positions; Nemotron's are --squared-relu --position-embedding-type none"
    if plan.framework == "torchtitan" and plan.cp > 1 and plan.cp_comm == "ring":
        yield "torchtitan gathers keys where moesim prices a ring"
    if plan.framework == "torchtitan" and plan.attention_kernel != "flex" and needs_flex(resolved):
        yield "torchtitan runs this attention only in FlexAttention; simulate with --set plan.attention_kernel=flex"
    if (
        plan.framework == "torchtitan"
        and plan.dispatcher == "hybridep"
        and step.job.dispatcher_sms != TORCHTITAN_HYBRIDEP_SMS
    ):
        yield f"torchtitan fixes HybridEP's SMs; simulate with --set plan.dispatcher_sms={TORCHTITAN_HYBRIDEP_SMS}"
    if plan.framework == "megatron" and leaves_attention_open(plan, model, step.job.topology):
        yield "FlashAttention takes no sinks in Transformer Engine, so its fused kernel runs where flash2 is priced"
    if plan.dispatcher == "deepep" and step.job.topology.generation.startswith("cdna"):
        yield "DeepEP itself is written for NVIDIA's GPUs; install its port to ROCm"
    if plan.dispatcher == "deepep" and step.job.topology.needs_proxy and step.job.ep_domains > 1:
        yield "DeepEP itself needs InfiniBand or RoCE between nodes; install a port of it to this network"
    if plan.framework == "torchtitan" and "norm" in plan.unfused:
        yield "PyTorch's RMSNorm is now one kernel, so norms will be faster than priced"
    if plan.framework == "megatron" and plan.loss_kernel == "fused" and "upcast" not in plan.unfused:
        yield "Megatron allows Transformer Engine's fused loss from its release 2.19; older ones were unstable"
