"""Proposes placements in several ways, and lets the simulator choose among them layer by layer."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from moesim.base.errors import InputError
from moesim.model.architecture import Model
from moesim.placement.evidence import Evidence
from moesim.placement.locality import anneal
from moesim.placement.moves import Origin, relieve, spend
from moesim.placement.options import Options
from moesim.routing.balancer import Loads, Slots, balance, eplb_style, imbalance, keeps_groups, most_loaded

EXPOSED_SHARES = (1, 0.25)
"""Of the all-to-all. A schedule may hide much of it, so a placement is composed for each, and whole steps decide."""
NIC_WEIGHT = 0.2
"""Between placements that nearly tie, this favours the one that leaves the NICs freer for other traffic."""
STEPS_KEPT = {*np.geomspace(1, 256, 11).round().astype(int).tolist()}
TOLLS = (0.5, 1.5, 4)
"""The price of a move, as multiples of TOLL over the share of slots that may move."""
TOLL = 0.03


class LayerTimes(NamedTuple):
    """For each MoE layer."""

    experts_s: Loads
    all_to_all_s: Loads
    """Zero where it does not matter which experts are near one another."""
    nic_s: Loads
    """That the average NIC spends sending."""


@dataclass(eq=False)
class Problem:
    evidence: Evidence
    slots: int
    domain_of: Slots
    groups: int
    """Of experts, which a token's experts stay within."""
    origin: Origin
    max_moves: int | None

    @property
    def ranks(self) -> int:
        return len(self.domain_of)

    @cached_property
    def groupings(self) -> list[tuple[int, int]]:
        """(groups, nodes): global balance, and whole groups on each domain if they come out even."""
        sizes = np.bincount(self.domain_of)
        by_domain = keeps_groups(self.groups, len(sizes)) and (sizes == sizes[0]).all()
        return [(1, 1), (self.groups, len(sizes))] if by_domain else [(1, 1)]

    def baselines(self) -> dict[str, Slots]:
        names = ["EPLB-style"] if len(self.groupings) == 1 else ["EPLB-style global", "EPLB-style by node"]
        return {
            name: eplb_style(self.evidence.loads, self.slots, self.ranks, *grouping)
            for name, grouping in zip(names, self.groupings, strict=True)
        }

    def allows(self, slots: Slots) -> bool:
        return self.max_moves is None or self.origin.moves(slots).sum() <= self.max_moves

    def most_even(self, whole_groups: bool) -> Slots:
        loads = self.evidence.loads
        if self.max_moves is None:
            return self._balanced(self.groupings[-1 if whole_groups else 0])
        start = self.origin.widened(self.slots)
        zones = self.domain_of if whole_groups else np.zeros_like(self.domain_of)
        found = [start, *relieve(start, loads, self.origin, zones)]
        return self._compose(found, np.array([imbalance(loads, slots, self.ranks) for slots in found]))

    def fastest(
        self,
        layer_times: Callable[[Slots], LayerTimes],
        effort: float,
        advance: Callable[[], None],
        further: Iterable[Slots] = (),
    ) -> list[Slots]:
        """`layer_times` allows for other tokens than those fitted. `further` candidates compete with its own."""
        found: list[Slots] = []
        times: list[LayerTimes] = []

        def consider(slots: Slots) -> None:
            found.append(slots)
            times.append(layer_times(slots))

        for slots in self._by_load():
            consider(slots)
        for slots in further:
            consider(self.origin.align(slots, self.domain_of))
        advance()
        if self.evidence.tokens:
            start = np.argmin([each.experts_s.sum() + each.all_to_all_s.sum() for each in times])
            share = times[start].all_to_all_s / (times[start].experts_s + times[start].all_to_all_s)
            for slots in self._by_locality(found[start] if self.max_moves is None else found[0], share, effort):
                consider(slots)
                advance()
        experts_s, all_to_all_s, nic_s = np.swapaxes(times, 0, 1)
        composed = [
            self._compose(found, experts_s + NIC_WEIGHT * nic_s + each * all_to_all_s) for each in EXPOSED_SHARES
        ]
        # A whole step on the fitted tokens does not show the risk of a baseline, so it competes only on plain loads.
        baselines = [] if self.evidence.tokens else self.baselines().values()
        return [*composed, *filter(self.allows, (self.origin.align(slots, self.domain_of) for slots in baselines))]

    def risk(self, slots: Slots) -> Loads | float:
        """How much more loaded the most loaded rank is likely to be on other tokens than on those fitted."""
        loads, tokens = self.evidence
        return (
            most_loaded(tokens.outlooks, slots, self.ranks).mean(1) / most_loaded(loads, slots, self.ranks)
            if tokens
            else 1
        )

    def _balanced(self, grouping: tuple[int, int]) -> Slots:
        return self.origin.align(balance(self.evidence.loads, self.slots, self.ranks, *grouping), self.domain_of)

    def _by_load(self) -> Iterator[Slots]:
        """The first needs no move, unless there are now fewer slots."""
        start, everywhere = self.origin.widened(self.slots), np.zeros_like(self.domain_of)
        if self.slots >= self.origin.slots.shape[1]:
            yield start
        balanced = [self._balanced(grouping) for grouping in self.groupings]
        yield from balanced
        if self.max_moves is not None:
            for zones in (everywhere, self.domain_of)[: 1 + bool(self.domain_of.any())]:
                yield from self._stages(start, self.origin, zones)
        elif len(balanced) > 1:  # from whole groups towards even load, giving up a little locality at each step
            grouped = Origin(balanced[1], self.origin.experts, self.ranks)
            yield from self._stages(balanced[1], grouped, everywhere)

    def _stages(self, start: Slots, origin: Origin, zones: Slots) -> list[Slots]:
        path = list(relieve(start, self.evidence.loads, origin, zones))
        return [slots for step, slots in enumerate(path, 1) if step in STEPS_KEPT or step == len(path)]

    def _by_locality(self, start: Slots, share: Loads, effort: float) -> Iterator[Slots]:
        tokens = self.evidence.tokens
        assert tokens
        if self.max_moves is None:
            yield self.origin.align(anneal(start, tokens, self.domain_of, share, effort), self.domain_of)
        elif self.max_moves:
            for toll in TOLLS:
                price = toll * TOLL * start.size / self.max_moves
                yield anneal(start, tokens, self.domain_of, share, effort / len(TOLLS), (self.origin, price))

    def _compose(self, found: list[Slots], costs: Loads) -> Slots:
        if self.max_moves is None:
            chosen = costs.argmin(0)
        else:
            chosen = spend(costs, np.array([self.origin.moves(slots) for slots in found]), self.max_moves)
        return np.stack([found[candidate][layer] for layer, candidate in enumerate(chosen)])


def problem_of(
    evidence: Evidence, slots: int, domain_of: Slots, model: Model, origin: Origin, options: Options
) -> Problem:
    groups = model.groups if model.top_groups < model.groups else 1
    max_moves = None if options.max_moved is None else int(options.max_moved * slots * len(origin.slots))
    problem = Problem(evidence, slots, domain_of, groups, origin, max_moves)
    if options.objective == "balance-by-node" and len(problem.groupings) == 1:
        raise InputError(
            f"objective: balance-by-node needs a group-limited router whose groups ({groups}) are shared "
            f"evenly by two or more equal NVLink domains ({domain_of[-1] + 1}). Use balance or time."
        )
    return problem
