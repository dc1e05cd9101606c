"""Compiles a schedule into the event simulation's steps. This is structure, so it is kept between calls."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.sim.events import Step
from moesim.train.schedules import SCHEDULES, Action, Chunk


class Kind(NamedTuple):
    """Actions that differ only in their micro-batches."""

    rank: int
    name: str
    forward: int | None
    backward: int | None
    weight: int | None
    sends: tuple[tuple[bool, int], ...]
    """For each message given: whether it is a gradient, and the rank that it goes to."""

    @property
    def stages(self) -> tuple[int | None, int | None]:
        """Of its forward chain and of its backward chain."""
        return self.forward, self.weight if self.backward is None else self.backward


@dataclass(frozen=True, eq=False)
class RankProgram:
    stages: list[int]
    actions: list[Action]
    steps: list[Step]
    acquired: NDArray[np.int64]
    """[actions, 2]: the holding (-1 for none) that an action takes, and its micro-batch. Holding 2 x slot is a stage's
    activations, and 2 x slot + 1 what its deferred weight gradients need."""
    released: NDArray[np.int64]
    paired: NDArray[np.bool_]
    first_forward: dict[int, int]
    last_weight: dict[int, int]
    """The action that first needs each stage's weights, and the one that finishes its gradients."""


class StepTable(NamedTuple):
    """Every rank's steps in one row."""

    rank: NDArray[np.int64]
    kind: NDArray[np.int64]
    micro_batch: NDArray[np.int64]
    senders: NDArray[np.int64]
    """[steps, 2]: the steps whose messages it needs; -1 for none."""


@dataclass(frozen=True, eq=False)
class Program:
    ranks: list[RankProgram]
    kinds: list[Kind]
    counts: list[int]
    """How often each kind runs."""
    messages: int

    @cached_property
    def table(self) -> "StepTable":
        steps = [step for rank in self.ranks for step in rank.steps]
        giver = {message: at for at, step in enumerate(steps) for message in step.gives}
        senders = [[*(giver[message] for message in step.needs), -1, -1][:2] for step in steps]
        ranks = np.repeat(np.arange(len(self.ranks)), [len(rank.steps) for rank in self.ranks])
        kinds, micro_batches = np.array([step[:2] for step in steps]).T
        return StepTable(ranks, kinds, micro_batches, np.array(senders))


@lru_cache(maxsize=96)
def compile_program(schedule: str, pp: int, vp: int, micro_batches: int, overlap: bool) -> Program:
    written = [SCHEDULES[schedule].write(rank, pp, vp, micro_batches, overlap) for rank in range(pp)]
    owner = {action.forward: rank for rank, each in enumerate(written) for action in each.actions if action.forward}
    stages = len(owner) // micro_batches
    numbers: dict[tuple[object, ...], int] = {}
    kinds: list[Kind] = []

    def step_of(rank: int, action: Action) -> Step:
        # A message is numbered by the chunk that needs it: activations even, gradients odd.
        forward, backward, weight = action
        needs, gives, sends = [], [], []
        for chunk, gradient in ((forward, False), (backward, True)):
            if chunk:
                number, direction = 2 * (chunk.micro_batch * stages + chunk.stage) + gradient, -1 if gradient else 1
                if 0 <= chunk.stage - direction < stages:
                    needs.append(number)
                if 0 <= chunk.stage + direction < stages:
                    gives.append(number + 2 * direction)
                    sends.append((gradient, owner[chunk.stage + direction, chunk.micro_batch]))  # type: ignore[index]
        key = (rank, forward and forward[0], backward and backward[0], weight and weight[0], *sends)
        if key not in numbers:
            numbers[key] = len(kinds)
            kinds.append(Kind(rank, action.kind, *(chunk.stage if chunk else None for chunk in action), tuple(sends)))  # type: ignore[call-arg, arg-type]
        return Step(numbers[key], (forward or backward or weight)[1], tuple(needs), tuple(gives))  # type: ignore[index]

    ranks = []
    for rank, each in enumerate(written):
        steps = [step_of(rank, action) for action in each.actions]
        holdings, numbered = _holdings(each.actions, each.stages), list(enumerate(each.actions))
        ranks.append(
            RankProgram(
                stages=each.stages,
                actions=each.actions,
                steps=steps,
                acquired=holdings[:, :2],
                released=holdings[:, 2:],
                paired=np.array([[bool(action.forward and action.backward)] for action in each.actions]),
                first_forward={one.forward.stage: at for at, one in reversed(numbered) if one.forward},
                last_weight={action.weight.stage: at for at, action in numbered if action.weight},
            )
        )
    counts = np.bincount([step.activity for rank in ranks for step in rank.steps]).tolist()
    return Program(ranks, kinds, counts, 2 * stages * micro_batches)


def _holdings(actions: list[Action], stages: list[int]) -> NDArray[np.int64]:
    slot_of = {stage: slot for slot, stage in enumerate(stages)}

    def holding(chunk: Chunk | None, deferred: bool) -> tuple[int, int]:
        return (2 * slot_of[chunk[0]] + deferred, chunk[1]) if chunk else (-1, 0)

    return np.array(
        [
            holding(forward or (None if weight else backward), not forward) + holding(backward or weight, not backward)
            for forward, backward, weight in actions
        ]
    )


def peak_held(
    rank: RankProgram,
    holdings: list[NDArray[np.float64]],
    pair_extra: NDArray[np.float64],
    restored: NDArray[np.float64],
) -> NDArray[np.float64]:
    """The most held at once, for each column of `holdings`, which are [samples, columns].

    A pair frees one chunk layer by layer while it fills another, so it holds only `pair_extra` more than at its ends.
    The caller adds what recomputation has `restored`; a chunk that holds all it needs for W has no more of that.
    """
    samples = max(len(each) for each in holdings)
    sizes = np.zeros((len(holdings) + 1, samples, holdings[0].shape[1]))
    for at, each in enumerate(holdings):
        sizes[at] = each
    gained, freed = (sizes[events[:, 0], events[:, 1] % samples] for events in (rank.acquired, rank.released))
    after = np.cumsum(gained - freed, axis=0)
    before = after - gained + freed
    if restored.any() and (defers := rank.acquired[:, :1] % 2 * (rank.acquired[:, :1] > 0)).any():
        after, before = after - defers * restored, before - (rank.released[:, :1] % 2) * restored
    return (np.maximum(after, before) + rank.paired * pair_extra).max(0)
