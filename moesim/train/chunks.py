"""Turns a pipeline action into launches, runs them on the streams, and keeps the outcome for equal actions."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from moesim.cost.limits import Seconds
from moesim.cost.price import IDLE_LINKS, LinkSeconds
from moesim.model.blocks import Block
from moesim.model.operators import ALL_TO_ALLS
from moesim.model.tasks import HostCopy
from moesim.sim.links import NO_LINKS, Links, LinkUse
from moesim.sim.streams import COMPUTE, Launch, Streams, TimedLaunch, mean_s
from moesim.train.block_costs import BlockCosts, Work
from moesim.train.job import Job
from moesim.train.order import ACTIVATION_COPIES, BACKWARD, FORWARD, WEIGHT_TRAFFIC, Item, OverlapOptions, issue_order
from moesim.train.program import Kind
from moesim.train.rank_groups import RankGroup
from moesim.train.recompute import OFFLOADED_IN_FLIGHT, recomputation
from moesim.train.weights import RankWeights

ALL_TO_ALL_STREAM, FSDP_STREAM = "all-to-all", "fsdp"


@dataclass(frozen=True, eq=False)
class ChunkTime:
    seconds: list[float]
    """For each sampled micro-batch."""
    leads_s: tuple[float, float]
    """How long before its end the activations are ready, and the gradients."""
    link_s: dict[str, LinkSeconds]
    """By kind of traffic."""
    use: LinkUse
    all_to_all_s: float
    """Hidden or not."""
    host_s: float
    """To launch it."""
    parts_s: dict[str, float]
    """If it was explained: means over samples and ranks, which sum to the mean of `seconds`."""
    spans: list[TimedLaunch] | None


class Priced(NamedTuple):
    """An item of a chunk."""

    item: Item
    stream: str
    work: Work
    samples: Any
    """The routing sample of its layer in each sampled micro-batch."""
    seconds: Seconds


def link_use(link_s: LinkSeconds, seconds: float, blocking: float = 0.0) -> LinkUse:
    if not seconds or not link_s.any():
        return NO_LINKS
    return LinkUse(tuple(min(busy_s / seconds, 1.0) for busy_s in link_s.tolist()), blocking)


def sampled(seconds: Seconds, samples: Any) -> Seconds:
    return seconds[samples] if isinstance(seconds, np.ndarray) and len(seconds) > 1 else seconds


def overlap_share(transfer_s: Any, compute_s: Any) -> Any:
    """Of the compute that overlaps with some transfers: how much runs while they hold SMs."""
    return np.minimum(transfer_s / np.maximum(compute_s, 1e-30), 1)


class Chunks:
    def __init__(self, job: Job) -> None:
        self.job, self.options = job, OverlapOptions.of(job.plan)
        plan = job.plan
        # Unless a blocking send has just stopped it, the host is ahead of the GPU when a chunk begins.
        self.host_leads = plan.pp == 1 or not plan.pipeline_schedule.blocks_on_sends(plan.a2a_overlap)

    def content(self, kind: Kind) -> tuple[object, ...]:
        """Equal for actions that take equally long on one rank group."""
        forward, backward = kind.stages
        return kind.name, self._stage_content[forward], self._stage_content[backward]

    @cached_property
    def _stage_content(self) -> dict[int | None, object]:
        job = self.job
        alike = job.layers_share_samples and job.fold
        return {
            None: None,
            **dict(enumerate(job.stage_blocks if alike else zip(job.stage_blocks, job.stage_moe_layers, strict=True))),
        }

    def time(
        self, kind: Kind, group: RankGroup, weights: RankWeights | None, explain: bool = False, lightest: bool = False
    ) -> ChunkTime:
        """`weights` are needed under FSDP. `lightest` gives a quick lower bound on every sample."""
        costs, options = self.job.costs(group), self.options
        sharded = weights.traffic_key if weights and options.scatters else None
        key = (self.content(kind), options, self.host_leads, sharded, lightest)
        if (known := costs.chunks.get(key)) is None or (explain and known.spans is None):
            priced = self._priced(kind, costs, weights, lightest)
            known = costs.chunks[key] = self._run(priced, kind.name == "F&B", costs, explain, lightest)
        return known

    def _priced(self, kind: Kind, costs: BlockCosts, weights: RankWeights | None, lightest: bool) -> list[Priced]:
        job, paired = self.job, kind.name == "F&B"
        blocks: list[Any] = [None if stage is None else job.stage_blocks[stage] for stage in kind.stages]
        samples = {} if lightest or not job.model.experts else self._samples(kind.stages, paired)
        found, transfers = [], dict[tuple[Block, str], Work]()
        for item in issue_order(blocks[FORWARD], blocks[BACKWARD], "BW" if paired else kind.name, self.options):
            block, own = blocks[item.chain][item.block], samples.get((item.chain, item.block))
            if item.what in WEIGHT_TRAFFIC:
                assert weights
                if (moved := transfers.get((block, item.what))) is None:
                    moved = transfers[block, item.what] = _weight_traffic(item, block, weights)
                to_host = item.what == "scatter" and weights.has_gradients_on_host  # so that no gather queues behind it
                found.append(Priced(item, "offload" if to_host else FSDP_STREAM, moved, own, moved.seconds))
            elif item.what in ACTIVATION_COPIES:
                if (moved := transfers.get((block, item.what))) is None:
                    moved = transfers[block, item.what] = _activation_copy(item, block, job, costs)
                found.append(Priced(item, item.what, moved, own, moved.seconds))
            elif work := costs.works(block, job.plan.recompute).get((item.what, item.phase)):
                work = work.lightest if lightest else work
                stream, seconds = ALL_TO_ALL_STREAM if item.what in ALL_TO_ALLS else COMPUTE, sampled(work.seconds, own)
                if paired and stream != COMPUTE:
                    seconds = seconds * job.constants.overlapped_transfer_slowdown
                found.append(Priced(item, stream, work, own, seconds))
        return found

    def _samples(self, stages: tuple[int | None, ...], paired: bool) -> dict[tuple[int, int], Any]:
        """For each (chain, block) that routes. The two halves of a pair are different micro-batches."""
        found: dict[tuple[int, int], Any] = {}
        for chain, stage in enumerate(stages):
            if stage is not None:
                samples = self.job.stage_samples(stage)
                if paired and chain == BACKWARD and samples.shape[1] > 1:
                    samples = np.roll(samples, samples.shape[1] // 2, axis=1)
                routed = [(chain, at) for at, block in enumerate(self.job.stage_blocks[stage]) if block.moe]
                found.update(zip(routed, samples, strict=True))
        return found

    def _run(self, priced: list[Priced], paired: bool, costs: BlockCosts, explain: bool, lightest: bool) -> ChunkTime:
        options, means_s = self.options, [mean_s(each.seconds) for each in priced]
        link_s, contended = _link_totals(priced)
        contended = contended and (
            options.a2a_overlap or options.shared_overlap or options.scatters or options.offloads
        )
        losses = self._sm_losses(priced, means_s, paired)
        # The host cannot stay ahead for ever, so a chunk takes at least its launches' time.
        launches_s = sum(each.work.host_s for each in priced)
        streams = Streams(
            arrays=any(isinstance(each.seconds, np.ndarray) for each in priced),
            host_lead_s=launches_s if self.host_leads else 0.0,
            serial_share=costs.host.serial_share,
            links=Links(costs.rates) if contended and not lightest else None,
            explain=explain,
        )
        last_input_gradient = max(
            (at for at, each in enumerate(priced) if each.item.phase == "B" and each.stream == COMPUTE), default=-1
        )
        gradients_s = None
        for at, each in enumerate(priced):
            streams.run(self._launch(each, costs, losses[at], means_s[at] if streams.links else 0.0))
            if at == last_input_gradient and options.a2a_overlap:  # the last weight gradients hide the send
                gradients_s = streams.produced_s(BACKWARD)
        total_link_s = sum(link_s.values(), IDLE_LINKS)
        least_s = {"host": launches_s}
        if contended:  # the streams share links at their mean times, which alone could not rule this out
            busiest = total_link_s.argmax()
            least_s[max(link_s, key=lambda traffic: link_s[traffic][busiest])] = float(total_link_s[busiest])
        seconds = streams.finish(**least_s)

        def lead_s(ready_s: Seconds) -> float:
            return 0.0 if ready_s is None else mean_s(seconds - streams.latest(ready_s, launches_s))

        def total_s(*wanted: str) -> float:
            return sum(s for each, s in zip(priced, means_s, strict=True) if each.stream in wanted)

        # While it is not computing, it waits for its transfers.
        inner = [each.work for each in priced if each.stream == COMPUTE and each.work.link_s]
        transfers_s = total_s(ALL_TO_ALL_STREAM, FSDP_STREAM, *ACTIVATION_COPIES)
        transfers_s += sum(mean_s(work.transfer_s) for work in inner)
        exposed_s = mean_s(seconds) - total_s(COMPUTE) + sum(mean_s(work.exposed_s) for work in inner)
        return ChunkTime(
            seconds=np.ravel(seconds).tolist(),
            leads_s=(lead_s(streams.produced_s(FORWARD)), lead_s(gradients_s)),
            link_s=link_s,
            use=link_use(total_link_s, mean_s(seconds), min(exposed_s / transfers_s, 1) if transfers_s else 0),
            all_to_all_s=total_s(ALL_TO_ALL_STREAM),
            host_s=launches_s,
            parts_s=self._parts_s(priced, losses, costs, streams) if explain else {},
            spans=streams.spans if explain else None,
        )

    def _launch(self, priced: Priced, costs: BlockCosts, sm_loss: float, alone_s: float) -> Launch:
        """`alone_s` is its mean time, if it is to share links."""
        (item, stream, work, samples, seconds), options = priced, self.options
        use, traffic = NO_LINKS, next(iter(work.link_s), "")
        if alone_s and traffic:
            if (work, alone_s) not in costs.uses:
                blocking = mean_s(work.exposed_s) / mean_s(work.transfer_s) if stream == COMPUTE else 0.0
                costs.uses[work, alone_s] = link_use(sum(work.link_s.values(), IDLE_LINKS), alone_s, blocking)
            use = costs.uses[work, alone_s]
        if stream in (FSDP_STREAM, *ACTIVATION_COPIES):
            return Launch(work.name, stream, item.chain, seconds, work.host_s, (), item[:3], traffic, use)
        if stream == ALL_TO_ALL_STREAM:
            name, sync_s = f"{item.what} {item.phase}", None
            if item.what == "dispatch" and item.phase != "B":
                sync_s = costs.host.sync_s
            return Launch(name, stream, item.chain, seconds, work.host_s, (), item.chain, traffic, use, sync_s)
        awaits: tuple[Any, ...] = () if item.independent else (item.chain,)
        if options.gathers:
            awaits = ((item.chain, item.block, "gather"), *awaits)
        if options.scatters and not options.prefetches:
            awaits += ((item.chain, item.block + 1, "scatter"),)
        if options.offloads:  # forward reuses the memory of the layer before last
            awaits += ((item.chain, item.block, "reload"), (item.chain, item.block - OFFLOADED_IN_FLIGHT, "offload"))
        if sm_loss:
            seconds = seconds + sampled(work.tensor_core_s, samples) * sm_loss
        return Launch(work.name, stream, item.chain, seconds, work.host_s, awaits, None, traffic, use, None, priced)

    def _sm_losses(self, priced: list[Priced], means_s: list[float], paired: bool) -> list[float]:
        """Tensor-core kernels lose the SMs that a transfer holds, for the share of their time that it runs."""
        job, options, losses = self.job, self.options, [0.0] * len(priced)
        reserved = job.software.reserves_sms and job.plan.ep > 1 and options.a2a_overlap
        # Outside a pair, only these overlap with their own chunk's all-to-all.
        own = ("shared", "experts") if options.a2a_overlap else ("shared",) if options.shared_overlap else ()
        computes = [at for at, each in enumerate(priced) if each.stream == COMPUTE]
        overlapping = {
            ALL_TO_ALL_STREAM: [
                at
                for at in computes
                if priced[at].work.in_layer
                and (paired or reserved or (priced[at].item.independent and priced[at].item.what in own))
            ],
            FSDP_STREAM: computes if options.scatters and options.prefetches else [],
        }
        for stream, slowed in overlapping.items():
            transfers = [at for at, each in enumerate(priced) if each.stream == stream] if slowed else []
            if reserved and stream == ALL_TO_ALL_STREAM:
                loss = job.gpu.sm_loss(job.dispatcher_sms)
            elif transfers:
                share = overlap_share(sum(means_s[at] for at in transfers), sum(means_s[at] for at in slowed))
                loss = float(share) * job.gpu.sm_loss(max(priced[at].work.sms for at in transfers))
            else:
                continue
            for at in slowed:
                losses[at] += loss
        return losses

    def _parts_s(
        self, priced: list[Priced], losses: list[float], costs: BlockCosts, streams: Streams
    ) -> dict[str, float]:
        parts_s = defaultdict(float, {part: mean_s(idle_s) for part, idle_s in streams.idle_s.items()})
        for (_, stream, work, samples, _), loss in zip(priced, losses, strict=True):
            if stream == COMPUTE:
                for part, seconds in (*costs.parts(work).items(), ("sm_contention", work.tensor_core_s * loss)):
                    parts_s[part] += mean_s(seconds if self.job.layers_share_samples else sampled(seconds, samples))
        return parts_s


def _weight_traffic(item: Item, block: Block, weights: RankWeights) -> Work:
    price = (weights.gather if item.what == "gather" else weights.scatter)(weights.of_block(block))
    name, seconds = f"{item.what} {block.name}", price.seconds
    host_s = weights.hooks_s(block, item.what == "gather")
    return Work(name, item.phase, [], True, seconds, host_s=host_s, link_s={price.part: price.link_s}, sms=price.sms)


def _activation_copy(item: Item, block: Block, job: Job, costs: BlockCosts) -> Work:
    size = recomputation(block, job.plan.recompute).offloaded.at(block.even_rows)
    price = costs.pricer.price(HostCopy(size, to_host=item.what == "offload"))
    return Work(f"{item.what} {block.name}", item.phase, [], True, price.seconds, link_s={price.part: price.link_s})


def _link_totals(priced: list[Priced]) -> tuple[dict[str, LinkSeconds], bool]:
    """By kind of traffic; and whether two streams use one kind of link."""
    by_traffic: dict[str, LinkSeconds] = {}
    by_stream: dict[str, LinkSeconds] = {}
    for (stream, work), runs in Counter((each.stream, each.work) for each in priced if each.work.link_s).items():
        for traffic, link_s in work.link_s.items():
            by_traffic[traffic] = by_traffic.get(traffic, IDLE_LINKS) + runs * link_s
            by_stream[stream] = by_stream.get(stream, IDLE_LINKS) + link_s
    return by_traffic, len(by_stream) > 1 and (np.count_nonzero(list(by_stream.values()), 0) > 1).any()
