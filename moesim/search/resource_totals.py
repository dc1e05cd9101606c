"""For how long each block keeps each resource busy or stalled, for all options of a shape at once.

Nothing is priced here. The simulator's own priced work is added up, as often as its own issue order runs it.
"""

from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from moesim.model.operators import ALL_TO_ALLS, Segment
from moesim.train.block_costs import PHASES, Work, lightest_s
from moesim.train.chunks import overlap_share
from moesim.train.job import Job
from moesim.train.order import OverlapOptions, issue_order
from moesim.train.rank_groups import RankGroup
from moesim.train.recompute import recomputation

Floats = NDArray[np.float64]
Recomputes = Sequence[tuple[str, ...]]
SEGMENTS: tuple[str, ...] = get_args(Segment)
DENSE_SEGMENTS = ("main", "shared", "tail")
ALONE = ("F", "B", "W", "BW")
PASSES = (*ALONE, "paired F", "paired BW")
"""The ways in which an action runs a block."""
_PAIRED = [ALONE.index("F"), ALONE.index("BW")]
MOST_LOADED, AVERAGE, TENSOR_CORES, HOST, HOST_SYNC = TIMES = range(5)
"""Of a piece of work, in the lightest routing sample. The first two are ranks; all leave out the ranks' jitter."""


class PricedPart(NamedTuple):
    """Some segments of every block, on one rank group."""

    times_s: Floats
    """[recompute, block, segment, phase, time]; zero for the other segments."""
    sm_loss: float


def priced_part(job: Job, place: RankGroup, segments: Sequence[str], recomputes: Recomputes) -> PricedPart:
    routed, blocks = segments != DENSE_SEGMENTS, list(dict.fromkeys(job.blocks))
    costs, rows = job.costs(place, routed), np.atleast_2d(job.expert_rows.rows if routed else 0)
    most_loaded = np.arange(len(rows)), rows.argmax(1)  # one rank in each sample, so that its phases lie on one path
    numbers, times_s = dict[Work | None, int]({None: 0}), [(0.0,) * len(TIMES)]

    def number(work: Work | None) -> int:
        if work and work not in numbers:
            numbers[work], sync_s = len(times_s), costs.host.sync_s
            seconds = most_s = least_s = work.seconds - costs.jitter * work.tensor_core_s
            if isinstance(seconds, np.ndarray):
                least_s = seconds.mean(1).min()
                most_s = seconds[most_loaded].min() if seconds.shape[1] > 1 else least_s
            stall_s = (
                sync_s + work.host_s if work.name == "dispatch" and work.phase != "B" and sync_s is not None else 0
            )
            times_s.append((most_s, least_s, lightest_s(work.tensor_core_s), work.host_s, stall_s))
        return numbers[work]

    which = np.zeros((len(recomputes), len(blocks), len(SEGMENTS), len(PHASES)), np.int64)
    for at, block in enumerate(blocks):
        for segment in block.segments.keys() & set(segments):
            own = which[:, at, SEGMENTS.index(segment)]
            own[:] = [number(costs.work(block, segment, phase)) for phase in PHASES]
            own[:, PHASES.index("R")] = [number(costs.work(block, segment, "R", modules)) for modules in recomputes]
    return PricedPart(np.array(times_s)[which], job.gpu.sm_loss(job.dispatcher_sms))


def block_sizes_bytes(job: Job, recomputes: Recomputes) -> Floats:
    """[recompute, block, (kept, scratch), (fixed, for each expert row)]."""
    blocks = dict.fromkeys(job.blocks)
    return np.array([[recomputation(block, modules)[1:3] for block in blocks] for modules in recomputes])


class ResourceTotals:
    def __init__(self, sample: Job, overlaps: Sequence[tuple[bool, bool]], recomputes: Recomputes) -> None:
        """`sample` spreads its experts over ranks, if any plan does."""
        self.is_layer = np.array([block.is_layer for block in dict.fromkeys(sample.blocks)])[:, None]
        self.reserved = np.array([a2a and sample.software.reserves_sms for a2a, _ in overlaps])[
            :, None, None, None, None
        ]
        self.paired_slowdown = sample.constants.overlapped_transfer_slowdown
        layer = (max(sample.blocks, key=lambda block: (block.moe, block.is_layer)),)
        # Compute; what of it overlaps with an all-to-all; all-to-alls; and those with which compute overlaps.
        counts = np.zeros((len(overlaps), 1, len(recomputes), len(SEGMENTS), len(PHASES), 4, len(ALONE)))
        for overlap, recompute, name in np.ndindex(len(overlaps), len(recomputes), len(ALONE)):
            options = OverlapOptions(*overlaps[overlap], recomputes[recompute])
            own, in_flight = counts[overlap, 0, recompute, ..., name], None
            for item in issue_order(*((layer, None) if ALONE[name] == "F" else (None, layer)), ALONE[name], options):
                at = (SEGMENTS.index(item.what), PHASES.index(item.phase))
                if item.what in ALL_TO_ALLS:
                    own[at][2], in_flight = 1, at
                elif in_flight and item.independent:
                    own[at][:2], own[in_flight][3] = 1, 1
                else:
                    own[at][0], in_flight = 1, None
        self.counts = counts.reshape(*counts.shape[:3], len(SEGMENTS) * len(PHASES), -1)

    def of(self, priced: Floats, jitter: float, sm_loss: Floats) -> Floats:
        """[overlap, block x pass, (compute stream, all-to-all stream, host) x dispatcher x recompute].

        `priced` and `sm_loss` begin with [overlap, dispatcher]. Below, arrays go on with [recompute, block, pass].
        """
        by_time = np.moveaxis(priced.reshape(*priced.shape[:4], -1, len(TIMES)), -1, 0).copy() @ self.counts
        compute_s, covering_s, sent_s, covered_s = np.moveaxis(by_time.reshape(*by_time.shape[:-1], 4, -1), -2, 0)
        sm_loss = sm_loss[..., None, None, None] * self.is_layer  # only layers overlap with all-to-alls
        slower = jitter + np.where(self.reserved, sm_loss, 0)
        # A collective waits for the most loaded rank. A pass without one ends no sooner than the average rank.
        busy_s = np.where(sent_s[AVERAGE] > 0, compute_s[MOST_LOADED], compute_s[AVERAGE])
        exposed_s = np.maximum(covered_s[AVERAGE] - covering_s[MOST_LOADED] - slower * covering_s[TENSOR_CORES], 0)
        waits_s = sent_s[AVERAGE] - covered_s[AVERAGE] + exposed_s + sent_s[HOST_SYNC]
        alone_s = busy_s + slower * compute_s[TENSOR_CORES] + waits_s

        tensor_core_s = compute_s[TENSOR_CORES][..., _PAIRED]
        paired_s = compute_s[AVERAGE][..., _PAIRED] + slower * tensor_core_s
        paired_sent_s = sent_s[AVERAGE][..., _PAIRED] * self.paired_slowdown
        share = (tensor_core_s[:, :, :, 1:-1] / paired_s[:, :, :, 1:-1]).min(
            (3, 4), keepdims=True
        )  # the least of any layer
        lost_s = sm_loss * share * paired_s * overlap_share(paired_sent_s, paired_s)
        paired_s = paired_s + np.where(self.reserved, 0, lost_s)
        host_s = compute_s[HOST] + sent_s[HOST]
        passes = ((alone_s, paired_s), (alone_s, paired_sent_s), (host_s, host_s[..., _PAIRED]))
        table = np.array([np.concatenate(each, -1) for each in passes]).transpose(1, 4, 5, 0, 2, 3)
        return table.reshape(len(table), len(self.is_layer) * len(PASSES), -1)
