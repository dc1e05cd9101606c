"""The least time and memory that one block can take, for every dispatcher, overlap and recomputation of a shape.

Operators are timed by the simulator's own objects, on the best-placed site of a healthy cluster. Attention does not
depend on the expert degrees, nor experts on attention's, so each half is timed once and the two are added.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from moesim.model.blocks import Block
from moesim.model.operators import Operator, Segment
from moesim.search.space import Space
from moesim.train.chunks import Chunks
from moesim.train.job import Job
from moesim.train.order import ALL_TO_ALLS, FORWARD, Item, issue_order
from moesim.train.plan.sites import Site
from moesim.train.recompute import recomputation
from moesim.train.work import PHASES, SiteCosts, Work

Floats = NDArray[np.float64]
SEGMENTS: tuple[str, ...] = get_args(Segment)
EXPERTS = SEGMENTS.index("experts")
ALONE = ("F", "B", "W", "BW")
PASSES = (*ALONE, "paired F", "paired BW")
"""The ways in which an action runs a block."""
_PAIRED = [ALONE.index("F"), ALONE.index("BW")]
MOST_TRANSFERS = 4


DEVICE, TENSOR_CORES, HOST = range(3)
"""Three times of a piece of work."""


class Dense(NamedTuple):
    """Everything but the routed experts. Arrays are [recompute, block] and then as said."""

    times_s: Floats
    """[..., segment, phase, 3], without the jitter between ranks."""
    sizes_bytes: Floats
    """[..., (kept, scratch), (fixed, for each expert row)]."""


class Experts(NamedTuple):
    """The routed experts of one layer, in the lightest draw."""

    times_s: Floats
    """[(the rank for which the all-to-all waits, the average rank), recompute, phase, 3]."""
    rows: float
    jitter: float


class Transfers(NamedTuple):
    """One layer's all-to-alls, in the lightest draw."""

    times_s: Floats
    """[(dispatch, combine), (alone, paired, host, stall while the host reads the counts)]."""
    sm_loss: float


class Layers(NamedTuple):
    times_s: Floats
    """[overlap, block x pass, (device, network, host) x dispatcher x recompute]: how long each is busy or stalled."""
    kept_bytes: Floats
    """[block, dispatcher x recompute]."""
    scratch_bytes: Floats


def _timed(
    costs: SiteCosts, blocks: Sequence[Block], recomputes: Sequence[Any], segments: Sequence[str]
) -> tuple[list[Work | None], NDArray[np.int64]]:
    """The distinct works, and which of them is each [recompute, block, segment, phase]."""
    works: list[Work | None] = [None]
    numbers: dict[object, int] = {}
    which = np.zeros((len(recomputes), len(blocks), len(SEGMENTS), len(PHASES)), np.int64)

    def number(phase: str, operators: Sequence[Operator], segment: str) -> int:
        own = [op for op in operators if op.segment == segment]
        if own and (key := (phase in "FR" or phase, *map(id, own))) not in numbers:
            numbers[key] = len(works)
            works.append(costs.work_of(segment, phase, own))
        return numbers[key] if own else 0

    for at, block in enumerate(blocks):
        reruns = [recomputation(block, modules).rerun for modules in recomputes]
        for segment in {op.segment for op in block.operators}.intersection(segments):
            mine = which[:, at, SEGMENTS.index(segment)]
            mine[:] = [number(phase, block.operators, segment) for phase in PHASES]
            mine[:, PHASES.index("R")] = [number("R", rerun, segment) for rerun in reruns]
    return works, which


def dense_of(job: Job, site: Site, recomputes: Sequence[tuple[str, ...]]) -> Dense:
    """The job's routing plays no part."""
    blocks = list(dict.fromkeys(job.blocks))
    works, which = _timed(SiteCosts(job, site), blocks, recomputes, [name for name in SEGMENTS if name != "experts"])
    times = [(w.seconds - w.parts.get("waiting", 0), w.tensor_core_s, w.host_s) if w else (0,) * 3 for w in works]
    sizes = [[recomputation(block, modules)[2:] for block in blocks] for modules in recomputes]
    return Dense(np.array(times)[which], np.array(sizes))


def experts_of(job: Job, site: Site, recomputes: Sequence[tuple[str, ...]]) -> Experts:
    costs, blocks = SiteCosts(job, site), [block for block in job.blocks if block.moe][:1]
    if not blocks:
        return Experts(np.zeros((2, len(recomputes), len(PHASES), 3)), 0, costs.jitter)
    works, which = _timed(costs, blocks, recomputes, ["experts"])
    rows = np.atleast_2d(costs.rows.rows)
    fullest = np.arange(len(rows)), rows.argmax(1)  # one rank in each draw, so that the phases lie on one path
    times_s = np.zeros((2, len(works), 3))
    for at, work in enumerate(works):
        if work:
            times_s[:, at, HOST] = work.host_s
            for column, seconds in ((DEVICE, work.seconds), (TENSOR_CORES, work.tensor_core_s)):
                varies = np.ndim(seconds)
                times_s[:, at, column] = (seconds[fullest].min(), seconds.mean(1).min()) if varies else seconds
    return Experts(times_s[:, which[:, 0, EXPERTS]], float(rows.mean(1).min()), costs.jitter)


def transfers_of(job: Job, site: Site) -> Transfers:
    chunks, times_s = Chunks(job), np.zeros((2, 4))
    for at, what in enumerate(ALL_TO_ALLS if job.plan.ep > 1 else ()):
        item, costs = Item(FORWARD, 0, what, "F"), chunks.costs(site)
        alone, paired = (chunks.all_to_all(item, costs, slice(None), each) for each in (False, True))
        stall_s = 0 if alone.sync_s is None else alone.sync_s + alone.host_s
        times_s[at] = np.min(alone.seconds), np.min(paired.seconds), alone.host_s, stall_s
    return Transfers(times_s, job.sm_loss(job.dispatcher_sms) * (job.plan.ep > 1))


class LayerBounds:
    """Puts the parts together in the order in which the host issues a block's work."""

    def __init__(self, space: Space, sample: Job) -> None:
        blocks = list(dict.fromkeys(sample.blocks))
        self.moe = np.array([block.moe for block in blocks], float)[:, None]
        self.is_layer = np.array([block.is_layer for block in blocks], float)[:, None, None]
        self.reserves_sms = sample.software.reserves_sms
        self.pairs = np.array([a2a for a2a, _ in space.overlaps], float)[:, None]
        lead = (len(space.overlaps), len(space.recomputes), len(ALONE), MOST_TRANSFERS)
        runs, covers = np.zeros((*lead[:3], len(SEGMENTS), len(PHASES))), np.zeros((*lead, len(SEGMENTS), len(PHASES)))
        self.sends = np.zeros((*lead, 2))
        """Whether each of a pass's transfers is a dispatch or a combine."""
        self.reads = np.zeros((*lead, 2))
        """The same, for those whose counts the host may read."""
        layer = (max(blocks, key=lambda block: (block.moe, block.is_layer)),)
        for overlap, recompute, name in np.ndindex(*lead[:3]):
            a2a, shared = space.overlaps[overlap]
            habits = Chunks(sample).habits._replace(
                all_to_all=True, a2a_overlap=a2a, shared_overlap=shared, recompute=space.recomputes[recompute]
            )
            chains = (layer, None) if ALONE[name] == "F" else (None, layer)
            at, in_flight = (overlap, recompute, name, -1), False
            for item in issue_order(*chains, ALONE[name], habits):
                if item.what in ALL_TO_ALLS:
                    at, in_flight = (*at[:3], at[3] + 1), True
                    returns = int(item.returns)
                    self.sends[at][returns], self.reads[at][returns] = 1, item.phase != "B"
                elif item.what in SEGMENTS:
                    in_flight, work = (
                        in_flight and item.independent,
                        (SEGMENTS.index(item.what), PHASES.index(item.phase)),
                    )
                    runs[at[:3]][work] = 1
                    covers[at][work] += in_flight
        self.runs, self.covers = (
            each.reshape(lead[0], 1, lead[1], -1, len(SEGMENTS) * len(PHASES)).swapaxes(3, 4) for each in (runs, covers)
        )
        """The work of each pass, and the work that can run beneath each of its transfers."""

    def combine(self, dense: list[Dense], experts: list[Experts], transfers: list[list[Transfers]]) -> Layers:
        """Each has an entry for every dispatcher, and `transfers` for every overlap first.

        Below, arrays are [overlap, dispatcher, recompute, block, pass].
        """
        moe, times_s = self.moe, np.array([each.times_s for each in dense])
        times_s[..., DEVICE] += experts[0].jitter * times_s[..., TENSOR_CORES]
        times_s[..., TENSOR_CORES] *= self.is_layer  # only layers run beside all-to-alls
        times_s = np.array([times_s, times_s])
        times_s[:, :, :, :, EXPERTS] = np.stack([each.times_s for each in experts], 1)[:, :, :, None] * moe[..., None]
        slowest, mean = np.moveaxis(times_s.reshape(*times_s.shape[:4], -1, 3), -1, 1).copy()

        sm_loss = np.array([[each.sm_loss for each in row] for row in transfers])
        always_lost = (sm_loss * self.pairs * self.reserves_sms)[..., None, None, None]
        transfer_s = np.array([[each.times_s for each in row] for row in transfers])[:, :, None, None]
        sent_s = self.sends[:, None] @ transfer_s
        _, paired_s, launch_s, _ = np.moveaxis(sent_s.sum(-2), -1, 0)[:, :, :, :, None] * moe
        stall_s = (self.reads[:, None] @ transfer_s)[..., 3].sum(-1)[:, :, :, None] * moe

        device_s = slowest[DEVICE] + always_lost * slowest[TENSOR_CORES]
        covered_s = (device_s @ self.covers).reshape(*paired_s.shape, -1)
        exposed_s = np.maximum(sent_s[:, :, :, None, ..., 0] - covered_s, 0).sum(-1) * moe
        alone_s = device_s @ self.runs + exposed_s + stall_s

        compute_s, tensor_core_s = (mean[:2, None] @ self.runs)[..., _PAIRED]
        paired_s = paired_s[..., _PAIRED]
        if self.reserves_sms:
            compute_s = compute_s + always_lost * tensor_core_s
        else:  # SMs are lost only while a transfer runs
            share = (tensor_core_s / compute_s)[:, :, :, 1:-1].min((3, 4), keepdims=True)
            compute_s = compute_s + sm_loss[..., None, None, None] * share * np.minimum(paired_s, compute_s)
        host_s = mean[HOST] @ self.runs + launch_s
        passes = ((alone_s, compute_s), (alone_s, paired_s), (host_s, host_s[..., _PAIRED]))
        table = np.array([np.concatenate(each, -1) for each in passes]).transpose(1, 4, 5, 0, 2, 3)

        sizes = np.array([each.sizes_bytes @ (1, other.rows) for each, other in zip(dense, experts, strict=True)])
        kept, scratch = sizes.transpose(3, 2, 0, 1).reshape(2, len(moe), -1)
        return Layers(table.reshape(len(table), len(moe) * len(PASSES), -1), kept, scratch)
