"""Plain rules for the plan fields that the user left open."""

from collections.abc import Iterator
from copy import copy
from typing import Any

from moesim.base.errors import divisors
from moesim.hardware.topology import Topology
from moesim.model.architecture import Model
from moesim.model.layout import AUTO, is_layout_string, keeps_indexers, parse_layout, splits_evenly
from moesim.software.frameworks import release_of
from moesim.train.plan.fields import SWITCHES, Plan
from moesim.train.plan.legality import check_degrees, check_plan, check_written_layout
from moesim.train.schedules import SCHEDULES

MAX_DEFAULT_EP = 64
USUAL_DOCUMENTS = 4  # in a sequence that is just long enough for all but the longest few percent
CUDNN_GENERATIONS = ("hopper", "blackwell", "cpu")  # elsewhere, frameworks prefer FlashAttention
FLASH_WITH_SINKS = {"hopper": "flash3", "blackwell": "flash4"}


def complete_plan(plan: Plan, model: Model, topology: Topology, gpus: int, slots: int = 0) -> Plan:
    """A legal plan with every field resolved. `model_fields_set` still names only the user's choices."""
    chosen = plan.model_fields_set
    values = dict(plan.__dict__)

    def resolve(**rules: Any) -> None:
        values.update({name: value for name, value in rules.items() if name not in chosen})

    def so_far() -> Plan:
        draft = copy(plan)  # far quicker than constructing one
        draft.__dict__.update(values)
        return draft

    release = release_of(plan.framework, plan.release)
    resolve(packed=bool(plan.mean_document_len or plan.document_lens))
    usual = {**release.defaults, **(release.packed if values["packed"] else {})}
    if model.experts:
        fitting = [n for n in divisors(model.experts) if gpus % (n * plan.pp * plan.etp) == 0]
        resolve(ep=usual.get("ep") or max((n for n in fitting if n <= MAX_DEFAULT_EP), default=1))
    check_degrees(so_far(), model, gpus, slots)
    check_written_layout(plan, model)

    laid_out_vp = len(parse_layout(plan.layout)) // plan.pp if is_layout_string(plan.layout) else 0
    resolve(schedule=_schedule(plan, gpus, laid_out_vp, usual.get("schedule", "1f1b")))
    schedule = SCHEDULES[values["schedule"]]
    resolve(vp=schedule.vp or laid_out_vp or 2)

    zero = plan.zero if "zero" in chosen else _zero(plan, gpus, usual.get("zero", 1))
    has_shards = zero == 3 or (zero == 2 and release.behaviour.fsdp2)
    resolve(fsdp=plan.dp(gpus) * plan.cp if has_shards else 0)
    resolve(zero=3 if values["fsdp"] else zero if zero < 3 else 1)
    resolve(fsdp_reshard=plan.pp == 1 or values["zero"] < 3 or "parameters" in plan.offload)

    expert_parallel = values["ep"] > 1
    overlaps = schedule.built_on_pairs or (usual.get("a2a_overlap", False) and schedule.pairs)
    resolve(
        dispatcher=usual.get("dispatcher", "alltoall") if expert_parallel and topology.has_nvlink else "alltoall",
        a2a_overlap=expert_parallel and overlaps and not plan.shared_expert_overlap,
        tp_overlap=plan.tp > 1 and plan.sequence_parallel and not model.experts,
        grad_precision=usual.get("grad_precision", "fp32"),
        optimizer_precision=usual.get("optimizer_precision", "fp32"),
        dp_overlap=usual.get("dp_overlap", True),
    )
    if plan.framework == "megatron":  # what Transformer Engine can run
        resolve(tp_overlap=values["tp_overlap"] and plan.precision != "fp8-blockwise")
        if plan.cp > 1 and needs_whole_sequences(model):
            splits = all(max(heads.number // plan.tp, 1) % plan.cp == 0 for heads in model.head_counts)
            resolve(cp_comm="a2a" if splits else "ring")
    resolve(**{name: usual[name] for name in SWITCHES if name in usual})
    if plan.lora_rank and values["master_weights"]:
        resolve(base_weights=usual.get("base_weights", "bf16"))
    if plan.lora_rank and plan.base_weights == "int4" and leaves_experts_wide(plan, model):
        resolve(quantized_experts=False)
    if "activations" in plan.offload:
        resolve(activation_offload_share=usual.get("activation_offload_share", 1))
    if values["packed"] and not (plan.document_lens or plan.mean_document_len):
        values["mean_document_len"] = max(plan.seq_len / USUAL_DOCUMENTS, 1)
    if values["zero"] == 0:  # nothing is gathered
        resolve(fp8_param_gather=False)
    if values["attention_kernel"] == "cudnn" and topology.generation not in CUDNN_GENERATIONS:
        resolve(attention_kernel="flash2")
    if release.behaviour.sinks_need_own_kernel and model.has_sinks:
        resolve(attention_kernel=FLASH_WITH_SINKS.get(topology.generation, "eager") if values["packed"] else "eager")
    stages, layout = so_far().stages, usual.get("layout", AUTO)
    if stages > 1 and splits_evenly(model, stages, layout) and keeps_indexers(model, stages, layout):
        resolve(layout=layout)
    complete = so_far()
    check_plan(complete, model, topology, gpus, slots)
    return complete


def needs_whole_sequences(model: Model) -> bool:
    """Of the layers that run in Transformer Engine's attention. Sparse and compressed attention are Megatron's."""
    parts = [part.__dict__ for part in model.used_parts if part.kind in ("attention", "mla")]
    return any(part.get("sinks") or (part.get("window") and part.get("window_kind") == "sliding") for part in parts)


def stacks_experts(plan: Plan, model: Model) -> bool:
    """In one tensor. transformers did that to gpt-oss's biased experts even when other models' were modules."""
    return plan.software.stacks_experts or (plan.software.runs_transformers and model.expert_bias)


def leaves_experts_wide(plan: Plan, model: Model) -> bool:
    """Of transformers' own quantisers, only bitsandbytes has a backward, and it takes only linear layers."""
    return plan.software.runs_transformers and (stacks_experts(plan, model) or plan.base_weights != "int4")


def _zero(plan: Plan, gpus: int, usual: int) -> int:
    if "parameters" in plan.offload:
        return 3
    return 0 if usual == 3 and gpus == 1 and not plan.host_share else usual  # one GPU has nothing to shard


def _schedule(plan: Plan, gpus: int, laid_out_vp: int, preferred: str) -> str:
    if plan.vp > 1 or laid_out_vp > 1:
        return "interleaved"
    suits = SCHEDULES[preferred].suits(plan.pp, plan.micro_batches(gpus)) and "vp" not in plan.model_fields_set
    return preferred if suits else "1f1b"


def holds_degrees(plan: Plan) -> bool:
    """Fine-tuning frameworks split neither layers nor experts unless asked."""
    return "ep" in release_of(plan.framework, plan.release).defaults


def chooses_degrees(plan: Plan) -> bool:
    """Whether tp and pp are chosen to fit memory."""
    return not plan.names_a_degree and not holds_degrees(plan)


def degree_candidates(plan: Plan, model: Model, topology: Topology, gpus: int) -> Iterator[Plan]:
    """With no degree named: ever more model parallelism, until the caller finds one that fits."""
    if not chooses_degrees(plan):
        yield plan
        return
    sizes = [(tp, pp) for tp in divisors(topology.gpus_per_node) for pp in divisors(gpus) if gpus % (tp * pp) == 0]
    # Experts gain nothing from TP, so MoE models grow the pipeline first; dense models fill the node first.
    for tp, pp in sorted(sizes, key=lambda size: (size[0] * size[1], size[0] if model.experts else size[1])):
        yield plan.model_copy(update={"tp": tp, "pp": pp})
