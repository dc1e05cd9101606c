"""Which kernels the software runs. The defaults are one fused kernel for each step of a layer."""

from typing import Literal, NamedTuple

from moesim.model.eager import MoeStyle

LOSS_CHUNKS = 8


class Checkpointing(NamedTuple):
    stops_early: bool = False
    """Recomputation ends at the last tensor that backward needs."""
    selective_keeps: tuple[str, ...] = ()
    """Besides attention and every other GEMM: all `gemms`, `all_to_alls`, `expert_outputs`."""


class Kernels(NamedTuple):
    attention: str = "cudnn"
    """`sdpa` here is PyTorch's choice where that is not cuDNN."""
    experts: Literal["grouped", "fused", "streams", "loop"] = "grouped"
    loss: Literal["fused", "upcast", "compiled", "eager", "vocab_parallel"] = "fused"
    chunked_loss: Literal["", "eighths", "liger", "liger_widening"] = ""
    """Liger's chunks hold about as many logits as there are inputs. It used to widen each one's gradient to FP32."""
    permutes: Literal["fused", "eager", "compiled"] = "fused"
    unfused: tuple[str, ...] = ()
    compiled: bool = False
    moe_style: MoeStyle = "chunks"
    """Whose code runs the steps of an MoE layer that are not fused."""
    separate_projections: tuple[str, ...] = ()
    """Where queries, keys and values, or gate and up, are a GEMM each: in `dense` layers, in `experts`."""
    copies_qkv: bool = False
    """Out of their one projection, and their gradients back."""
    sequence_first: bool = False
    """Activations are laid out [sequence, batch, width]."""
    dtensor_tp: bool = False
    """TP is PyTorch's DTensor, and not Megatron's own layers."""
    pads_fp8_rows: bool = False
    weight_copy_bytes: int = 0
    """Moved for each weight before it is used, in forward and again in backward."""
    fp32_adapters: bool = False
    """LoRA's matrices reach their layer in FP32, and are multiplied under autocast."""
    merges_expert_adapters: bool = False
    """Stacked experts run on a copy of their weights to which their adapters' product is added."""
    checkpointing: Checkpointing = Checkpointing()
