"""Lower bounds on the step time and peak memory of every plan in a group, at the cost of a few matrix products."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from moesim.base.errors import InputError
from moesim.base.units import GIB
from moesim.cost.dispatch import DISPATCHERS
from moesim.cost.price import Price
from moesim.hardware.topology import Topology
from moesim.model.layout import COUNT_ENDS
from moesim.model.operators import ALL_TO_ALLS
from moesim.model.tasks import BF16_BYTES
from moesim.scenario.scenario import Scenario
from moesim.search.effort import Effort
from moesim.search.resource_totals import (
    DENSE_SEGMENTS,
    PASSES,
    Floats,
    PricedPart,
    ResourceTotals,
    block_sizes_bytes,
    priced_part,
)
from moesim.search.schedule_paths import Paths, outline, paths, short_run
from moesim.search.space import SEARCHED, Group, Space, Staging
from moesim.train.block_costs import rank_jitter
from moesim.train.counts import trained_flops_per_token
from moesim.train.job import Job
from moesim.train.optimizer import update_s
from moesim.train.packing import Packing
from moesim.train.plan.defaults import complete_plan
from moesim.train.rank_groups import RankGroup
from moesim.train.schedules import SCHEDULES
from moesim.train.shared import Shared
from moesim.train.weights import Parameters, RankWeights

ROUNDING = 1 - 1e-5  # routing is sampled in single precision
T = TypeVar("T")


class Layers(NamedTuple):
    times_s: Floats
    """As `ResourceTotals.of` gives them."""
    kept_bytes: Floats
    """[block, dispatcher x recompute]."""
    scratch_bytes: Floats


class Weights(NamedTuple):
    rates: Floats
    """[block, 4]: bytes of state; and seconds, where nothing hides them, to reduce, to update and to gather again."""
    whole_bytes: float
    """The state of every block."""
    traffic_s: float
    """Of sharded weights and gradients, in each micro-batch."""
    host_bytes: float
    """What the GPUs of one node would offload of every block's state."""


def _weights_of(job: Job) -> Weights:
    """From a rank that holds the whole model, where fixed costs weigh least, and whose replicas are nearest."""
    plan, gathers, scatters = job.plan, job.plan.gathers_every_micro_batch, job.plan.scatters_every_micro_batch
    rank = RankWeights(job, (plan.pp - 1) // 2 if plan.pipeline_schedule.mirrored else 0, range(len(job.layout)))
    blocks, total = list(dict.fromkeys(job.blocks)), rank.total
    counts = np.array([rank.of_block(block) for block in blocks], float)
    if job.model.tied_embeddings:  # the head may be the embedding that the rank holds anyway
        counts[-1] = 0
    frozen, counts = counts[:, 2:], counts[:, :2]
    whole, shard = counts.sum(1) / total.trained, counts @ rank.shard_of(Parameters(1, 1))[:2] / rank.shard
    state, frozen_shares = rank.state_bytes(), rank.shard_of(Parameters(0, 0, 1, 1))[2:] if gathers else (1, 1)
    trained_bytes = total.trained * BF16_BYTES if plan.lora_rank or plan.fsdp else state["weights"]
    unsharded_bytes = (0 if gathers else trained_bytes) + (0 if scatters else state["gradients"])
    # Muon's matrices have less state than the tables, so only the least of any block is sure.
    least_share = 0.5 if plan.optimizer == "muon" else 1
    state_bytes = whole * unsharded_bytes + shard * state["optimizer"] * least_share
    if "parameters" not in plan.offload:
        state_bytes += frozen @ frozen_shares
    numbers = [job.blocks.count(block) for block in blocks]
    if plan.pp == 1:  # this is the rank itself, but FSDP2's gradients need not be there at the peak
        late_bytes = rank.shard * job.grad_bytes if job.software.fsdp2 and gathers else 0
        state_bytes[-1] += sum(state.values()) - min(late_bytes, state["gradients"]) - state_bytes @ numbers

    def exposed_s(price_of: Callable[[Parameters], Price], hidden: bool) -> Floats:
        halves = (Parameters(total.dense, 0), Parameters(0, total.experts))
        return counts @ [0 if hidden else price_of(half).seconds / max(half.trained, 1) for half in halves]

    reduce_s, gather_s = (
        exposed_s(rank.final_reduce, plan.dp_overlap),
        exposed_s(rank.gather, plan.dp_overlap or gathers),
    )
    rates = np.array([state_bytes, reduce_s, np.minimum(whole, shard) * update_s(rank) * least_share, gather_s]).T
    traffic_s = 0.0
    if plan.pp == 1 and scatters:
        both_s = (rank.scatter(total).seconds, 2 * rank.gather(total).seconds if gathers else 0)
        traffic_s = max(both_s) if rank.has_gradients_on_host else sum(both_s)  # on two streams, or on one
    return Weights(rates, float(state_bytes @ numbers), traffic_s, rank.host_bytes() * job.gpus_per_node)


def cluster_may_hold_state(scenario: Scenario) -> bool:
    """Under any plan: one copy of the optimizer and of the frozen weights, on all GPUs and hosts together."""
    topology, opened = scenario.topology, dict.fromkeys((*SEARCHED, "dispatcher_sms"))
    plan = scenario.plan.replace(**opened, global_batch=1)
    try:
        plan = complete_plan(plan, scenario.model, topology, 1)
    except InputError:  # a search says why
        return True
    rank = RankWeights(
        Job(replace(scenario, topology=_at_its_best(topology, 1), gpus=1, placement="contiguous"), plan), 0, [0]
    )
    size = rank.state_bytes()["optimizer"] + (0 if "parameters" in plan.offload else rank.total.frozen_bytes)
    nodes = max(scenario.gpus / topology.gpus_per_node, 1)
    return (
        size / GIB <= scenario.gpus * topology.memory_gib
        and rank.host_bytes() / GIB <= nodes * topology.host_memory_gib
    )


def _at_its_best(topology: Topology, gpus: int) -> Topology:
    """A cluster whose first rank group is no slower than any of this one's."""
    pod_gpus = topology.nodes_per_leaf * topology.gpus_per_node
    is_even = topology.allocation == "scattered" or (
        topology.allocation == "packed" and gpus % min(pod_gpus, gpus) == 0
    )
    uplinks = {} if is_even else {"oversubscription": 1, "load_balancing": "adaptive"}
    return topology.model_copy(update={"slow": (), **uplinks})


class Ranks(NamedTuple):
    """What a group's schedules and weights force, as [overlap, staging] and then as said."""

    chains: Floats
    """[2 x rank, block x pass]."""
    held: Floats
    """[rank, block] whose activations it holds at once."""
    blocks: Floats
    """[rank, block] whose weights it holds."""


class BlockRates(NamedTuple):
    """What each distinct block asks under one plan, wherever the layout puts it."""

    block_at: Floats
    """[position, block], one-hot."""
    times_s: Floats
    """[block, pass, resource]."""
    kept_bytes: Floats
    state_bytes: Floats


class Bounds:
    def __init__(self, space: Space, effort: Effort | None = None) -> None:
        self.effort = effort or Effort()
        self.space, self.shared, scenario = space, Shared(costs=64, gpu=8), space.scenario
        self.samples_vary = bool(space.model.experts) and scenario.routing.policy != "balanced"
        # Only then is a rank group the same at every depth of the pipeline.
        self._groups_come_first = scenario.plan.rank_order.endswith("dp-pp")
        self._healthy = replace(scenario, topology=_at_its_best(scenario.topology, space.gpus))
        unexplained = scenario.topology.unexplained
        self.least_ratio = unexplained.least_ratio if unexplained else 1.0
        """Of a plan's step to its simulated time, which is what prices add up to."""
        self._known: dict[object, Any] = {}

    def _once(self, key: object, compute: Callable[..., T], *arguments: Any) -> T:
        if key not in self._known:
            self._known[key] = compute(*arguments)
        return self._known[key]

    def _variant(self, group: Group, **changes: Any) -> Job:
        """The group's first plan with other options, on the cluster at its best."""
        plan = self._once(("plan", group), self.space.first_plan, group)
        return Job(self._healthy, plan.model_copy(update=changes), self.shared)

    @cached_property
    def sample(self) -> Job:
        return self._variant(max(self.space.groups, key=lambda group: group.shape.ep > 1))

    @cached_property
    def _totals(self) -> ResourceTotals:
        return ResourceTotals(self.sample, self.space.overlaps, self.space.recomputes)

    @cached_property
    def _block_at(self) -> Floats:
        """[position, block], one-hot."""
        blocks = self.sample.blocks
        return np.array([[block is kind for kind in dict.fromkeys(blocks)] for block in blocks], float)

    def micro_batches(self, group: Group) -> int:
        shape, plan = group.shape, self.space.scenario.plan
        return plan.global_batch * shape.tp * shape.cp * group.pp // (shape.micro_batch * self.space.gpus)

    def _weights(self, group: Group, schedule: str = "1f1b") -> Weights:
        shape, mirrored = group.shape, SCHEDULES[schedule].mirrored and group.pp % 2 == 0
        degrees = (shape.tp, shape.ep, shape.etp) if self._groups_come_first else shape[:4]
        added_on_host = self.micro_batches(group) if self.space.scenario.plan.offload else 0
        key = ("weights", degrees, group.pp, mirrored, added_on_host, *group.sharding.values())
        if key not in self._known:
            self.effort.count_group(group.pp)
            job = self._variant(group, schedule=schedule if mirrored else "1f1b", vp=1, layout=COUNT_ENDS)
            # Without a pipeline, no rank's weights can avoid a slow link.
            self._known[key] = _weights_of(Job(self.space.scenario, job.plan, self.shared) if group.pp == 1 else job)
        return self._known[key]

    def least_state_gib(self, group: Group) -> float:
        """Of the weights, gradients and optimizer state on the average rank."""
        return self._weights(group).whole_bytes / group.pp / GIB * ROUNDING

    def least_host_gib(self, group: Group) -> float:
        """Of the state that the average node offloads."""
        return self._weights(group).host_bytes / group.pp / GIB * ROUNDING

    def least_traffic_s(self, group: Group) -> float:
        """Of gathering weights and scattering gradients in every micro-batch."""
        return self.micro_batches(group) * self._weights(group).traffic_s * self.least_ratio * ROUNDING

    def _layers(self, group: Group, routed: bool) -> Layers:
        alike = (group.shape, *group.sharding.values(), self._groups_come_first or group.pp, self._packing(group))
        return self._once(("layers", alike, routed), self._least_layers, group, routed)

    def _packing(self, group: Group) -> Packing | None:
        plan = self.space.scenario.plan
        return self._variant(group).packing if plan.packed or plan.mean_document_len or plan.document_lens else None

    def _least_layers(self, group: Group, routed: bool) -> Layers:
        """Of the best-placed rank group. That is the first, unless groups straddle NVLink domains in several ways."""
        job = self._variant(group)
        span, domain = job.grid.group_span, job.wiring.gpus_per_domain
        if span <= domain or (self._groups_come_first and span % domain == 0):
            return self._layers_at(group, job, job.first_group, routed)
        places = dict.fromkeys(place for pipeline in job.pipelines for place in pipeline.groups)
        found = [self._layers_at(group, job, place, routed) for place in places]
        return found[0]._replace(times_s=np.min([each.times_s for each in found], 0))

    def _layers_at(self, group: Group, job: Job, place: RankGroup, routed: bool) -> Layers:
        """Attention does not depend on the expert degrees, nor experts on attention's, so each is priced once."""
        space, (tp, cp, ep, etp, size) = self.space, group.shape
        sharding = (job.plan.scatters_every_micro_batch, job.plan.gathers_every_micro_batch)
        attention = (tp, cp, size, place.tp, place.cp, sharding, job.packing)
        tokens: object = (job.batch, etp, place.etp, place.ep_groups, job.wiring) if routed else ep > 1
        if job.lora:  # a quantised weight is widened for all of a rank's experts at once
            tokens = (tokens, ep, etp)
        if (key := ("totals", attention, tokens)) in self._known:
            return self._known[key]

        def priced(segments: Sequence[str], key: object, dispatcher: str, a2a: bool = False) -> PricedPart:
            def price() -> PricedPart:
                variant = self._variant(group, dispatcher=dispatcher, a2a_overlap=a2a)
                self.effort.count_pricing(variant, routed=segments != DENSE_SEGMENTS)
                return priced_part(variant, place, segments, space.recomputes)

            return self._once((segments, key), price)

        names = space.dispatchers if ep > 1 else space.dispatchers[:1] * len(space.dispatchers)
        senders = {name: DISPATCHERS[name if ep > 1 else "alltoall"] for name in names}
        permutes = {name: (each.sender_permutes, each.stages_tokens) for name, each in senders.items()}
        dense = [priced(DENSE_SEGMENTS, (attention, permutes[name]), name) for name in names]
        times_s = np.array([[each.times_s for each in dense]] * len(space.overlaps))
        sm_loss, rows, jitter = np.zeros(times_s.shape[:2]), 0.0, 0.0
        if routed:
            jitter = rank_jitter(job.constants, job.gpus)
        if routed and space.model.experts:
            times_s += [priced(("experts",), (tokens, sharding, name), name).times_s for name in names]
            rows = np.atleast_2d(job.expert_rows.rows).mean(1).min()
        if routed and ep > 1:
            for at, (a2a, _) in enumerate(space.overlaps):
                sent = [priced(ALL_TO_ALLS, (tokens, name, a2a), name, a2a) for name in names]
                times_s[at] += [each.times_s for each in sent]
                sm_loss[at] = [each.sm_loss for each in sent]
        sizes_bytes = np.array([self._sizes_bytes(group, name) for name in names]) @ (1, rows)
        kept, scratch = sizes_bytes.transpose(3, 2, 0, 1).reshape(2, times_s.shape[3], -1)
        self._known[key] = Layers(self._totals.of(times_s, jitter, sm_loss), kept, scratch)
        return self._known[key]

    def _sizes_bytes(self, group: Group, dispatcher: str) -> Floats:
        """Of whole blocks, so unlike the dense segments' times they depend on all of the shard."""
        job = self._variant(group, dispatcher=dispatcher)
        return self._once(("sizes", job.shard), block_sizes_bytes, job, self.space.recomputes)

    def _stage_blocks(self, group: Group, staging: Staging) -> list[Floats]:
        positions = self._variant(group, **staging._asdict()).stage_positions
        return [np.array([self._block_at[stage[:most]].sum(0) for stage in positions]) for most in (None, 1)]

    def _layout(self, group: Group, staging: Staging) -> list[Floats]:
        return self._once(("layout", group.pp, staging, group.shape.ep > 1), self._stage_blocks, group, staging)

    def _paths(self, group: Group, staging: Staging, count: int, overlap: bool) -> Paths:
        self.effort.count_group(group.pp)
        blocks = self._layout(group, staging)
        return paths(outline(staging.schedule, group.pp, staging.vp, count, overlap), *blocks)

    def _ranks(self, group: Group, count: int) -> Ranks:
        pp, kinds = group.pp, self._block_at.shape[1]
        lead = (len(self.space.overlaps), len(group.stagings))
        ranks = Ranks(np.zeros((*lead, 2 * pp, kinds * len(PASSES))), *np.zeros((2, *lead, pp, kinds)))
        for at, overlap in zip(*np.nonzero(group.legal.any((2, 3))), strict=True):
            short, _ = short_run(group.stagings[at].schedule, pp, count)
            each = (group.stagings[at], short, self.space.overlaps[overlap][0])
            found = self._once(("paths", pp, group.shape.ep > 1, *each), self._paths, group, *each)
            ranks.chains[overlap, at] = found.first + (count - short) * found.further
            ranks.blocks[overlap, at], ranks.held[overlap, at] = found.blocks, found.held
        return ranks

    def _weight_costs(self, group: Group, ranks: Ranks) -> tuple[Floats, Floats, Floats]:
        """For each [overlap, staging]: each rank's state, each chain's last reduction, and what follows that."""
        rates = [self._weights(group, each.schedule).rates for each in group.stagings]
        state, reduce_s, *closing_s = np.moveaxis(ranks.blocks @ np.array(rates), -1, 0)
        reduce_s = np.concatenate([reduce_s, np.repeat(reduce_s[..., :1], group.pp, -1)], -1)
        end_s = np.max(closing_s, -1).sum(0) + self.sample.constants.step_overhead_ms * 1e-3
        return state[..., None], reduce_s[..., None], end_s[..., None]

    def chains(self, group: Group, at: tuple[int, ...]) -> tuple[Floats, Floats, float]:
        """For one plan: the bound that each rank's GPU gives, the [stage, pass] times behind it, and its optimizer."""
        staging, overlap, dispatcher, recompute = at
        ranks = self._once(("ranks", id(group.legal)), self._ranks, group, self.micro_batches(group))
        _, reduce_s, end_s = (each[overlap, staging] for each in self._weight_costs(group, ranks))
        times_s = self._layers(group, True).times_s[overlap, :, dispatcher * len(self.space.recomputes) + recompute]
        chains_s = (ranks.chains[overlap, staging] @ times_s + reduce_s[:, 0] + end_s).reshape(2, -1).max(0)
        passes_s = self._layout(group, group.stagings[staging])[0] @ times_s.reshape(-1, len(PASSES))
        return chains_s, passes_s, end_s.item()

    def block_rates(self, group: Group, at: tuple[int, ...]) -> BlockRates:
        staging, overlap, dispatcher, recompute = at
        layers, option = self._layers(group, True), dispatcher * len(self.space.recomputes) + recompute
        times_s = layers.times_s[overlap].reshape(len(layers.kept_bytes), len(PASSES), -1, layers.kept_bytes.shape[1])
        state_bytes = self._weights(group, group.stagings[staging].schedule).rates[:, 0]
        return BlockRates(self._block_at, times_s[..., option], layers.kept_bytes[:, option], state_bytes)

    def at_peak_rate_s(self) -> float:
        """Of any plan: the model's FLOPs at the data sheet's rate. 0 where tokens are dropped, and with them FLOPs."""
        job, plan = self.sample, self.sample.plan
        tflops = max(job.topology.bf16_tflops, 0 if plan.precision == "bf16" else job.topology.fp8_tflops)
        flops = trained_flops_per_token(job) * plan.global_batch * plan.seq_len
        return self.least_ratio * flops / (job.gpus * tflops * 1e12) if job.routing.capacity_factor is None else 0.0

    def of(self, group: Group, routed: bool = True) -> tuple[Floats, Floats]:
        """Seconds and GiB, shaped as `group.legal`. Unless `routed`, experts are free and no routing is sampled."""
        count = self.micro_batches(group)
        self.effort.count_group(group.pp)
        ranks = self._once(("ranks", id(group.legal)), self._ranks, group, count)
        state, reduce_s, end_s = self._weight_costs(group, ranks)
        layers, lead = self._layers(group, routed), end_s.shape[:2]
        chains_s = ranks.chains.reshape(lead[0], -1, ranks.chains.shape[-1]) @ layers.times_s
        chains_s = (chains_s.reshape(*lead, 2 * group.pp, -1) + reduce_s).max(2).reshape(*lead, 3, -1).max(2)
        seconds = np.maximum(chains_s * self.least_ratio, self.least_traffic_s(group)) + end_s * self.least_ratio
        has_loss, has_layer = ranks.blocks[..., -1:], ranks.blocks[..., 1:-1].any(-1, keepdims=True)
        in_layer = has_layer * layers.scratch_bytes[1:-1].min(0) - has_loss * layers.kept_bytes[-1]
        scratch = np.maximum(has_loss * layers.scratch_bytes[-1], in_layer)
        gib = (ranks.held @ layers.kept_bytes + scratch + state).max(2) / GIB
        return tuple(each.swapaxes(0, 1).reshape(group.legal.shape) * ROUNDING for each in (seconds, gib))  # type: ignore[return-value]
