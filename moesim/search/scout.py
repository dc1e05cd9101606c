"""Finds good plans early, by following estimates where branch and bound follows bounds. It rules nothing out."""

from collections import defaultdict
from collections.abc import Iterator
from math import inf, log, log2
from typing import TYPE_CHECKING

import numpy as np

from moesim.search.resource_totals import Floats
from moesim.search.space import Group, Shape

if TYPE_CHECKING:
    from moesim.search.explore import Explorer, Index

PRICING_SHARE = 0.45  # of the effort
OVERTIME = 1.3  # of its share, while the list is not full
MOST_SHAPES = 80
USUAL_TOKENS = 4096  # on a rank, in one micro-batch
UNSEEN_MEMORY = 1.08  # reserved memory over its bound, before any is known
OVERFLOW_POWER = 3
POOL = 20_000
MOST_LOOKS = 400
NOISE = 0.5  # of one observation, where each trait that two plans share counts 1
MEMORY_MARGIN = 1.02
NEAR_MISS = 1.1  # of the memory limit; another layout may save as much
NEAR_TIGHT = 1.05  # the same, for a plan whose allocator has given up its cache already
TIME_MARGIN = 1.01
# Steps in (tp, cp, ep, etp, micro_batch). The last two keep the tokens on a rank.
_STEPS = [*np.eye(5, dtype=int).tolist(), [1, 0, 0, 0, 1], [0, 1, 0, 0, 1]]
MOVES = [tuple(sign * each for each in step) for step in _STEPS for sign in (1, -1)]


class Slack:
    """How far a figure lies above its bound, for every plan of a pool: ridge regression on the traits they share."""

    def __init__(self, traits: np.ndarray) -> None:
        """`traits` are [trait, plan], and equal where two plans are alike."""
        self._traits, self.factors = traits, np.ones(traits.shape[1])
        self._seen: list[int] = []
        self._logs: list[float] = []
        self._shared = np.empty((MOST_LOOKS, traits.shape[1]), np.float32)

    def observe(self, plan: int, factor: float) -> None:
        self._shared[len(self._seen)] = (self._traits == self._traits[:, plan, None]).sum(0, dtype=np.uint8)
        self._seen.append(plan)
        self._logs.append(log(factor))
        shared = self._shared[: len(self._seen)]
        weights = np.linalg.solve(shared[:, self._seen] + NOISE * np.eye(len(shared)), self._logs)
        self.factors = np.exp(np.maximum(weights.astype(np.float32) @ shared, 0))


class Scout:
    def __init__(self, explorer: "Explorer") -> None:
        self.explorer, self.bounds, self.effort = explorer, explorer.bounds, explorer.bounds.effort
        self._groups: dict[Shape, list[Group]] = defaultdict(list)
        for group in explorer.space.groups:
            self._groups[group.shape].append(group)
        self.priced: dict[Group, tuple[Floats, Floats]] = {}
        self.near_misses: list[tuple[Group, Index]] = []
        """Plans that would be expected to win if they needed a little less memory, the most promising first."""
        self.tight: list[tuple[Group, Index]] = []
        """The same, if they could use the headroom."""

    def _promise_s(self, shape: Shape) -> float:
        """The least bound of the shape's plans, which is raised for those that would hardly fit."""
        explorer, least_s = self.explorer, inf
        for group in filter(explorer.state_may_fit, self._groups[shape]):
            seconds, gib = self.priced[group] = self.bounds.of(group)
            overflow = np.maximum(gib * UNSEEN_MEMORY / explorer.cap_gib, 1)
            least_s = min(least_s, float((seconds * overflow**OVERFLOW_POWER)[group.legal].min()))
        return least_s

    def _first_shapes(self) -> Iterator[Shape]:
        """The usual ones: experts within an NVLink domain, and over several."""
        scenario = self.explorer.space.scenario

        def oddness(shape: Shape, ep: int) -> float:
            tokens = shape.micro_batch * scenario.plan.seq_len / (shape.tp * shape.cp)
            return (
                abs(log2(shape.ep / ep))
                + abs(log2(tokens / USUAL_TOKENS))
                + log2(shape.tp * shape.cp * shape.etp**2) / 2
            )

        for ep in (scenario.topology.gpus_per_domain, 32):
            for shape in sorted(self._groups, key=lambda shape: oddness(shape, ep)):
                if any(map(self.explorer.state_may_fit, self._groups[shape])):
                    yield shape
                    break

    def _price_shapes(self) -> Iterator[None]:
        """Best first among the neighbours of those priced. A move is expected to do what it did last time."""
        axes = [sorted(set(values)) for values in zip(*self._groups, strict=True)]
        place_of = {shape: np.array(list(map(list.index, axes, shape))) for shape in self._groups}
        shape_at = {tuple(place): shape for shape, place in place_of.items()}
        promise_s: dict[Shape, float] = {}
        ratios = dict.fromkeys(MOVES, 1.0)
        frontier: list[tuple[float, tuple[int, ...], Shape]] = []

        def price(shape: Shape) -> None:
            promise_s[shape] = seconds = self._promise_s(shape)
            neighbours = ((move, shape_at.get(tuple(place_of[shape] + move))) for move in MOVES)
            added = [(seconds, move, other) for move, other in neighbours if other and seconds < inf]
            frontier[:] = [each for each in frontier + added if each[2] not in promise_s]

        for shape in dict.fromkeys(self._first_shapes()):
            price(shape)
        while frontier and len(promise_s) < MOST_SHAPES and not self.effort.is_past(PRICING_SHARE):
            from_s, move, shape = min(frontier, key=lambda each: each[0] * ratios[each[1]] ** 0.5)
            price(shape)
            ratios[move] = min(promise_s[shape] / from_s, 2)
            yield

    def _pool(self) -> tuple[list[Group], np.ndarray, Floats, Floats]:
        """The groups; the [group, staging, overlap, dispatcher, recompute] of the plans of least bound; the bounds."""
        groups, places, bounds = list(self.priced), [], []
        for number, (group, (seconds, gib)) in enumerate(self.priced.items()):
            kept = group.legal & (gib <= NEAR_MISS * self.explorer.cap_gib)
            places.append(np.insert(np.argwhere(kept), 0, number, axis=1))
            bounds.append([seconds[kept], gib[kept]])
        seconds, gib = np.concatenate(bounds, axis=1)
        overflow = np.maximum(gib * UNSEEN_MEMORY / self.explorer.cap_gib, 1)
        best = np.argsort(seconds * overflow**OVERFLOW_POWER, kind="stable")[:POOL]
        return groups, np.concatenate(places)[best].T, seconds[best], gib[best]

    def run(self, top: int, budget: int, share: float) -> Iterator[None]:
        """Until no plan is expected to be listed, or `share` of the effort is spent. It yields as it goes."""
        yield from self._price_shapes()
        if not self.priced:
            return
        explorer, (groups, places, bound_s, bound_gib) = self.explorer, self._pool()
        traits = _traits(groups, places)
        memory, squeezed, chunks, stalls = (Slack(traits) for _ in range(4))
        is_open, looked_s = bound_gib <= explorer.cap_gib, np.zeros(len(bound_s))

        def place(plan: int) -> tuple[Group, "Index"]:
            return groups[places[0, plan]], tuple(places[1:, plan].tolist())

        for _ in range(MOST_LOOKS):
            expected_s = np.where(looked_s > 0, looked_s, bound_s * chunks.factors) * stalls.factors
            fullness = bound_gib * memory.factors / explorer.cap_gib
            left = np.flatnonzero(is_open & ((looked_s > 0) | (fullness <= MEMORY_MARGIN)))
            is_spent = self.effort.is_past(share if len(explorer.ranked) >= top else OVERTIME * share)
            if (is_spent and explorer.has_enough) or len(explorer.fitting) >= budget or not len(left):
                break
            plan = int(left[expected_s[left].argmin()])
            if expected_s[plan] > TIME_MARGIN * explorer.last_listed_s(top):
                break
            self.effort.count_estimate(len(bound_s))
            group, at = place(plan)
            if looked_s[plan]:
                stalls.observe(plan, explorer.simulate(group, at, top) / looked_s[plan])
                is_open &= ~self._heavier(places, plan)
            elif explorer.reserved_gib(group, at) == inf:
                is_open[plan] = False
            else:
                for slack, gib in zip((memory, squeezed), explorer.needed_gib[group, at], strict=True):
                    slack.observe(plan, gib / bound_gib[plan])
                least_gib = self.priced[group][1][at[:3]]
                is_open[plan] = explorer.fits(group, at) and not explorer.recomputes_needlessly(group, at, least_gib)
                if is_open[plan]:
                    looked_s[plan] = max(explorer.closer_bound_s(group, at, False), bound_s[plan])
                    chunks.observe(plan, looked_s[plan] / bound_s[plan])
            yield

        def promising(fullness: Floats, is_near: np.ndarray) -> list[tuple[Group, "Index"]]:
            near = np.flatnonzero(is_near & (expected_s < explorer.last_listed_s(1)))
            order = np.argsort((expected_s * np.maximum(fullness, 1))[near], kind="stable")
            return list(map(place, near[order][:MOST_LOOKS].tolist()))

        self.near_misses = promising(fullness, (fullness > 1) & (fullness <= NEAR_MISS))
        tightness = bound_gib * squeezed.factors / explorer.limit_gib
        self.tight = promising(tightness, (fullness > 1) & (tightness <= NEAR_TIGHT))

    def _heavier(self, places: np.ndarray, plan: int) -> np.ndarray:
        """The plan, and those that only recompute more."""
        own, lighter = places[4, plan], self.explorer.space.lighter
        more = np.array([own == number or own in fewer for number, fewer in enumerate(lighter)])
        return (places[:4] == places[:4, plan, None]).all(0) & more[places[4]]


def _traits(groups: list[Group], places: np.ndarray) -> np.ndarray:
    group, staging, overlap, dispatcher, recompute = places
    numbers: dict[object, int] = {}

    def numbered(*values: object) -> list[int]:
        return [numbers.setdefault(value, len(numbers)) for value in values]

    of_stagings = [
        numbered(*each.shape, each.pp, str(each.sharding), each, *own, (each.pp, own), (each, own))
        for each in groups
        for own in each.stagings
    ]
    first = np.cumsum([0, *(len(each.stagings) for each in groups)])
    options = overlap * (dispatcher.max(initial=0) + 1) + dispatcher
    return np.vstack([np.array(of_stagings)[first[group] + staging].T, overlap, dispatcher, options, recompute]).astype(
        np.int32, order="C"
    )
