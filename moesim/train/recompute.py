"""What a recompute choice runs again, and what it no longer keeps."""

from functools import lru_cache
from typing import NamedTuple

from moesim.model.blocks import Block
from moesim.model.operators import ALL_TO_ALLS, Operator
from moesim.model.tasks import BF16_BYTES, Attention, Gemm, GroupedGemm


class Size(NamedTuple):
    bytes: float
    row_bytes: float
    """More for each expert row."""


class Recomputation(NamedTuple):
    rerun: dict[str, tuple[Operator, ...]]
    """By segment."""
    kept: Size
    """From forward until backward."""
    scratch: Size
    """On top of that, while this block's backward runs."""

    @property
    def repeats_all_to_all(self) -> bool:
        return "dispatch" in self.rerun


def _saved(operators: list[Operator]) -> Size:
    return Size(sum(op.saved_bytes for op in operators), sum(op.saved_row_bytes for op in operators))


@lru_cache(maxsize=8192)
def recomputation(block: Block, modules: tuple[str, ...]) -> Recomputation:
    operators, chosen = list(block.operators), set(modules) if block.is_layer else set()
    if "full" in chosen:
        rerun, kept = operators, Size(operators[0].saved_bytes, 0)
    elif "selective" in chosen:
        rerun, kept = _selective(operators)
    else:
        rerun = [op for op in operators if chosen.intersection(op.rerun_by)]
        kept = _saved([op for op in operators if not chosen.intersection(op.freed_by)])
    everything = _saved(operators)
    scratch = Size(
        max(everything.bytes - kept.bytes, 0) + max(op.scratch_bytes for op in operators),
        max(everything.row_bytes - kept.row_bytes, 0) + max(op.scratch_row_bytes for op in operators),
    )
    segments = dict.fromkeys(op.segment for op in rerun)
    return Recomputation({name: tuple(op for op in rerun if op.segment == name) for name in segments}, kept, scratch)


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


def _selective(operators: list[Operator]) -> tuple[list[Operator], Size]:
    """torchtitan's policy keeps the results of attention, of every other GEMM, and of the dispatch."""
    gemms = [(op, kernel) for op in operators for kernel in op.forward if isinstance(kernel, Gemm)][::2]
    cores = [at for at, op in enumerate(operators) if any(isinstance(kernel, Attention) for kernel in op.forward)]
    spared = (
        {op for op, _ in gemms}
        | {operators[at] for at in cores}
        | {op for op in operators if op.segment in ALL_TO_ALLS}
    )
    results = sum(gemm.m * gemm.n * BF16_BYTES for _, gemm in gemms) + sum(
        operators[at + 1].saved_bytes for at in cores
    )
    dispatched = next((op.saved_row_bytes for op in operators if op.saved_row_bytes), 0)
    return [op for op in operators if op not in spared], Size(operators[0].saved_bytes + results, dispatched)
