"""The memory that activations take on a stage, for each sampled micro-batch and each expert-parallel rank."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.model.blocks import Block
from moesim.model.tasks import BF16_BYTES, Gemm, GroupedGemm
from moesim.train.job import Job
from moesim.train.recompute import held_for_weights, recomputation

Bytes = NDArray[np.float64]


class StageMemory(NamedTuple):
    kept: Bytes
    """[samples, ranks], from a micro-batch's forward until its backward."""
    deferred: Bytes
    """[samples, ranks], from then until its weight gradients, where those run later."""
    offloaded: Bytes
    """[samples, ranks], on the host for as long as `kept`."""
    one_layer: Bytes
    """[ranks]: the most that one block keeps."""
    scratch: Bytes
    """[ranks]: the most that one block's backward needs besides."""
    restored: Bytes
    """[ranks]: how much of that is there only because it was recomputed."""
    layer_scratch: Bytes
    """[ranks]: as `scratch`, without the loss."""


def stage_memory(job: Job, stage: int, rank_rows: Bytes) -> StageMemory:
    """`rank_rows` is [routing samples, ranks]."""
    kept = np.zeros((1, rank_rows.shape[1]))
    one_layer = scratch = unrecomputed = layer_scratch = kept[0]
    deferred = offloaded = kept
    blocks, samples = job.stage_blocks[stage], job.stage_samples(stage)
    moe_blocks = [block for block in blocks if block.moe]
    for block in dict.fromkeys(blocks):
        plan = recomputation(block, job.plan.recompute)
        rows = rank_rows[samples[[each is block for each in moe_blocks]]] if block.moe else np.zeros((1, 1, 1))
        most_rows = rows[:, : job.micro_batches].max((0, 1))
        kept = kept + blocks.count(block) * plan.kept.bytes + plan.kept.row_bytes * rows.sum(0)
        if block.offloaded_share:
            offloaded = offloaded + blocks.count(block) * plan.offloaded.bytes + plan.offloaded.row_bytes * rows.sum(0)
        waiting = held_for_weights(block)
        deferred = deferred + blocks.count(block) * waiting.bytes + waiting.row_bytes * rows.sum(0)
        if block.is_layer or job.micro_batches > 1:  # the loss matters only to a pair of micro-batches
            one_layer = np.maximum(one_layer, plan.kept.at(most_rows))
        if block is job.blocks[-1]:  # the logits are freed before any layer's backward begins
            layer_scratch, scratch, unrecomputed = scratch, scratch - plan.kept.bytes, unrecomputed - plan.kept.bytes
        scratch = np.maximum(scratch, plan.scratch.at(most_rows))
        unrecomputed = np.maximum(unrecomputed, plan.scratch.at(most_rows) - plan.restored.at(most_rows))
    passing = 2 * job.plan.tokens_per_rank * job.model.residual_width * BF16_BYTES  # gradients into and out of a block
    deferred = np.maximum(deferred, kept)
    scratches = (scratch + passing, scratch - unrecomputed, layer_scratch + passing)
    return StageMemory(kept, deferred, offloaded, one_layer, *scratches)


def buffer_bytes(job: Job, blocks: Iterable[Block]) -> float:
    """What stays allocated for the whole step besides the weights' state."""
    layers = [block for block in set(blocks) if block.is_layer]
    gradients = [kernel for block in layers for op in block.operators for kernel in op.weight]
    shapes = {(kernel.m, kernel.n) for kernel in gradients if isinstance(kernel, Gemm)}
    shapes |= {(kernel.out_features, kernel.in_features) for kernel in gradients if isinstance(kernel, GroupedGemm)}
    sizes = [rows * columns * BF16_BYTES for rows, columns in shapes]
    size = sum(sizes) if job.software.keeps_placeholder_gradients else max(sizes, default=0)
    if any(block.moe for block in layers) and job.plan.ep > 1:
        copies = job.dispatcher.gathered_copies(job.local_experts)
        size += copies * job.plan.ep * job.batch.tokens * job.model.token_width * BF16_BYTES
    return size
