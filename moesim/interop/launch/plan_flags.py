"""A plan as Megatron's flags, and back."""

from typing import Any

from moesim.base.errors import InputError
from moesim.interop.launch.dispatcher_flags import read_dispatcher
from moesim.interop.launch.flags import (
    EXPERT_PLAN_FLAGS,
    FP8_RECIPES,
    PLAN_FLAGS,
    ROUTING_FLAGS,
    SHARDING_STRATEGIES,
    Arguments,
    Flags,
    write_flags,
)
from moesim.interop.launch.layer_flags import hybrid_stage_layers
from moesim.model.architecture import Model
from moesim.model.layers.moe import Moe
from moesim.model.layout import COUNT_ENDS, EVEN, Layout, even_layout, format_layout, parse_layout, splits_evenly
from moesim.train.plan.fields import Plan
from moesim.train.plan.libraries import has_indexers
from moesim.train.plan.rank_order import USUAL_ORDER
from moesim.train.plan.support import graph_scopes, needs_hybrid_stack

_MOMENT_DTYPES = {"bf16": "bf16", "int8": "fp8"}
_MOMENTS = {"fp32": "fp32", "bf16": "bf16", "fp16": "bf16", "fp8": "int8"}  # the widest first
_MUONS = ("muon", "dist_muon")


def plan_flags(plan: Plan, model: Model, gpus: int, drops_tokens: bool) -> Flags:
    """Of a completed plan whose layout is not `auto`."""
    flags = write_flags(PLAN_FLAGS + (EXPERT_PLAN_FLAGS if model.experts else ()), plan.__dict__)
    if plan.pp > 1 and not needs_hybrid_stack(model):  # whose pattern marks the stages
        flags |= _layout_flags(plan)
    if plan.tp == 1:
        flags.pop("tp-comm-overlap", None)  # it has nothing to hide, and Megatron rejects it
    elif plan.sequence_parallel:
        flags["sequence-parallel"] = True
    if plan.rank_order != USUAL_ORDER:
        flags["use-tp-pp-dp-mapping"] = True
    if plan.cp > 1 and _has_kind(model, "sparse_mla"):
        flags["cp-comm-type"] = "allgather"
    elif plan.cp_comm == "a2a":
        flags["cp-comm-type"] = "a2a"
    if plan.precision != "bf16":
        flags |= {"fp8-format": "hybrid" if plan.precision == "fp8" else "e4m3"}
        # The one recipe whose FP8 weights an offloaded optimizer can update.
        flags |= {"fp8-recipe": "delayed" if plan.host_share and plan.gathers_fp8 else FP8_RECIPES[plan.precision]}
    if plan.packed:
        flags["dataloader-inter-document-masking"] = True
    if plan.recompute == ("full",):
        flags |= {"recompute-granularity": "full", "recompute-method": "uniform", "recompute-num-layers": 1}
    elif plan.recompute:
        flags |= {"recompute-granularity": "selective", "recompute-modules": list(plan.recompute)}
        if "mhc" in plan.recompute:  # as priced; Megatron would rebuild a whole stage's streams at once
            flags["mhc-recompute-layer-num"] = 1
    if plan.cuda_graphs == ("full_iteration",):
        flags["cuda-graph-impl"] = "full_iteration"
    elif plan.cuda_graphs:
        scopes = sorted(graph_scopes(plan, model, drops_tokens))
        flags |= {"cuda-graph-impl": "transformer_engine", "cuda-graph-modules": scopes}
    return flags | _state_flags(plan, gpus)


def _has_kind(model: Model, kind: str) -> bool:
    return any(part.kind == kind for part in model.used_parts)


def _layout_flags(plan: Plan) -> Flags:
    if plan.layout not in (EVEN, COUNT_ENDS):
        return {"pipeline-model-parallel-layout": plan.layout}
    flags: Flags = {"num-virtual-stages-per-pipeline-rank": plan.vp} if plan.vp > 1 else {}
    if plan.layout == COUNT_ENDS:
        flags |= {"account-for-embedding-in-pipeline-split": True, "account-for-loss-in-pipeline-split": True}
    return flags


def _state_flags(plan: Plan, gpus: int) -> Flags:
    flags: Flags = {"use-distributed-optimizer": True} if plan.zero else {}
    if plan.zero and plan.dp_overlap:
        flags["overlap-param-gather"] = True
    if plan.zero >= 2:
        flags |= {"use-megatron-fsdp": True, "data-parallel-sharding-strategy": SHARDING_STRATEGIES[plan.zero]}
    if 0 < plan.fsdp < plan.dp(gpus) * plan.cp:
        flags["num-distributed-optimizer-instances"] = plan.dp(gpus) * plan.cp // plan.fsdp
    if plan.grad_precision == "bf16":
        flags["grad-reduce-in-bf16"] = True
    if dtype := _MOMENT_DTYPES.get(plan.optimizer_precision):
        flags |= {"use-precision-aware-optimizer": True, "exp-avg-dtype": dtype, "exp-avg-sq-dtype": dtype}
    if plan.optimizer == "muon":
        flags["optimizer"] = "muon"
    if plan.host_share:
        flags |= {"use-precision-aware-optimizer": True, "optimizer-cpu-offload": True}
        flags["optimizer-offload-fraction"] = plan.host_share
    return flags


def _indexer_flags(model: Model) -> Flags:
    """Fused kernels, and a loss on the selected keys. Without a loss, indexers are frozen."""
    if not has_indexers(model):
        return {}
    return {"dsa-kernel-backend": "cudnn", "dsa-indexer-loss-coeff": 0.001, "dsa-indexer-use-sparse-loss": True}


def companion_flags(plan: Plan, model: Model) -> Flags:
    """What Megatron needs beside the plan's own flags to run it as moesim prices it."""
    flags: Flags = {"max-position-embeddings": plan.seq_len} | _indexer_flags(model)
    if plan.cp > 1 and _has_kind(model, "compressed_attention"):
        flags["attention-cp-layout"] = "contiguous"
    if plan.a2a_overlap:
        flags["delay-wgrad-compute"] = True
        if plan.tp_overlap and plan.tp > 1:  # Transformer Engine cannot delay a GEMM that hides a transfer
            flags["disable-tp-comm-bulk-wgrad"] = True
    if model.experts and model.top_k == 1 and model.score == "softmax":  # a softmax over one score has no gradient
        flags["moe-router-pre-softmax"] = True
    if plan.precision != "bf16" and model.experts and plan.dispatcher != "allgather":
        flags["moe-router-padding-for-quantization"] = True
    if plan.zero >= 2:
        flags["ckpt-format"] = "fsdp_dtensor"
    if plan.host_share:
        flags["overlap-cpu-optimizer-d2h-h2d"] = True
    if plan.cuda_graphs:
        flags["te-rng-tracker"] = True
    if plan.cuda_graphs == ("full_iteration",):
        flags["no-check-for-nan-in-loss-and-grad"] = True
    return flags


def read_plan(
    arguments: Arguments, model: Model, gpus: int, notes: list[str], recompute_is_set: bool
) -> dict[str, Any]:
    """Plan fields. Whatever a flag leaves open takes Megatron's default, not moesim's.

    With `recompute_is_set`, the caller replaces the recomputation, so the script's need not be one that moesim has.
    """
    plan: dict[str, Any] = {"tp": 1, "cp": 1, "pp": 1} | arguments.fields(PLAN_FLAGS)
    for name, field in (("micro-batch-size", "micro_batch"), ("seq-length", "seq_len")):
        if field not in plan:
            raise InputError(f"--{name} is missing. Add it, or check that the script is whole.")
    if not all(0 < plan[degree] <= gpus for degree in ("tp", "cp", "pp")):
        raise InputError(f"a parallel size is not between 1 and the {gpus} GPUs. Check it, or give --gpus.")
    plan.setdefault("global_batch", plan["micro_batch"] * max(gpus // (plan["tp"] * plan["cp"] * plan["pp"]), 1))
    if not arguments.has("sequence-parallel") and plan["tp"] > 1:
        plan["sequence_parallel"] = False
    if arguments.has("use-tp-pp-dp-mapping"):
        plan["rank_order"] = "tp-cp-ep-pp-dp"
    if (exchange := arguments.values("cp-comm-type")) and plan["cp"] > 1:
        plan["cp_comm"] = "a2a" if set(exchange) == {"a2a"} else "ring"
        if set(exchange) not in ({"a2a"}, {"p2p"}) and not _has_kind(model, "sparse_mla"):
            notes.append(f"--cp-comm-type {exchange[0]} is priced as a ring")
    if model.experts:
        plan |= {"ep": 1, "etp": plan["tp"]} | arguments.fields(EXPERT_PLAN_FLAGS)
        plan |= read_dispatcher(arguments, plan["a2a_overlap"] or plan["shared_expert_overlap"], notes)
        plan["shared_expert_overlap"] &= bool(model.shared_experts)
    if arguments.get("fp8-format"):
        precisions = {"delayed": "fp8"} | {recipe: name for name, recipe in FP8_RECIPES.items()}
        plan["precision"] = precisions[arguments.choice("fp8-recipe", precisions, "delayed")]
    if _indexer_flags(model) and not arguments.names("dsa-indexer-loss-coeff"):
        notes.append("without --dsa-indexer-loss-coeff the indexers are frozen, but they are priced as trained")
    if arguments.get("fp4-format"):
        raise InputError("moesim cannot cost --fp4-format. Remove it to price the plan in FP8 or BF16.")
    stages, recompute = _read_stages(arguments, model, plan["pp"]), _read_recompute(arguments)
    if "mhc" in recompute and arguments.get("mhc-recompute-layer-num", int, 0) != 1:
        notes.append("mhc is priced as recomputed one layer at a time, as with --mhc-recompute-layer-num 1")
    if recompute == ["full"]:
        layers = max((stage.count("t") for stage in stages), default=model.layers)
        if uneven := _unlike_full_recompute(arguments, layers):
            if not recompute_is_set:
                raise InputError(
                    f"{uneven}, but moesim recomputes each layer on its own, or none. Give --set plan.recompute=full "
                    "for the least memory that it may need, or --set plan.recompute=none for the most."
                )
            notes.append(f"{uneven}; plan.recompute is priced in its place")
        elif model.mtp_layers and arguments.get("recompute-method") == "block":
            notes.append("--recompute-method block skips the MTP layers, but they are priced as recomputed too")
    for field, modules in (("recompute", recompute), ("cuda_graphs", _read_graphs(arguments))):
        if kept := [module for module in modules if model.experts or module not in Moe.modules]:
            plan[field] = kept
    if stages:
        vp = max(len(stages) // plan["pp"], 1)
        plan |= {"vp": vp, "schedule": "interleaved" if vp > 1 else "1f1b", "layout": _layout_name(stages, model)}
    return (
        plan | _read_state(arguments, plan, gpus, notes) | _read_optimizer(arguments, notes) | _read_packing(arguments)
    )


def read_capacity(arguments: Arguments) -> dict[str, Any]:
    """Routing fields. Megatron's way to give no capacity is a negative one."""
    capacity = arguments.fields(ROUTING_FLAGS)
    return capacity if capacity.get("capacity_factor", -1) >= 0 else {}


def _read_packing(arguments: Arguments) -> dict[str, Any]:
    """--reset-attention-mask is not packing: fused kernels take no mask, and compute every score."""
    scheduled = arguments.get("sequence-packing-scheduler")
    varlen = arguments.has("use-varlen-dataset") and not arguments.has("varlen-sbhd-validation")
    return {"packed": True} if arguments.has("sft", "dataloader-inter-document-masking") or scheduled or varlen else {}


def _unlike_full_recompute(arguments: Arguments, stage_layers: int) -> str | None:
    """Megatron counts --recompute-num-layers within each virtual stage; the longest has `stage_layers`."""
    method = arguments.choice("recompute-method", ("uniform", "block"), "uniform")
    layers = arguments.get("recompute-num-layers", int, 1)
    if method == "block" and layers < stage_layers:
        return f"--recompute-method block recomputes {layers} of a stage's {stage_layers} layers"
    if method == "uniform" and (together := min(layers, stage_layers)) != 1:
        return f"--recompute-method uniform holds the activations of {together} layers at once"
    return None


def _read_recompute(arguments: Arguments) -> list[str]:
    granularity = arguments.get("recompute-granularity")
    if arguments.has("checkpoint-activations"):
        granularity = "full"
    if arguments.has("recompute-activations"):  # Megatron lets it override the granularity
        granularity = "selective"
    whole_moe_layer = arguments.has("moe-layer-recompute")
    if granularity == "full":
        return ["full"]
    if not granularity and not whole_moe_layer:
        return []
    modules = arguments.values("recompute-modules") or ["core_attn"]
    return [*modules, "moe"] if whole_moe_layer and "moe" not in modules else modules


def _read_graphs(arguments: Arguments) -> list[str]:
    implementation = arguments.get("cuda-graph-impl", str, "none")
    if not arguments.has("enable-cuda-graph", "external-cuda-graph") and implementation == "none":
        return []
    if implementation == "full_iteration":
        return [implementation]
    scopes = arguments.values("cuda-graph-modules") or arguments.values("cuda-graph-scope") or ["full"]
    return ["on"] if scopes == ["full"] else scopes


def _read_state(arguments: Arguments, plan: dict[str, Any], gpus: int, notes: list[str]) -> dict[str, Any]:
    state: dict[str, Any] = {"zero": int(arguments.has("use-distributed-optimizer"))}
    if arguments.peek("optimizer") == "dist_muon":
        state["zero"] = 1
    if arguments.has("use-megatron-fsdp", "use-custom-fsdp", "use-torch-fsdp2"):
        strategy = arguments.choice("data-parallel-sharding-strategy", SHARDING_STRATEGIES, SHARDING_STRATEGIES[3])
        state["zero"] = SHARDING_STRATEGIES.index(strategy)
    if state["zero"] >= 2 and (copies := arguments.get("num-distributed-optimizer-instances", int, 1)) > 1:
        state["fsdp"] = gpus // (plan["tp"] * plan["pp"] * copies)
    if state["zero"] >= 2:
        state["dp_overlap"] = True
    if arguments.has("overlap-param-gather") != plan["dp_overlap"] and state["zero"] == 1:
        notes.append("only gradients or only weights overlap with compute; moesim treats both as it does gradients")
    arguments.has("accumulate-allreduce-grads-in-fp32")  # the default
    if arguments.has("grad-reduce-in-bf16") | (arguments.get("main-grads-dtype") == "bf16"):
        state["grad_precision"] = "bf16"
    return state


def _read_optimizer(arguments: Arguments, notes: list[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if arguments.peek("optimizer") in ("adam", *_MUONS) and arguments.get("optimizer") in _MUONS:
        fields["optimizer"] = "muon"
    if arguments.has("optimizer-cpu-offload") and (share := arguments.get("optimizer-offload-fraction", float, 1.0)):
        fields |= {"offload": ["optimizer"]} | ({} if share == 1 else {"offload_share": share})
    if arguments.has("use-precision-aware-optimizer"):
        moments = {_MOMENTS[arguments.choice(name, _MOMENTS, "fp32")] for name in ("exp-avg-dtype", "exp-avg-sq-dtype")}
        fields["optimizer_precision"] = "fp32" if "offload" in fields else min(moments, key=[*_MOMENTS.values()].index)
        if moments != {fields["optimizer_precision"]}:
            why = ", as an offloaded optimizer keeps them" if "offload" in fields else ""
            notes.append(f"Adam's moments are both priced as {fields['optimizer_precision']}{why}")
    return fields


def _read_stages(arguments: Arguments, model: Model, pp: int) -> Layout:
    if layout := arguments.get("pipeline-model-parallel-layout"):
        return parse_layout(layout)
    if pp == 1:
        return ()
    counts = hybrid_stage_layers(arguments, model) or _layers_by_stage(arguments, model.layers, pp)
    stages = ["t" * count for count in counts]
    stages[0] = "E" + stages[0]
    stages[-1] += "m" * model.mtp_layers + "L"
    return tuple(stages)


def _layout_name(stages: Layout, model: Model) -> str:
    for name in (EVEN, COUNT_ENDS):
        if splits_evenly(model, len(stages), name) and stages == even_layout(model, len(stages), name == COUNT_ENDS):
            return name
    return format_layout(stages)


def _layers_by_stage(arguments: Arguments, layers: int, pp: int) -> list[int]:
    embedding, loss = (arguments.has(f"account-for-{end}-in-pipeline-split") for end in ("embedding", "loss"))
    ends = {0: arguments.get("decoder-first-pipeline-num-layers", int)}
    ends[pp - 1] = arguments.get("decoder-last-pipeline-num-layers", int)
    fixed = {rank: count for rank, count in ends.items() if count is not None}
    total = layers + embedding + loss
    share = (total - sum(fixed.values())) // max(pp - len(fixed), 1)
    vp = arguments.get("num-virtual-stages-per-pipeline-rank", int, 1)
    if size := arguments.get("num-layers-per-virtual-pipeline-stage", int):
        vp = share // size if share % size == 0 else 0
    by_stage = [fixed.get(rank, share) // vp for rank in range(pp)] * vp if 0 < pp * vp <= total else []
    if sum(by_stage) != total or min(by_stage) < 1:
        raise InputError(
            f"{layers} layers do not split evenly over {pp} pipeline ranks and their virtual stages, so Megatron would "
            "reject this too. Check those sizes, or give --pipeline-model-parallel-layout."
        )
    by_stage[0] -= embedding
    by_stage[-1] -= loss
    return by_stage
