"""Pipeline schedules as data: a list of actions for each rank, and what else follows from each schedule."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple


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


def round_size(micro_batches: int, pp: int) -> int:
    """Micro-batches that interleaving takes through a stage at a time: pp where that divides them."""
    return micro_batches // max(micro_batches // pp, 1)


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
    vp: int | None = 1
    """Stages on each rank; None where the plan chooses two or more."""
    folded: bool = False
    """The model runs down the ranks and back up."""
    mirrored: bool = False
    """Opposite ranks hold copies of the same two stages, and each copy takes half of the micro-batches."""
    least_rounds: int = 0
    """It needs this many times pp micro-batches."""
    in_rounds: bool = False
    """It takes micro-batches in rounds of pp."""
    pairs: bool = False
    """A forward and a backward chunk can overlap."""
    built_on_pairs: bool = False
    """They do so unless the plan says otherwise."""
    defers_weights: bool = False
    sends_block: bool = False
    """A rank waits for its pipeline sends, where other schedules overlap them with compute."""
    paired_sends_block: bool = False
    """The same, when pairs overlap."""
    never_best_from_pp: int | None = None
    """From this depth another schedule is at least as good, so a search leaves it out."""

    def stages(self, pp: int, vp: int) -> int:
        """That the model is cut into."""
        return pp if self.mirrored else pp * vp

    def micro_batch_step(self, pp: int) -> int:
        """Of which the micro-batches must be a multiple."""
        return pp if self.in_rounds else 2 if self.mirrored else 1

    def suits(self, pp: int, micro_batches: int) -> bool:
        enough = micro_batches >= self.least_rounds * pp and micro_batches % self.micro_batch_step(pp) == 0
        return enough and not (self.mirrored and pp % 2)

    def blocks_on_sends(self, overlap: bool) -> bool:
        return self.paired_sends_block if overlap else self.sends_block

    def ranks_of_stages(self, pp: int, vp: int) -> tuple[int, ...]:
        """The first rank that holds each stage."""
        stages = range(self.stages(pp, vp))
        return tuple(min(stage, stages[-1] - stage) if self.folded else stage % pp for stage in stages)


_DUALPIPEV = Schedule(
    dualpipev,
    vp=2,
    folded=True,
    least_rounds=2,
    pairs=True,
    built_on_pairs=True,
    defers_weights=True,
    sends_block=True,
    paired_sends_block=True,
)
SCHEDULES = {
    "gpipe": Schedule(gpipe, never_best_from_pp=1),  # 1F1B with more memory
    "1f1b": Schedule(one_f_one_b, pairs=True, sends_block=True),  # when overlapped, interleaving's code runs it
    "interleaved": Schedule(one_f_one_b, vp=None, least_rounds=1, in_rounds=True, pairs=True),
    "zb1p": Schedule(zb1p, defers_weights=True),
    "zbv": Schedule(zbv, vp=2, folded=True, defers_weights=True),
    # Two DualPipeV of half its depth.
    "dualpipe": _DUALPIPEV._replace(write=dualpipe, mirrored=True, never_best_from_pp=3),
    "dualpipev": _DUALPIPEV,
}
