"""LoRA as a transformation of a block: every weight is frozen, and some linear layers get an adapter."""

from dataclasses import replace
from typing import NamedTuple

from moesim.model import eager
from moesim.model.blocks import Block
from moesim.model.operators import FP8_SAVED_BYTES, Operator, Shard, adds, chained, for_each_expert, unfused
from moesim.model.tasks import (
    BF16_BYTES,
    FP32_BYTES,
    Collective,
    Gemm,
    GroupedGemm,
    Memory,
    Task,
)

STORED_BYTES = {"fp8": 1 + 4 / 128**2, "mxfp4": 0.5 + 1 / 32, "int4": 0.5 + (1 + 4 / 256) / 64}
"""Of a quantised weight, with its share of the scales. bitsandbytes' are quantised in turn, as in QLoRA."""
MERGES = 2  # PyTorch runs a parametrization once to check it, and PEFT registers one in every forward
MERGE_BYTES = 4 * BF16_BYTES  # a weight is copied, and the product is added to the copy
_INPUT_BYTES = {"bf16": BF16_BYTES, "fp32": FP32_BYTES}
_NOT_LINEAR_LAYERS = ("router", "stream weights", "stream gates", "MTP projection")


class Lora(NamedTuple):
    rank: int
    targets: str
    base_weights: str
    quantized_experts: bool
    sharing_experts: int
    """That have one adapter between them."""


def adapted(block: Block, shard: Shard, lora: Lora) -> Block:
    attends = any(op.name == "attention result" for op in block.operators)

    def operator(op: Operator) -> Operator:
        gradients = [task for task in op.weight if isinstance(task, Gemm | GroupedGemm)]
        is_linear = block.is_layer and bool(gradients) and op.name not in _NOT_LINEAR_LAYERS
        of_experts = op.segment == "experts"
        frozen = _frozen(op, shard, gradients)
        is_covered = lora.quantized_experts if of_experts else lora.base_weights != "mxfp4"
        if is_linear and is_covered and lora.base_weights in STORED_BYTES:
            frozen = _quantised(frozen, shard, lora.base_weights)
        wanted = {"attention": attends and op.scope == "attn", "all-linear": not of_experts}.get(lora.targets, True)
        if not (is_linear and wanted):
            return frozen
        if of_experts and shard.kernels.merges_expert_adapters and not _has_expert_modules(op):
            return _merged(frozen, op, shard, lora.rank)
        for gradient in gradients:
            if isinstance(gradient, Gemm):
                frozen = _with_adapter(frozen, shard, gradient, lora.rank)
            else:
                frozen = _with_expert_adapter(frozen, shard, gradient, lora)
        return _keeping_input(frozen, op, shard, gradients[0])

    operators = tuple(map(operator, block.operators))
    return replace(block, operators=_without_head_gradient(operators, block, shard))


def _frozen(op: Operator, shard: Shard, gradients: list[Gemm | GroupedGemm]) -> Operator:
    """Without what it runs and keeps only for its weight's gradient, such as a linear layer's input."""
    frozen = replace(op, weight=(), parameters=0, frozen_bytes=op.parameters * BF16_BYTES)
    frozen.forward, frozen.backward = _cast_by_rows_only(op.forward), _cast_by_rows_only(op.backward)
    elements = op.saved_bytes / eager.NORM.saved_bytes
    match gradients, op.backward:
        case [Gemm() as gemm, *_], _:
            input_bytes = gemm.k * gemm.n * _INPUT_BYTES.get(gemm.dtype, FP8_SAVED_BYTES)
            frozen.saved_bytes = max(op.saved_bytes - input_bytes, 0)
        case [GroupedGemm(), *_], _:
            frozen.saved_row_bytes = frozen.scratch_bytes = 0
        case _, [Memory(access="norm") as kernel]:
            frozen.backward = (kernel._replace(launches=1),)
        case _, [kernels] if kernels == eager.NORM.backward.over(elements):
            norm = unfused(op.name, eager.FROZEN_NORM, elements)
            frozen.backward, frozen.saved_bytes = norm.backward, norm.saved_bytes
        case _ if op.name == "expert bias" and shard.kernels.moe_style != "chunks":  # Megatron's reaches the router
            frozen.backward = ()
    return frozen


def _cast_by_rows_only(tasks: tuple[Task, ...]) -> tuple[Task, ...]:
    """Only a weight's gradient needs the FP8 copy by columns, which is one of a fused cast's four bytes."""
    return tuple(
        task._replace(bytes=0.75 * task.bytes, row_bytes=0.75 * task.row_bytes, launches=1)
        if isinstance(task, Memory) and task.casts and not task.eager
        else task
        for task in tasks
    )


def _without_head_gradient(operators: tuple[Operator, ...], trained: Block, shard: Shard) -> tuple[Operator, ...]:
    """It is the head's scratch, and a chunked loss's too."""
    heads = (task for op in trained.operators if op.name == "output head" for task in op.weight)
    size = next((task.m * task.n * BF16_BYTES for task in heads if isinstance(task, Gemm)), 0)
    holders = ("output head", "cross entropy") if shard.kernels.chunked_loss else ("output head",)
    return tuple(replace(op, scratch_bytes=op.scratch_bytes - size) if op.name in holders else op for op in operators)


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


def _around_products(shard: Shard, inputs: int, outputs: int, tokens: int = 0, rows: int = 0) -> Operator:
    """An adapter's memory-bound steps, over `tokens`, or over each expert row if `rows` is 1."""
    into, out = ((tokens * width, rows * width) for width in (inputs, outputs))
    # By alpha over the rank; a compiler joins that to the sum.
    scaling = () if shard.kernels.compiled else (eager.COPY.forward.over(*out),)
    steps = Operator("adapter", (*scaling, *adds(1, *out)), (*scaling, *adds(1, *into)))
    return chained(steps, unfused("casts", eager.ADAPTER_CASTS, *into)) if shard.kernels.fp32_adapters else steps


def _with_adapter(op: Operator, shard: Shard, gradient: Gemm, rank: int) -> Operator:
    outputs, inputs, tokens = gradient[:3]
    around = _around_products(shard, inputs, outputs, tokens)
    # Under TP one of its two matrices is split along the wide side, so the narrow result is summed over the ranks.
    summed: tuple[Task, ...] = (Collective("all_reduce", "tp", tokens * rank * BF16_BYTES),) * (shard.tp > 1)
    forward = (Gemm(tokens, rank, inputs), *summed, Gemm(tokens, outputs, rank))
    backward = (Gemm(tokens, rank, outputs, layout="nn"), *summed, Gemm(tokens, inputs, rank, layout="nn"))
    weight = (Gemm(m, n, tokens, "bf16", "tn", shard.grad_bytes) for m, n in ((rank, inputs), (outputs, rank)))
    return replace(
        op,
        forward=op.forward + forward + around.forward,
        backward=op.backward + backward + around.backward,
        weight=(*op.weight, *weight),
        parameters=op.parameters + rank * (inputs + outputs),
        saved_bytes=op.saved_bytes + around.saved_bytes + tokens * rank * BF16_BYTES,
    )


def _with_expert_adapter(op: Operator, shard: Shard, gradient: GroupedGemm, lora: Lora) -> Operator:
    inputs, outputs = gradient[:2]
    pair = [GroupedGemm(*sizes, "fwd") for sizes in ((inputs, lora.rank), (lora.rank, outputs))]
    around = _around_products(shard, inputs, outputs, rows=1)
    if gradient.kernel == "loop" and lora.sharing_experts == 1:
        pair = [gemm._replace(kernel="loop") for gemm in pair]
        around.forward, around.backward = for_each_expert(around.forward), for_each_expert(around.backward)
    return replace(
        op,
        forward=(*op.forward, *pair, *around.forward),
        backward=(*op.backward, *(gemm._replace(direction="dgrad") for gemm in pair), *around.backward),
        weight=(*op.weight, *(gemm._replace(direction="wgrad", output_bytes=gradient.output_bytes) for gemm in pair)),
        parameters=op.parameters + -(-lora.rank * (inputs + outputs) // lora.sharing_experts),
        saved_row_bytes=op.saved_row_bytes + around.saved_row_bytes + lora.rank * BF16_BYTES,
    )


def _has_expert_modules(op: Operator) -> bool:
    """A loop that sums no gradients of slices has a linear layer for each expert, and PEFT adapts those as any."""
    return all(isinstance(task, GroupedGemm) and task.kernel == "loop" for task in op.weight)


def _merged(op: Operator, trained: Operator, shard: Shard, rank: int) -> Operator:
    """The copy is kept for backward and gets a whole gradient, from which those of the adapters follow.

    All experts' adapters are two matrices, as PEFT stores them.
    """
    gradients = [task for task in trained.weight if isinstance(task, GroupedGemm)]
    inputs, outputs = gradients[0].in_features, sum(each.out_features for each in gradients)
    experts, size = shard.local_experts, inputs * outputs * BF16_BYTES
    merge = Gemm(experts * outputs, inputs, rank, "bf16", "nn", MERGE_BYTES)
    whole = (
        task._replace(output_bytes=BF16_BYTES) if isinstance(task, GroupedGemm) else task for task in trained.weight
    )
    shapes = ((experts * rank, inputs, outputs), (outputs, experts * rank, inputs))
    # Each of the two products reads every expert's gradient, and its result is scaled.
    reads = Memory(0, launches=3, eager=True, expert_bytes=2 * size)
    factors = rank * (inputs + outputs)
    cast = (Memory(0, launches=2, eager=True, expert_bytes=factors * (FP32_BYTES + BF16_BYTES)),)
    casts = cast if shard.kernels.fp32_adapters else ()
    return replace(
        op,
        forward=(*casts, *[merge] * MERGES, *op.forward),
        backward=(*op.backward, *whole),
        weight=(reads, *(Gemm(*shape, "bf16", "tn", shard.grad_bytes) for shape in shapes), *casts),
        parameters=factors,
        saved_bytes=op.saved_bytes + experts * size,
        saved_row_bytes=trained.saved_row_bytes,
        scratch_bytes=max(op.scratch_bytes, trained.scratch_bytes, experts * size),
    )


def _keeping_input(op: Operator, trained: Operator, shard: Shard, gradient: Gemm | GroupedGemm) -> Operator:
    """The adapters keep in BF16 what the layer would have kept for its own weight's gradient, and gather it as well."""
    op = replace(op, weight=(*(task for task in trained.weight if isinstance(task, Collective)), *op.weight))
    if shard.kernels.fp32_adapters:  # each has a copy of its own
        return op
    widened = 1 if gradient.dtype in _INPUT_BYTES else BF16_BYTES / FP8_SAVED_BYTES
    op.saved_bytes += trained.saved_bytes * widened
    op.saved_row_bytes += trained.saved_row_bytes * widened
    if isinstance(gradient, Gemm) and op.name == "shared expert up" and not trained.saved_bytes:
        op.saved_bytes += shard.residual_tokens * gradient.n * BF16_BYTES  # which a trained router would keep
    return op
