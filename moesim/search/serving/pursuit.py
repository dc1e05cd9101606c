"""Simulates the most promising guess for one pair of limits, corrects the estimates by its result, and goes on."""

from collections.abc import Hashable, Iterator, Sequence
from math import inf
from statistics import geometric_mean

from moesim.results.serving.result import ServingResult
from moesim.search.serving.limits import Limits
from moesim.search.serving.sizing import Correction, Guess, Sizer
from moesim.search.serving.space import Design
from moesim.search.serving.trials import Trials

LEAST_GAIN = 0.02  # for which a layout is simulated again
NEAR_MISS = 1.15  # times a limit
CAUTION_STEP, MOST_CAUTION = 1.07, 4
WIDEST_CORRECTION = 2.0
"""A queue that is nearly overloaded waits far longer, which says little about any other size or design."""


def _family(design: Design) -> Hashable:
    """The estimate errs alike within one."""
    return design.prefill is not None, design.last.pool.dp > 1


def _bounded(ratio: float) -> float:
    return min(max(ratio, 1 / WIDEST_CORRECTION), WIDEST_CORRECTION)


class Pursuit:
    def __init__(self, trials: Trials, limits: Limits, designs: Sequence[Design]) -> None:
        self.trials, self.space, self.limits, self.designs = trials, trials.space, limits, designs
        self.corrections: dict[Design, Correction] = {}
        self._failed: set[Design] = set()
        self._tried: set[Hashable] = set()
        self._costs: dict[Design, float] = {}
        """Of the cheapest size that met the limits, in GPU-seconds a request and with its doubt."""
        self._guesses: dict[tuple[Design, Correction], Guess | None] = {}

    @property
    def has_plan(self) -> bool:
        return bool(self._costs)

    def _correction(self, design: Design) -> Correction:
        if design in self.corrections:
            return self.corrections[design]
        alike = [each for other, each in self.corrections.items() if _family(other) == _family(design)]
        return Correction(*(_bounded(geometric_mean(ratios)) for ratios in zip(*alike, strict=True)))

    def _guess(self, design: Design, daring: float) -> Guess | None:
        """A size that was not simulated yet."""
        by = self._correction(design)
        if design not in self._failed:
            by = by._replace(ttft=by.ttft / daring**2, tpot=by.tpot / daring**0.5, caution=by.caution / daring)
        while by.caution < MOST_CAUTION:
            if (design, by) not in self._guesses:
                self._guesses[design, by] = Sizer(self.space, design, self.limits, by).best()
            guess = self._guesses[design, by]
            if not guess or (design, guess.size) not in self._tried:
                return guess
            if design in self._costs:
                return None
            by = by._replace(caution=by.caution * CAUTION_STEP)
        return None

    def promising(self, wanted: int = 1, margin: float = -LEAST_GAIN, daring: float = 1) -> Iterator[Guess]:
        """Best first: those that would be among the `wanted` cheapest layouts, if `margin` cheaper than they seem.

        `daring` above 1 tries sizes that seem somewhat too small.
        """
        by_layout: dict[Hashable, float] = {}
        for design, cost in self._costs.items():
            by_layout[design.layout] = min(cost, by_layout.get(design.layout, inf))
        bar = [*sorted(by_layout.values()), *[inf] * wanted][wanted - 1] * (1 + margin)
        for guess in sorted(filter(None, (self._guess(each, daring) for each in self.designs)), key=lambda g: g.rank):
            design = guess.design
            own = self._costs.get(design, inf) * (1 - LEAST_GAIN)
            if guess.excess > 1 and self.has_plan:
                return
            if guess.cost * design.doubt < min(bar, own, by_layout.get(design.layout, inf) * (1 + margin)):
                yield guess

    def nearest_miss(self) -> Guess | None:
        """Of those that would be the cheapest but seem just to miss a limit, the likeliest to keep it."""
        bar = min(self._costs.values(), default=inf) * (1 - LEAST_GAIN)
        guesses = filter(None, (self._guess(each, 1) for each in self.designs))
        near = [each for each in guesses if each.cost * each.design.doubt < bar and each.excess < NEAR_MISS]
        return min(near, key=lambda guess: guess.excess, default=None)

    def safest(self) -> Guess | None:
        """For when the estimate has been too hopeful too often."""
        cautious = [(each, self._correction(each)._replace(caution=MOST_CAUTION / 2)) for each in self.designs]
        guesses = [Sizer(self.space, design, self.limits, by).best() for design, by in cautious]
        return min(filter(None, guesses), key=lambda guess: guess.rank, default=None)

    def run(self, guess: Guess) -> ServingResult | None:
        design, result = guess.design, self.trials.run(guess)
        self._tried.add((design, guess.size))
        if result is None:
            self.designs = [each for each in self.designs if each is not design]
            return None
        self.corrections[design] = self._learnt(guess, result)
        if self.limits.are_met(result):
            cost = result.gpus / (result.offered_per_s or result.requests_per_s) * design.doubt
            if cost < min(self._costs.values(), default=inf):
                self._add_neighbours(design)
            self._costs[design] = min(cost, self._costs.get(design, inf))
        else:
            self._failed.add(design)
            if not result.overloaded and self.limits.excess(result) < NEAR_MISS:
                self._add_neighbours(design)
        return result

    def _add_neighbours(self, design: Design) -> None:
        """It was tuned by an estimate without corrections."""
        self.designs = list(dict.fromkeys([*self.designs, *self.space.neighbours(design)]))

    def _learnt(self, guess: Guess, result: ServingResult) -> Correction:
        by, (rate_per_s, ttft_s, tpot_s) = guess.correction, guess.state
        if result.overloaded and result.capacity_per_s:
            return by._replace(caution=max(by.caution, 1, guess.capacity_per_s / result.capacity_per_s))
        ttft_ms, tpot_ms = (self.limits.reached_ms(result, name) for name in ("ttft", "tpot"))
        ttft = ttft_ms / 1e3 / ttft_s if ttft_ms and ttft_s else 1
        tpot = tpot_ms / 1e3 / tpot_s if tpot_ms and tpot_s else 1
        if self.space.demand.kind != "rate":
            return Correction(by.ttft * ttft, by.tpot * tpot, by.rate * result.requests_per_s / rate_per_s, by.caution)
        caution = by.caution if self.limits.are_met(result) else max(by.caution, 1)  # daring did not pay
        caution *= CAUTION_STEP if max(ttft, tpot) > WIDEST_CORRECTION else 1
        return Correction(by.ttft * _bounded(ttft), by.tpot * _bounded(tpot), 1, caution)
