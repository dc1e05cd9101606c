"""The designs that deserve a simulation: the best of each layout by estimate, tuned one choice at a time."""

from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from math import inf
from typing import NamedTuple

from moesim.search.serving.limits import Limits
from moesim.search.serving.sizing import Correction, Guess, Sizer, largest
from moesim.search.serving.space import Design, Fields, Space
from moesim.search.serving.steady import Steady


def best_of_layouts(guesses: Iterable[Guess], each: int = 1) -> list[Guess]:
    """In order, with at most `each` of one layout."""
    counts: dict[Hashable, int] = {}
    kept = []
    for guess in sorted(guesses, key=lambda guess: guess.rank):
        counts[guess.design.layout] = counts.get(guess.design.layout, 0) + 1
        if counts[guess.design.layout] <= each:
            kept.append(guess)
    return kept


class Prefilling(NamedTuple):
    layout: Fields
    pool: Steady

    def rate_per_gpu(self) -> float:
        return self.pool.prefills_per_s / self.pool.gpus

    def single_s(self) -> float:
        return self.pool.prefill_s(0)


class Shortlist:
    def __init__(self, space: Space, breadth: int) -> None:
        """`breadth` is how many of each kind go on to the next stage."""
        self.space, self.breadth, serve = space, breadth, space.serve
        self._shared = [] if serve.prefill_gpus else list(space.starts(serve.phase))
        self._decoding = list(space.starts("decode")) if serve.phase == "both" and serve.prefill_gpus != 0 else []
        self._prefill_pools: dict[Hashable, dict[int, list[Prefilling]]] = {}

    def _guesses(self, designs: Iterable[Design], limits: Limits) -> Iterator[Guess]:
        return filter(None, (Sizer(self.space, design, limits, Correction()).best() for design in designs))

    def guesses(self, limits: Limits, tuned: int) -> list[Guess]:
        """Best first. The first `tuned` layouts, of one pool and of two, come with their variants."""
        found: list[Guess] = []
        for designs in (self._shared, dict.fromkeys(self._pairs(limits))):
            leaders = best_of_layouts(self._guesses(designs, limits), self.breadth)
            for guess in leaders[:tuned]:
                found += self._tuned(guess, limits)
            found += leaders
        return sorted({guess.design: guess for guess in found}.values(), key=lambda guess: guess.rank)

    def _tuned(self, guess: Guess, limits: Limits) -> list[Guess]:
        """It climbs until no neighbour is better, and returns those too."""
        while True:
            around = sorted(self._guesses(self.space.neighbours(guess.design), limits), key=lambda each: each.rank)
            if not around or around[0].rank >= guess.rank:
                return [guess, *around]
            guess = around[0]

    def _pairs(self, limits: Limits) -> Iterator[Design]:
        """The best pools that decode, of each size, with the best that prefill."""
        by_size: dict[int, list[Design]] = {}
        for design in self._decoding:
            if design.last.gpus + self._least_prefill_gpus <= self.space.gpus:
                by_size.setdefault(design.last.gpus, []).append(design)
        for designs in by_size.values():
            for design in sorted(designs, key=lambda each: self._decode_rank(each, limits))[: self.breadth + 1]:
                for layout in self._prefill_layouts_for(design):
                    if paired := self.space.with_prefill(design, layout):
                        yield paired

    @cached_property
    def _least_prefill_gpus(self) -> int:
        return min(self.space.sizes("prefill_"), default=self.space.gpus)

    def _decode_rank(self, design: Design, limits: Limits) -> tuple[float, float]:
        last, tpot_s, demand = design.last, (limits.tpot_ms or inf) / 1e3, self.space.demand
        most = last.places
        if demand.kind in ("users", "batch"):  # about its share of them
            users = demand.workload.concurrency or demand.number
            most = max(min(most, 3 * users * last.gpus // (2 * self.space.gpus)), 1)
        state = last.state(largest(most, lambda batch: last.state(batch).tpot_s <= tpot_s))
        return max(state.tpot_s / tpot_s, 1), -state.requests_per_s

    def _prefill_layouts_for(self, design: Design) -> list[Fields]:
        """The smallest, the sizes that take the most prompts for each GPU, and the fastest with a single prompt.

        The pools share a dispatcher and the overlap, so the choice depends on those.
        """
        space, pool = self.space, design.last.pool
        known = self._prefill_pools.setdefault((pool.dispatcher, pool.two_batch_overlap), {})
        sizes: list[list[Prefilling]] = []
        for size in space.sizes("prefill_"):
            if size + design.last.gpus > space.gpus or (sizes and size > self._widest_prefill(sizes[0][0].pool.gpus)):
                break
            if size not in known:
                paired = [(layout, space.with_prefill(design, layout)) for layout in space.layouts(size, "prefill_")]
                known[size] = [Prefilling(layout, each.prefill) for layout, each in paired if each and each.prefill]
            if known[size]:
                sizes.append(known[size])
        if not sizes:
            return []
        best = [max(pools, key=Prefilling.rate_per_gpu) for pools in sizes]
        fastest = [min(pools, key=Prefilling.single_s) for pools in sizes]
        chosen = [
            *(best[0], *sorted(best, key=Prefilling.rate_per_gpu, reverse=True)[: self.breadth + 1]),
            *(fastest[0], *sorted(fastest, key=Prefilling.single_s)[: self.breadth]),
        ]
        return [each.layout for each in chosen]

    def _widest_prefill(self, smallest: int) -> int:
        """Prefill gains nothing from the memory that wider EP frees."""
        return max(4 * smallest, self.space.scenario.topology.gpus_per_node) * self.breadth
