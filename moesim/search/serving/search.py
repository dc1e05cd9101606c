"""`search_plans` for a serving scenario: the cheapest deployments within limits on latency."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from moesim.base.errors import InputError, suggest_name
from moesim.hardware.topology import MAX_GPUS
from moesim.results.serving.result import ServingResult
from moesim.scenario.overrides import dotted_name
from moesim.scenario.serving import ServingScenario
from moesim.search.options import PROGRESS_STEPS, check_top, clusters_of
from moesim.search.serving.explore import EXHAUSTIVE, USUAL, Effort, Explorer
from moesim.search.serving.found import ServingPlan, ServingSearch
from moesim.search.serving.limits import Limits
from moesim.search.serving.preference import by_cost, cost_of, front_of, in_order
from moesim.search.serving.space import TOO_LARGE
from moesim.serve.fields import PREFILL_FIELDS

USUAL_TOP = 5
SEARCHED = (
    *("tp", "dp", "ep", "etp", "replicas", "redundant_experts", "dispatcher", "two_batch_overlap", "draft_tokens"),
    *("max_batch", "max_step_tokens", "prefill_gpus", *PREFILL_FIELDS),
)
_OPENED = {name: f"serve.{name}" for name in SEARCHED} | {
    "concurrency": "workload.concurrency",
    "placement": "placement",
}
_OPENED_WITH = {  # fields that mean something else, or nothing, without the first
    "serve.prefill_gpus": [f"serve.{name}" for name in PREFILL_FIELDS],
    "serve.draft_tokens": ["serve.accepted_tokens"],
    "workload.concurrency": ["workload.requests"],
}
DEAREST_LISTED = 2  # times the first plan's cost; beyond it there are only points of the front
MORE_GPUS: tuple[int, ...] = (2, 4, 8, 16)


def opened_fields(fields: Iterable[str]) -> list[str]:
    """As dotted ones. `all` stands for those of `serve`: the load and a placement are opened by name."""
    names = {
        dotted_name(name).removeprefix("serve.").removeprefix("workload.")
        for name in ([fields] if isinstance(fields, str) else fields)
    }
    for name in names - {"all", *_OPENED}:
        raise InputError(f"{name} is not a field that a search chooses. {suggest_name(name, ('all', *_OPENED))}")
    opened = [field for name, field in _OPENED.items() if name in names or ("all" in names and name in SEARCHED)]
    return opened + [each for field in opened for each in _OPENED_WITH.get(field, ())]


def reopened(scenario: ServingScenario, fields: Iterable[str]) -> ServingScenario:
    return scenario.override(dict.fromkeys(opened)) if (opened := opened_fields(fields)) else scenario


def search_deployments(
    scenario: ServingScenario,
    *,
    ttft_ms: float | None = None,
    tpot_ms: float | None = None,
    p99: bool = False,
    top: int = USUAL_TOP,
    reopen: Iterable[str] = (),
    gpus: Iterable[int] = (),
    topologies: Iterable[Any] = (),
    any_framework: bool = False,
    exhaustive: bool = False,
    progress: Callable[[int, int], None] | None = None,
    best_so_far: Callable[[str], object] | None = None,
) -> ServingSearch:
    """At most `top` plans of each cluster, merged by cost. The limits hold for the means, or with `p99` for that."""
    check_top(top)
    (limits := Limits(ttft_ms, tpot_ms, p99)).check(scenario.serve.phase)
    clusters = clusters_of(reopened(scenario, reopen), list(gpus), list(topologies))
    effort = EXHAUSTIVE if exhaustive else USUAL
    if top > USUAL_TOP:
        effort = effort._replace(work=effort.work * top / USUAL_TOP, layouts=max(effort.layouts, top))
    explorers: list[Explorer] = []

    def report() -> None:
        done = len(explorers) - 1 + min(explorers[-1].trials.work / effort.work, 1)
        if progress:
            progress(int(done * PROGRESS_STEPS), len(clusters) * PROGRESS_STEPS)
        if best_so_far and (plans := in_order(each for explorer in explorers for each in _within(explorer, 1))):
            best_so_far(f"Best so far: {ServingPlan(plans[0]).describe()}")

    for cluster in clusters:
        explorers.append(explorer := Explorer(cluster, limits, effort, any_framework))
        explorer.report = report
        explorer.search(top)
    if progress:
        progress(len(clusters) * PROGRESS_STEPS, len(clusters) * PROGRESS_STEPS)
    found = _merged(explorers, limits, top)
    return found if found.plans else _with_remedies(found, explorers)


def best_deployment(scenario: ServingScenario, limits: Limits) -> ServingResult:
    """The first plan of a search, without the front and the runners-up."""
    limits.check(scenario.serve.phase)
    explorer = Explorer(scenario, limits, USUAL, any_framework=False)
    if explorer.find_plan():
        explorer.improve(1, 1)
    return _merged([explorer], limits, 1).best.result


def _within(explorer: Explorer, top: int) -> list[ServingResult]:
    """The best of each layout."""
    layouts: dict[Any, list[ServingResult]] = {}
    for (design, _), result in explorer.trials.results.items():
        if result and explorer.limits.are_met(result):
            layouts.setdefault(design.layout, []).append(result)
    ordered = in_order(in_order(each)[0] for each in layouts.values())
    return [each for each in ordered if cost_of(each) <= DEAREST_LISTED * cost_of(ordered[0])][:top]


def _merged(explorers: list[Explorer], limits: Limits, top: int) -> ServingSearch:
    simulated = [result for explorer in explorers for result in explorer.trials.simulated()]
    rejected = sum((explorer.space.rejected for explorer in explorers), Counter[str]())
    if not simulated and not rejected[TOO_LARGE]:
        raise InputError(_why_empty(explorers[0], rejected))
    plans = in_order(result for explorer in explorers for result in _within(explorer, top))

    cluster_gpus = {
        id(result): each.space.gpus
        for each in explorers
        if each.space.demand.kind == "open"
        for result in each.trials.simulated()
    }

    def plan_of(result: ServingResult) -> ServingPlan:
        return ServingPlan(result, cluster_gpus.get(id(result), result.gpus) // result.gpus)

    def shortfall(result: ServingResult) -> tuple[bool, float]:
        return result.overloaded, -result.requests_per_s if result.overloaded else limits.excess(result)

    return ServingSearch(
        plans=list(map(plan_of, plans)),
        front=list(map(plan_of, front_of(filter(replace(limits, tpot_ms=None).are_met, simulated)))),
        limits=limits,
        plans_considered=sum(explorer.space.considered for explorer in explorers),
        plans_simulated=len(simulated),
        rejected=dict(rejected.most_common()),
        is_cut_short=any(explorer.is_cut_short for explorer in explorers),
        closest=plan_of(min(by_cost(simulated), key=shortfall)) if simulated and not plans else None,
    )


def _why_empty(explorer: Explorer, rejected: Counter[str]) -> str:
    gpus = explorer.space.gpus
    if not rejected:
        return f"the degrees and pools that `serve` sets make no deployment of {gpus:,} GPUs. Use --open all."
    reason = rejected.most_common(1)[0][0]
    lifted = ", or pass --any-framework" if "cannot launch" in reason else ""
    return f"no deployment of {gpus:,} GPUs is legal. Most often: {reason}. Open fields with --open{lifted}."


def _with_remedies(found: ServingSearch, explorers: list[Explorer]) -> ServingSearch:
    space = max((each.space for each in explorers), key=lambda each: each.gpus * each.scenario.topology.memory_gib)
    scenario, effort = space.scenario, USUAL._replace(tuned=1)

    def first_plan(scenarios: Iterable[ServingScenario]) -> ServingPlan | None:
        return next(
            filter(None, (_any_plan(each, found.limits, effort, space.any_framework) for each in scenarios)), None
        )

    def larger() -> Iterator[ServingScenario]:
        factors = MORE_GPUS
        if space.demand.kind == "rate":  # it takes the fewest that it needs
            factors = MORE_GPUS[1::2]
        elif space.demand.kind == "open" and found.closest:  # one user is no faster among more replicas
            factors = ()
        for factor in factors:
            if factor * scenario.gpus <= MAX_GPUS:
                yield scenario.override({"gpus": factor * scenario.gpus})

    sets_fields = any(getattr(scenario.serve, name) is not None for name in SEARCHED)
    return replace(
        found,
        with_fields_open=first_plan([reopened(scenario, "all")] if sets_fields else []),
        with_more_gpus=first_plan(larger()),
    )


def _any_plan(scenario: ServingScenario, limits: Limits, effort: Effort, any_framework: bool) -> ServingPlan | None:
    explorer = Explorer(scenario, limits, effort, any_framework)
    if explorer.guesses and explorer.guesses[0].excess <= 1 and explorer.find_plan():
        return ServingPlan(_within(explorer, 1)[0])
    return None
