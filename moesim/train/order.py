"""The order in which the host issues a chunk's work: forward, backward, or the two interleaved."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from moesim.model.blocks import Block
from moesim.model.operators import ALL_TO_ALLS
from moesim.train.plan.fields import Plan
from moesim.train.recompute import recomputation

FORWARD, BACKWARD = 0, 1
WEIGHT_TRAFFIC = ("gather", "scatter")
ACTIVATION_COPIES = ("offload", "reload")


class Item(NamedTuple):
    chain: int
    block: int
    """Its position in the stage."""
    what: str
    """A segment, an all-to-all, traffic in weights or gradients, or a copy of activations."""
    phase: str
    independent: bool = False
    """It need not wait for its chain's all-to-all."""


class OverlapOptions(NamedTuple):
    a2a_overlap: bool
    shared_overlap: bool
    recompute: tuple[str, ...]
    gathers: bool = False
    scatters: bool = False
    prefetches: bool = False
    offloads: bool = False

    @classmethod
    def of(cls, plan: Plan) -> "OverlapOptions":
        sharded = (plan.gathers_every_micro_batch, plan.scatters_every_micro_batch, plan.dp_overlap)
        overlaps = (plan.a2a_overlap, plan.shared_expert_overlap)
        return cls(*overlaps, plan.recompute, *sharded, "activations" in plan.offload)


Steps = list[tuple[str, str, bool]]

# One layer of an overlapped pair, as in DeepSeek's profile: each all-to-all overlaps with the other chunk's compute.
# Dispatch F is issued after experts B, so that a host that waits for its counts leaves the GPU busy.
_PAIRED = (
    ("recompute", "R"),
    ("tail", "B"),
    ("combine", "B"),
    ("tail", "W"),
    ("main", "W"),
    ("tail", "F"),
    ("main", "F"),
    ("shared", "B"),
    ("experts", "B"),
    ("dispatch", "F"),
    ("dispatch", "B"),
    ("experts", "W"),
    ("shared", "W"),
    ("shared", "F"),
    ("experts", "F"),
    ("combine", "F"),
    ("main", "B"),
)
_OF_THE_LAYER_BEFORE = (("main", "W"), ("tail", "F"))


def _forward(phase: str, options: OverlapOptions) -> Steps:
    overlaps = options.shared_overlap or options.a2a_overlap
    shared, dispatch = ("shared", phase, overlaps), ("dispatch", phase, False)
    middle = [dispatch, shared] if overlaps else [shared, dispatch]
    return [("main", phase, False), *middle, *((name, phase, False) for name in ("experts", "combine", "tail"))]


def _backward(block: Block, weights: bool, options: OverlapOptions) -> Steps:
    recomputed = recomputation(block, options.recompute)
    repeats = recomputed.repeats_all_to_all

    def of(segment: str, independent: bool = False) -> Steps:
        return [(segment, phase, independent) for phase in ("B" if repeats else "RB")]

    def weight(segment: str) -> Steps:
        return [(segment, "W", True)] if weights else []

    combine, dispatch = [("combine", "B", False)], [("dispatch", "B", False)]
    if options.a2a_overlap:
        middle = combine + of("shared", True) + of("experts") + dispatch + weight("experts") + weight("shared")
    elif options.shared_overlap:
        middle = combine + of("shared", True) + of("experts") + weight("experts") + dispatch + weight("shared")
    else:
        middle = of("shared") + weight("shared") + combine + of("experts") + weight("experts") + dispatch
    again = [step for step in _forward("R", options) if step[0] in recomputed.rerun] if repeats else []
    return again + of("tail") + weight("tail") + middle + of("main") + weight("main")


def _chain(chain: int, blocks: Sequence[Block], phases: str, options: OverlapOptions) -> list[list[Item]]:
    """The items of each block, in the order that the chunk visits them."""
    positions = list(range(len(blocks)))[:: 1 if chain == FORWARD else -1]
    visits = []
    for turn, at in enumerate(positions):
        if phases == "F":
            steps = _forward("F", options)
        elif phases == "W":
            steps = [(segment, "W", True) for segment in ("tail", "experts", "shared", "main")]
        else:
            steps = _backward(blocks[at], "W" in phases, options)
        items = [Item(chain, at, *step) for step in steps if step[0] in blocks[at].segments]
        ahead = positions[turn + bool(turn) : turn + 2]  # the next block, and at first this one too
        if options.offloads and phases == "F" and blocks[at].is_layer:
            items.append(Item(chain, at, "offload", "F"))
        elif options.offloads and "B" in phases:
            items = [Item(chain, each, "reload", "B") for each in ahead if blocks[each].is_layer] + items
        if options.gathers and phases != "W":
            wanted = ahead if options.prefetches else [at]
            items = [Item(chain, each, "gather", phases[0]) for each in wanted] + items
        if options.scatters and "W" in phases:
            items.append(Item(chain, at, "scatter", "W"))
        visits.append(items)
    return visits


@lru_cache(maxsize=4096)
def issue_order(
    forward: tuple[Block, ...] | None, backward: tuple[Block, ...] | None, phases: str, options: OverlapOptions
) -> list[Item]:
    """`phases` is what runs of `backward`: B, W or BW."""
    chains = [
        _chain(chain, blocks, chain_phases, options)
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
                elif item.phase == "R" and recomputation(block, options.recompute).repeats_all_to_all:
                    slot = (layer, _PAIRED.index(("recompute", "R")))
                elif item.what not in (*WEIGHT_TRAFFIC, *ACTIVATION_COPIES):
                    step = (item.what, "B" if item.phase == "R" else item.phase)
                    slot = (layer + (step in _OF_THE_LAYER_BEFORE), _PAIRED.index(step))
                elif item.what == "gather":  # after the layer before has finished
                    slot = (layer, _PAIRED.index(("tail", "F")) if item.chain == FORWARD else -1)
                placed.append((slot, item))
            layer += block.is_layer
    return [item for _, item in sorted(placed, key=lambda each: each[0])]


def all_to_all_counts(block: Block, options: OverlapOptions) -> tuple[int, int]:
    """Out to the experts and back, for one micro-batch. Backward mirrors forward."""
    items = [item for item in issue_order((block,), (block,), "BW", options) if item.what in ALL_TO_ALLS]
    back = sum((item.what == "combine") != (item.phase == "B") for item in items)
    return len(items) - back, back
