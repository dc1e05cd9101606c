"""Lower bounds on the step time and peak memory of every plan in a group, at the cost of a few matrix products."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from math import lcm
from typing import Any, NamedTuple, TypeVar

import numpy as np

from moesim.base.units import GIB
from moesim.cost.dispatch import DISPATCHERS
from moesim.hardware.fabric import wire
from moesim.model.layout import COUNT_ENDS
from moesim.search.layer_bounds import (
    PASSES,
    Experts,
    Floats,
    LayerBounds,
    Layers,
    Transfers,
    dense_of,
    experts_of,
    transfers_of,
)
from moesim.search.schedule_bounds import Paths, outline, paths, short_run
from moesim.search.space import Group, Space, Staging
from moesim.search.weight_bounds import Weights, weights_of
from moesim.train.job import Job
from moesim.train.plan.sites import pipelines
from moesim.train.work import PHASES

POOLS_KEPT = 96
ROUNDING = 1 - 1e-6  # routing is drawn in single precision
T = TypeVar("T")


class RecentPools(OrderedDict):
    """A `shared` dict that forgets its oldest entries, as a pool of draws takes megabytes."""

    def __setitem__(self, key: object, value: object) -> None:
        super().__setitem__(key, value)
        if len(self) > POOLS_KEPT:
            self.popitem(last=False)


class Ranks(NamedTuple):
    """What a group's schedules and weights force, as [overlap, staging] and then as said."""

    chains: Floats
    """[2 x rank, block x pass]."""
    held: Floats
    """[rank, block] whose activations it holds at once."""
    blocks: Floats
    """[rank, block] whose weights it holds."""


class Bounds:
    def __init__(self, space: Space) -> None:
        self.space, self.shared = space, RecentPools()
        scenario = space.scenario
        self._healthy = replace(scenario, topology=scenario.topology.model_copy(update={"slow": ()}))
        self._known: dict[object, Any] = {}

    def _once(self, key: object, compute: Callable[..., T], *arguments: Any) -> T:
        if key not in self._known:
            self._known[key] = compute(*arguments)
        return self._known[key]

    def _probe(self, group: Group, **changes: Any) -> Job:
        """A job of the group on a healthy cluster. `changes` need not make a plan that can run."""
        plan = self._once(("plan", group), self.space.first_plan, group)
        return Job(self._healthy, plan.model_copy(update=changes), self.shared)

    @cached_property
    def sample(self) -> Job:
        return self._probe(self.space.groups[0])

    @cached_property
    def _layer_bounds(self) -> LayerBounds:
        return LayerBounds(self.space, self.sample)

    @cached_property
    def _block_at(self) -> Floats:
        """[position, block], one-hot."""
        blocks = self.sample.blocks
        return np.array([[block is kind for kind in dict.fromkeys(blocks)] for block in blocks], float)

    def _micro_batches(self, group: Group) -> int:
        shape, plan = group.shape, self.space.scenario.plan
        return plan.global_batch * shape.tp * shape.cp * group.pp // (shape.micro_batch * self.space.gpus)

    def _weights(self, group: Group, mirrored: bool = False) -> Weights:
        shape = group.shape
        key = ("weights", shape.tp, shape.ep, shape.etp, group.pp, mirrored, *group.sharding.values())
        if key not in self._known:
            schedule = "dualpipe" if mirrored else "1f1b"
            job = self._probe(group, schedule=schedule, vp=1, layout=COUNT_ENDS)
            # Without a pipeline, no rank's weights can avoid a slow link.
            self._known[key] = weights_of(Job(self.space.scenario, job.plan, self.shared) if group.pp == 1 else job)
        return self._known[key]

    def least_state_gib(self, group: Group) -> float:
        """Of the weights, gradients and optimizer state on the average rank."""
        return self._weights(group).whole_bytes / group.pp / GIB * ROUNDING

    def least_traffic_s(self, group: Group) -> float:
        """Of gathering weights and scattering gradients in every micro-batch."""
        return self._micro_batches(group) * self._weights(group).traffic_s * ROUNDING

    def _layers(self, group: Group, routed: bool) -> Layers:
        space, (tp, cp, ep, etp, size) = self.space, group.shape
        scatters, lockstep = self._weights(group).scatters, lcm(tp * cp, etp * ep)
        wiring = self._once(("wiring", lockstep), wire, self._healthy.topology, space.gpus, lockstep)
        site = pipelines(wiring, tp, cp, etp, ep, 1)[0].sites[0]
        attention = (tp, cp, size, site.tp, site.cp, scatters)
        tokens = (size / (tp * cp), ep, etp, lockstep) if routed else ep > 1
        if (key := ("layers", attention, tokens)) in self._known:
            return self._known[key]

        def dense(name: str) -> Any:
            return dense_of(self._probe(group, dispatcher=name, a2a_overlap=False).balanced(), site, space.recomputes)

        def experts(name: str) -> Experts:
            if not routed:
                return Experts(np.zeros((2, len(space.recomputes), len(PHASES), 3)), 0, 0)
            return experts_of(self._probe(group, dispatcher=name, a2a_overlap=False), site, space.recomputes)

        def transfers(name: str, a2a: bool) -> Transfers:
            if not routed:
                return Transfers(np.zeros((2, 4)), 0)
            return transfers_of(self._probe(group, dispatcher=name, a2a_overlap=a2a), site)

        names = space.dispatchers if ep > 1 else space.dispatchers[:1] * len(space.dispatchers)
        permutes = {name: DISPATCHERS[name].sender_permutes or ep == 1 for name in names}
        self._known[key] = self._layer_bounds.combine(
            [self._once(("dense", attention, permutes[name]), dense, name) for name in names],
            [self._once(("experts", tokens, scatters, name), experts, name) for name in names],
            [
                [self._once(("transfers", tokens, name, a2a), transfers, name, a2a) for name in names]
                for a2a, _ in space.overlaps
            ],
        )
        return self._known[key]

    def _stage_blocks(self, group: Group, staging: Staging) -> list[Floats]:
        positions = self._probe(group, **staging._asdict()).stage_positions
        return [np.array([self._block_at[stage[:most]].sum(0) for stage in positions]) for most in (None, 1)]

    def _layout(self, group: Group, staging: Staging) -> list[Floats]:
        return self._once(("layout", group.pp, staging, group.shape.ep > 1), self._stage_blocks, group, staging)

    def _paths(self, group: Group, staging: Staging, count: int, overlap: bool) -> Paths:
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
        rates = [
            self._weights(group, each.schedule == "dualpipe" and not group.pp % 2).rates for each in group.stagings
        ]
        state, reduce_s, *closing_s = np.moveaxis(ranks.blocks @ np.array(rates), -1, 0)
        reduce_s = np.concatenate([reduce_s, np.repeat(reduce_s[..., :1], group.pp, -1)], -1)
        end_s = np.max(closing_s, -1).sum(0) + self.sample.constants.step_overhead_ms * 1e-3
        return state[..., None], reduce_s[..., None], end_s[..., None]

    def chains(self, group: Group, at: tuple[int, ...]) -> tuple[Floats, Floats, float]:
        """For one plan: the bound that each rank's GPU gives, the [stage, pass] times behind it, and its optimizer."""
        staging, overlap, dispatcher, recompute = at
        ranks = self._once(("ranks", id(group.legal)), self._ranks, group, self._micro_batches(group))
        _, reduce_s, end_s = (each[overlap, staging] for each in self._weight_costs(group, ranks))
        times_s = self._layers(group, True).times_s[overlap, :, dispatcher * len(self.space.recomputes) + recompute]
        chains_s = (ranks.chains[overlap, staging] @ times_s + reduce_s[:, 0] + end_s).reshape(2, -1).max(0)
        passes_s = self._layout(group, group.stagings[staging])[0] @ times_s.reshape(-1, len(PASSES))
        return chains_s, passes_s, end_s.item()

    def of(self, group: Group, routed: bool = True) -> tuple[Floats, Floats]:
        """Seconds and GiB, shaped as `group.legal`. Unless `routed`, experts are free and no routing is drawn."""
        count = self._micro_batches(group)
        ranks = self._once(("ranks", id(group.legal)), self._ranks, group, count)
        state, reduce_s, end_s = self._weight_costs(group, ranks)
        layers, lead = self._layers(group, routed), end_s.shape[:2]
        chains_s = ranks.chains.reshape(lead[0], -1, ranks.chains.shape[-1]) @ layers.times_s
        chains_s = (chains_s.reshape(*lead, 2 * group.pp, -1) + reduce_s).max(2).reshape(*lead, 3, -1).max(2)
        seconds = np.maximum(chains_s, self.least_traffic_s(group)) + end_s
        has_loss, has_layer = ranks.blocks[..., -1:], ranks.blocks[..., 1:-1].any(-1, keepdims=True)
        in_layer = has_layer * layers.scratch_bytes[1:-1].min(0) - has_loss * layers.kept_bytes[-1]
        scratch = np.maximum(has_loss * layers.scratch_bytes[-1], in_layer)
        gib = (ranks.held @ layers.kept_bytes + scratch + state).max(2) / GIB
        return tuple(each.swapaxes(0, 1).reshape(group.legal.shape) * ROUNDING for each in (seconds, gib))  # type: ignore[return-value]
