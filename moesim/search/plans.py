"""`search_plans`: the best plans among everything that the scenario leaves open."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from math import exp, inf, log
from typing import Any, Literal

from moesim.base.errors import InputError, suggest_name
from moesim.base.schema import field_name
from moesim.hardware.topology import MAX_GPUS, NAMED_ALLOCATIONS
from moesim.results.result import Result
from moesim.results.simulate import ScenarioSource, as_scenario, summarise
from moesim.scenario.scenario import Scenario
from moesim.search.explore import Explorer
from moesim.search.ranking import RankedPlan, Search
from moesim.search.space import SEARCHED, Space
from moesim.train.plan.fields import Plan
from moesim.train.step import NEAR_LIMIT, prepare

HEADROOM = NEAR_LIMIT  # any less is within the error of the predicted memory
MAX_TOP = 200
MAX_CLUSTERS = 32
MAX_SIMULATIONS = 1000
GROWTH = (1.5, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256)
# Two plans share most of the model's error, so their ratio is taken to be this much surer than either time.
UNSHARED_ERROR = 0.25
PROGRESS_STEPS = 100
TOO_LARGE, TOO_SLOW = "do not fit in memory", "are slower than those listed"


def reopened(scenario: Scenario, fields: Iterable[str]) -> Scenario:
    """With the plan's `fields` left open again. `all` stands for every field that a search chooses."""
    names = {field_name(name).removeprefix("plan.") for name in ([fields] if isinstance(fields, str) else fields)}
    for name in names - {"all", *SEARCHED}:
        raise InputError(f"{name} is not a field that a search chooses. {suggest_name(name, ('all', *SEARCHED))}")
    opened = (*SEARCHED, "dispatcher_sms") if "all" in names else names
    return scenario.with_plan(scenario.plan.replace(**dict.fromkeys(opened))) if names else scenario


def search_plans(
    scenario: ScenarioSource,
    *,
    top: int = 10,
    reopen: Iterable[str] = (),
    gpus: Iterable[int] = (),
    topologies: Iterable[Any] = (),
    rank_by: Literal["time", "cost"] = "time",
    headroom: float = HEADROOM,
    any_framework: bool = False,
    full_front: bool = False,
    max_simulations: int = MAX_SIMULATIONS,
    progress: Callable[[int, int], None] | None = None,
) -> Search:
    """The `top` plans of each cluster, merged. `gpus` and `topologies` replace the scenario's own.

    `headroom` is the share of memory that a plan must leave unreserved. `full_front` makes the
    Pareto front cover every plan that fits, and not only those listed. `max_simulations` applies to each cluster.
    """
    _check(top, rank_by, headroom, max_simulations)
    clusters = _clusters(reopened(as_scenario(scenario), reopen), list(gpus), list(topologies))
    spaces = [Space(cluster, any_framework) for cluster in clusters]
    illegal = sum((space.rejected for space in spaces), Counter[str]())
    if not (legal := [space for space in spaces if space.groups]):
        raise InputError(spaces[0].why_empty())
    plans, front, too_large, simulated, unexplored_s = [], [], 0, 0, inf
    for done, space in enumerate(legal):

        def report(share: float, done: int = done) -> None:
            if progress:
                progress(int((done + min(share, 1)) * PROGRESS_STEPS), len(legal) * PROGRESS_STEPS)

        explorer = Explorer(space, headroom)
        explorer.explore(top, full_front, max_simulations, report)
        plans += [_ranked(explorer, each.plan) for each in explorer.ranked]
        if full_front:
            front += [_ranked(explorer, each.plan) for each in _front(explorer.fitting, lambda each: each[:2])]
        too_large, simulated = too_large + explorer.too_large, simulated + len(explorer.fitting)
        unexplored_s = min(unexplored_s, explorer.unexplored_s)
        report(1)

    def merit(plan: RankedPlan) -> tuple[float, ...]:
        return _merits(plan)[:: 1 if rank_by == "time" else -1]

    plans.sort(key=merit)
    plans[1:] = [
        replace(each, too_close_to_call=_too_close(each.result, plans[0].result, rank_by)) for each in plans[1:]
    ]
    considered = sum(space.count for space in legal)
    rest = TOO_SLOW if unexplored_s == inf else f"{TOO_SLOW}, or were not reached"
    found = Search(
        plans=plans,
        pareto=_front(front if full_front else plans, _merits),
        pareto_covers="all plans"
        if full_front and unexplored_s == inf
        else "simulated plans"
        if full_front
        else "listed plans",
        plans_considered=considered,
        plans_simulated=simulated,
        rejected={TOO_LARGE: too_large, rest: considered - too_large - len(plans)},
        illegal=dict(illegal.most_common()),
        headroom=headroom,
        unexplored_s=None if unexplored_s == inf else unexplored_s,
    )
    if plans or found.unexplored_s is not None:
        return found
    largest = max(legal, key=lambda space: space.gpus * space.scenario.topology.memory_gib)
    explorer = Explorer(largest, headroom)
    closest = explorer.smallest(max_simulations)
    return replace(
        found,
        closest=_ranked(explorer, closest) if closest else None,
        with_more_gpus=_on_more_gpus(largest, headroom, max_simulations),
    )


def best_result(scenario: Scenario) -> Result:
    return search_plans(scenario, top=1).best.result


def _check(top: int, rank_by: str, headroom: float, max_simulations: int) -> None:
    if not 1 <= top <= MAX_TOP:
        raise InputError(f"top = {top}. Give a number from 1 to {MAX_TOP}.")
    if rank_by not in ("time", "cost"):
        raise InputError(f"plans cannot be ranked by {rank_by!r}. Choose time or cost.")
    if not 0 <= headroom < 1:
        raise InputError(f"headroom = {headroom}. Give a share of memory from 0 to below 1, such as {HEADROOM}.")
    if not 1 <= max_simulations <= 100 * MAX_SIMULATIONS:
        raise InputError(f"max_simulations = {max_simulations}. Give a number from 1 to {100 * MAX_SIMULATIONS:,}.")


def _clusters(scenario: Scenario, gpus: list[int], topologies: list[Any]) -> list[Scenario]:
    if max(len(gpus), 1) * max(len(topologies), 1) > MAX_CLUSTERS:
        raise InputError(f"the GPU counts and topologies make over {MAX_CLUSTERS} clusters. Name fewer.")
    clusters = [scenario.override({"topology": each}) for each in topologies] or [scenario]
    clusters = [each.override({"gpus": count}) for each in clusters for count in gpus] or clusters
    return list({(each.topology, each.gpus): each for each in clusters}.values())


def _ranked(explorer: Explorer, plan: Plan) -> RankedPlan:
    """Every choice of the search is written out, so that the plan does not depend on the rules for open fields."""
    space = explorer.space
    idle = {"fsdp_reshard": not plan.fsdp, "fsdp": True, "tp_overlap": plan.tp == 1}
    names = {name for name in SEARCHED if not idle.get(name)} | space.chosen.keys()
    written = space.scenario.plan.replace(**{name: getattr(plan, name) for name in names})
    scenario = space.scenario.with_plan(written)
    step = prepare(scenario, explorer.bounds.shared)
    if plan in explorer.runs and step.job.plan.__dict__ == plan.__dict__:
        step.run = explorer.runs[plan]
    return RankedPlan(summarise(step), scenario, objections=tuple(space.scenario.unsupported(plan)))


def _merits(plan: RankedPlan) -> tuple[float, float, float]:
    return plan.step_time_s, plan.result.peak_reserved_gib, plan.result.cost_usd


def _front(items: list[Any], merits: Callable[[Any], tuple[float, ...]]) -> list[Any]:
    front: list[Any] = []
    for item in sorted(items, key=merits):
        if not any(all(a <= b for a, b in zip(merits(each), merits(item), strict=True)) for each in front):
            front.append(item)
    return front


def _too_close(result: Result, best: Result, rank_by: str) -> bool:
    width = max(log(each.step_time_interval_s[1] / each.step_time_s) for each in (result, best))
    ours, theirs = (each.step_time_s if rank_by == "time" else each.cost_usd for each in (result, best))
    return bool(ours <= theirs * exp(UNSHARED_ERROR * width))


def _on_more_gpus(space: Space, headroom: float, budget: int) -> RankedPlan | None:
    node = space.scenario.topology.gpus_per_node
    counts = {int(space.gpus * factor) for factor in GROWTH} | {2**power for power in range(19)}
    for count in sorted(n for n in counts if space.gpus < n <= min(space.gpus * GROWTH[-1], MAX_GPUS)):
        if count > node and count % node:
            continue
        listed = space.scenario.topology.allocation not in NAMED_ALLOCATIONS  # and then too few
        changes = {"gpus": count} | ({"topology.allocation": "packed"} if listed else {})
        larger = Space(space.scenario.override(changes), space.any_framework)
        if larger.groups:
            explorer = Explorer(larger, headroom)
            explorer.explore(1, False, budget, lambda share: None)
            if explorer.ranked:
                return _ranked(explorer, explorer.ranked[0].plan)
    return None
