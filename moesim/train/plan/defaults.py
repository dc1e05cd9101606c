"""Plain rules for the plan fields that the user left open."""

from collections.abc import Iterator
from typing import Any

from moesim.base.errors import divisors
from moesim.hardware.topology import Topology
from moesim.model.architecture import Model
from moesim.model.layout import is_layout_string, parse_layout
from moesim.train.plan.fields import PAIRING_SCHEDULES, TWO_STAGE_SCHEDULES, Plan
from moesim.train.plan.legality import check_degrees, check_plan

MAX_DEFAULT_EP = 64


def complete_plan(plan: Plan, model: Model, topology: Topology, gpus: int, slots: int = 0) -> Plan:
    """A legal plan with every field settled. `model_fields_set` still names only the user's choices."""
    chosen = plan.model_fields_set
    values = dict(plan.__dict__)

    def settle(**rules: Any) -> None:
        values.update({name: value for name, value in rules.items() if name not in chosen})

    def so_far() -> Plan:
        return Plan.model_construct(set(chosen), **values)

    if model.experts:
        fitting = [n for n in divisors(model.experts) if gpus % (n * plan.pp * plan.etp) == 0]
        settle(ep=max((n for n in fitting if n <= MAX_DEFAULT_EP), default=1))
    check_degrees(so_far(), model, gpus, slots)

    deepseek = plan.framework == "deepseek"
    laid_out_vp = len(parse_layout(plan.layout)) // plan.pp if is_layout_string(plan.layout) else 0
    settle(schedule=_schedule(plan, gpus, laid_out_vp))
    if values["schedule"] == "interleaved":
        settle(vp=laid_out_vp or 2)
    else:
        settle(vp=2 if values["schedule"] in TWO_STAGE_SCHEDULES else 1)

    shards_weights = plan.zero == 3 if "zero" in chosen else plan.framework in ("torchtitan", "automodel")
    settle(fsdp=plan.dp(gpus) * plan.cp if shards_weights else 0)
    settle(zero=3 if values["fsdp"] else 1, fsdp_reshard=plan.pp == 1 or not values["fsdp"])

    expert_parallel = values["ep"] > 1
    pairs_by_design = values["schedule"].startswith("dualpipe") or (
        deepseek and values["schedule"] in PAIRING_SCHEDULES
    )
    settle(
        dispatcher="deepep" if deepseek and expert_parallel else "alltoall",
        a2a_overlap=expert_parallel and pairs_by_design and not plan.shared_expert_overlap,
        tp_overlap=plan.tp > 1 and plan.sequence_parallel and not model.experts,
        optimizer_precision="bf16" if deepseek else "fp32",
        dp_overlap=not deepseek,
    )
    complete = so_far()
    check_plan(complete, model, topology, gpus, slots)
    return complete


def _schedule(plan: Plan, gpus: int, laid_out_vp: int) -> str:
    if plan.vp > 1 or laid_out_vp > 1:
        return "interleaved"
    count = plan.micro_batches(gpus)
    suits_dualpipe = plan.pp % 2 == 0 and count % 2 == 0 and count >= 2 * plan.pp and "vp" not in plan.model_fields_set
    return "dualpipe" if plan.framework == "deepseek" and suits_dualpipe else "1f1b"


def degree_candidates(plan: Plan, model: Model, topology: Topology, gpus: int) -> Iterator[Plan]:
    """With no degree named: ever more model parallelism, until the caller finds one that fits."""
    if plan.names_a_degree:
        yield plan
        return
    sizes = [(tp, pp) for tp in divisors(topology.gpus_per_node) for pp in divisors(gpus) if gpus % (tp * pp) == 0]
    # Experts gain nothing from TP, so MoE models grow the pipeline first; dense models fill the node first.
    for tp, pp in sorted(sizes, key=lambda size: (size[0] * size[1], size[0] if model.experts else size[1])):
        yield plan.model_copy(update={"tp": tp, "pp": pp})
