"""Pipeline schedules as data: a list of actions for each rank."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from moesim.train.plan.fields import round_size


class Chunk(NamedTuple):
    stage: int
    micro_batch: int


class Action(NamedTuple):
    """F, B, W, a whole backward (B and W of one chunk), or a forward overlapped with a whole backward."""

    forward: Chunk | None = None
    backward: Chunk | None = None
    weight: Chunk | None = None

    @property
    def kind(self) -> str:
        if self.forward:
            return "F&B" if self.backward else "F"
        return "B" * bool(self.backward) + "W" * bool(self.weight)


class Rank:
    """Writes one rank's actions. `slot` picks one of its stages; each takes its micro-batches in order."""

    def __init__(self, stages: list[int], micro_batches: Iterable[range], overlap: bool) -> None:
        self.stages, self.overlap = stages, overlap
        self.actions: list[Action] = []
        self._to_forward = [deque(batches) for batches in micro_batches]
        self._to_backward = [deque(batches) for batches in self._to_forward]
        self._deferred: deque[Chunk] = deque()

    def forward(self, slot: int = 0) -> None:
        self.actions.append(Action(forward=Chunk(self.stages[slot], self._to_forward[slot].popleft())))

    def backward(self, slot: int = 0, defer_weight: bool = False) -> None:
        chunk = Chunk(self.stages[slot], self._to_backward[slot].popleft())
        self.actions.append(Action(backward=chunk, weight=None if defer_weight else chunk))
        if defer_weight:
            self._deferred.append(chunk)

    def weight(self, keep: int = 0, most: int = 1) -> None:
        """The oldest deferred weight gradients, while more than `keep` wait."""
        for _ in range(min(most, len(self._deferred) - keep)):
            self.actions.append(Action(weight=self._deferred.popleft()))

    def weight_of(self, slot: int) -> None:
        """The oldest deferred weight gradients of one stage."""
        chunk = next(chunk for chunk in self._deferred if chunk.stage == self.stages[slot])
        self._deferred.remove(chunk)
        self.actions.append(Action(weight=chunk))

    def pair(self, forward_slot: int, backward_slot: int, overlap: bool = True) -> None:
        self.forward(forward_slot)
        self.backward(backward_slot)
        first, second = self.actions[-2:]
        if overlap and self.overlap and first.forward != second.backward:
            self.actions[-2:] = [second._replace(forward=first.forward)]


def gpipe(rank: int, pp: int, vp: int, count: int, overlap: bool) -> Rank:
    me = Rank([rank], [range(count)], overlap)
    for step in (me.forward, me.backward):
        for _ in range(count):
            step()
    return me


def one_f_one_b(rank: int, pp: int, vp: int, count: int, overlap: bool) -> Rank:
    """With vp > 1, interleaving: a round of micro-batches at a time through each of the rank's stages."""
    me = Rank(list(range(rank, pp * vp, pp)), [range(count)] * vp, overlap)
    total, turn = count * vp, round_size(count, pp)
    # A pair needs both of its inputs at its start, so overlap needs interleaving's deeper warm-up, and one more.
    ahead = 2 * (pp - rank - 1) + (vp - 1) * turn + overlap if vp > 1 or overlap else pp - rank - 1
    warm_up = min(ahead, total)
    for step in range(warm_up):
        me.forward(step // turn % vp)
    for step in range(total - warm_up):
        me.pair((step + warm_up) // turn % vp, vp - 1 - step // turn % vp)
    for step in range(total - warm_up, total):
        me.backward(vp - 1 - step // turn % vp)
    return me


def zb1p(rank: int, pp: int, vp: int, count: int, overlap: bool) -> Rank:
    """1F1B in which rank r runs its weight gradients r micro-batches late, to fill the cool-down."""
    me = Rank([rank], [range(count)], overlap)
    warm_up = min(pp - rank - 1, count)
    for _ in range(warm_up):
        me.forward()
    for step in range(count):
        if step + warm_up < count:
            me.forward()
        me.backward(defer_weight=True)
        me.weight(keep=rank)
    me.weight(most=count)
    return me


def zbv(rank: int, pp: int, vp: int, count: int, overlap: bool) -> Rank:
    """The model runs down the ranks and back up. Too few micro-batches leave gaps in the full pattern."""
    full = max(count, 2 * pp - 1)
    me = Rank([rank, 2 * pp - 1 - rank], [range(full)] * 2, overlap)

    def split_backward(slot: int) -> None:
        me.backward(slot, defer_weight=True)
        me.weight_of(slot)

    for slot in [0] * (2 * (pp - rank) - 1) + [1, 0] * rank:
        me.forward(slot)
    for _ in range(pp - rank):
        me.forward(1)
        split_backward(1)
    for step in range(full - pp):
        if step + 2 * pp - 1 - rank < full:
            me.forward(0)
        split_backward(0)
        me.forward(1)
        split_backward(1)
    for slot in [0, 1] * rank:
        me.backward(slot, defer_weight=True)
    for _ in range(pp - rank):
        split_backward(0)
    for slot in [1] * rank + [0] * rank:
        me.weight_of(slot)
    me.actions = [action for action in me.actions if all(chunk.micro_batch < count for chunk in action if chunk)]
    return me


def _both_directions(me: Rank, half: int, depth: int, count: int) -> Rank:
    """DualPipe's eight phases, for a rank `depth` from the end where direction 0 enters."""
    inner = half - depth - 1
    for _ in range(2 * inner):  # fill direction 0
        me.forward(0)
    for _ in range(depth + 1):  # meet direction 1
        me.forward(0)
        me.forward(1)
    for _ in range(inner):  # direction 1 turns round
        me.backward(1, defer_weight=True)
        me.weight()
        me.forward(1)
    for step in range(count - 2 * half + depth + 1):  # steady state
        me.pair(0, 1, overlap=bool(step or inner))
        me.pair(1, 0)
    for _ in range(inner):  # direction 0 has no forwards left
        me.backward(1)
        me.pair(1, 0)
    for step in range(2 * (depth + 1)):  # drain both
        me.backward(1 - step % 2, defer_weight=step > depth)
    for _ in range(inner):  # drain direction 0
        me.weight()
        me.backward(0, defer_weight=True)
    me.weight(most=depth + 1)  # the deferred weight gradients
    return me


def dualpipe(rank: int, pp: int, vp: int, count: int, overlap: bool) -> Rank:
    """Two copies of the model, fed from opposite ends with half of the micro-batches each."""
    depth, halves = min(rank, pp - 1 - rank), [range(count // 2), range(count // 2, count)]
    me = Rank([depth, pp - 1 - depth], halves if rank == depth else halves[::-1], overlap)
    return _both_directions(me, pp // 2, depth, count // 2)


def dualpipev(rank: int, pp: int, vp: int, count: int, overlap: bool) -> Rank:
    """DualPipe cut in half: one copy of the model, folded into a V."""
    return _both_directions(Rank([rank, 2 * pp - 1 - rank], [range(count)] * 2, overlap), pp, rank, count)


class Schedule(NamedTuple):
    write: Callable[[int, int, int, int, bool], Rank]
    """From the rank, pp, vp, the micro-batches, and whether pairs overlap."""
    sends_block: bool
    """A rank waits for its pipeline sends, where other schedules run them beneath compute."""


SCHEDULES = {
    "gpipe": Schedule(gpipe, sends_block=False),
    "1f1b": Schedule(one_f_one_b, sends_block=True),
    "interleaved": Schedule(one_f_one_b, sends_block=False),
    "zb1p": Schedule(zb1p, sends_block=False),
    "zbv": Schedule(zbv, sends_block=False),
    "dualpipe": Schedule(dualpipe, sends_block=True),
    "dualpipev": Schedule(dualpipev, sends_block=True),
}


def sends_block(schedule: str, overlap: bool) -> bool:
    """Overlapped 1F1B is run by the interleaved schedule's code."""
    return SCHEDULES[schedule].sends_block and not (schedule == "1f1b" and overlap)
