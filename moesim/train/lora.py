"""LoRA as a transformation of a block: every weight is frozen, and some linear layers get an adapter."""

from dataclasses import replace
from typing import NamedTuple

from moesim.model.blocks import Block
from moesim.model.operators import FP8_SAVED_BYTES, Operator, Shard, adds
from moesim.model.tasks import (
    BF16_BYTES,
    FP32_BYTES,
    Collective,
    Gemm,
    GroupedGemm,
    Memory,
    Task,
)

STORED_BYTES = {"fp8": 1 + 4 / 128**2, "mxfp4": 0.5 + 1 / 32, "int4": 0.5 + 1 / 64}
"""Of a quantised weight, with its share of the scales."""
_INPUT_BYTES = {"bf16": BF16_BYTES, "fp32": FP32_BYTES}
_NOT_LINEAR_LAYERS = ("router", "stream weights", "stream gates", "MTP projection")


class Lora(NamedTuple):
    rank: int
    targets: str
    base_weights: str
    sharing_experts: int
    """That have one adapter between them."""


def adapted(block: Block, shard: Shard, lora: Lora) -> Block:
    attends = any(op.name == "attention result" for op in block.operators)

    def operator(op: Operator) -> Operator:
        gradients = [task for task in op.weight if isinstance(task, Gemm | GroupedGemm)]
        is_linear = block.is_layer and bool(gradients) and op.name not in _NOT_LINEAR_LAYERS
        of_experts = op.segment == "experts"
        frozen = _frozen(op, gradients)
        if is_linear and lora.base_weights in STORED_BYTES and (of_experts or lora.base_weights != "mxfp4"):
            frozen = _quantised(frozen, shard, lora.base_weights)
        wanted = {"attention": attends and op.scope == "attn", "all-linear": not of_experts}.get(lora.targets, True)
        if not (is_linear and wanted):
            return frozen
        for gradient in gradients:
            if isinstance(gradient, Gemm):
                frozen = _with_adapter(frozen, shard, gradient, lora.rank)
            else:
                frozen = _with_expert_adapter(frozen, gradient, lora)
        return _keeping_input(frozen, op, gradients[0])

    return replace(block, operators=tuple(map(operator, block.operators)))


def _frozen(op: Operator, gradients: list[Gemm | GroupedGemm]) -> Operator:
    """A linear layer keeps its input only for its weight's gradient."""
    frozen = replace(op, weight=(), parameters=0, frozen_bytes=op.parameters * BF16_BYTES)
    match gradients:
        case [Gemm() as gemm, *_]:
            input_bytes = gemm.k * gemm.n * _INPUT_BYTES.get(gemm.dtype, FP8_SAVED_BYTES)
            frozen.saved_bytes = max(op.saved_bytes - input_bytes, 0)
        case [GroupedGemm(), *_]:
            frozen.saved_row_bytes = frozen.scratch_bytes = 0
    return frozen


def _quantised(op: Operator, shard: Shard, form: str) -> Operator:
    """Unless its GEMMs take FP8 as it is stored, a weight is widened to BF16 in forward and again in backward."""
    weights = op.frozen_bytes / BF16_BYTES
    stored = replace(op, frozen_bytes=weights * STORED_BYTES[form])
    if form == "fp8" and shard.fp8:
        return stored
    moved = stored.frozen_bytes + op.frozen_bytes
    widen = Memory(0, expert_bytes=moved) if op.segment == "experts" else Memory(moved)
    stored.scratch_bytes += op.frozen_bytes * (shard.local_experts if op.segment == "experts" else 1)
    return replace(stored, forward=(widen, *op.forward), backward=(widen, *op.backward))


def _scaling(shard: Shard, elements: float) -> tuple[Memory, ...]:
    """By alpha over the rank; a compiler joins it to the sum."""
    return () if shard.kernels.compiled else (Memory(2 * elements * BF16_BYTES, eager=True),)


def _with_adapter(op: Operator, shard: Shard, gradient: Gemm, rank: int) -> Operator:
    outputs, inputs, tokens = gradient[:3]
    scaling = _scaling(shard, tokens * outputs)
    # Under TP one of its two matrices is split along the wide side, so the narrow result is summed over the ranks.
    summed: tuple[Task, ...] = (Collective("all_reduce", "tp", tokens * rank * BF16_BYTES),) * (shard.tp > 1)
    forward = (Gemm(tokens, rank, inputs), *summed, Gemm(tokens, outputs, rank), *scaling, *adds(1, tokens * outputs))
    backward = (*scaling, Gemm(tokens, rank, outputs, layout="nn"), *summed, Gemm(tokens, inputs, rank, layout="nn"))
    weight = (Gemm(m, n, tokens, "bf16", "tn", shard.grad_bytes) for m, n in ((rank, inputs), (outputs, rank)))
    return replace(
        op,
        forward=op.forward + forward,
        backward=op.backward + backward + adds(1, tokens * inputs),
        weight=(*op.weight, *weight),
        parameters=op.parameters + rank * (inputs + outputs),
        saved_bytes=op.saved_bytes + tokens * rank * BF16_BYTES,
    )


def _with_expert_adapter(op: Operator, gradient: GroupedGemm, lora: Lora) -> Operator:
    inputs, outputs = gradient[:2]
    kernel = "loop" if gradient.kernel == "loop" and lora.sharing_experts == 1 else "grouped"
    pair = [GroupedGemm(*sizes, "fwd", kernel=kernel) for sizes in ((inputs, lora.rank), (lora.rank, outputs))]  # type: ignore[arg-type]
    scaling = Memory(0, 2 * outputs * BF16_BYTES, eager=True)
    return replace(
        op,
        forward=(*op.forward, *pair, scaling, *adds(1, 0, outputs)),
        backward=(*op.backward, scaling, *(gemm._replace(direction="dgrad") for gemm in pair), *adds(1, 0, inputs)),
        weight=(*op.weight, *(gemm._replace(direction="wgrad", output_bytes=gradient.output_bytes) for gemm in pair)),
        parameters=op.parameters + -(-lora.rank * (inputs + outputs) // lora.sharing_experts),
        saved_row_bytes=op.saved_row_bytes + lora.rank * BF16_BYTES,
    )


def _keeping_input(op: Operator, trained: Operator, gradient: Gemm | GroupedGemm) -> Operator:
    """The adapters keep in BF16 what the layer would have kept for its own weight's gradient, and gather it as well."""
    widened = 1 if gradient.dtype in _INPUT_BYTES else BF16_BYTES / FP8_SAVED_BYTES
    return replace(
        op,
        weight=(*(task for task in trained.weight if isinstance(task, Collective)), *op.weight),
        saved_bytes=op.saved_bytes + trained.saved_bytes * widened,
        saved_row_bytes=op.saved_row_bytes + trained.saved_row_bytes * widened,
    )
