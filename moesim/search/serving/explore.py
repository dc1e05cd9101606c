"""Spends the effort of one cluster's search: on the cheapest plan, then on the front, then on the runners-up."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from moesim.scenario.serving import ServingScenario
from moesim.search.serving.demand import Demand
from moesim.search.serving.limits import Limits
from moesim.search.serving.pursuit import LEAST_GAIN, Pursuit
from moesim.search.serving.shortlist import Shortlist, best_of_layouts
from moesim.search.serving.sizing import Correction, Guess
from moesim.search.serving.space import Space
from moesim.search.serving.trials import Trials


class Effort(NamedTuple):
    work: float
    """As `Trials` counts it."""
    breadth: int
    tuned: int
    layouts: int
    variants: int
    """Of each of the layouts that may be simulated."""
    margin: float
    """By which a guess may seem dearer than a plan, and still be simulated."""
    front_points: int
    misses: int
    """Simulations without a plan, after which it gives up if the work is spent too, or if none seems near."""


USUAL = Effort(105_000, breadth=1, tuned=3, layouts=12, variants=3, margin=-LEAST_GAIN, front_points=6, misses=3)
EXHAUSTIVE = Effort(1_000_000, breadth=4, tuned=24, layouts=48, variants=8, margin=0.15, front_points=12, misses=40)
LEADER_SHARE = 0.7  # of the work
DARING = 1.2
HOPELESS = 1.5  # times a limit, by estimate
SLIGHT_SHARE = 0.1  # of the work, which the front's fast half may take for a point even when all is spent
FASTEST_MS = 1e-3  # no deployment is this fast, so the closest to it is the fastest


class Explorer:
    def __init__(self, scenario: ServingScenario, limits: Limits, effort: Effort, any_framework: bool) -> None:
        self.limits, self.effort = limits, effort
        demand, stated = Demand(scenario.workload), scenario.workload.model_fields_set
        if demand.kind == "open" and scenario.serve.phase == "both" and "warmed_up" not in stated:
            scenario = scenario.override({"workload.warmed_up": True})  # it sizes a service, not a benchmark
        self.space = Space(scenario, demand, any_framework)
        self.trials, self._shortlist = Trials(self.space), Shortlist(self.space, effort.breadth)
        self.guesses = self._shortlist.guesses(limits, effort.tuned)
        self._leaders = self._pursuit(limits, self.guesses)
        self.report: Callable[[], object] = lambda: None
        self.is_cut_short = False
        """The work ran out while some guess still seemed cheaper than the first plan."""

    def _pursuit(self, limits: Limits, guesses: list[Guess]) -> Pursuit:
        layouts = {guess.design.layout for guess in best_of_layouts(guesses)[: self.effort.layouts]}
        kept = [each for each in best_of_layouts(guesses, self.effort.variants) if each.design.layout in layouts]
        return Pursuit(self.trials, limits, [guess.design for guess in kept])

    def _run(self, pursuit: Pursuit, guess: Guess) -> None:
        pursuit.run(guess)
        self.report()

    def _affords(self, guess: Guess, share: float = 1) -> bool:
        return self.trials.work + self.trials.expected_work(guess) <= share * self.effort.work

    def find_plan(self) -> bool:
        """Whatever work the first one takes, within reason."""
        leaders, trials = self._leaders, self.trials
        while not leaders.has_plan and (guess := next(leaders.promising(), None)):
            if len(trials.simulated()) >= self.effort.misses and (guess.excess > 1 or not self._affords(guess, 2)):
                if guess.excess <= 1 and (safest := leaders.safest()):
                    self._run(leaders, safest)
                    self.is_cut_short = True
                break
            if guess.excess > HOPELESS and trials.simulated():
                break
            self._run(leaders, guess)
        return leaders.has_plan

    def improve(self, wanted: int, share: float) -> None:
        """Until the `wanted` cheapest layouts are known, or that share of the work is spent."""
        leaders, margin = self._leaders, self.effort.margin
        while guess := next((each for each in leaders.promising(wanted, margin) if self._affords(each, share)), None):
            self._run(leaders, guess)
        if wanted == 1 and self.space.demand.kind in ("users", "batch"):  # which have one size, so only a run can tell
            while (guess := leaders.nearest_miss()) and self._affords(guess, share):
                self._run(leaders, guess)
        if wanted == 1 and self.space.demand.kind == "rate":
            for _ in range(self.effort.misses):
                if (guess := next(leaders.promising(1, -LEAST_GAIN, DARING), None)) and self._affords(guess, share):
                    self._run(leaders, guess)

    def search(self, top: int) -> None:
        if self.find_plan():
            self.improve(1, LEADER_SHARE)
            self._trace_front()
            self.improve(top, 1)
            self.is_cut_short = next(self._leaders.promising(), None) is not None

    def _trace_front(self) -> None:
        """At TPOTs from the least there is to that of the cheapest plan, all within the limit on TTFT."""
        if self.space.serve.phase == "prefill":
            return
        limits, tuned = self.limits, max(self.effort.tuned // 3, 1)

        def guesses_at(tpot_ms: float | None) -> list[Guess]:
            guesses = self._shortlist.guesses(replace(limits, tpot_ms=tpot_ms), tuned)
            return [each for each in guesses if each.state.ttft_s * 1e3 <= (limits.ttft_ms or np.inf)]

        fastest, cheapest = guesses_at(FASTEST_MS), guesses_at(None) if limits.tpot_ms else self.guesses
        if not fastest or not cheapest:
            return
        low_ms, high_ms = (1e3 * (1 + 2 * LEAST_GAIN) * each[0].state.tpot_s for each in (fastest, cheapest))
        for done, tpot_ms in enumerate(np.geomspace(low_ms, high_ms, self.effort.front_points).tolist()):
            pursuit = self._pursuit(replace(limits, tpot_ms=tpot_ms), guesses_at(tpot_ms))
            if self.space.demand.kind == "rate":  # the capacities that were learnt hold at any limit
                pursuit.corrections = {
                    design: Correction(caution=max(by.caution, 1)) for design, by in self._leaders.corrections.items()
                }
            for _ in range(2):  # once more if its first token comes too late
                guess = next(pursuit.promising(), None)
                if not guess or guess.excess > 1 or guess.size.max_batch:  # with which users only wait elsewhere
                    break
                is_slight = self.trials.expected_work(guess) <= SLIGHT_SHARE * self.effort.work
                if not self._affords(guess) and not (is_slight and done <= self.effort.front_points / 2):
                    break
                result = pursuit.run(guess)
                self.report()
                if result and replace(limits, tpot_ms=None).are_met(result):
                    break
