"""How far to trust a step time: wider for each thing that the step depends on and that differs between clusters."""

from collections.abc import Mapping
from functools import cache
from math import exp, hypot, sqrt
from typing import Any

from moesim.base.documents import read_document
from moesim.cost.extrapolation import extrapolations
from moesim.hardware.constants import FOLDER
from moesim.hardware.topology import Topology, load_topology
from moesim.results.unexplained import calibrated_interval
from moesim.software.frameworks import FRAMEWORKS
from moesim.train.estimate import LEFT_AFTER_CALIBRATION
from moesim.train.job import Job
from moesim.train.plan.defaults import holds_degrees
from moesim.train.plan.fields import SWITCHES
from moesim.train.plan.rank_order import USUAL_ORDER
from moesim.train.step import Step

CONFIDENCE_FILE = FOLDER / "confidence.yaml"
SIDES = ("below", "above")
# Judgements, not fits: what each unmeasured thing adds, in quadrature, to the interval's half-width in logarithms.
UNMEASURED_GENERATION = 0.3
UNMEASURED_HARDWARE = 0.12
UNMEASURED_MECHANISM = 0.15
UNMEASURED_FEATURE = 0.06
_CALIBRATED_BY = {
    "software": "fused_kernel_speed",
    "fine_tuning": "fused_kernel_speed",
    "host": "launch_us",
    "network": "nic_efficiency",
}
_GPU_FIELDS = ("bf16_tflops", "fp8_tflops", "hbm_tb_per_s", "sms", "nvlink_gb_per_s", "nvlink_kind")


@cache
def published() -> dict[str, Any]:
    return read_document(CONFIDENCE_FILE)


def _watts(topology: Topology) -> float:
    return topology.power_limit_w or topology.rated_power_w


def traits_of(job: Job) -> dict[str, float]:
    """What a run must have had for this job to count as measured, each with what its absence adds."""
    plan, topology, routing = job.plan, job.topology, job.routing
    preset = load_topology(topology.preset) if topology.preset else None
    is_preset = preset and all(getattr(topology, name) == getattr(preset, name) for name in _GPU_FIELDS)
    features = {
        f"the {plan.schedule} schedule": plan.pp > 1,
        f"the {plan.dispatcher} dispatcher": plan.ep > 1,
        f"the {plan.framework} framework{' with experts' if job.model.experts else ''}": True,
        f"ZeRO stage {plan.zero}": True,
        "expert tensor parallelism": plan.etp > 1,
        "experts without expert parallelism": job.model.experts and plan.ep == 1,
        "TP overlap with experts": job.model.experts and plan.tp > 1 and plan.tp_overlap,
        f"attention_kernel: {plan.attention_kernel}": True,
        f"expert_kernel: {plan.expert_kernel}": job.model.experts,
        f"loss_kernel: {plan.loss_kernel}": True,
        "training without master weights": not plan.master_weights,
        f"LoRA on {plan.lora_targets}": plan.lora_rank,
        f"base_weights: {plan.base_weights}": plan.lora_rank,
        "packed documents": plan.packed,
        **{f"offloaded {name}": True for name in plan.offload},
        "Muon": plan.optimizer == "muon",
        "8-bit moments": plan.optimizer_precision == "int8",
        f"{topology.transport} between nodes": job.gpus > job.wiring.gpus_per_domain,
        "this power limit": preset and _watts(topology) != _watts(preset),
        "shared-expert overlap": plan.shared_expert_overlap,
        "TP across NVLink domains": plan.tp > job.wiring.gpus_per_domain,
        "a routing trace or synthetic policy": job.model.experts
        and (routing.trace or routing.policy not in ("natural", "young", "balanced")),
        "hyper-connections": job.model.residual_streams > 1,
        "latent experts": job.model.latent_width,
        "zero-computation experts": job.model.zero_experts,
        "slowed parts": topology.slow,
        "an oversubscribed or shared-NIC fabric": topology.oversubscription > 1
        or topology.nics_per_node < topology.gpus_per_node,
        "ECMP": topology.load_balancing == "ecmp",
        "a rail-only fabric": topology.fabric == "rail-only",
        "another rank order": plan.rank_order != USUAL_ORDER,
        "more than 4,096 GPUs": job.gpus > 4096,
    }
    traits = {name: UNMEASURED_FEATURE for name, present in features.items() if present}
    traits |= {f"{part.kind} layers": UNMEASURED_MECHANISM for part in job.model.used_parts}
    traits[f"{topology.generation} GPUs"] = UNMEASURED_GENERATION
    traits[f"the {topology.preset}" if is_preset else "this GPU"] = UNMEASURED_HARDWARE
    return traits


def unmeasured_of(job: Job) -> tuple[list[float], list[str]]:
    """What no measurement covers: how much each thing widens the interval, and the reasons to give."""
    traits = {name: width for name, width in traits_of(job).items() if name not in published()["measured"]}
    widths, reasons = list(traits.values()), [f"no published run covers {', '.join(traits)}"] if traits else []
    if job.plan.ep > 1:
        loads = job.loads(job.first_group.ep_groups[0])
        if calls := extrapolations(job.plan.dispatcher, loads, job.topology, job.dispatcher_sms, job.model.token_width):
            widths.append(UNMEASURED_FEATURE)
            reasons.append(f"no benchmark covers {', '.join(calls)}")
    return widths, reasons


def _open_share(job: Job) -> float:
    """Of the switches that leave the framework a choice."""
    offered = FRAMEWORKS[job.plan.framework].runs.switches
    choices = [name for name in SWITCHES if name not in offered or len(offered[name]) > 1]
    return sum(name not in job.setup.plan.model_fields_set for name in choices) / max(len(choices), 1)


def exposures_of(step: Step, breakdown_s: Mapping[str, float]) -> dict[str, float]:
    """How far the step is exposed to each source of error, from 0 to 1."""
    job, share = step.job, {part: max(seconds, 0) / step.simulated_s for part, seconds in breakdown_s.items()}
    spans_nodes = job.gpus > job.wiring.gpus_per_domain
    exposed = share["dp"] + share["pp"] + (share["all_to_all"] if job.plan.ep > 1 and job.ep_domains > 1 else 0)
    plan = job.plan
    is_fine_tuning = bool(plan.lora_rank or plan.packed or plan.offload or holds_degrees(plan))
    exposures = {
        "kernels": 1.0,
        "software": _open_share(job),
        "host": min(step.host_busy_s / step.simulated_s, 1) ** 2 * (0.5 if job.plan.cpu_binding else 1),
        "network": sqrt(exposed) if spans_nodes else 0.0,
        "routing": sqrt(share["waiting"]) if job.model.experts and job.routing.policy != "balanced" else 0.0,
        "fine_tuning": float(is_fine_tuning),
    }
    own = {key.rpartition(".")[2] for key, _ in job.topology.constants}
    return {
        name: exposure * (LEFT_AFTER_CALIBRATION if _CALIBRATED_BY.get(name) in own else 1)
        for name, exposure in exposures.items()
    }


def width_of(widths: Mapping[str, float], exposures: Mapping[str, float]) -> float:
    return hypot(*(widths[name] * exposure for name, exposure in exposures.items()))


def interval_of(step: Step, breakdown_s: Mapping[str, float]) -> tuple[float, float]:
    """The 90% interval. Real jobs go wrong more often than right, so it reaches further up than down."""
    exposures, (unmeasured, _) = exposures_of(step, breakdown_s), unmeasured_of(step.job)
    below, above = (hypot(width_of(published()[side], exposures), *unmeasured) for side in SIDES)
    interval_s = step.simulated_s / exp(below), step.simulated_s * exp(above)
    return calibrated_interval(step.estimate, interval_s) if step.estimate else interval_s
