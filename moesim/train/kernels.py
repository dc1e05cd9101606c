"""From a plan's software switches to the kernels that its layers run."""

from typing import Any

from moesim.model.kernel_choice import Checkpointing, Kernels
from moesim.model.tasks import BF16_BYTES
from moesim.train.plan.fields import Plan

BEYOND_COMPILE = ("rope", "mla_rope")  # they multiply complex numbers
FP8_WEIGHT_CAST_BYTES = 6  # read for its largest value, read again, and written in two layouts


def kernels_of(plan: Plan, generation: str) -> Kernels:
    software = plan.software
    unfused = tuple(name for name in plan.unfused if not plan.compile or name in BEYOND_COMPILE)
    picks_cudnn = plan.attention_kernel == "sdpa" and generation in software.sdpa_runs_cudnn_on
    is_grouped = generation in (software.groups_gemms_only_on or (generation,))
    grouped_gemm = software.grouped_gemm if is_grouped else "streams"
    experts: Any = grouped_gemm if plan.expert_kernel == "grouped" else plan.expert_kernel
    return Kernels(
        attention="cudnn" if picks_cudnn else plan.attention_kernel,
        experts=experts,
        loss=_loss(plan, unfused),
        chunked_loss=software.chunked_loss if plan.loss_kernel == "chunked" else "",
        permutes=_permutes(plan),
        unfused=unfused,
        compiled=plan.compile,
        moe_style=software.moe_style,
        separate_projections=software.separate_projections,
        copies_qkv=software.copies_qkv,
        sequence_first=software.sequence_first,
        dtensor_tp=software.dtensor_tp,
        pads_fp8_rows=software.pads_fp8_rows,
        weight_copy_bytes=_weight_copy_bytes(plan),
        # FSDP gathers them in BF16, and a compiler drops casts that undo each other.
        fp32_adapters=software.fp32_adapters and plan.master_weights and plan.fsdp <= 1 and not plan.compile,
        merges_expert_adapters=software.merges_expert_adapters,
        checkpointing=Checkpointing(software.recompute_stops_early or plan.compile, software.selective_keeps),
    )


def _permutes(plan: Plan) -> Any:
    if plan.permute_fusion:
        return "fused"
    return "compiled" if plan.compile and plan.software.compiles_permutes else "eager"


def _loss(plan: Plan, unfused: tuple[str, ...]) -> Any:
    if plan.loss_kernel == "fused":
        return "upcast" if "upcast" in unfused else "fused"
    if plan.loss_kernel == "chunked" and plan.software.chunked_loss != "eighths":
        return "fused"
    return plan.software.compiled_loss if plan.compile else plan.software.plain_loss


def _weight_copy_bytes(plan: Plan) -> int:
    """Weights that are gathered for each use are also prepared for each."""
    if not plan.gathers_every_micro_batch:
        return 0
    if plan.gathers_fp8:
        return 2 if plan.software.fsdp2 else 0
    return (2 * BF16_BYTES if plan.software.fsdp2 else 0) + (FP8_WEIGHT_CAST_BYTES if plan.precision != "bf16" else 0)
