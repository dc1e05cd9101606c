"""What a schedule forces, whatever its chunks cost: work that must happen in sequence, and activations held at once."""

from functools import lru_cache
from math import lcm
from typing import NamedTuple

import numpy as np

from moesim.search.resource_totals import PASSES, Floats
from moesim.train.schedules import SCHEDULES, round_size

F, B, W, BW, PAIRED_F, PAIRED_BW = range(len(PASSES))


def short_run(schedule: str, pp: int, count: int) -> tuple[int, int]:
    """Micro-batches that show the warm-up and cool-down of `count`, and the period of the steady state between them."""
    if SCHEDULES[schedule].in_rounds and count % pp:  # its rounds are then longer than pp, and must stay so
        turn = round_size(count, pp)
        return min(count, 2 * turn), turn
    return min(count, 2 * pp), lcm(pp, 2)


class Outline(NamedTuple):
    """A short run of a schedule. A longer one only repeats the steady state."""

    holds: Floats
    """[rank, stage]: 1 where the rank has the stage's weights."""
    passes: Floats
    """[rank, stage, pass]: how often each runs."""
    steady: Floats
    """The same, for each further micro-batch."""
    trailing: Floats
    """[rank, stage]: weight gradients that run after the rank's last input gradient."""
    first_stage: list[int]
    last_stage: list[int]
    """Of each rank's last input gradient."""
    held: list[Floats]
    """For each rank, [moment, own stage]: micro-batches whose activations it holds; and last, 1 during a pair."""


@lru_cache(maxsize=1024)
def outline(schedule: str, pp: int, vp: int, count: int, overlap: bool) -> Outline:
    written = [SCHEDULES[schedule].write(rank, pp, vp, count, overlap) for rank in range(pp)]
    stages = 1 + max(max(each.stages) for each in written)
    holds, trailing = np.zeros((2, pp, stages))
    passes, steady = np.zeros((2, pp, stages, len(PASSES)))
    last_stage, held = [], []
    for rank, each in enumerate(written):
        chunks = np.array([chunk[0] if chunk else -1 for action in each.actions for chunk in action]).reshape(-1, 3)
        forward, backward, weight = chunks.T[..., None] == np.arange(stages)
        has_f, has_b, has_w = chunks.T[..., None] >= 0
        alone = (forward & ~has_b, backward & ~has_w, weight & ~has_b, backward & has_w & ~has_f)
        passes[rank] = np.sum([*alone, forward & has_b, backward & has_f], 1).T
        holds[rank, each.stages] = 1
        repeats = [PAIRED_F, PAIRED_BW] if overlap else [F, BW] if passes[rank, :, BW].any() else [F, B, W]
        steady[rank, :, repeats] = forward.sum(0) / count
        last = np.flatnonzero(has_b)[-1]
        trailing[rank] = weight[last + 1 :].sum(0)
        last_stage.append(int(chunks[last, 1]))
        held.append(np.hstack([np.cumsum((forward.astype(float) - weight)[:, holds[rank] > 0], 0), has_b])[has_f[:, 0]])
    return Outline(holds, passes, steady, trailing, [each.stages[0] for each in written], last_stage, held)


class Paths(NamedTuple):
    """One schedule on one layout, in blocks."""

    first: Floats
    """[2 x rank, block x pass]: two chains of work through each rank, neither of which can be longer than the step."""
    further: Floats
    """What each further micro-batch adds to them."""
    blocks: Floats
    """[rank, block] whose weights it holds."""
    held: Floats
    """[rank, block] whose activations it holds at once."""


def paths(line: Outline, stage_blocks: Floats, first_blocks: Floats) -> Paths:
    """`stage_blocks` counts each stage's blocks, as [stage, block], and `first_blocks` marks the first of each.

    A rank cannot start before a micro-batch has come forward to it. It then runs all of its actions; or else those up
    to its last input gradient, which must then go back to the first stage.
    """
    pp = len(line.holds)
    before = np.cumsum(stage_blocks, 0) - stage_blocks
    busy, further = (np.einsum("rsp,sb->rbp", each, stage_blocks) for each in (line.passes, line.steady))
    busy[:, :, F] += before[line.first_stage]
    back = busy.copy()
    back[:, :, W] -= line.trailing @ stage_blocks
    if line.passes[:, :, B].any():  # weight gradients may wait
        back[:, :, B] += before[line.last_stage]
        whole = (line.trailing.sum(1) == 0)[:, None] * stage_blocks[line.last_stage]
        early = np.minimum(whole, first_blocks[line.last_stage])
    else:  # a gradient leaves, at the earliest, before the weight gradients of the stage's first block
        back[:, :, BW] += before[line.last_stage]
        early = np.cumsum(first_blocks, 0)[line.last_stage] - first_blocks[0]
    back[:, :, BW] -= early
    back[:, :, B] += early
    blocks, held = line.holds @ stage_blocks, np.zeros((pp, stage_blocks.shape[1]))
    for rank, moments in enumerate(line.held):
        one_more = np.arange(len(held[rank])) == blocks[rank].argmax()  # than a pair holds at its ends
        at_once = moments @ np.vstack([stage_blocks[line.holds[rank] > 0], one_more])
        held[rank] = at_once[at_once[:, 1:].sum(1).argmax()]  # the embedding keeps nothing
    first, further = (np.concatenate(each).reshape(2 * pp, -1) for each in ((busy, back), (further, further)))
    return Paths(first, further, blocks, held)
