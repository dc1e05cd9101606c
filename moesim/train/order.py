"""The order in which the host issues a chunk's work: forward, backward, or the two interleaved."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from moesim.model.blocks import Block
from moesim.train.recompute import recomputation

FORWARD, BACKWARD = 0, 1
ALL_TO_ALLS = ("dispatch", "combine")
WEIGHT_TRAFFIC = ("gather", "scatter")


class Item(NamedTuple):
    chain: int
    block: int
    """Its position in the stage."""
    what: str
    """A segment, an all-to-all, or traffic in weights or gradients."""
    phase: str
    independent: bool = False
    """It need not wait for its chain's all-to-all."""

    @property
    def returns(self) -> bool:
        """An all-to-all from the experts back to the tokens' ranks. Backward mirrors forward."""
        return (self.what == "combine") != (self.phase == "B")


class Habits(NamedTuple):
    all_to_all: bool
    a2a_overlap: bool
    shared_overlap: bool
    recompute: tuple[str, ...]
    gathers: bool
    scatters: bool
    prefetches: bool
    stops_early: bool
    """Recomputation ends at the last tensor that backward needs, which is before the combine."""


# One layer of an overlapped pair, as in DeepSeek's profile: each all-to-all runs beneath the other chunk's compute.
# Dispatch F is issued after experts B, so that a host that waits for its counts leaves the GPU busy. The names before
# the bar belong to the layer before.
_PAIRED = (
    "recompute, tail B, combine B, | main W, | tail F, main F, shared B, experts B, dispatch F, dispatch B, "
    "experts W, shared W, shared F, experts F, combine F, main B"
)
_SLOT = {name.removeprefix("| "): (name.startswith("|"), at) for at, name in enumerate(_PAIRED.split(", "))}


def _forward(phase: str, habits: Habits) -> list[tuple[str, str, bool]]:
    shared = ("shared", phase, habits.shared_overlap or habits.a2a_overlap)
    dispatch = ("dispatch", phase, False)
    middle = [dispatch, shared] if shared[2] else [shared, dispatch]
    return [
        ("main", phase, False),
        *middle,
        ("experts", phase, False),
        ("combine", phase, False),
        ("tail", phase, False),
    ]


def _backward(block: Block, weights: bool, habits: Habits) -> list[tuple[str, str, bool]]:
    repeats = recomputation(block, habits.recompute).repeats_all_to_all

    def of(segment: str, independent: bool = False) -> list[tuple[str, str, bool]]:
        return [(segment, "R", independent)] * (not repeats) + [(segment, "B", independent)]

    def weight(segment: str) -> list[tuple[str, str, bool]]:
        return [(segment, "W", True)] * weights

    combine, dispatch = [("combine", "B", False)], [("dispatch", "B", False)]
    if habits.a2a_overlap:
        middle = combine + of("shared", True) + of("experts") + dispatch + weight("experts") + weight("shared")
    elif habits.shared_overlap:
        middle = combine + of("shared", True) + of("experts") + weight("experts") + dispatch + weight("shared")
    else:
        middle = of("shared") + weight("shared") + combine + of("experts") + weight("experts") + dispatch
    again = _forward("R", habits)[: -2 if habits.stops_early else None]
    return again * repeats + of("tail") + middle + of("main") + weight("main")


def _chain(chain: int, blocks: Sequence[Block], phases: str, habits: Habits) -> list[list[Item]]:
    """The items of each block, in the order that the chunk visits them."""
    positions = list(range(len(blocks)))[:: 1 if chain == FORWARD else -1]
    visits = []
    for turn, at in enumerate(positions):
        if phases == "F":
            steps = _forward("F", habits)
        elif phases == "W":
            steps = [(segment, "W", True) for segment in ("experts", "shared", "main")]
        else:
            steps = _backward(blocks[at], "W" in phases, habits)
        moves_tokens = blocks[at].moe and habits.all_to_all
        items = [Item(chain, at, *step) for step in steps if moves_tokens or step[0] not in ALL_TO_ALLS]
        if habits.gathers and phases != "W":
            wanted = positions[turn + bool(turn) : turn + 2] if habits.prefetches else [at]
            items = [Item(chain, each, "gather", phases[0]) for each in wanted] + items
        if habits.scatters and "W" in phases:
            items.append(Item(chain, at, "scatter", "W"))
        visits.append(items)
    return visits


@lru_cache(maxsize=512)
def issue_order(
    forward: tuple[Block, ...] | None, backward: tuple[Block, ...] | None, phases: str, habits: Habits
) -> list[Item]:
    """`phases` is what runs of `backward`: B, W or BW."""
    chains = [
        _chain(chain, blocks, chain_phases, habits)
        for chain, blocks, chain_phases in ((FORWARD, forward, "F"), (BACKWARD, backward, phases))
        if blocks is not None
    ]
    if forward is None or backward is None:
        return [item for visit in chains[0] for item in visit]
    placed = []
    for blocks, visits in zip((forward, backward), chains, strict=True):
        layer = 0
        for visit in visits:
            block = blocks[visit[-1].block]
            slot = (layer, -1)
            for item in visit:
                if not block.is_layer:  # the embedding and the loss run outside the pattern
                    slot = (layer + bool(layer), -1)
                elif item.phase == "R" and recomputation(block, habits.recompute).repeats_all_to_all:
                    slot = (layer, _SLOT["recompute"][1])
                elif item.what not in WEIGHT_TRAFFIC:
                    late, at = _SLOT[f"{item.what} {item.phase.replace('R', 'B')}"]
                    slot = (layer + late, at)
                elif item.what == "gather":  # after the layer before has finished
                    slot = (layer, _SLOT["tail F"][1] if item.chain == FORWARD else -1)
                placed.append((slot, item))
            layer += block.is_layer
    return [item for _, item in sorted(placed, key=lambda each: each[0])]


@lru_cache(maxsize=64)
def all_to_all_counts(block: Block, habits: Habits) -> tuple[int, int]:
    """Out to the experts and back, for one micro-batch."""
    returns = [item.returns for item in issue_order((block,), (block,), "BW", habits) if item.what in ALL_TO_ALLS]
    return returns.count(False), returns.count(True)
