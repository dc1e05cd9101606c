"""Moves blocks between pipeline stages, for the least time under the memory limit.

A sketch of the step judges a hundred layouts at once: the plan's own schedule, on the prices and sizes of its blocks.
It leaves out the sharing of links and the routing samples, so what it proposes is then simulated.
"""

from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from moesim.base.units import GIB
from moesim.model.layout import Layout, block_letters, index_cuts
from moesim.search.bounds import BlockRates
from moesim.search.effort import Effort
from moesim.search.resource_totals import PASSES, Floats
from moesim.search.schedule_paths import BW, PAIRED_BW, PAIRED_F, F, outline, short_run
from moesim.train.program import Program, compile_program
from moesim.train.run import send_price
from moesim.train.step import Step

MOVES_AT_ONCE = 128
MOST_ROUNDS = 10
PROPOSALS = 2
OVERFLOW_WEIGHT = 20  # a layout that is 1% over the limit counts as 20% slower
EVENNESS_WEIGHT = 1e-3  # decides between layouts of equal time, so that one move can prepare the next

Cuts = NDArray[np.int64]
"""[layout, stage + 1]: the blocks before each stage, and in all."""


def needed_gib(step: Step, cap_gib: float) -> Floats:
    """By each rank, to stay under the cap. At the limit an allocator gives up its cache, so that needs less."""
    slack = "wanted" if cap_gib < step.memory_limit_gib else "least"
    return np.array([rank.gib + getattr(rank.unallocated, slack) / GIB for rank in step.memory])


def cuts_of(layout: Layout) -> Cuts:
    return np.array(list(accumulate(map(len, layout), initial=0)))


@lru_cache(maxsize=16)
def _waves(program: Program) -> list[tuple[Cuts, Cuts, Cuts]]:
    """Steps that wait only for those of earlier waves: their numbers, their kinds, and the three that each awaits."""
    table = program.table
    previous = np.where(np.diff(table.rank, prepend=-1) == 0, np.arange(len(table.rank)) - 1, -1)
    awaited, done = np.column_stack([previous, table.senders]), np.append(np.zeros(len(previous), bool), True)
    heads, waves = np.flatnonzero(previous < 0), []
    ends = np.append(heads[1:], len(previous))
    while len(waiting := np.flatnonzero(heads < ends)):
        ready = waiting[done[awaited[heads[waiting]]].all(1)]
        steps = heads[ready]
        waves.append((steps, table.kind[steps], awaited[steps].T))
        done[steps], heads[ready] = True, steps + 1
    return waves


class Sketch:
    """Of one plan under any layout with as many stages."""

    def __init__(self, step: Step, rates: BlockRates, cap_gib: float, margin_gib: float = 0) -> None:
        """`margin_gib` is added on each rank that comes to hold more than it does in `step`."""
        job, plan = step.job, step.job.plan
        self.job, self.rates, self.cap_gib = job, rates, cap_gib
        self.cuts, self._margin_gib = cuts_of(job.layout), margin_gib
        self._before = np.vstack([0 * rates.block_at[0], rates.block_at.cumsum(0)])
        self._send_s = send_price(job, job.pipelines[0], 0, 1).seconds
        short, period = short_run(plan.schedule, plan.pp, job.micro_batches)
        counts = [job.micro_batches] if job.micro_batches <= 2 * short + period else [short, short + period]
        self._runs = [compile_program(plan.schedule, plan.pp, plan.vp, count, plan.a2a_overlap) for count in counts]
        self._periods = (job.micro_batches - short) / period
        self._outline = outline(plan.schedule, plan.pp, plan.vp, short, plan.a2a_overlap)
        self._own_gib = self._held_gib(self._stage_blocks(self.cuts[None]))[0]
        self._rest_gib = needed_gib(step, cap_gib) - self._own_gib
        self.waves = sum(len(_waves(run)) for run in self._runs)

    def _stage_blocks(self, cuts: Cuts) -> Floats:
        """[layout, stage, block]."""
        return np.diff(self._before[cuts], axis=1)

    def _held_gib(self, blocks: Floats) -> Floats:
        """[layout, rank]: the part of its memory that moves with its blocks."""
        line, kept = self._outline, blocks @ self.rates.kept_bytes
        held = [
            (kept[:, own > 0] @ moments[:, :-1].T).max(1) for own, moments in zip(line.holds, line.held, strict=True)
        ]
        return (blocks @ self.rates.state_bytes @ line.holds.T + np.array(held).T) / GIB

    def gib(self, cuts: Cuts) -> Floats:
        """[layout, rank]: what it needs."""
        held_gib = self._held_gib(self._stage_blocks(cuts))
        return held_gib + self._rest_gib + self._margin_gib * (held_gib > self._own_gib + 1e-6)

    def _run_s(self, program: Program, blocks: Floats) -> Floats:
        times_s, moe = self.rates.times_s, [block.moe for block in dict.fromkeys(self.job.blocks)]
        alone_s, usual = times_s.max(-1), (self._before[-1] * moe).argmax()
        hidden_s = alone_s[usual, [F, BW]].sum() - times_s[usual, [PAIRED_F, PAIRED_BW]].sum(0).max()
        stage_s, moe_layers = (blocks @ alone_s).T, (blocks @ moe).T
        kind_s = np.zeros((len(program.kinds), len(blocks)))
        for at, kind in enumerate(program.kinds):
            forward, backward = kind.stages
            if kind.name == "F&B":  # a layer without a partner hides nothing
                pairs = np.minimum(moe_layers[forward], moe_layers[backward])
                kind_s[at] = stage_s[F, forward] + stage_s[BW, backward] - pairs * max(hidden_s, 0)
            else:
                kind_s[at] = stage_s[PASSES.index(kind.name), backward if forward is None else forward]
        ends_s = np.zeros((len(program.table.rank) + 1, len(blocks)))
        for steps, kinds, awaited in _waves(program):
            free_s, one_s, other_s = ends_s[awaited]
            ends_s[steps] = np.maximum(free_s, np.maximum(one_s, other_s) + self._send_s) + kind_s[kinds]
        return ends_s.max(0)

    def cost(self, cuts: Cuts) -> Floats:
        """Seconds, and more for a layout that does not fit."""
        blocks = self._stage_blocks(cuts)
        seconds, *longer_s = (self._run_s(program, blocks) for program in self._runs)
        if longer_s:
            seconds = seconds + self._periods * (longer_s[0] - seconds)
        overflow = np.maximum(self.gib(cuts) / self.cap_gib - 1, 0).sum(1)
        stage_s = blocks @ self.rates.times_s[:, BW].max(-1)
        return seconds * (1 + OVERFLOW_WEIGHT * overflow + EVENNESS_WEIGHT * stage_s.std(1) / stage_s.mean(1))


def _moves(cuts: Cuts, may_cut: NDArray[np.bool_]) -> Cuts:
    """One stage gives up a block and another gains one. No stage is left empty."""
    giver, taker = np.nonzero(~np.eye(len(cuts) - 1, dtype=bool) & (np.diff(cuts) > 1)[:, None])
    boundary = np.arange(len(cuts))
    moved = cuts + (boundary > taker[:, None]) - (boundary > giver[:, None])
    return moved[may_cut[moved].all(1)]


def better_layouts(sketch: Sketch, effort: Effort) -> list[Layout]:
    """Those that the sketch prefers to the plan's own, best first."""
    model, chance = sketch.job.model, np.random.default_rng(0)
    letters = block_letters(model)
    may_cut = np.array([letters[max(at - 1, 0) : at + 1] != "mm" for at in range(len(letters) + 1)])
    may_cut[list(index_cuts(model) - set(sketch.cuts))] = False
    path, rounds = [sketch.cuts], 0
    while rounds < MOST_ROUNDS:
        moves, rounds = _moves(path[-1], may_cut), rounds + 1
        options = np.vstack([path[-1], chance.permutation(moves)[:MOVES_AT_ONCE]])
        effort.count_sketch(sketch.waves)
        if best := int(np.round(sketch.cost(options), 9).argmin()):
            path.append(options[best])
        elif len(moves) <= MOVES_AT_ONCE or rounds > len(path) + 1:
            break
    return [tuple(letters[start:end] for start, end in pairwise(cuts)) for cuts in path[:0:-1][:PROPOSALS]]
