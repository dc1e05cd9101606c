"""Plain words about a simulated step: what was assumed, and what limits it."""

from moesim.base.units import setting
from moesim.model.layout import AUTO, format_layout
from moesim.results.result import PARTS, AllToAll, Imbalance
from moesim.train.job import Job
from moesim.train.plan.fields import Plan
from moesim.train.step import Step

_COMPUTE = ("attention", "dense_gemm", "expert_gemm")
_REMEDIES = {
    "elementwise": "Wider experts or newer, more fused software would shrink it.",
    "recompute": "Recompute fewer modules if memory allows.",
    "sm_contention": "Give the dispatcher fewer SMs, or keep EP inside one NVLink domain.",
    "tp": "Lower tp, keep it inside one NVLink domain, or set tp_overlap.",
    "cp": "Lower cp, or keep it inside one NVLink domain.",
    "dp": "A larger batch, BF16 gradients or dp_overlap would shrink it.",
    "pp": "An interleaved schedule runs the sends beneath compute.",
    "waiting": "Better balance, or a placement from `moesim place`, would shrink it.",
    "host": "CUDA graphs, a larger micro_batch or fewer experts on each GPU would shrink it.",
    "optimizer": "A larger batch or more sharding would shrink it.",
}
_MEMORY_REMEDIES = {
    "activations": "Recompute more, lower micro_batch, or raise tp or cp.",
    "workspace": "Lower micro_batch, or raise tp or cp.",
}


def _moot_fields(job: Job) -> dict[str, str]:
    """Plan fields that cannot matter here, and why. They are legal, so that a sweep can pass through such a plan."""
    plan = job.plan
    reasons = (
        (not job.model.experts, "without experts", ("ep", "etp")),
        (plan.ep == 1, "with ep = 1", ("dispatcher", "dispatcher_sms", "shared_expert_overlap")),
        (plan.tp == 1, "with tp = 1", ("sequence_parallel", "tp_overlap")),
        (plan.cp == 1, "with cp = 1", ("cp_comm",)),
        (plan.stages == 1, "with one stage", ("layout",)),
        (not plan.fsdp, "without FSDP", ("fsdp_reshard",)),
        (plan.framework != "megatron", f"for {plan.framework}, which has one software profile", ("release",)),
    )
    return {name: why for moot, why, names in reasons if moot for name in names}


def ignored_choices(job: Job) -> list[str]:
    plan, model = job.plan, job.model
    notes = [
        f"plan.{name} has no effect {why}"
        for name, why in _moot_fields(job).items()
        if name in plan.model_fields_set and getattr(plan, name) != Plan.model_fields[name].default
    ]
    absent = {"mlp": len(model.moe_layer_ids) == model.layers, "shared_experts": not model.shared_experts}
    notes += [f"recomputing {name} has no effect, as the model has none" for name in plan.recompute if absent.get(name)]
    if job.routing.seed and job.routing.policy == "balanced":
        notes.append("routing.seed has no effect on balanced routing")
    return notes


def framework_notes(job: Job) -> list[str]:
    objections = job.scenario.objections_to(job.plan)
    return [
        f"{job.plan.framework} cannot run this plan, which is simulated as if it could: {'; '.join(objections)}"
    ] * bool(objections)


def assumptions_of(step: Step) -> list[str]:
    job, plan = step.job, step.job.plan
    chosen = job.scenario.plan.model_fields_set
    unsaid = (
        chosen | _moot_fields(job).keys() | {"dispatcher_sms", "layout"}
    )  # the last two have sentences of their own
    notes = [f"plan.{name} = {setting(value)}" for name, value in plan.__dict__.items() if name not in unsaid]
    notes += ignored_choices(job)
    if not job.scenario.plan.names_a_degree:
        notes.append("tp and pp are the least that fit" if step.fits else "no tp and pp fit; these come closest")
    if plan.stages > 1 and plan.layout.strip().lower() == AUTO:
        notes.append(f"stages are balanced as {format_layout(job.layout)}")
    if plan.ep > 1 and job.dispatcher_sms and not plan.dispatcher_sms:
        notes.append(f"the dispatcher holds {job.dispatcher_sms} SMs")
    if job.wiring.gpus_per_domain != job.topology.gpus_per_domain:
        notes.append(
            f"the job uses {job.wiring.gpus_per_domain} of the {job.topology.gpus_per_domain} GPUs in each domain"
        )
    notes += framework_notes(job)
    if job.model.mtp_layers and not job.software.trains_mtp:
        notes.append(f"{plan.framework} does not train MTP layers; they are costed all the same")
    if job.model.experts:
        if job.routing.policy == "natural" and not job.routing.trace:
            notes.append(f"routing is natural (seed {job.routing.seed}): even over the batch, skewed in each sequence")
        notes += job.demand.notes
    notes.append(f"software costs are those of the {job.software.name} profile")
    notes.append("MFU counts causal attention, without MTP or recomputation, against the dense BF16 rate")
    notes.append(
        f"costs are for {job.scenario.train_tokens:g} tokens "
        f"at ${job.topology.usd_per_gpu_hour:g} a GPU-hour, with no downtime"
    )
    return [*job.model.assumptions, *notes]


def limit_of(step: Step, breakdown_s: dict[str, float], all_to_all: AllToAll, imbalance: Imbalance) -> str:
    sentences = []
    if not step.fits:
        parts = max(step.memory, key=lambda rank: rank.gib).parts_bytes
        largest = max(parts, key=parts.__getitem__)
        sentences.append(
            f"Memory limits this plan: it needs {step.peak_memory_gib:,.1f} GiB of {step.memory_limit_gib:.1f}, most "
            f"of all for {largest}. " + _MEMORY_REMEDIES.get(largest, "Raise pp, ep or tp, or use more GPUs.")
        )
    share = {part: seconds / step.seconds for part, seconds in breakdown_s.items()}
    compute = sum(share.pop(part) for part in _COMPUTE)
    if share["elementwise"] < compute / 2:  # the usual amount, and part of computing
        compute += share.pop("elementwise")
    worst = max(share, key=share.__getitem__)
    if imbalance.cost_s / step.seconds > share[worst]:
        sentences.append(
            f"Uneven routing limits the speed: it costs {imbalance.cost_s / step.seconds:.0%} of the step, as the "
            f"fullest rank gets {imbalance.rank_imbalance:.2f} times the mean load. "
            + (
                _REMEDIES["waiting"]
                if step.job.has_hot_experts
                else "More sequences in each EP group would even it out."
            )
        )
    elif not sentences or share[worst] > 0.25:
        remedy = _remedy(step, worst, breakdown_s[worst], all_to_all)
        loss = f"{PARTS[worst]} ({share[worst]:.0%})"
        if compute > 3 * share[worst]:
            sentences.append(
                f"Compute limits this plan: kernels take {compute:.0%} of the step. "
                f"The largest loss is {loss}. {remedy}"
            )
        else:
            sentences.append(f"The speed is limited by {loss}. {remedy}")
    if step.job.topology.slow:
        sentences.append("Every rank waits for the parts in topology.slow.")
    return " ".join(sentence.strip() for sentence in sentences)


def _remedy(step: Step, part: str, seconds: float, all_to_all: AllToAll) -> str:
    if part in ("waiting", "bubble") and step.job.topology.slow:
        return ""
    if part == "bubble":
        return _bubble_remedy(step, seconds)
    return _REMEDIES.get(part) or _all_to_all_remedy(step, all_to_all)


def _bubble_remedy(step: Step, bubble_s: float) -> str:
    busy_s = [sum(end_s - start_s for start_s, end_s in spans) for spans in step.run.spans]
    mean_s = sum(busy_s) / len(busy_s)
    if max(busy_s) - mean_s > bubble_s / 2:
        heaviest = (
            f"pipeline rank {busy_s.index(max(busy_s))} has {max(busy_s) / mean_s - 1:.0%} more work than the average"
        )
        return f"Most of it comes from uneven stages: {heaviest}. Try another layout or pp."
    if step.job.plan.schedule in ("gpipe", "1f1b", "interleaved"):
        return "More micro-batches, more virtual stages or a zero-bubble schedule would shrink it."
    return "More micro-batches or a smaller pp would shrink it."


def _all_to_all_remedy(step: Step, all_to_all: AllToAll) -> str:
    plan, on_nics = step.job.plan, all_to_all.nic_s > all_to_all.nvlink_s
    options = ["a smaller ep"]
    options += ["a2a_overlap"] * (not plan.a2a_overlap)
    options += ["deepep or hybridep"] * (plan.dispatcher not in ("deepep", "hybridep"))
    options += ["faster NICs"] * on_nics
    return f"It is bound by {'the NICs' if on_nics else 'NVLink'}; try {', '.join(options)}."
