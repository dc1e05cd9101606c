"""`place`: which GPU should hold which expert, and what that gains on routing that the optimiser has not seen."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from math import ceil
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from moesim.base.errors import InputError
from moesim.base.schema import AnyCase, CountOrZero, Record, parse
from moesim.cost.dispatch import domains_of
from moesim.placement.candidates import Problem
from moesim.placement.evidence import Evidence, evidence_of, split
from moesim.placement.moves import Origin
from moesim.placement.result import PlacementResult
from moesim.placement.scoring import Workload, moving_cost, perfect_balance
from moesim.placement.verdict import LEAST_GAIN, is_worse, name_of, notes_of, verdict_of
from moesim.results.caveats import caveats_of
from moesim.results.simulate import ScenarioSource, as_scenario
from moesim.routing.balancer import Slots, check_slots, relative
from moesim.routing.formats import trace_files
from moesim.routing.placement import NAMED_PLACEMENTS, contiguous, count_slots, resolve_placement
from moesim.routing.policies.router import Router
from moesim.routing.pool import sample_demand, trace_of
from moesim.routing.spec import Routing, load_routing
from moesim.routing.trace import Trace
from moesim.scenario.scenario import Scenario
from moesim.train.job import Job
from moesim.train.step import prepare

HOLDOUT = 0.3
STAGES = 5
LAYER_WEIGHT = 0.02
"""Where the host or another stage sets the pace, steps tie, and the faster MoE layer wins."""
MAX_SLOTS_PER_EXPERT = 4


class Options(Record):
    objective: Annotated[Literal["time", "balance", "balance-by-node"], AnyCase] = "time"
    redundant: CountOrZero | None = None
    max_moved: float | None = Field(None, ge=0, le=1)
    holdout: float | None = Field(None, ge=0, le=0.9)
    effort: float = Field(1, ge=0.01, le=100)


def place(
    scenario: ScenarioSource,
    *,
    objective: str = "time",
    redundant: int | None = None,
    max_moved: float | None = None,
    test: Trace | str | Path | None = None,
    holdout: float | None = None,
    effort: float = 1,
    progress: Callable[[int, int], None] | None = None,
) -> PlacementResult:
    """Optimise the placement of experts for the scenario's routing, starting from the scenario's placement.

    `objective` is `time`, `balance`, or `balance-by-node`, which keeps the router's groups whole. `redundant` counts
    extra experts in each layer. `max_moved` is the share of slots that may get an expert which their GPU lacks.
    Scores come from `test`, or else from the last `holdout` of the trace.
    """
    given = {"objective": objective, "redundant": redundant, "max_moved": max_moved, "holdout": holdout}
    options, done = parse(Options, given | {"effort": effort}), count(1)

    def advance() -> None:
        if progress:
            progress(min(next(done), STAGES - 1), STAGES)

    scenario = as_scenario(scenario)
    test_routing = _test_routing(scenario.routing, test, options.holdout)
    job, slots = _starting_job(scenario, options)
    model, plan = job.model, job.plan

    def for_layers(rows: Slots) -> Slots:
        return np.broadcast_to(rows, (len(model.moe_layer_ids), rows.shape[1]))

    whole, lasting = Workload(name_of(job.routing), scenario, plan), _has_lasting_skew(job)
    fitted, scored = _workloads(job, whole, test_routing, options.holdout, lasting)
    current, in_order = for_layers(job.placement.slots), for_layers(contiguous(model.experts, plan.ep).slots)
    origin = Origin(current, model.experts, plan.ep)
    problem = Problem(
        _evidence(fitted),
        slots,
        domains_of(job.wiring, job.first_group.ep_groups[0]),
        model.groups if model.top_groups < model.groups else 1,
        origin,
        None if options.max_moved is None else int(options.max_moved * slots * len(current)),
    )
    if options.objective == "balance-by-node" and len(problem.groupings) == 1:
        raise InputError(
            f"objective: balance-by-node needs a group-limited router whose groups ({problem.groups}) are shared "
            f"evenly by two or more equal NVLink domains ({problem.domain_of[-1] + 1}). Use balance or time."
        )
    baselines = problem.baselines() if lasting else {}
    defaults = [each for each in (current, in_order) if problem.allows(each)]
    if not lasting and slots == current.shape[1] == model.experts:
        best = _fastest_of([], defaults, fitted, whole)
    elif options.objective == "time":
        found = problem.fastest(fitted, options.effort, advance) if lasting else [problem.most_even(False)]
        best = _fastest_of(found, defaults, fitted, whole)
    else:
        best = problem.most_even(options.objective == "balance-by-node")

    advance()
    rivals = {"contiguous": in_order} | ({} if np.array_equal(current, in_order) else {"current": current})
    scores = {name: scored.score(name, each, origin) for name, each in (rivals | baselines).items()}
    before, after = scores.get("current", scores["contiguous"]), scored.score("optimised", best, origin)
    verdict = verdict_of(before, after, best is current, lasting, job, options.objective)
    if options.objective == "time" and is_worse(before, after):
        best = current
    saved_s, moves = before.step_time_s - after.step_time_s, int(origin.moves(best).sum())
    moved_bytes, move_time_s = moving_cost(scored.step(best), best, origin)
    placement = whole.step(best).job.placement
    if progress:
        progress(STAGES, STAGES)
    return PlacementResult(
        step_time_s=whole.step(best).seconds,
        contiguous_step_time_s=whole.step(in_order).seconds,
        ep=plan.ep,
        redundant=placement.slot_count - model.experts,
        fitted_on=fitted.name,
        scored_on=scored.name,
        unseen=scored is not fitted,
        scores=[*scores.values(), after, perfect_balance(job)],
        gain=saved_s / before.step_time_s,
        moves=moves,
        moved_share=moves / best.size,
        moved_bytes=moved_bytes,
        move_time_s=move_time_s,
        break_even_steps=ceil(move_time_s / saved_s) if saved_s > 0 and moves else None,
        verdict=verdict,
        recommended=(before if best is current else after).placement,
        caveats=caveats_of(whole.step(best)),
        notes=notes_of(job, slots - placement.slot_count, scored is fitted and moves > 0),
        placement=placement,
        scenario=replace(scenario, placement=placement),
        inputs=input_files(scenario, test),
    )


def input_files(scenario: Scenario, test: Trace | str | Path | None) -> list[Path]:
    """What the written placement must not replace. A trace may be a set of files."""
    return scenario.input_files() + (trace_files(test) if isinstance(test, str | Path) else [])


def _test_routing(routing: Routing, test: Trace | str | Path | None, holdout: float | None) -> Routing | None:
    if not routing.trace and (test is not None or holdout is not None):
        raise InputError("test and holdout need a trace to fit on. Set routing to a trace file, or leave them out.")
    if test is None:
        return None
    if holdout is not None:
        raise InputError("test and holdout exclude each other: with a test trace, all of the routing is fitted.")
    if not isinstance(test, Trace) and not Path(test).exists():
        raise InputError(f"test: there is no file {test}. Check the path.")
    return routing.replace(trace=load_routing({"trace": test}).trace)


def _starting_job(scenario: Scenario, options: Options) -> tuple[Job, int]:
    """The job as it runs today, and the slots of a layer that the new placement has."""
    model, ep = scenario.model, scenario.plan.ep
    if not model.experts:
        raise InputError(f"{model.name} has no experts to place. Choose a model with experts, or upcycle this one.")
    if scenario.placement in NAMED_PLACEMENTS and model.experts % ep:  # legal only with the slots that are added
        check_slots(model.experts + (options.redundant or 0), model.experts, ep)
        scenario = replace(scenario, placement=resolve_placement(scenario.placement, model, ep))
    job, held = prepare(scenario).job, count_slots(scenario.placement, model)
    slots = held if options.redundant is None else model.experts + options.redundant
    check_slots(slots, model.experts, job.plan.ep)
    if slots > max(MAX_SLOTS_PER_EXPERT * model.experts, held):
        raise InputError(f"redundant is over the limit of {(MAX_SLOTS_PER_EXPERT - 1) * model.experts}. Lower it.")
    if slots < held and options.max_moved is not None:
        raise InputError(
            f"max_moved keeps the scenario's placement, which has {held - model.experts} redundant experts. Set "
            "redundant to at least that, or leave max_moved out."
        )
    return job, slots


def _has_lasting_skew(job: Job) -> bool:
    """Whether some experts are busier than others for longer than a sequence, in a way that a placement can use."""
    if job.plan.ep == 1 or job.padded_rows:
        return False
    if job.routing.trace or job.routing.policy in ("natural", "balanced"):
        return bool(job.routing.trace)
    router = Router(job.routing, job.model)
    return router.has_hot_experts or router.fixed_rates is not None


def _workloads(
    job: Job, whole: Workload, test: Routing | None, holdout: float | None, lasting: bool
) -> tuple[Workload, Workload]:
    """What is fitted, and what is scored."""

    def of(routing: Routing) -> Workload:
        demand = sample_demand(routing, job.model, job.batch, by_layer=True)
        return Workload(name_of(routing), replace(whole.setup, routing=routing), job.plan, demand)

    if not lasting:
        return whole, of(test) if test else whole
    if job.routing.trace and not test and holdout != 0:
        if parts := split(trace_of(job.routing, job.model), holdout or HOLDOUT):
            return of(job.routing.replace(trace=parts[0])), of(job.routing.replace(trace=parts[1]))
        if holdout:
            raise InputError(f"holdout: {whole.name} is too short to split, or holds only totals. Give a test trace.")
    fitted = of(job.routing)
    return fitted, of(test) if test else fitted


def _evidence(fitted: Workload) -> Evidence:
    model, routing = fitted.setup.model, fitted.setup.routing
    if not fitted.demand:
        return Evidence(relative(np.ones((len(model.moe_layer_ids), model.experts))))
    return evidence_of(fitted.demand, model.experts, trace_of(routing, model).tokens if routing.trace else None)


def _fastest_of(found: list[Slots], defaults: list[Slots], fitted: Workload, whole: Workload) -> Slots:
    """A new placement must beat the fastest default on the fitted data, and not lose to it on the whole routing."""
    default = min(defaults, key=lambda slots: fitted.step(slots).seconds)
    mark = fitted.score("", default, None)

    def cost(slots: Slots) -> float:
        score = fitted.score("", slots, None)
        if score.step_time_s > mark.step_time_s or (mark.fits and not score.fits):
            return np.inf
        return score.step_time_s / mark.step_time_s + LAYER_WEIGHT * (score.layer_time_s / mark.layer_time_s - 1)

    best = min(found, key=cost, default=default)
    return best if cost(best) < 1 - LEAST_GAIN and whole.step(best).seconds <= whole.step(default).seconds else default
