"""How far to trust a step time: the cross-validated error, widened for whatever no measured run covers."""

from functools import cache
from math import exp, hypot
from typing import Any

from moesim.base.documents import read_document
from moesim.hardware.constants import FOLDER
from moesim.hardware.topology import load_topology
from moesim.train.job import Job
from moesim.train.plan.rank_order import USUAL_ORDER

CONFIDENCE_FILE = FOLDER / "confidence.yaml"
# Judgements, not fits: what each unmeasured thing adds, in quadrature, to the interval's half-width in logarithms.
UNMEASURED_GENERATION = 0.3
UNMEASURED_HARDWARE = 0.15
UNMEASURED_FEATURE = 0.08
_GPU_FIELDS = ("bf16_tflops", "fp8_tflops", "hbm_tb_per_s", "sms", "nvlink_gb_per_s", "nvlink_kind")


@cache
def published() -> dict[str, Any]:
    return read_document(CONFIDENCE_FILE)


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
        "DeepEP on more than 8 GPUs of a domain": plan.dispatcher == "deepep"
        and min(plan.ep, job.wiring.gpus_per_domain) > 8,
        "shared-expert overlap": plan.shared_expert_overlap,
        "TP across NVLink domains": plan.tp > job.wiring.gpus_per_domain,
        "a routing trace or synthetic policy": job.model.experts
        and (routing.trace or routing.policy not in ("natural", "balanced")),
        "slowed parts": topology.slow,
        "an oversubscribed or shared-NIC fabric": topology.oversubscription > 1
        or topology.nics_per_node < topology.gpus_per_node,
        "ECMP": topology.load_balancing == "ecmp",
        "a rail-only fabric": topology.fabric == "rail-only",
        "another rank order": plan.rank_order != USUAL_ORDER,
        "more than 4,096 GPUs": job.gpus > 4096,
    }
    traits = {name: UNMEASURED_FEATURE for name, present in features.items() if present}
    traits[f"{topology.generation} GPUs"] = UNMEASURED_GENERATION
    traits[f"the {topology.preset}" if is_preset else "this GPU"] = UNMEASURED_HARDWARE
    return traits


def interval_of(job: Job, step_time_s: float) -> tuple[tuple[float, float], list[str]]:
    """The 90% interval, and the reasons why it is wider than usual."""
    known = published()
    unmeasured = {name: width for name, width in traits_of(job).items() if name not in known["measured"]}
    reasons = [f"no published run covers {', '.join(unmeasured)}"] if unmeasured else []
    widths = list(unmeasured.values())
    spread = exp(hypot(known["half_width"], *widths))
    return (step_time_s / spread, step_time_s * spread), reasons
