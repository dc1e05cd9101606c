"""A first plan for a newly chosen model. It is quick to find, and fits if it can; a search finds faster ones."""

from collections.abc import Iterator
from dataclasses import replace

from moesim.base.errors import InputError
from moesim.model.sizes import model_sizes
from moesim.scenario.scenario import Scenario
from moesim.train.plan.defaults import holds_degrees
from moesim.train.plan.fields import SWITCHES, Plan
from moesim.train.plan.support import missing_mechanisms
from moesim.train.step import prepare

USUAL_STEP_TOKENS = 2**22
LARGE_STEP_TOKENS = 2**24
LARGE_MODEL_PARAMETERS = 200e9
_OF_THE_JOB = (
    *("seq_len", "precision", "optimizer", "lora_rank", "lora_targets", "base_weights", "quantized_experts"),
    *("packed", "mean_document_len", "document_lens"),
)
_OF_THE_FRAMEWORK = ("framework", "release", "offload", "offload_share", "activation_offload_share", *SWITCHES)


def starting_plan(scenario: Scenario, before: Scenario) -> Plan:
    """Keeps what `before` says of the job. The degrees are left open, so that they follow the number of GPUs."""
    kept = _OF_THE_JOB + (_OF_THE_FRAMEWORK if _keeps_framework(scenario) else ())
    plan = Plan(global_batch=before.plan.global_batch).replace(
        **{name: getattr(before.plan, name) for name in before.plan.model_fields_set.intersection(kept)}
    )
    is_fine_tuning = plan.lora_rank or holds_degrees(plan)  # whose batch suits the data, and not the model
    if not is_fine_tuning:
        plan = plan.replace(global_batch=_usual_batch(scenario))
    for candidate in _candidates(plan, scenario):
        try:
            step = prepare(replace(scenario, plan=candidate))
        except InputError:
            continue
        if step.fits and not scenario.unsupported(step.job.plan):
            return candidate
    return plan


def _keeps_framework(scenario: Scenario) -> bool:
    """DeepSeek's stack is not public, so no launch script would have the speed that it shows."""
    framework = scenario.plan.framework
    return framework != "deepseek" and not missing_mechanisms(framework, scenario.model)


def _usual_batch(scenario: Scenario) -> int:
    """A multiple of the GPUs, which any degrees divide."""
    is_large = model_sizes(scenario.model).parameters > LARGE_MODEL_PARAMETERS
    sequences = (LARGE_STEP_TOKENS if is_large else USUAL_STEP_TOKENS) / scenario.plan.seq_len
    return max(round(sequences / scenario.gpus), 1) * scenario.gpus


def _candidates(plan: Plan, scenario: Scenario) -> Iterator[Plan]:
    for each in (plan, plan.replace(recompute="full")):
        if scenario.model.experts and scenario.gpus > scenario.topology.gpus_per_domain:
            yield each.replace(dispatcher="deepep")
        yield each
