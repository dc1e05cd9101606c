"""What the libraries under a framework cannot run: DeepEP, HybridEP, and Transformer Engine 2.22 with cuDNN."""

from collections.abc import Iterator

from moesim.cost.dispatch import DISPATCHERS
from moesim.hardware.topology import Topology
from moesim.model.architecture import Model
from moesim.train.plan.defaults import CUDNN_GENERATIONS, needs_whole_sequences
from moesim.train.plan.fields import Plan

FP8_WIDTH_STEP = {"fp8": 16, "fp8-blockwise": 16, "mxfp8": 32}
MXFP8_SCALE_TILE = 128


def dispatcher_limits(plan: Plan, topology: Topology, gpus: int) -> Iterator[str]:
    name, dispatcher, ranks = plan.dispatcher, DISPATCHERS[plan.dispatcher], plan.ep * plan.etp
    if topology.generation in dispatcher.lacks_generations:
        yield f"{name} needs Hopper or Blackwell GPUs"
    if ranks == 1 or not dispatcher.needs_nvlink:
        return
    node, domain = topology.gpus_per_node, topology.gpus_per_domain
    if ranks > node and topology.generation in dispatcher.one_node_generations:
        yield f"{name} cannot leave a node of {topology.generation.title()} GPUs"
    if gpus > domain == node and ranks % node and node % ranks:
        yield f"{name} needs each expert group inside one node, or on whole nodes"
    if ranks > domain and 0 < dispatcher.most_crossing_tokens < plan.tokens_per_rank:
        yield f"{name} takes at most {dispatcher.most_crossing_tokens:,} tokens per rank between NVLink domains"
    if plan.framework == "torchtitan" and plan.release == "latest":
        return  # it calls DeepEP's second version, which has none of the limits below
    # Megatron does not ask DeepEP to use NVLink between nodes.
    if ranks > (node if plan.framework == "megatron" else domain) and dispatcher.node_gpus not in (0, node):
        yield f"{name} crosses only between nodes of {dispatcher.node_gpus} GPUs"
    if dispatcher.rank_counts and ranks not in dispatcher.rank_counts:
        yield f"{name} needs ep x etp to be one of {', '.join(map(str, dispatcher.rank_counts))}"
    if dispatcher.pairs_sms and plan.dispatcher_sms % 2:
        yield f"{name} needs an even dispatcher_sms"


def userbuffer_limits(plan: Plan, topology: Topology) -> Iterator[str]:
    """Userbuffers are what Transformer Engine overlaps TP's transfers through."""
    if plan.precision == "fp8-blockwise":
        yield "Transformer Engine has no tp_overlap in fp8-blockwise"
    if plan.precision == "mxfp8" and plan.tokens_per_rank % MXFP8_SCALE_TILE:
        yield f"Transformer Engine needs a multiple of {MXFP8_SCALE_TILE} tokens per rank for tp_overlap in mxfp8"
    if plan.tp > topology.gpus_per_domain:
        yield "Transformer Engine has no tp_overlap between NVLink domains"


def transformer_engine_limits(plan: Plan, model: Model, topology: Topology) -> Iterator[str]:
    if step := FP8_WIDTH_STEP.get(plan.precision):
        widths = [(model.hidden, 1), (model.expert_width, plan.etp), (model.shared_total_width, plan.tp)]
        if "mlp" in model.modules:
            widths.append((model.dense_width, plan.tp))
        if any(width % (step * ranks) for width, ranks in widths):
            yield f"Transformer Engine needs each rank's widths to be multiples of {step} in {plan.precision}"
    if plan.expert_kernel == "fused" and model.experts and topology.generation != "blackwell":
        yield "Transformer Engine needs Blackwell GPUs for expert_kernel: fused"
    if topology.generation not in CUDNN_GENERATIONS and has_indexers(model):
        yield "cuDNN needs Hopper or Blackwell GPUs for sparse attention"
    is_flash = plan.attention_kernel.startswith("flash")
    if is_flash and model.has_sinks and not leaves_attention_open(plan, model, topology):
        yield "Transformer Engine has no FlashAttention for attention with sinks, so attention_kernel must be cudnn"
    if plan.cp > 1 and plan.cp_comm == "ring" and needs_whole_sequences(model):
        yield "Transformer Engine has no ring for sliding windows or sinks, so cp_comm must be a2a"


def has_indexers(model: Model) -> bool:
    return any(part.__dict__.get("index_top_k") for part in model.used_parts)


def leaves_attention_open(plan: Plan, model: Model, topology: Topology) -> bool:
    """On older GPUs and AMD's, `flash2` stands for the library's own choice, which for sinks is its fused kernel."""
    return plan.attention_kernel == "flash2" and topology.generation not in CUDNN_GENERATIONS and model.has_sinks
