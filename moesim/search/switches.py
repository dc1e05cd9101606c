"""The software switches that a plan leaves off, and that its framework can turn on."""

from collections.abc import Iterator
from typing import Any, get_args

from moesim.base import units
from moesim.routing.placement import count_slots
from moesim.train.job import Job
from moesim.train.plan.defaults import complete_plan
from moesim.train.plan.fields import Plan
from moesim.train.plan.legality import IllegalPlan, modules_lacking
from moesim.train.step import Step

LEAST_SPEEDUP = 1.001
LEAST_SAVING_GIB = 0.1
# Not master_weights, which changes numerics; nor cpu_binding, whose gain is that of all a benchmark does for its host.
_FLAGS = ("compile", "permute_fusion", "fp8_param_gather")
_KERNELS = ("attention_kernel", "expert_kernel", "loss_kernel")
_NEVER_BETTER = {"attention_kernel": "eager"}  # it is what runs where no other kernel does
_GRAPHS = (  # widest first; not full_iteration, whose buffers must be sized for the worst routing
    ("attn", "mamba", "mlp", "moe_router", "moe_preprocess"),
    ("attn", "mamba", "moe_router", "moe_preprocess"),
    ("attn", "mamba", "moe_router"),
    ("mamba", "moe_router", "moe_preprocess"),
    ("attn", "mamba"),
    ("moe_router",),
)


def switch_changes(plan: Plan) -> Iterator[tuple[str, dict[str, Any]]]:
    values: list[tuple[str, Any]] = [(name, True) for name in _FLAGS]
    values += [(name, kernel) for name in _KERNELS for kernel in get_args(Plan.model_fields[name].annotation)]
    for name, value in values:
        if value not in (getattr(plan, name), _NEVER_BETTER.get(name)):
            yield f"{name}={units.setting(value)}", {name: value}
    for operator in plan.unfused:
        yield f"fuse {operator}", {"unfused": [each for each in plan.unfused if each != operator]}


def switched_plan(job: Job, **change: Any) -> Plan | None:
    """The job's plan after the change, complete; None if the GPU or the framework rules the change out."""
    setup, slots = job.setup, count_slots(job.setup.placement, job.model)
    try:
        plan = complete_plan(job.plan.replace(**change), job.model, job.topology, job.gpus, slots)
    except IllegalPlan:
        return None
    return plan if set(setup.unsupported(plan)) <= set(setup.unsupported(job.plan)) else None


def widest_graphs(job: Job) -> list[str]:
    """The CUDA graph scopes that launch with the job's plan; none if there are none."""
    lacking = modules_lacking(job.model) | ({"mlp"} - job.model.modules)
    if job.plan.packed:  # its attention has no fixed shape
        lacking.add("attn")
    options = ([name for name in scopes if name not in lacking] for scopes in _GRAPHS)
    return next((scopes for scopes in options if scopes and switched_plan(job, cuda_graphs=scopes)), [])


def wider_graphs(job: Job) -> tuple[str, ...]:
    """`widest_graphs`, if they capture all that the plan's do and more."""
    widest = widest_graphs(job)
    return tuple(sorted(widest)) if set(widest) > set(job.plan.cuda_graphs) else ()


def overlap_changes(job: Job) -> Iterator[dict[str, Any]]:
    """The options that would hide traffic or launches which this job has."""
    plan = job.plan
    applies = {
        "a2a_overlap": plan.ep > 1,
        "shared_expert_overlap": plan.ep > 1 and job.model.shared_experts,
        "tp_overlap": plan.tp > 1,
        "dp_overlap": job.gpus > plan.tp * plan.pp,
    }
    yield from ({name: True} for name, helps in applies.items() if helps and not getattr(plan, name))
    if graphs := wider_graphs(job):
        yield {"cuda_graphs": graphs}


def switched_jobs(job: Job) -> Iterator[tuple[str, Job]]:
    for name, change in switch_changes(job.plan):
        if plan := switched_plan(job, **change):
            yield name, Job(job.setup, plan, job.shared)


def gains(changed: Step, base: Step) -> bool:
    """In time or in memory. Reserved memory stops at the limit, so a saving may show only in what is allocated."""
    saves_memory = base.peak_memory_gib - changed.peak_memory_gib >= LEAST_SAVING_GIB
    return saves_memory or base.seconds >= LEAST_SPEEDUP * changed.seconds
