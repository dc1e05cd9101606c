"""A plan's software switches as Megatron's flags, and back."""

from collections.abc import Mapping
from typing import Any

from moesim.hardware.topology import Topology
from moesim.interop.launch.flags import Arguments, Flags
from moesim.interop.launch.mixer_flags import LATENT_KINDS
from moesim.model.architecture import Model
from moesim.software.frameworks import release_of
from moesim.train.plan.fields import Plan
from moesim.train.plan.libraries import leaves_attention_open
from moesim.train.plan.support import megatron_fuses_experts

GLU_INTERLEAVE = 32  # the only layout that Transformer Engine's fused experts take
FLASH_VERSIONS = ("2", "3", "4")
_NEED_GROUPED_GEMM = ("use-transformer-engine-op-fuser", "moe-use-grouped-tensor", "moe-single-grouped-weight")


def switch_flags(plan: Plan, model: Model, topology: Topology) -> Flags:
    """Of a completed plan that Megatron supports."""
    flags: Flags = {"attention-backend": "unfused" if plan.attention_kernel == "eager" else "fused"}
    if leaves_attention_open(plan, model, topology):
        flags = {"attention-backend": "auto"}
    elif plan.attention_kernel.startswith("flash"):
        flags = {"attention-backend": "flash", "flash-attention-version": plan.attention_kernel.removeprefix("flash")}
    if plan.loss_kernel == "fused":
        flags["cross-entropy-loss-fusion"] = True
        flags["cross-entropy-fusion-impl"] = "native" if "upcast" in plan.unfused else "te"
    if _rope(model) in plan.unfused:
        flags["no-rope-fusion"] = True
    if "activation" in plan.unfused:
        flags["no-bias-swiglu-fusion" if model.gated else "no-bias-gelu-fusion"] = True
    if plan.gathers_fp8:
        flags["fp8-param-gather"] = True
    if not model.experts:
        return flags
    flags["no-moe-grouped-gemm" if plan.expert_kernel == "loop" else "moe-grouped-gemm"] = True
    if plan.expert_kernel == "fused":
        flags |= {"use-transformer-engine-op-fuser": True, "moe-mlp-glu-interleave-size": GLU_INTERLEAVE}
    if plan.permute_fusion:
        flags["moe-permute-fusion"] = True
    if "router" not in plan.unfused:
        flags["moe-router-fusion"] = True
    return flags


def _rope(model: Model) -> str:
    return "mla_rope" if any(part.kind in LATENT_KINDS for part in model.used_parts) else "rope"


def read_switches(
    arguments: Arguments, environment: Mapping[str, str], model: Model, plan: Mapping[str, Any], notes: list[str]
) -> dict[str, Any]:
    """The switches that act on this model and `plan`. An absent flag means Megatron-LM's default, not a recipe's."""
    switches: dict[str, Any] = _read_attention(arguments, environment, notes)
    switches["loss_kernel"] = "fused" if arguments.has("cross-entropy-loss-fusion") else "plain"
    loss = arguments.choice("cross-entropy-fusion-impl", ("native", "te", "liger"), "native")
    is_unfused = {"activation": _activation_is_unfused(arguments), _rope(model): arguments.has("no-rope-fusion")}
    if switches["loss_kernel"] == "fused":
        is_unfused["upcast"] = loss == "native"
    if _rope(model) == "mla_rope" and not _names_rope(arguments):  # MLA rotates all the same, but loses the fusion
        is_unfused["mla_rope"] = True
    if model.experts:
        switches["expert_kernel"] = _read_experts(arguments, model, plan, notes)
        switches["permute_fusion"] = arguments.has("moe-permute-fusion")
        is_unfused["router"] = not arguments.has("moe-router-fusion")
    unfused = {name for name, value in is_unfused.items() if value}
    if unfused != is_unfused.keys() & release_of("megatron", "latest").defaults["unfused"]:
        switches["unfused"] = sorted(unfused)
    gathers_fp8 = arguments.has("fp8-param-gather")
    if "precision" in plan:
        switches["fp8_param_gather"] = gathers_fp8 and not arguments.names("use-torch-fsdp2")  # which turns it off
    return switches


def _names_rope(arguments: Arguments) -> bool:
    return arguments.peek("position-embedding-type") == "rope" or arguments.names("use-rotary-position-embeddings")


def _activation_is_unfused(arguments: Arguments) -> bool:
    no_swiglu, no_gelu = arguments.has("no-bias-swiglu-fusion"), arguments.has("no-bias-gelu-fusion")
    if arguments.has("use-te-activation-func"):
        return False
    if arguments.has("swiglu"):
        return no_swiglu
    return no_gelu or (arguments.has("quick-geglu") and arguments.has("disable-bias-linear"))


def _is_local(arguments: Arguments) -> bool:
    return arguments.choice("transformer-impl", ("transformer_engine", "local"), "transformer_engine") == "local"


def _backend(arguments: Arguments, environment: Mapping[str, str]) -> str:
    """Only the models from before Megatron-Core heed --use-flash-attn."""
    backend = arguments.choice("attention-backend", ("auto", "fused", "flash", "unfused", "local"), "auto")
    uses_flash = arguments.has("use-flash-attn")
    if _is_local(arguments):
        return "flash" if uses_flash and not arguments.names("use-mcore-models") else "local"
    if backend != "auto":
        return backend
    no_flash, no_fused = (environment[name] == "0" for name in ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN"))
    if no_fused:
        return "unfused" if no_flash else "flash"
    return "fused" if no_flash else "auto"


def attention_is_unfused(arguments: Arguments, environment: Mapping[str, str]) -> bool:
    return _backend(arguments, environment) in ("unfused", "local")


def _read_attention(arguments: Arguments, environment: Mapping[str, str], notes: list[str]) -> dict[str, Any]:
    """Left open, the kernel is Transformer Engine's own choice for the GPU."""
    backend = _backend(arguments, environment)
    if attention_is_unfused(arguments, environment):
        return {"attention_kernel": "eager"}
    if backend != "flash":
        return {"attention_kernel": "cudnn"} if backend == "fused" else {}
    if not arguments.names("flash-attention-version"):
        notes.append("no FlashAttention version is named, so 2 is priced; if 3 or 4 runs, set plan.attention_kernel")
    return {"attention_kernel": "flash" + arguments.choice("flash-attention-version", FLASH_VERSIONS, "2")}


def _read_experts(arguments: Arguments, model: Model, plan: Mapping[str, Any], notes: list[str]) -> str:
    named = arguments.has("moe-grouped-gemm")
    if arguments.has("no-moe-grouped-gemm", "disable-moe-grouped-gemm") or _is_local(arguments):
        return "loop"
    if not (named or "moe_act" in plan.get("recompute", ()) or any(map(arguments.names, _NEED_GROUPED_GEMM))):
        notes.append(
            "without --moe-grouped-gemm, experts run in a loop, as priced, up to Megatron 0.20. From 0.21 they are "
            "grouped: for that, set plan.expert_kernel=grouped"
        )
        return "loop"
    if not arguments.has("use-transformer-engine-op-fuser"):
        return "grouped"
    interleaves = arguments.get("moe-mlp-glu-interleave-size", int) == GLU_INTERLEAVE
    if interleaves and megatron_fuses_experts(model, plan.get("precision", "bf16"), plan["etp"]):
        return "fused"
    notes.append(
        "the op fuser's experts are priced as grouped: its kernel needs MXFP8, gated experts without expert TP, and "
        f"--moe-mlp-glu-interleave-size {GLU_INTERLEAVE}"
    )
    return "grouped"
