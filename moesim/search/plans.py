"""`search_plans`: the best plans among everything that the scenario leaves open."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from math import exp, inf, log
from typing import Any, Literal

from moesim.base.errors import InputError, suggest_name
from moesim.base.schema import field_name
from moesim.results.result import Result
from moesim.results.simulate import ScenarioSource, as_scenario
from moesim.scenario.scenario import Scenario
from moesim.search.explore import Explorer
from moesim.search.ranking import RankedPlan, Search
from moesim.search.remedies import Remedies, with_changes
from moesim.search.space import OPTIONAL_DEGREES, SEARCHED, Space
from moesim.train.step import NEAR_LIMIT

HEADROOM = NEAR_LIMIT  # any less is within the error of the predicted memory
MAX_TOP = 200
MAX_CLUSTERS = 32
MAX_SIMULATIONS = 1000
# Two plans share most of the model's error, so their ratio is taken to be this much surer than either time.
UNSHARED_ERROR = 0.25
PROGRESS_STEPS = 100
TOO_LARGE, TOO_SLOW = "do not fit in memory", "are slower than those listed"


def _field_names(fields: Iterable[str]) -> set[str]:
    names = {field_name(name).removeprefix("plan.") for name in ([fields] if isinstance(fields, str) else fields)}
    for name in names - {"all", *SEARCHED}:
        raise InputError(f"{name} is not a field that a search chooses. {suggest_name(name, ('all', *SEARCHED))}")
    return names


def opened_degrees(scenario: Scenario, fields: Iterable[str]) -> list[str]:
    """Those that reopening `fields` searches under any trainer: by name, or by `all` where the scenario uses them."""
    names = _field_names(fields)
    return [name for name in OPTIONAL_DEGREES if name in names or ("all" in names and getattr(scenario.plan, name) > 1)]


def reopened(scenario: Scenario, fields: Iterable[str]) -> Scenario:
    """With the plan's `fields` left open again. `all` stands for every field that a search chooses."""
    names = _field_names(fields)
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
    If nothing fits as written, the plans are those of the least `changes` to the loss kernel and to offload.
    """
    _check(top, rank_by, headroom, max_simulations)
    scenario, reopen = as_scenario(scenario), _field_names(reopen)
    clusters = _clusters(reopened(scenario, reopen), list(gpus), list(topologies))
    space_of = partial(Space, any_framework=any_framework, also=opened_degrees(scenario, reopen))
    rank = partial(_ranking, top, rank_by, headroom, full_front, max_simulations, progress)
    found = rank(spaces := list(map(space_of, clusters)))
    if found.plans or found.unexplored_s is not None:
        return found

    legal = [space for space in spaces if space.groups]
    largest = max(legal, key=lambda space: space.gpus * space.scenario.topology.memory_gib)
    remedies, written = Remedies(space_of, headroom, max_simulations), largest.scenario
    if changes := remedies.least_changes(written):
        found = rank([space_of(with_changes(cluster, changes)) for cluster in clusters])
        plans, pareto = ([replace(plan, changes=changes) for plan in each] for each in (found.plans, found.pareto))
        found = replace(found, plans=plans, pareto=pareto)
    explorer = Explorer(largest, headroom)
    closest = explorer.smallest(max_simulations)
    return replace(
        found,
        closest=explorer.listed(closest) if closest else None,
        with_more_gpus=None if found.plans else remedies.on_more_gpus(written),
        with_other_settings=remedies.with_other_settings(written, changes),
        with_lora=remedies.with_lora(written),
    )


def _ranking(
    top: int,
    rank_by: str,
    headroom: float,
    full_front: bool,
    max_simulations: int,
    progress: Callable[[int, int], None] | None,
    spaces: list[Space],
) -> Search:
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
        plans += [explorer.listed(each.plan) for each in explorer.ranked]
        if full_front:
            front += [explorer.listed(each.plan) for each in _front(explorer.fitting, lambda each: each[:2])]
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
    return Search(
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
        held_degrees=max((space.held for space in legal), key=len),
    )


def best_plan(scenario: Scenario, also: Iterable[str] = ()) -> RankedPlan:
    """`also` is as `opened_degrees` gives it; those that this scenario sets stay as they are."""
    return search_plans(scenario, top=1, reopen=set(also) - scenario.plan.model_fields_set).best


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
