"""Turns a guess into a scenario and simulates it, and counts the work that this takes."""

from math import gcd
from typing import Any

from moesim.base.errors import InputError
from moesim.results.serving.result import ServingResult
from moesim.results.serving.simulate import summarise
from moesim.scenario.serving import ServingScenario
from moesim.search.serving.launchable import objections
from moesim.search.serving.sizing import Guess, Size
from moesim.search.serving.space import TOO_LARGE, Design, Space
from moesim.serve.capacity import OVERBOOKING, SATURATED_ROUNDS, most_parts
from moesim.serve.experts import BALANCER
from moesim.serve.outcome import LIFETIMES, MOST_OWN_REQUESTS, POOLED_REPLICAS, outcome_of
from moesim.serve.service import Service
from moesim.serve.workload import is_endless

# Work is counted in requests of a closed loop through two pools, so that a search gives the same answer on any machine.
PRICING_WORK = 3000
OPEN_LOOP_WORK, ONE_POOL_WORK = 1.5, 0.75
_WRITTEN = ("tp", "dp", "ep", "etp", "dispatcher", "two_batch_overlap", "draft_tokens", "redundant_experts")


def scenario_of(space: Space, guess: Guess) -> ServingScenario:
    """The user's, with what the search chose written out."""
    design, size, single = guess.design, guess.size, guess.design.service
    serve: dict[str, Any] = design.fields | {name: getattr(single.serve, name) for name in _WRITTEN}
    serve |= {"replicas": size.replicas, "max_batch": size.max_batch, "phase": None}
    if design.prefill:
        serve |= {
            "prefill_replicas": size.prefill_replicas,
            "prefill_gpus": size.prefill_replicas * design.prefill.gpus,
        }
    changes = {
        f"serve.{name}": value
        for name, value in serve.items()
        if value is not None and getattr(space.serve, name) is None
    }
    if space.balances and single.setup.placement == BALANCER:
        changes["placement"] = BALANCER
    if size.users:
        changes["workload.concurrency"] = size.users
    return space.scenario.override(changes | {"gpus": guess.gpus})


def _saturating_work(guess: Guess) -> float:
    """Of the further run that finds a service's capacity, where its own is too short to tell or falls behind."""
    replicas = guess.size.replicas // gcd(guess.size.replicas, guess.size.prefill_replicas)
    return min(SATURATED_ROUNDS * OVERBOOKING * guess.design.last.places * replicas, MOST_OWN_REQUESTS)


class Trials:
    def __init__(self, space: Space) -> None:
        self.space, self.work = space, 0.0
        self.results: dict[tuple[Design, Size], ServingResult | None] = {}
        """None where the whole deployment proved illegal."""

    def simulated(self) -> list[ServingResult]:
        return [result for result in self.results.values() if result]

    def expected_work(self, guess: Guess) -> float:
        demand, workload = self.space.demand, self.space.demand.workload
        if demand.kind != "rate":
            users = guess.size.users or workload.concurrency
            each = 1 if guess.design.prefill else ONE_POOL_WORK
            return PRICING_WORK + each * (demand.requests_for(users) if users else demand.number)
        requests: float = demand.number
        settling = LIFETIMES * demand.rate_per_s * guess.state.tpot_s * demand.output_len
        if not workload.trace:
            settling /= most_parts([each for each in guess.size[:2] if each], POOLED_REPLICAS)
        if requests >= settling:
            return PRICING_WORK + OPEN_LOOP_WORK * requests
        if is_endless(workload):
            return PRICING_WORK + OPEN_LOOP_WORK * (requests + min(1.5 * settling, MOST_OWN_REQUESTS))
        return PRICING_WORK + OPEN_LOOP_WORK * requests + _saturating_work(guess)

    def run(self, guess: Guess) -> ServingResult | None:
        if (key := (guess.design, guess.size)) not in self.results:
            try:
                self.results[key] = result = self._simulate(scenario_of(self.space, guess))
                self.work += self._work_of(guess, result)
            except InputError as error:
                self.results[key] = None
                self.space.rejected[str(error).rstrip(".")] += 1
        return self.results[key]

    def _work_of(self, guess: Guess, result: ServingResult) -> float:
        if result.overloaded:  # which shows before a long run is made
            return PRICING_WORK + OPEN_LOOP_WORK * self.space.demand.number + result.requests
        saturating = _saturating_work(guess) if result.capacity_per_s else 0
        return max(self.expected_work(guess), ONE_POOL_WORK * result.requests + saturating)

    def _simulate(self, scenario: ServingScenario) -> ServingResult:
        service = Service(scenario)
        if not self.space.any_framework and (reasons := objections(service)):
            raise InputError(f"{service.serve.engine} cannot launch it: {reasons[0]}")
        if not service.fits:
            raise InputError(TOO_LARGE)
        return summarise(scenario, service, outcome_of(service))
