"""`search_plans`: the best plans among everything that the scenario leaves open."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any, Literal

from moesim.base import units
from moesim.base.errors import InputError, suggest_name
from moesim.base.schema import field_name
from moesim.results.simulate import ScenarioSource, as_scenario
from moesim.scenario.scenario import Scenario
from moesim.search.effort import DEFAULT_EFFORT
from moesim.search.explore import Explorer
from moesim.search.options import PROGRESS_STEPS, check_top, clusters_of
from moesim.search.preference import RANKED_FIGURES, too_close, with_doubts
from moesim.search.ranking import RankedPlan, Search, ranked_plan
from moesim.search.remedies import Remedies, with_changes
from moesim.search.space import OPTIONAL_DEGREES, SEARCHED, Space
from moesim.search.tuning import best_switches, with_switches
from moesim.search.wording import describe_plan
from moesim.train.step import NEAR_LIMIT

HEADROOM = NEAR_LIMIT  # any less is within the error of the predicted memory
MAX_SIMULATIONS = 1000
CONTENDERS = 10  # for first place, however few are listed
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
    rank_by: Literal["time", "cost", "calendar_days"] = "time",
    headroom: float = HEADROOM,
    any_framework: bool = False,
    full_front: bool = False,
    max_simulations: int = MAX_SIMULATIONS,
    exhaustive: bool = False,
    keep_switches: bool = False,
    progress: Callable[[int, int], None] | None = None,
    best_so_far: Callable[[str], object] | None = None,
) -> Search:
    """The `top` plans of each cluster, merged. `gpus` and `topologies` replace the scenario's own.

    `headroom` is the share of memory that a plan must leave unreserved. `full_front` makes the
    Pareto front cover every plan that fits, and not only those listed. `max_simulations` applies to each cluster.
    `exhaustive` lifts the limit on effort, and `keep_switches` leaves the software switches as they are.
    `best_so_far` is given a line on each plan that takes the lead.
    If nothing fits as written, the plans are those of the least `changes` to the loss kernel and to offload.
    """
    _check(top, rank_by, headroom, max_simulations)
    scenario, reopen = as_scenario(scenario), _field_names(reopen)
    clusters = clusters_of(reopened(scenario, reopen), list(gpus), list(topologies))
    space_of = partial(Space, any_framework=any_framework, also=opened_degrees(scenario, reopen))
    options = _Options(
        top, rank_by, headroom, full_front, max_simulations, exhaustive, keep_switches, progress, best_so_far
    )
    rank = partial(_ranking, options)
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


@dataclass(frozen=True)
class _Options:
    top: int
    rank_by: str
    headroom: float
    full_front: bool
    max_simulations: int
    exhaustive: bool
    keep_switches: bool
    progress: Callable[[int, int], None] | None
    best_so_far: Callable[[str], object] | None


def _explored(space: Space, options: _Options, done: int, clusters: int) -> Explorer:
    wanted = options.top if options.top > CONTENDERS else 1  # the usual list is not worth a longer wait
    explorer, shown_s = Explorer(space, options.headroom, DEFAULT_EFFORT, wanted), inf

    def report(share: float) -> None:
        nonlocal shown_s
        if options.best_so_far and explorer.ranked and (best := explorer.ranked[0]).seconds < shown_s:
            where = f" on {space.gpus:,} x {space.scenario.topology.name}" if clusters > 1 else ""
            shown_s, summary = best.seconds, describe_plan(best.plan.model_dump(mode="json"))
            options.best_so_far(f"Best so far{where}: {units.seconds(shown_s)}, {summary}")
        if options.progress:
            options.progress(int((done + min(share, 1)) * PROGRESS_STEPS), clusters * PROGRESS_STEPS)

    exhaustive = options.exhaustive or options.full_front
    explorer.search(max(options.top, CONTENDERS), options.full_front, options.max_simulations, exhaustive, report)
    report(1)
    return explorer


def _in_order(plans: list[RankedPlan], rank_by: str) -> list[RankedPlan]:
    """The best with its doubts counted, and then the rest by their figure."""

    def figure(plan: RankedPlan) -> float:
        return getattr(plan.result, RANKED_FIGURES[rank_by])

    plans = sorted(plans, key=lambda plan: (figure(plan), *_merits(plan)))
    first = min(plans, key=lambda plan: with_doubts(figure(plan), plan.result.step.job), default=None)
    return sorted(plans, key=lambda plan: plan is not first)


def _contenders(explorer: Explorer, options: _Options) -> list[RankedPlan]:
    """Of one cluster, in order and with the switches that pay: the `top` plans, and the fastest in any case."""
    steps = [explorer.written_out(each.plan) for each in explorer.ranked[: max(options.top, CONTENDERS)]]
    if not steps:
        return []
    lead, cap_gib = min(steps, key=lambda step: with_doubts(step.seconds, step.job)), explorer.cap_gib
    if options.rank_by != "calendar_days":  # by which any of them may come first
        steps = [lead, *(step for step in steps if step is not lead)][: max(options.top, 1 + (lead is not steps[0]))]
    if options.keep_switches:
        return _in_order(list(map(ranked_plan, steps)), options.rank_by)
    first = ranked_plan(*best_switches(lead, cap_gib))
    plans = [first if step is lead else ranked_plan(with_switches(step, first.switches, cap_gib)) for step in steps]
    if (best := _in_order(plans, options.rank_by)[0]) is not first:  # the gains that are reported must be its own
        at = next(at for at, each in enumerate(plans) if each is best)
        plans[at] = ranked_plan(*best_switches(steps[at], cap_gib))
    return _in_order(plans, options.rank_by)


def _ranking(options: _Options, spaces: list[Space]) -> Search:
    illegal = sum((space.rejected for space in spaces), Counter[str]())
    if not (legal := [space for space in spaces if space.groups]):
        raise InputError(spaces[0].why_empty())
    rank_by, full_front, figure = options.rank_by, options.full_front, RANKED_FIGURES[options.rank_by]
    plans, contenders, front, left_out, too_large, simulated, unexplored_s = [], [], [], [], 0, 0, inf
    tight: list[RankedPlan] = []
    limits_met, untuned_s = set[str](), inf
    for done, space in enumerate(legal):
        explorer = _explored(space, options, done, len(legal))
        contenders += (own := _contenders(explorer, options))
        plans += own[: options.top]
        if own and (step := explorer.near_limit):
            step = with_switches(explorer.written_out(step.job.plan), own[0].switches, step.memory_limit_gib)
            tight += [ranked_plan(step)] if step.peak_reserved_gib > explorer.cap_gib else []
        if full_front:
            front += [explorer.listed(each.plan) for each in _front(explorer.fitting, lambda each: each[:2])] + own
        too_large, simulated = too_large + explorer.too_large, simulated + len(explorer.fitting)
        unexplored_s = min(unexplored_s, explorer.unexplored_s)
        limits_met, untuned_s = limits_met | explorer.limits_met, min(untuned_s, explorer.untuned_s)
        left_out += [explorer.left_out()] if explorer.unexplored_s < inf else []

    plans = _in_order(plans, rank_by)
    plans[1:] = [
        replace(each, too_close_to_call=too_close(each.result, plans[0].result, rank_by)) for each in plans[1:]
    ]
    least = min(contenders, key=lambda plan: getattr(plan.result, figure), default=None)
    is_passed_over = least and getattr(least.result, figure) < getattr(plans[0].result, figure)
    priced_s = max(min((seconds for _, seconds in left_out), default=inf), unexplored_s)
    considered = sum(space.count for space in legal)
    too_large = min(too_large, considered - len(plans))  # another layout can make one of them fit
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
        headroom=options.headroom,
        unexplored_s=None if unexplored_s == inf else unexplored_s,
        held_degrees=max((space.held for space in legal), key=len),
        rank_by=rank_by,
        without_headroom=next((each for each in tight if each is _in_order([*contenders, *tight], rank_by)[0]), None),
        unpriced_shapes=sum(shapes for shapes, _ in left_out),
        unexplored_priced_s=None if priced_s == inf else priced_s,
        plans_wanted=options.top * len(legal),
        limits_met=sorted(limits_met),
        untuned_s=None if untuned_s == inf else untuned_s,
        preferred_to=least if is_passed_over else None,
    )


def best_plan(scenario: Scenario, also: Iterable[str] = ()) -> RankedPlan:
    """`also` is as `opened_degrees` gives it; those that this scenario sets stay as they are."""
    return search_plans(scenario, top=1, reopen=set(also) - scenario.plan.model_fields_set).best


def _check(top: int, rank_by: str, headroom: float, max_simulations: int) -> None:
    check_top(top)
    if rank_by not in RANKED_FIGURES:
        raise InputError(f"plans cannot be ranked by {rank_by!r}. Choose time, cost or calendar_days.")
    if not 0 <= headroom < 1:
        raise InputError(f"headroom = {headroom}. Give a share of memory from 0 to below 1, such as {HEADROOM}.")
    if not 1 <= max_simulations <= 100 * MAX_SIMULATIONS:
        raise InputError(f"max_simulations = {max_simulations}. Give a number from 1 to {100 * MAX_SIMULATIONS:,}.")


def _merits(plan: RankedPlan) -> tuple[float, float, float]:
    return plan.step_time_s, plan.result.peak_reserved_gib, plan.result.cost_usd


def _front(items: list[Any], merits: Callable[[Any], tuple[float, ...]]) -> list[Any]:
    front: list[Any] = []
    for item in sorted(items, key=merits):
        if not any(all(a <= b for a, b in zip(merits(each), merits(item), strict=True)) for each in front):
            front.append(item)
    return front
