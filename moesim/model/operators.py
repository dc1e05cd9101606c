"""An operator is one step of a layer on one GPU: its tasks in three phases, its weights, and what it saves.

This one description yields time, memory, parameters and FLOPs.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from moesim.model import eager
from moesim.model.kernel_choice import Kernels
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Collective, Gemm, GroupedGemm, Memory, Sequences, Task

# A layer's dependencies: `main` feeds `shared` and `dispatch`, then come `experts`, `combine` and `tail` in turn.
Segment = Literal["main", "shared", "dispatch", "experts", "combine", "tail"]
ALL_TO_ALLS = ("dispatch", "combine")
FP8_SAVED_BYTES = 1 + 1 / 32  # with the scales


class Shard(NamedTuple):
    """What one GPU sees of a micro-batch, and the choices of its software that change shapes."""

    batch: tuple[Sequences, ...]
    tp: int = 1
    cp: int = 1
    etp: int = 1
    sequence_parallel: bool = True
    cp_ring: bool = True
    tp_overlap: bool = False
    precision: str = "bf16"
    grad_bytes: int = 2 * FP32_BYTES
    """Moved for each weight when its gradient is accumulated: a read and a write."""
    exchanges_tokens: bool = False
    """The experts are spread over ranks."""
    sender_permutes: bool = True
    receiver_permutes: bool = False
    dispatcher_sorts: bool = False
    """Its own kernels work out where each routed token goes."""
    local_experts: int = 0
    sliced_experts: int = 0
    """Those in one parameter, where a loop takes a slice of it for each."""
    arrivals_per_row: float = 1
    """Tokens that arrive for each expert row; under 1 where several experts share a copy."""
    fp8_dispatch: bool = False
    fp8_saves: bool = False
    """Activation inputs and attention outputs are kept in FP8 too."""
    fp32_router_input: bool = False
    gathers_tokens: bool = False
    """Every rank gets all tokens of its group, and picks out its own."""
    sums_in_fp32: bool = False
    """Where experts' outputs are reduced over ranks."""
    decodes: bool = False
    """The queries are a few new tokens of sequences whose keys are in a KV cache."""
    kernels: Kernels = Kernels()

    @property
    def tokens(self) -> int:
        """Inside the tensor-parallel region."""
        return sum(each.number * each.query_len for each in self.batch) // self.cp

    @property
    def residual_tokens(self) -> int:
        return self.tokens // self.tp if self.sequence_parallel else self.tokens

    @property
    def fp8(self) -> bool:
        return self.precision != "bf16"


def whole_sequences(number: int, seq_len: int) -> tuple[Sequences, ...]:
    """A batch in which every token is a query, as in training."""
    return (Sequences(number, seq_len, seq_len),)


@dataclass(slots=True, eq=False)
class Operator:
    name: str
    forward: tuple[Task, ...]
    backward: tuple[Task, ...]
    """The input gradient (B)."""
    weight: tuple[Task, ...] = ()
    """The weight gradient (W)."""
    parameters: int = 0
    """That are trained on this GPU; of one expert in the `experts` segment."""
    saved_bytes: float = 0
    saved_row_bytes: float = 0
    scratch_bytes: float = 0
    """Alive only while its backward runs."""
    scratch_row_bytes: float = 0
    products: float = 0
    """Multiply-adds of its forward that neither its weights nor an `Attention` kernel account for."""
    segment: Segment = "main"
    scope: str = "attn"
    """The CUDA graph scope that captures it."""
    rerun_by: tuple[str, ...] = ()
    """Recompute modules that run its forward again."""
    freed_by: tuple[str, ...] = ()
    """Recompute modules that make it save nothing."""
    forward_alone: tuple[Task, ...] = ()
    """Where its forward is part of another's kernel: what recomputes it by itself."""
    frozen_bytes: float = 0
    """Of the weights that are not trained, counted as `parameters` are."""

    def within(self, module: str) -> "Operator":
        self.rerun_by += (module,)
        self.freed_by += (module,)
        return self


def placed(operators: list[Operator], segment: Segment, scope: str) -> list[Operator]:
    for operator in operators:
        operator.segment, operator.scope = segment, scope
    return operators


def unfused(name: str, counts: eager.Counts, elements: float, row_elements: float = 0) -> Operator:
    forward, backward = (chain.over(elements, row_elements) for chain in counts[:2])
    return Operator(
        name,
        (forward,),
        (backward,),
        saved_bytes=elements * counts.saved_bytes,
        saved_row_bytes=row_elements * counts.saved_bytes,
        scratch_bytes=elements * counts.scratch_bytes,
        scratch_row_bytes=row_elements * counts.scratch_bytes,
    )


def chained(*operators: Operator) -> Operator:
    """As one operator, named after the first."""
    return Operator(
        operators[0].name,
        tuple(task for op in operators for task in op.forward),
        tuple(task for op in reversed(operators) for task in op.backward),
        saved_bytes=sum(op.saved_bytes for op in operators),
        saved_row_bytes=sum(op.saved_row_bytes for op in operators),
        scratch_bytes=max(op.scratch_bytes for op in operators),
        scratch_row_bytes=max(op.scratch_row_bytes for op in operators),
    )


def adds(number: int, elements: float, row_elements: float = 0) -> tuple[Memory, ...]:
    return (eager.ADD.over(number * elements, number * row_elements)._replace(launches=number),) if number else ()


def for_each_expert(tasks: tuple[Task, ...]) -> tuple[Task, ...]:
    """A loop launches every memory-bound kernel on one expert's rows at a time."""
    return tuple(
        task._replace(launches=0, expert_launches=task.launches) if isinstance(task, Memory) else task for task in tasks
    )


def norm(shard: Shard, name: str, tokens: int, width: int, weights: int | None = None) -> Operator:
    size = tokens * width * BF16_BYTES
    if "norm" in shard.kernels.unfused:
        return replace(unfused(name, eager.NORM, tokens * width), parameters=weights or width)
    forward, backward = Memory(2 * size, access="norm"), Memory(3 * size, access="norm", launches=2)
    return Operator(name, (forward,), (backward,), parameters=weights or width, saved_bytes=size)


def gating(name: str, elements: int, gate_share: float = 1) -> Operator:
    """One fused kernel multiplies a tensor by a gate, which has `gate_share` as many elements, and keeps the gate."""
    size, gate = elements * BF16_BYTES, elements * gate_share * BF16_BYTES
    return Operator(name, (Memory(2 * size + gate),), (Memory(3 * size + 2 * gate),), saved_bytes=gate)


def residual_add(tokens: int, width: int, inputs: int = 2) -> Operator:
    add = adds(inputs - 1, tokens * width)
    return Operator("residual add", add, add)


def activation(shard: Shard, gated: bool, width: int, counts: eager.Counts, tokens: int = 0, rows: int = 0) -> Operator:
    """Over `tokens`, or over each expert row if `rows` is 1. `counts` are those of a gated one that is not fused."""
    inputs, output = (2 if gated else 1) * width * BF16_BYTES, width * BF16_BYTES
    if "activation" in shard.kernels.unfused:
        operator = unfused("activation", counts if gated else eager.PLAIN_ACTIVATION, tokens * width, rows * width)
    else:
        saved = inputs / BF16_BYTES * FP8_SAVED_BYTES if shard.fp8 and shard.fp8_saves else inputs
        forward, backward = (Memory(tokens * size, rows * size) for size in (inputs + output, 2 * inputs + output))
        operator = Operator(
            "activation", (forward,), (backward,), saved_bytes=tokens * saved, saved_row_bytes=rows * saved
        )
    return replace(operator, scratch_bytes=tokens * inputs, scratch_row_bytes=rows * inputs)


def _cast(shard: Shard, precision: str, elements: int, row_elements: int = 0) -> tuple[Memory, ...]:
    """Read BF16, write FP8 by rows and by columns."""
    if precision == "bf16":
        return ()
    if "cast" in shard.kernels.unfused:
        return (eager.FP8_CAST.over(elements, row_elements)._replace(casts=True),)
    for_each_expert = bool(row_elements) and shard.kernels.experts in ("streams", "loop")
    return (Memory(4 * elements, 4 * row_elements, launches=2, casts=True, expert_launches=for_each_expert),)


def _weight_copy(shard: Shard, weights: int, of_each_expert: int = 0) -> tuple[Memory, ...]:
    moved = shard.kernels.weight_copy_bytes
    return (Memory(weights * moved, expert_bytes=of_each_expert * moved, eager=True),) if moved else ()


def linear(
    shard: Shard,
    name: str,
    inputs: int,
    outputs: int,
    split: Literal["column", "row"] | None,
    precision: str = "",
    parts: tuple[int, ...] = (1,),
) -> Operator:
    """A weight split over TP by columns or rows, or kept whole on the GPU's own tokens.

    `parts` are the relative widths of the projections in it, which some frameworks run as a GEMM each.
    """
    dtype = precision or shard.precision
    tokens = shard.tokens if split else shard.residual_tokens
    k = -(-inputs // shard.tp) if split == "row" else inputs
    n = -(-outputs // shard.tp) if split == "column" else outputs
    held_tokens = tokens if split == "row" else shard.residual_tokens
    widths = [n * part // sum(parts) for part in parts] if "dense" in shard.kernels.separate_projections else [n]
    forward: tuple[Task, ...] = (
        *_weight_copy(shard, n * k),
        *_cast(shard, dtype, held_tokens * k),
        *(Gemm(tokens, width, k, dtype) for width in widths),
    )
    backward: tuple[Task, ...] = (
        *_weight_copy(shard, n * k),
        *_cast(shard, dtype, tokens * n),
        *(Gemm(tokens, k, width, dtype, "nn") for width in widths),
        *adds(len(widths) - 1, tokens * k),
    )
    weight: tuple[Task, ...] = tuple(Gemm(width, k, tokens, dtype, "tn", shard.grad_bytes) for width in widths)
    saved_bytes_each = BF16_BYTES if dtype == "bf16" else FP8_SAVED_BYTES
    operator = Operator(name, forward, backward, weight, n * k, saved_bytes=held_tokens * k * saved_bytes_each)
    if split and shard.tp > 1:
        size = tokens * (inputs if split == "column" else outputs) * BF16_BYTES
        gathered = size / 2 if dtype in ("fp8", "mxfp8") else size
        gather = Collective("all_gather", "tp", gathered, overlapped=shard.tp_overlap)
        reduce = Collective(
            "reduce_scatter" if shard.sequence_parallel else "all_reduce", "tp", size, 0, shard.tp_overlap
        )
        (_split_by_rows if split == "row" else _split_by_columns)(shard, operator, gather, reduce)
    return operator


def _reordered(shard: Shard, transfer: Collective) -> tuple[Task, ...]:
    """DTensor splits the sequence inside the batch, so it copies the tensor into or out of the order of ranks."""
    if shard.kernels.dtensor_tp and shard.sequence_parallel and not shard.tp_overlap:
        return transfer, eager.REORDER.over(transfer.bytes / BF16_BYTES)
    return (transfer,)


def _split_by_rows(shard: Shard, operator: Operator, gather: Collective, reduce: Collective) -> None:
    operator.forward += _reordered(shard, reduce)
    if shard.sequence_parallel:
        operator.backward = _reordered(shard, gather) + operator.backward


def _split_by_columns(shard: Shard, operator: Operator, gather: Collective, reduce: Collective) -> None:
    if shard.sequence_parallel:
        operator.forward = _reordered(shard, gather) + operator.forward
    if shard.kernels.dtensor_tp:  # it keeps the gathered input, and waits for the reduction of its gradient
        operator.backward += _reordered(shard, reduce)
        operator.saved_bytes *= shard.tokens / shard.residual_tokens
        operator.scratch_bytes = 3 * reduce.bytes  # the gradient, one more projection's part of it, and their copy
        return
    # Megatron gathers the input again, and both transfers of backward overlap with its two GEMMs.
    operator.backward += (reduce._replace(overlapped=True),)
    if shard.sequence_parallel:
        operator.weight = (gather._replace(overlapped=True), *operator.weight)


def expert_linear(
    shard: Shard, name: str, inputs: int, outputs: int, cast_in: bool, cast_grad: bool, gemms: int = 1
) -> Operator:
    dtype, copy = shard.precision, _weight_copy(shard, 0, inputs * outputs)
    gemm = GroupedGemm(inputs, outputs // gemms, "fwd", dtype, kernel=shard.kernels.experts)
    dgrads = [gemm._replace(direction="dgrad")] * gemms
    weight: tuple[Task, ...] = (gemm._replace(direction="wgrad", output_bytes=shard.grad_bytes),)
    if sliced := shard.sliced_experts * inputs * gemm.out_features:
        weight += (eager.SLICE_GRADIENT.over(0)._replace(expert_bytes=sliced * eager.SLICE_GRADIENT.bytes),)
    return Operator(
        name,
        (*copy, *_cast(shard, dtype if cast_in else "bf16", 0, inputs), *[gemm] * gemms),
        (*copy, *_cast(shard, dtype if cast_grad else "bf16", 0, outputs), *dgrads, *adds(gemms - 1, 0, inputs)),
        weight * gemms,
        parameters=inputs * outputs,
        saved_row_bytes=inputs * (FP8_SAVED_BYTES if shard.fp8 else BF16_BYTES),
        scratch_bytes=2 * sliced * BF16_BYTES,
    )
