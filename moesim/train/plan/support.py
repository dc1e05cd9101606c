"""Whether a framework can run a plan: the features in its data file, and its rules about their combinations."""

from collections.abc import Callable, Iterator

from moesim.base.units import setting
from moesim.hardware.topology import Topology
from moesim.model.architecture import Model
from moesim.model.layers.attention import GroupedAttention
from moesim.model.layout import is_layout_string, keeps_indexers, parse_layout
from moesim.software.frameworks import FRAMEWORKS, Features
from moesim.train.plan.defaults import FLASH_WITH_SINKS
from moesim.train.plan.fields import Plan
from moesim.train.plan.libraries import dispatcher_limits, transformer_engine_limits, userbuffer_limits

Rules = Callable[[Plan, Model, int, bool], Iterator[str]]
FUSED_EXPERT_TILE = 64
GROUPED_RANK_STEP = 8
TORCHTITAN_HYBRIDEP_SMS = 16
_WITHOUT_USERBUFFERS = ("mla", "sparse_mla", "compressed_attention", "kda")


def unsupported(
    plan: Plan, model: Model, topology: Topology, gpus: int, drops_tokens: bool = False, pads: bool | None = None
) -> list[str]:
    """Why its framework and libraries cannot run the completed `plan` on these GPUs; empty if they can.

    Reasons hold none of the plan's sizes, to be counted. `pads` is the routing's `pad_to_capacity`. Without it, the
    rules of padding are not asked.
    """
    name = plan.framework
    reasons = [f"{name} has no {missing}" for missing in _missing(FRAMEWORKS[name].runs, plan, gpus, drops_tokens)]
    if name in _RULES:
        reasons += [f"{name} {rule}" for rule in _RULES[name](plan, model, gpus, drops_tokens)]
    takes_sinks = plan.attention_kernel in ("eager", "flex", FLASH_WITH_SINKS.get(topology.generation))
    if plan.software.sinks_need_own_kernel and not takes_sinks and model.has_sinks:
        reasons.append(f"{name} has no {plan.attention_kernel} for attention with sinks")
    if plan.tp_overlap and plan.tp > 1:
        reasons += _tp_overlap_limits(plan, model, topology)
    if name == "megatron":
        reasons += transformer_engine_limits(plan, model, topology)
    reasons += dispatcher_limits(plan, topology, gpus)
    if name == "megatron" and drops_tokens and pads is not None:
        reasons += [f"{name} {rule}" for rule in _megatron_padding(plan, model, pads)]
    return reasons


def missing_mechanisms(framework: str, model: Model) -> list[str]:
    """What the framework is known to lack of the model. No plan mends that, so it rules none out of a search."""
    kinds, lacks = {part.kind for part in model.used_parts}, FRAMEWORKS[framework].runs.lacks
    missing = [f"{name} layers" for name in lacks if name in kinds]
    missing += [name for name in lacks if name in Model.model_fields and getattr(model, name)]
    grouped = [part for part in model.used_parts if type(part) is GroupedAttention]
    if framework == "megatron" and any(part.v_dim != part.qk_dim for part in grouped):
        missing.append("v_head_dim without MLA")
    return [f"{framework} has no {each}" for each in missing]


def needs_hybrid_stack(model: Model) -> bool:
    """Whether Megatron must build it part by part, and not as a GPT model with a mixer and an MLP in each layer."""
    mixers = {part.kind for part in model.used_parts} - {"mlp", "moe"}
    last, mtp = model.decoder_layers()[-1], model.mtp_layer()
    return (
        bool(mixers & {"mamba2", "kda"})
        or (len(mixers) > 1 and bool(mixers & {"sparse_mla", "compressed_attention"}))
        or [part.kind for part in last] != [part.kind for part in mtp]
        or any([part.kind in mixers for part in layer] != [True, False] for layer in model.decoder_layers())
    )


def can_overlap_tp(plan: Plan, model: Model, topology: Topology) -> bool:
    """Whether `tp_overlap` can be turned on, given the plan's framework, degrees, micro-batch and precision."""
    return plan.tp > 1 and plan.sequence_parallel and not any(_tp_overlap_limits(plan, model, topology))


def _tp_overlap_limits(plan: Plan, model: Model, topology: Topology) -> Iterator[str]:
    if plan.framework == "automodel" and model.experts:
        yield "automodel has no tp_overlap in a model with experts"
    if plan.framework != "megatron":
        return
    if any(part.kind in _WITHOUT_USERBUFFERS for part in model.used_parts):
        yield "megatron turns tp_overlap off under MLA and KDA"
    if model.mtp_layers and needs_hybrid_stack(model):
        yield "megatron has no tp_overlap in a hybrid model with MTP layers"
    yield from userbuffer_limits(plan, topology)


def _missing(has: Features, plan: Plan, gpus: int, drops_tokens: bool) -> Iterator[str]:
    if plan.schedule not in has.schedules:
        yield f"{plan.schedule} schedule"
    if plan.dispatcher not in has.dispatchers:
        yield f"{plan.dispatcher} dispatcher"
    if plan.precision not in has.precisions:
        yield f"{plan.precision} precision"
    if plan.zero not in has.zero_stages and plan.dp(gpus) * plan.cp > 1:
        yield ("unsharded optimizer", "sharding of the optimizer alone", "sharding of gradients", "FSDP")[plan.zero]
    yield from (f"{module} recomputation" for module in plan.recompute if module not in has.recompute)
    yield from (f"cuda_graphs: {scope}" for scope in plan.cuda_graphs if scope not in has.cuda_graphs)
    for name, values in has.switches.items():
        if getattr(plan, name) not in values:
            yield f"{name}: {setting(getattr(plan, name))}"
    if has.rank_orders and plan.rank_order not in has.rank_orders:
        yield f"rank_order {plan.rank_order}"
    yield from (f"offload of {name}" for name in plan.offload if name not in has.offload)
    if plan.lora_rank and not has.lora:
        yield "LoRA"
    if plan.pp > 1 and not has.pipelines:
        yield "pipeline"
    if plan.a2a_overlap and not has.a2a_overlap:
        yield "a2a_overlap"
    if plan.shared_expert_overlap and not has.shared_expert_overlap:
        yield "shared_expert_overlap"
    if plan.etp > 1 and not has.expert_tp:
        yield "expert tensor parallelism"
    if drops_tokens and not has.drops_tokens:
        yield "expert capacity"


def _megatron(plan: Plan, model: Model, gpus: int, drops_tokens: bool) -> Iterator[str]:
    if plan.a2a_overlap:
        if plan.ep == 1 or plan.dispatcher == "allgather":
            yield "needs expert parallelism and a dispatcher other than allgather for a2a_overlap"
        if plan.pp > 1 and plan.schedule == "1f1b":
            yield "needs the interleaved schedule for a2a_overlap in a pipeline"
        if needs_hybrid_stack(model):
            yield "has no a2a_overlap in its hybrid model"
        if model.residual_streams > 1 and (plan.pp > 1 or plan.cuda_graphs):
            yield "cannot combine a2a_overlap and hyper-connections with a pipeline or CUDA graphs"
        if "moe" in plan.recompute:
            yield "cannot combine a2a_overlap with moe recomputation"
        if "full" in plan.recompute or model.mtp_layers > 1:
            yield "combines a2a_overlap with full recomputation or several MTP layers only in its newest releases"
    if plan.shared_expert_overlap and (plan.dispatcher == "allgather" or "shared_experts" in plan.recompute):
        yield "cannot combine shared_expert_overlap with allgather or with shared_experts recomputation"
    if plan.dispatcher in ("deepep", "hybridep") and plan.ep * plan.etp == 1:
        yield "needs expert parallelism for deepep and hybridep"
    if plan.dispatcher == "hybridep" and plan.release < "2025-10":
        yield "has no hybridep in releases before 2025-10"
    if {"mhc", "mlp"} <= set(plan.recompute):
        yield "cannot recompute both mhc and mlp"
    if plan.tp > 1 and any(part.kind == "compressed_attention" for part in model.used_parts):
        yield "has no tensor parallelism for compressed attention"
    if model.expert_bias and plan.etp > 1:
        yield "has no expert tensor parallelism for experts with biases"
    if plan.zero == 0 and plan.optimizer_precision != "fp32":
        yield f"needs a sharded optimizer for optimizer_precision: {plan.optimizer_precision}"
    if plan.zero >= 2 and plan.pp > 1:
        yield "does not shard gradients or weights in a pipeline"
    elif not plan.fsdp_reshard:
        yield "always reshards under FSDP"
    if plan.zero >= 2 and not plan.dp_overlap:
        yield "always overlaps the traffic of FSDP"
    if plan.fsdp and plan.expert_dp(gpus) % (plan.dp(gpus) * plan.cp // plan.fsdp):
        yield "needs whole expert groups in each FSDP group"
    if model.mtp_layers and is_layout_string(plan.layout):
        layout = parse_layout(plan.layout)
        if "m" in "".join(layout[: -plan.pp]):
            yield "needs the MTP layers in the last stage of their rank"
        if "m" in "".join(layout[:-1]) and needs_hybrid_stack(model):
            yield "needs a hybrid's MTP layers in its last stage"
    if not keeps_indexers(model, plan.stages, plan.layout):
        yield "needs each stage to begin at a layer with an indexer, as layout: auto does unless stages are too many"
    if plan.pp > 1 and not plan.rank_order.endswith("pp") and plan.cp > 1 and not model.experts:
        yield "needs pp last in rank_order for cp without experts"
    if plan.cuda_graphs:
        yield from _megatron_graphs(plan, model, drops_tokens)
    yield from _megatron_switches(plan, model, drops_tokens)
    yield from _megatron_optimizer(plan)
    if "activations" in plan.offload:
        yield from _megatron_activation_offload(plan, model, drops_tokens)


def _megatron_optimizer(plan: Plan) -> Iterator[str]:
    if plan.optimizer == "muon":
        if plan.optimizer_precision != "fp32":
            yield "keeps Muon's state in FP32, so optimizer_precision must be fp32"
        if plan.zero >= 2:
            yield "shards Muon's optimizer alone, short of its second FSDP, so zero must be below two"
    if plan.host_share:
        if plan.zero == 0:
            yield "needs a sharded optimizer to offload it"
        if plan.optimizer_precision != "fp32":
            yield "keeps an offloaded optimizer's moments in FP32, so optimizer_precision must be fp32"
        if plan.gathers_fp8 and plan.precision != "fp8":
            yield "combines an offloaded optimizer with fp8_param_gather only in precision: fp8"


def _megatron_activation_offload(plan: Plan, model: Model, drops_tokens: bool) -> Iterator[str]:
    for module in ("full", "mhc"):
        if module in plan.recompute:
            yield f"cannot combine offloaded activations with {module} recomputation"
    if "moe" in graph_scopes(plan, model, drops_tokens) or (plan.cuda_graphs and model.residual_streams > 1):
        yield "cannot offload activations under a CUDA graph of moe or of hyper-connections"


def megatron_fuses_experts(model: Model, precision: str, etp: int) -> bool:
    """Whether Transformer Engine has a fused kernel for these experts."""
    whole_tiles = model.token_width % FUSED_EXPERT_TILE == model.expert_width % FUSED_EXPERT_TILE == 0
    return precision == "mxfp8" and etp == 1 and model.gated and whole_tiles


def _megatron_switches(plan: Plan, model: Model, drops_tokens: bool) -> Iterator[str]:
    if "norm" in plan.unfused or ("cast" in plan.unfused and plan.precision != "bf16"):
        yield "always fuses norm and cast, so unfused cannot name them"
    if "mla_rope" not in plan.unfused and any(part.kind == "sparse_mla" for part in model.used_parts):
        yield "has no fused rotation for sparse attention, so unfused must name mla_rope"
    if plan.attention_kernel == "eager" and plan.cp > 1:
        yield "needs a fused attention_kernel for cp"
    if plan.gathers_fp8 and plan.zero == 0:
        yield "needs a sharded optimizer for fp8_param_gather"
    if not model.experts:
        return
    if plan.expert_kernel == "fused" and not megatron_fuses_experts(model, plan.precision, plan.etp):
        yield "needs mxfp8, no expert tensor parallelism and gated experts of whole tiles for expert_kernel: fused"
    if plan.expert_kernel == "loop" and "moe_act" in plan.recompute:
        yield "cannot combine expert_kernel: loop with moe_act recomputation"
    fuses_activation = plan.expert_kernel == "grouped" and model.gated and "activation" not in plan.unfused
    if "full_iteration" in plan.cuda_graphs and not (drops_tokens or fuses_activation or plan.expert_kernel == "fused"):
        yield "needs grouped experts and a fused gated activation to graph a full iteration without a capacity"


def graph_scopes(plan: Plan, model: Model, drops_tokens: bool) -> set[str]:
    """`plan.cuda_graphs`, with `on` spelled out as every module whose shapes are fixed."""
    if "on" not in plan.cuda_graphs:
        return set(plan.cuda_graphs)
    dense = {"attn"} | ({"mlp", "mamba"} & model.modules)
    return dense | (set() if not model.experts else {"moe"} if drops_tokens else {"moe_router", "moe_preprocess"})


def _megatron_graphs(plan: Plan, model: Model, drops_tokens: bool) -> Iterator[str]:
    scopes = graph_scopes(plan, model, drops_tokens)
    if "full_iteration" in scopes:
        if model.experts and not drops_tokens and plan.dispatcher != "hybridep":
            yield "needs hybridep or an expert capacity to graph a full iteration"
        return
    if "full" in plan.recompute or ("moe" in plan.recompute and "moe_router" in scopes):
        yield "cannot recompute a module around a CUDA graph"
    if "moe" in scopes and ("moe_router" in scopes or not drops_tokens):
        yield "graphs moe only with an expert capacity, and then without moe_router"
    if "moe_preprocess" in scopes and ("moe_router" not in scopes or (drops_tokens and plan.dispatcher == "alltoall")):
        yield "graphs moe_preprocess only with moe_router, and not where alltoall drops tokens"
    if model.residual_streams > 1 and ("moe" in scopes or (model.tied_mtp and model.mtp_layers)):
        yield "cannot graph moe or tied MTP layers under hyper-connections"
    if "mlp" in scopes and "mlp" not in model.modules:
        yield "graphs mlp only in a model with dense layers"
    if plan.a2a_overlap and scopes & {"moe", "mlp"}:
        yield "cannot graph moe or mlp under a2a_overlap"
    if plan.a2a_overlap and "attn" in scopes and model.expert_bias:  # Megatron has one switch for all biases
        yield "cannot graph attention with biases under a2a_overlap"


def _megatron_padding(plan: Plan, model: Model, pads: bool) -> Iterator[str]:
    if pads and plan.dispatcher == "deepep":
        yield "cannot pad to capacity with deepep"
    if not pads and graph_scopes(plan, model, drops_tokens=True) & {"moe", "full_iteration"}:
        yield "graphs experts with a capacity only under routing.pad_to_capacity"


def _fsdp_offload(plan: Plan, model: Model, gpus: int, drops_tokens: bool) -> Iterator[str]:
    if "optimizer" in plan.offload and "parameters" not in plan.offload:
        yield "offloads the optimizer only under FSDP and with the parameters, so offload must name them"


def _deepspeed(plan: Plan, model: Model, gpus: int, drops_tokens: bool) -> Iterator[str]:
    if plan.host_share and plan.zero == 0:
        yield "needs a ZeRO stage to offload the optimizer"
    if 0 < plan.host_share < 1 and plan.zero != 3:
        yield "needs ZeRO's last stage for an offload_share"
    if plan.zero == 0 and plan.grad_precision == "fp32":
        yield "needs a ZeRO stage for grad_precision: fp32"
    if plan.zero == 2 and plan.fsdp:
        yield "shards no weights at ZeRO's second stage, so fsdp must be left out"
    if plan.cp > 1 and plan.cp_comm == "ring":
        yield "splits sequences only as Ulysses does, so cp_comm must be a2a"


def _fsdp_native(plan: Plan, model: Model, gpus: int, drops_tokens: bool) -> Iterator[str]:
    yield from _fsdp_offload(plan, model, gpus, drops_tokens)
    if plan.fsdp % plan.cp or plan.fsdp * plan.tp % plan.ep:
        yield "needs cp to divide fsdp, and ep to divide fsdp x tp"
    if model.experts and plan.ep < plan.tp:
        yield "needs an ep of at least tp"
    if any(each.number % plan.tp for each in model.head_counts):
        yield "needs tp to divide the key-value heads"
    if plan.dispatcher in ("deepep", "hybridep") and plan.ep == 1:
        yield "needs expert parallelism for deepep and hybridep"
    if not plan.dp_overlap:
        yield "always overlaps the traffic of FSDP"
    if plan.pp == 1:
        if plan.vp > 1:
            yield "needs a pipeline for a schedule with two stages a rank"
        return
    if model.tied_embeddings:
        yield "cannot pipeline tied embeddings"
    if plan.schedule == "1f1b" and plan.micro_batches(gpus) < plan.pp:
        yield "needs as many micro-batches as stages"
    if plan.schedule == "zb1p" and (count := plan.micro_batches(gpus)) % max(1, count // plan.pp):
        yield "needs micro-batches that split into equal rounds"
    if plan.fsdp and plan.fsdp_reshard:
        yield "keeps weights gathered in a pipeline, so fsdp_reshard must be off"
    if is_layout_string(plan.layout) and not all(parse_layout(plan.layout)):
        yield "cannot run an empty stage"


def _torchtitan(plan: Plan, model: Model, gpus: int, drops_tokens: bool) -> Iterator[str]:
    yield from _fsdp_native(plan, model, gpus, drops_tokens)
    if plan.cp > 1 and any(part.kind == "compressed_attention" for part in model.used_parts):
        yield "has no context parallelism for compressed attention"
    if model.mtp_layers and plan.pp > 1:
        yield "cannot pipeline MTP layers, so model.mtp_layers must be zero"
    if plan.precision == "fp8" and plan.release == "latest":
        yield "has dropped fp8 for mxfp8 in its latest release"
    if plan.compile and plan.release == "latest":
        yield "has compile only in the experimental graph trainer of its latest release, so set an earlier release"
    if plan.cuda_graphs and plan.ep > 1:
        yield "cannot graph dropless expert parallelism"
    if plan.dispatcher_sms and (plan.dispatcher, plan.dispatcher_sms) != ("hybridep", TORCHTITAN_HYBRIDEP_SMS):
        yield "has no dispatcher_sms"
    if model.experts and plan.expert_kernel == "loop" and plan.release == "latest":
        yield "has dropped expert_kernel: loop in its latest release"
    if model.experts and "router" not in plan.unfused and not plan.compile:
        yield "has no fused router, so unfused must name it"
    if plan.gathers_fp8 and plan.precision == "mxfp8":
        yield "has no fp8_param_gather for mxfp8"
    if not plan.master_weights and plan.optimizer_precision != "bf16":
        yield "needs optimizer_precision: bf16 to train without master_weights"
    if "parameters" in plan.offload and plan.tp * plan.cp > 1:
        yield "cannot offload parameters under tp or cp"
    if plan.lora_rank and plan.tp_overlap and plan.tp > 1:
        yield "cannot combine LoRA with tp_overlap"
    if model.experts and plan.lora_targets == "with-experts" and plan.lora_rank % GROUPED_RANK_STEP:
        yield "needs a lora_rank that is a multiple of eight for adapters on the experts"


def _automodel(plan: Plan, model: Model, gpus: int, drops_tokens: bool) -> Iterator[str]:
    yield from _fsdp_native(plan, model, gpus, drops_tokens)
    if plan.zero == 0 and plan.tp * plan.cp * plan.pp * plan.ep > 1:
        yield "needs FSDP beside tp, cp, pp or ep"
    if model.experts and plan.tp > 1:
        yield "does not split attention over tp in a model with experts"
    if plan.cuda_graphs and plan.pp > 1:
        yield "has no CUDA graphs in a pipeline"
    if "attn" in plan.cuda_graphs and (plan.recompute or plan.attention_kernel in ("flex", "sdpa", "eager")):
        yield "graphs attn only with Transformer Engine's attention and without recomputation"
    if "moe_preprocess" in plan.cuda_graphs and ("moe_router" not in plan.cuda_graphs or plan.dispatcher != "hybridep"):
        yield "graphs moe_preprocess only with moe_router and hybridep"


_RULES: dict[str, Rules] = {
    "megatron": _megatron,
    "torchtitan": _torchtitan,
    "automodel": _automodel,
    "transformers": _fsdp_offload,
    "deepspeed": _deepspeed,
}
