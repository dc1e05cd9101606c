"""Fills the cells that a published benchmark leaves empty, as its authors would have tuned them."""

from collections.abc import Iterator
from itertools import product
from math import inf
from typing import Any

from moesim.base.errors import InputError, divisors
from moesim.model.layout import COUNT_ENDS, format_layout, is_layout_string
from moesim.scenario.scenario import Scenario
from moesim.software.frameworks import FRAMEWORKS, is_before, release_of
from moesim.train.plan.fields import SWITCHES, Plan
from moesim.train.plan.support import unsupported
from moesim.train.shared import Shared
from moesim.train.step import Step, prepare

MICRO_BATCHES = (1, 2, 4, 8)
VIRTUAL_STAGES = (1, 2, 3, 4, 6, 8)
# Ways to save memory, cheapest first.
_STATE_SAVINGS: tuple[dict[str, str], ...] = (
    {},
    {"optimizer_precision": "bf16"},
    {"optimizer_precision": "bf16", "grad_precision": "bf16"},
)
_RECOMPUTE = (
    "none",
    "mla_up_proj",
    "layernorm+moe_act",
    "layernorm+mla_up_proj+moe_act",
    "layernorm+moe",
    "mlp",
    "selective",
    "full",
)


def tuned_step(scenario: Scenario, shared: Shared) -> Step:
    """A benchmark's software is known, so every switch counts as given."""
    plan = _fastest(scenario, shared).job.plan
    given = {name: getattr(plan, name) for name in (*plan.model_fields_set, *SWITCHES)}
    return prepare(scenario.with_plan(scenario.plan.replace(**given)), shared)


def _fastest(scenario: Scenario, shared: Shared) -> Step:
    """The fastest way to fill the open cells that fits and that the framework can run, saving no more than it must."""
    steps: list[tuple[int, Step]] = []
    first_error, fewest = None, inf
    for savings in _memory_savings(scenario.plan):
        for choice in _speed_choices(scenario):
            try:
                plan = scenario.plan.replace(**savings | choice)
                step = prepare(scenario.with_plan(plan.replace(**_split(scenario, plan))), shared)
            except InputError as error:
                first_error = first_error or error
                continue
            # The row's own cells may already be unsupported; what is filled in must add none.
            reasons = len(unsupported(step.job.plan, scenario.model, scenario.topology, scenario.gpus))
            steps.append((reasons, step))
            fewest = min(fewest, reasons)
        if fitting := [step for reasons, step in steps if reasons == fewest and step.fits]:
            return min(fitting, key=lambda step: step.seconds) if len(fitting) > 1 else fitting[0]
    if not steps and first_error:
        raise first_error
    return min(steps, key=lambda each: (each[0], each[1].peak_reserved_gib))[1]


def _memory_savings(plan: Plan) -> Iterator[dict[str, Any]]:
    has = {"none", *FRAMEWORKS[plan.framework].runs.recompute}
    ladder = [modules for modules in _RECOMPUTE if has.issuperset(modules.split("+"))]
    ways = list(product(ladder[: 1 if "recompute" in plan.model_fields_set else None], _STATE_SAVINGS))
    if plan.framework != "megatron":  # these recompute before they give up precision
        ways.sort(key=lambda way: len(way[1]))
    for recompute, states in ways:
        yield {name: v for name, v in {**states, "recompute": recompute}.items() if name not in plan.model_fields_set}


def _speed_choices(scenario: Scenario) -> Iterator[dict[str, Any]]:
    plan, layers = scenario.plan, scenario.model.layers
    options: dict[str, Any] = {"micro_batch": MICRO_BATCHES}
    if plan.fsdp and plan.framework == "megatron":  # it reduces gradients in every micro-batch
        options["grad_precision"] = ("bf16",)
    interleaves = plan.schedule == "interleaved" or not (
        "schedule" in plan.model_fields_set or plan.framework == "deepseek"
    )
    if plan.pp > 1 and interleaves and not is_layout_string(plan.layout):
        even = [count // plan.pp for count in (layers, layers + 2) if count % plan.pp == 0]
        options["vp"] = sorted({vp for count in even for vp in divisors(count)}) or VIRTUAL_STAGES
    options |= release_of(plan.framework, plan.release).tuned
    if not scenario.model.experts or (plan.ep == 1 and "ep" in plan.model_fields_set):
        options = {name: values for name, values in options.items() if name not in ("dispatcher", "a2a_overlap")}
    # Megatron's benchmarks took up its fused MXFP8 experts first where they captured whole iterations.
    since = "2026" if "full_iteration" in plan.cuda_graphs else "2026-06"
    if (plan.framework, plan.precision) == ("megatron", "mxfp8") and not is_before(plan.release, since):
        options["expert_kernel"] = ("fused",)
    options = {name: values for name, values in options.items() if name not in plan.model_fields_set}
    for values in product(*options.values()):
        yield dict(zip(options, values, strict=True))


def _split(scenario: Scenario, plan: Plan) -> dict[str, str]:
    """Frameworks give every stage the same number of layers where they can, and the last stage what is left."""
    model, stages = scenario.model, plan.pp * plan.vp
    if "layout" in plan.model_fields_set or stages == 1 or plan.schedule not in ("1f1b", "interleaved"):
        return {}
    if model.layers % stages and (model.layers + 2) % stages == 0:
        return {"layout": COUNT_ENDS}
    each = -(-model.layers // stages)
    if (rest := model.layers - each * (stages - 1)) < 0:
        return {}
    layout = ("E" + "t" * each, *["t" * each] * (stages - 2), "t" * rest + "m" * model.mtp_layers + "L")
    return {"layout": format_layout(layout)}
