"""What a recompute choice runs again, and what it no longer keeps."""

from dataclasses import replace
from functools import lru_cache
from itertools import cycle, pairwise
from typing import Any, NamedTuple

from moesim.model.blocks import Block
from moesim.model.operators import Operator
from moesim.model.tasks import (
    BF16_BYTES,
    Attention,
    Collective,
    Gemm,
    GroupedGemm,
    SparseAttention,
    Task,
    TokenExchange,
)

OFFLOADED_IN_FLIGHT = 2  # the layer in use, and the one on its way
_PERMUTES = ("sort routed tokens", "permute", "group by expert", "group by rank", "unpermute")
_ONLY_ADDED = ("mlp down", "shared expert down")  # to the residual, so backward never reads their results


class Size(NamedTuple):
    bytes: float
    row_bytes: float
    """More for each expert row."""

    def at(self, rows: Any) -> Any:
        return self.bytes + self.row_bytes * rows


class Recomputation(NamedTuple):
    rerun: dict[str, tuple[Operator, ...]]
    """By segment."""
    kept: Size
    """From forward until backward."""
    scratch: Size
    """On top of that, while this block's backward runs."""
    restored: Size
    """The part of `scratch` that recomputation brings back."""
    offloaded: Size
    """On the host from forward until backward, and not in `kept`."""

    @property
    def repeats_all_to_all(self) -> bool:
        return "dispatch" in self.rerun


def _saved(operators: list[Operator]) -> Size:
    return Size(sum(op.saved_bytes for op in operators), sum(op.saved_row_bytes for op in operators))


@lru_cache(maxsize=8192)
def recomputation(block: Block, modules: tuple[str, ...]) -> Recomputation:
    operators, chosen = list(block.operators), set(modules) if block.is_layer else set()
    if "full" in chosen:
        rerun, kept = _needed_by_backward(block), Size(block.input_bytes, 0)
    elif "selective" in chosen:
        rerun, kept = _selective(block)
    else:
        rerun = [op for op in operators if chosen.intersection(op.rerun_by)]
        if "moe" not in chosen:
            rerun = [replace(op, forward=op.forward_alone) if op.forward_alone else op for op in rerun]
        kept = _saved([op for op in operators if not chosen.intersection(op.freed_by)])
    everything = _saved(operators)
    restored = Size(max(everything.bytes - kept.bytes, 0), max(everything.row_bytes - kept.row_bytes, 0))
    # One operator's scratch is alive at a time. On a busier rank than the even one, the experts' grows.
    row_bytes = max(op.scratch_row_bytes for op in operators)
    fixed_bytes = max(op.scratch_bytes + (op.scratch_row_bytes - row_bytes) * block.even_rows for op in operators)
    offloaded = Size(*(size * block.offloaded_share for size in kept))
    kept = Size(kept.bytes - offloaded.bytes, kept.row_bytes - offloaded.row_bytes)
    scratch = Size(
        restored.bytes + fixed_bytes + OFFLOADED_IN_FLIGHT * offloaded.bytes,
        restored.row_bytes + row_bytes + OFFLOADED_IN_FLIGHT * offloaded.row_bytes,
    )
    by_segment: dict[str, tuple[Operator, ...]] = {
        name: tuple(op for op in rerun if op.segment == name) for name in dict.fromkeys(op.segment for op in rerun)
    }
    return Recomputation(by_segment, kept, scratch, restored, offloaded)


@lru_cache(maxsize=1024)
def held_for_weights(block: Block) -> Size:
    """Between B and a deferred W: every GEMM's input, recomputed or not, and the gradient of its output."""
    size = row_size = 0.0
    for kernel in (kernel for op in block.operators for kernel in op.weight):
        if isinstance(kernel, Gemm):
            size += (kernel.m + kernel.n) * kernel.k * (1 if "fp8" in kernel.dtype else BF16_BYTES)
        elif isinstance(kernel, GroupedGemm):
            row_size += (kernel.in_features + kernel.out_features) * (1 if "fp8" in kernel.dtype else BF16_BYTES)
    return Size(size, row_size)


def _needed_by_backward(block: Block) -> list[Operator]:
    """An operator saves its inputs, so the last one that saves need not run itself."""
    operators = list(block.operators)
    if not block.checkpointing.stops_early:
        return operators
    return operators[: max(at for at, op in enumerate(operators) if op.saved_bytes or op.saved_row_bytes)]


def _selective(block: Block) -> tuple[list[Operator], Size]:
    """torchtitan's policies keep the results of the costly tasks, and run all others again."""
    keeps, keeps_gemm = block.checkpointing.selective_keeps, cycle((True, False))
    needed = block.operators[:-1] if "gemms" in keeps else _needed_by_backward(block)  # all but the residual add
    keeps_outputs = "expert_outputs" in keeps
    keeps_combined = keeps_outputs and "combine" in block.segments  # each all-to-all is kept with its permutes
    rerun, size, row_size = [], float(block.input_bytes), 0.0
    for op, following in pairwise((*block.operators, block.operators[-1])):
        again: list[Task] = []
        for task in op.forward:
            match task:
                case Gemm() if "gemms" in keeps:
                    size += 0 if op.name in _ONLY_ADDED else task.m * task.n * task.output_bytes
                case Gemm() if op.name != "router" and next(keeps_gemm):
                    size += task.m * task.n * BF16_BYTES
                case Attention() | SparseAttention():
                    size += following.saved_bytes
                    break
                case Collective(op="reduce_scatter", group="tp"):
                    size += block.input_bytes
                case TokenExchange() if "all_to_alls" in keeps:
                    row_size += task.width * BF16_BYTES
                case GroupedGemm() if op.name == "expert down" and keeps_outputs:
                    row_size += 0 if keeps_combined else task.out_features * BF16_BYTES
                case _:
                    again.append(task)
        if again and op in needed and not (keeps_combined and op.name in _PERMUTES):
            rerun.append(replace(op, forward=tuple(again)))
    return rerun, Size(size, row_size)
