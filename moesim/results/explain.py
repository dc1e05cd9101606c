"""Plain words about a simulated step: what was assumed, and what limits it."""

from collections.abc import Iterator

from moesim.base.units import setting
from moesim.hardware.topology import Topology
from moesim.model.layout import AUTO, format_layout
from moesim.results.result import PARTS, TRAFFIC, AllToAll, Bottleneck, Imbalance
from moesim.results.unexplained import describe_unexplained
from moesim.software.frameworks import FRAMEWORKS
from moesim.train.job import Job
from moesim.train.lora import STORED_BYTES
from moesim.train.plan.defaults import chooses_degrees
from moesim.train.plan.fields import Plan
from moesim.train.step import Step

_COMPUTE = ("attention", "dense_gemm", "expert_gemm")
_LINK_NAMES = {
    "nvlink": "NVLink limits",
    "pcie": "PCIe limits",
    "nic": "The NICs limit",
    "uplink": "The uplinks limit",
    "host": "The host link limits",
}
BUSY_LINK_SHARE = 0.5


def _moot_fields(job: Job) -> dict[str, str]:
    """Plan fields that cannot matter here, and why. They are legal, so that a sweep can pass through such a plan."""
    plan = job.plan
    attends_densely = any(part.kind in ("attention", "mla") for part in job.model.used_parts)
    reasons = (
        (not attends_densely, "without dense attention", ("attention_kernel", "cp_comm")),
        (not job.model.experts, "without experts", ("ep", "etp")),
        (plan.ep == 1, "with ep = 1", ("dispatcher", "dispatcher_sms", "shared_expert_overlap")),
        (plan.tp == 1, "with tp = 1", ("sequence_parallel", "tp_overlap")),
        (plan.cp == 1, "with cp = 1", ("cp_comm",)),
        (plan.stages == 1, "with one stage", ("layout",)),
        (not plan.fsdp, "without FSDP", ("fsdp_reshard",)),
        (not FRAMEWORKS[plan.framework].before, f"for {plan.framework}, whose releases count as one", ("release",)),
        (not job.model.experts, "without experts", ("expert_kernel", "permute_fusion", "quantized_experts")),
        (plan.precision == "bf16", "in BF16", ("fp8_param_gather",)),
        (plan.base_weights not in STORED_BYTES, "unless base_weights is quantised", ("quantized_experts",)),
        (not plan.lora_rank, "without lora_rank", ("lora_targets", "base_weights", "quantized_experts")),
        ("optimizer" not in plan.offload, "without offload: optimizer", ("offload_share",)),
        ("activations" not in plan.offload, "without offload: activations", ("activation_offload_share",)),
        (not plan.packed, "with packed: false", ("mean_document_len", "document_lens")),
    )
    return {name: why for moot, why, names in reasons if moot for name in names}


def ignored_choices(job: Job) -> list[str]:
    plan, model = job.plan, job.model
    notes = [
        f"plan.{name} has no effect {why}"
        for name, why in _moot_fields(job).items()
        if name in plan.model_fields_set and getattr(plan, name) != Plan.model_fields[name].default
    ]
    absent = {"mlp": "mlp" not in model.modules, "shared_experts": not model.shared_experts}
    notes += [f"recomputing {name} has no effect, as the model has none" for name in plan.recompute if absent.get(name)]
    if job.topology.qps_per_connection > 1 and job.topology.load_balancing != "ecmp":
        notes.append("topology.qps_per_connection has no effect without ECMP")
    if job.routing.seed and job.routing.policy == "balanced":
        notes.append("routing.seed has no effect on balanced routing")
    return notes


def assumptions_of(step: Step, train_tokens: float) -> list[str]:
    job, plan = step.job, step.job.plan
    chosen = job.setup.plan.model_fields_set
    unsaid = chosen | _moot_fields(job).keys() | {"dispatcher_sms", "layout"}  # those two have sentences of their own
    unsaid |= {"mean_document_len" if plan.document_lens else "document_lens"}
    notes = [f"plan.{name} = {setting(value)}" for name, value in plan.__dict__.items() if name not in unsaid]
    notes += ignored_choices(job)
    if chooses_degrees(job.setup.plan):
        notes.append("tp and pp are the least that fit" if step.fits else "no tp and pp fit; these come closest")
    if plan.stages > 1 and plan.layout.strip().lower() == AUTO:
        notes.append(f"stages are balanced as {format_layout(job.layout)}")
    if plan.ep > 1 and job.dispatcher_sms and not plan.dispatcher_sms:
        notes.append(f"the dispatcher holds {job.dispatcher_sms} SMs")
    if job.wiring.gpus_per_domain != job.topology.gpus_per_domain:
        notes.append(
            f"the job uses {job.wiring.gpus_per_domain} of the {job.topology.gpus_per_domain} GPUs in each domain"
        )
    if reasons := job.setup.unsupported(plan):
        notes.append(f"{plan.framework} cannot run this plan, which is simulated as if it could: {'; '.join(reasons)}")
    if not job.topology.has_nvlink:
        notes.append(f"a GPU's PCIe port moves {job.topology.nvlink_gb_per_s:g} GB/s each way, to any peer or NIC")
    if job.topology.allocation != "packed":
        notes.append("other jobs take their share of each leaf's uplinks")
    if job.topology.load_balancing == "ecmp":
        notes.append("ECMP collisions are those of the average launch")
    if job.model.mtp_layers and not job.software.trains_mtp:
        notes.append(f"{plan.framework} does not train MTP layers; they are costed all the same")
    if job.model.experts:
        if job.routing.policy == "natural" and not job.routing.trace:
            notes.append(f"routing is natural (seed {job.routing.seed}): even over the batch, skewed in each sequence")
        notes += job.demand.notes
    if job.packing and job.packing.dense_mask:
        notes.append(f"{plan.attention_kernel} computes the masked scores too, so short documents save it no time")
    if plan.lora_rank and job.model.experts and plan.lora_targets == "all-linear":
        notes.append("the routed experts have no adapters; for PEFT's all-linear on most MoEs, use with-experts")
    if job.packing and not plan.document_lens:
        notes.append("the lengths of documents are log-normal, with a standard deviation of 1.3 times their mean")
    if plan.offload:
        memory_gib, gb_per_s = job.topology.host_memory_gib, job.topology.host_link_gb_per_s
        notes.append(f"a node's CPUs have {memory_gib:g} GiB, and each GPU's link to them moves {gb_per_s:g} GB/s")
    left_out = "MTP, recomputation or the gradients of frozen weights" if plan.lora_rank else "MTP or recomputation"
    masked = " inside documents" if job.packing else ""
    notes.append(f"MFU counts causal attention{masked}, without {left_out}, against the dense BF16 rate")
    price = f"${job.topology.usd_per_gpu_hour:g} a GPU-hour"
    notes.append(f"costs are for {train_tokens:g} tokens at {price}; only the calendar's figures include downtime")
    return [*job.model.assumptions, *job.model.notes, *notes]


def limit_of(
    step: Step, breakdown_s: dict[str, float], all_to_all: AllToAll, imbalance: Imbalance, link: Bottleneck | None
) -> str:
    """The cause alone. `advise` simulates the remedies."""
    sentences = []
    if not step.fits_host:
        sentences.append(
            f"The host's memory limits this plan: it offloads {step.host_memory_gib:,.0f} GiB on a node whose "
            f"topology.host_memory_gib is {step.job.topology.host_memory_gib:,.0f}."
        )
    if step.peak_reserved_gib > step.memory_limit_gib:
        parts = max(step.memory, key=lambda rank: rank.gib).parts_bytes
        sentences.append(
            f"Memory limits this plan: it needs {step.peak_reserved_gib:,.1f} GiB of {step.memory_limit_gib:.1f}, most "
            f"of all for {max(parts, key=parts.__getitem__)}. `moesim search` looks for a plan that fits."
        )
    share = {part: breakdown_s[part] / step.seconds for part in PARTS}
    compute = sum(share.pop(part) for part in _COMPUTE)
    if share["elementwise"] < compute / 2:  # the usual amount, and part of computing
        compute += share.pop("elementwise")
    worst = max(share, key=share.__getitem__)
    waits_for_links = worst in (*TRAFFIC, "bubble") and compute < 3 * share[worst]
    uneven_share = imbalance.cost_s / step.seconds
    if unexplained := step.job.topology.unexplained:
        sentences.append("A step time cannot tell what limits the speed.")
        sentences.append(describe_unexplained(step, unexplained))
        sentences.append(f"The largest simulated loss is {PARTS[worst]} ({share[worst]:.0%}), which is not measured.")
    elif link and link.busy_share > BUSY_LINK_SHARE and waits_for_links and uneven_share < share[worst]:
        sentences.append(f"{_LINK_NAMES[link.kind]} this plan: {describe_link(link)}.")
    elif uneven_share > share[worst]:
        sentences.append(
            f"Uneven routing limits the speed: it costs {uneven_share:.0%} of the step, as the most loaded rank gets "
            f"{imbalance.rank_imbalance:.2f} times the mean load."
        )
        if step.job.has_hot_experts:
            sentences.append("`moesim place` prices another placement of the hot experts.")
    elif not sentences or share[worst] > 0.25:
        loss = f"{PARTS[worst]} ({share[worst]:.0%})"
        if compute > 3 * share[worst]:
            sentences.append(
                f"Compute limits this plan: kernels take {compute:.0%} of the step. The largest loss is {loss}."
            )
        else:
            sentences.append(f"The speed is limited by {loss}.")
        sentences += _origin(step, worst, breakdown_s[worst], all_to_all)
    if step.job.topology.slow:
        sentences.append("Every rank waits for the parts in topology.slow.")
    return " ".join(sentences)


def better_fabrics(topology: Topology) -> dict[str, dict[str, object]]:
    """Changes that would relieve the uplinks, by name."""
    changes: dict[str, dict[str, object]] = {
        "packed nodes": {"allocation": "packed"},
        "adaptive routing": {"load_balancing": "adaptive"},
        "no oversubscription": {"oversubscription": 1},
    }
    return {name: each for name, each in changes.items() if topology.model_copy(update=each) != topology}


def describe_link(link: Bottleneck) -> str:
    shares = {TRAFFIC[traffic]: seconds / link.busy_s for traffic, seconds in link.traffic_s.items()}
    kinds = [f"{name} ({share:.0%})" if share < 0.995 else name for name, share in shares.items() if share >= 0.005]
    return f"{link.name} is busy for {link.busy_share:.0%} of the step, with {', '.join(kinds)}"


def _origin(step: Step, part: str, seconds: float, all_to_all: AllToAll) -> Iterator[str]:
    """Of a loss, where its name does not tell."""
    job = step.job
    if part == "all_to_all":
        link = "the network" if all_to_all.nic_s > all_to_all.nvlink_s else job.topology.scale_up_name
        yield f"The all-to-all is bound by {link}."
    elif part == "sm_contention" and job.plan.ep == 1:
        yield "FSDP's transfers hold them."
    elif part == "optimizer" and job.plan.host_share:
        yield "It runs on the CPU."
    elif part == "waiting" and job.packing and not (job.has_hot_experts or job.topology.slow):
        yield "Ranks wait for the one with the longest documents."
    elif part == "bubble" and not job.topology.slow:
        busy_s = [sum(ends_s) - sum(starts_s) for starts_s, ends_s in zip(*step.run.events[:2], strict=True)]
        mean_s, heaviest = sum(busy_s) / len(busy_s), busy_s.index(max(busy_s))
        if max(busy_s) - mean_s > seconds / 2:
            more = f"{max(busy_s) / mean_s - 1:.0%} more work than the average"
            yield f"Most of it comes from uneven stages: pipeline rank {heaviest} has {more}."
