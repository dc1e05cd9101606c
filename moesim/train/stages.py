"""Cuts a model into pipeline stages of equal work.

Work is weighed on a nominal GPU and not on the user's, so that a layout does not move when a link or a GPU changes.
"""

from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from moesim.model.architecture import Model
from moesim.model.blocks import Block, model_blocks
from moesim.model.layout import AUTO, Layout, block_letters, index_cuts, keeps_indexers
from moesim.model.operators import Shard, whole_sequences
from moesim.model.tasks import BF16_BYTES
from moesim.train.plan.fields import Plan

FLOPS_PER_DISPATCHED_BYTE = 2000
HEAVIEST_STAGE_WEIGHT = 0.25  # its neighbours wait for it, though only in part
MOST_GIVERS = 4


def _block_work(block: Block, model: Model, tokens: int, dispatches: bool) -> float:
    rows = tokens * model.top_k
    kernels: list[Any] = [task for op in block.operators for task in (*op.forward, *op.backward, *op.weight)]
    sent_bytes = 4 * rows * model.token_width * BF16_BYTES if block.moe and dispatches else 0
    return sum(kernel.nominal_flops(rows) for kernel in kernels) + sent_bytes * FLOPS_PER_DISPATCHED_BYTE


def light_ends_layout(model: Model, stages: int) -> Layout | None:
    """Equally many layers in each stage, but for the first, and for the MTP layers and the loss, which stand alone.

    That is `Et*3|(tt|)*29m|L` for DeepSeek-V3. None if the first stage cannot make up the difference.
    """
    mtp = "m" * model.mtp_layers
    for last in ((mtp, "L"), (mtp + "L",)) if mtp else (("L",),):
        middle = stages - len(last) - 1
        each = round(model.layers / (middle + 1)) if middle > 0 else 0
        if each and 0 <= (first := model.layers - each * middle) <= each + 1:
            return ("E" + "t" * first, *["t" * each] * middle, *last)
    return None


def balanced_layout(model: Model, plan: Plan) -> Layout:
    shard = Shard(whole_sequences(1, plan.seq_len), precision=plan.precision)
    return _balance(model, shard, plan.ep > 1, plan.pipeline_schedule.ranks_of_stages(plan.pp, plan.vp))


@lru_cache(maxsize=1024)
def _balance(model: Model, shard: Shard, dispatches: bool, rank_of: tuple[int, ...]) -> Layout:
    blocks, letters, stages = model_blocks(model, shard), block_letters(model), len(rank_of)
    if stages == 1:
        return (letters,)
    work = {block: _block_work(block, model, shard.tokens, dispatches) for block in set(blocks)}
    done = np.array(list(accumulate((work[block] for block in blocks), initial=0)))
    stage_work = (done[None] - done[:, None]) / done[-1]  # [first block, end]
    legal = np.triu(np.ones_like(stage_work, bool), 1)
    legal[:, [end for end in range(1, len(letters)) if letters[end - 1 : end + 1] == "mm"]] = False
    if keeps_indexers(model, stages, AUTO):
        legal[:, list(index_cuts(model))] = False

    # No best cut has a stage heavier than the mean plus the heaviest unit, so only that band of starts is tried.
    ends = np.arange(len(done))
    most = 1 / stages + np.diff(done[legal[0]], prepend=0).max() / done[-1] + 1e-9
    band = np.maximum(
        ends[:, None] - np.arange((legal & (stage_work <= most)).sum(0).max() + model.mtp_layers, 0, -1), 0
    )

    def cheapest(cost: np.ndarray, combine: np.ufunc) -> tuple[float, list[int]]:
        best, starts, banded = cost[0], [], cost[band, ends[:, None]]
        for _ in range(stages - 1):
            options = combine(best[band], banded)
            starts.append(band[ends, options.argmin(1)])
            best = options.min(1)
        cuts = [len(blocks)]
        for start in reversed(starts):
            cuts.append(int(start[cuts[-1]]))
        return best[-1], [0, *reversed(cuts)]

    # The heaviest stage sets the pace. Among cuts that keep it lightest, take the most even; ties go to the one with
    # lighter early stages, which hold the most activations.
    heaviest, _ = cheapest(np.where(legal, stage_work, np.inf), np.maximum)
    _, cuts = cheapest(
        np.where(legal & (stage_work <= heaviest + 1e-12), np.round(stage_work**2 * 2**36), np.inf), np.add
    )
    if len(set(rank_of)) not in (1, stages):
        cuts = _even_out_ranks(np.array(cuts), np.where(legal, stage_work, 1e3), np.array(rank_of))
    return tuple(letters[start:end] for start, end in pairwise(cuts))


def _even_out_ranks(cuts: np.ndarray, stage_work: np.ndarray, rank_of: np.ndarray) -> list[int]:
    """Where a rank holds several stages, their sum sets the pace too. Hand blocks on while that helps."""
    on_rank, boundary = rank_of[:, None] == np.unique(rank_of), np.arange(len(cuts))
    while True:
        work = stage_work[cuts[:-1], cuts[1:]]
        giver = np.flatnonzero(on_rank[:, (work @ on_rank).argmax()])
        giver = giver[np.argsort(-work[giver], kind="stable")[:MOST_GIVERS], None, None]
        taker = np.arange(len(rank_of))[:, None]
        shifts = ((taker < boundary) & (boundary <= giver)).astype(int) - ((giver < boundary) & (boundary <= taker))
        options = np.vstack([cuts, (cuts + shifts).reshape(-1, len(cuts))[::-1]])
        work = stage_work[options[:, :-1], options[:, 1:]]
        pace = (work @ on_rank).max(1) + HEAVIEST_STAGE_WEIGHT * work.max(1)
        if (best := np.round(pace, 9).argmin()) == 0:
            return cuts.tolist()
        cuts = options[best]
