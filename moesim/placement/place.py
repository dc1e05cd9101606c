"""`place` for training: which GPU should hold which expert, and what that gains on routing that it has not seen."""

from dataclasses import replace
from math import ceil

import numpy as np

from moesim.base.schema import parse
from moesim.cost.dispatch import domains_of
from moesim.placement.candidates import LayerTimes, problem_of
from moesim.placement.evidence import Evidence, evidence_of, has_favourites
from moesim.placement.moves import Origin
from moesim.placement.options import (
    STAGES,
    Options,
    Progress,
    TraceSource,
    fitted_and_scored,
    input_files,
    load_test,
    require_experts,
    stepping,
)
from moesim.placement.result import PlacementResult
from moesim.placement.scoring import Workload, moving_cost, perfect_balance
from moesim.placement.verdict import LEAST_GAIN, is_worse, name_of, notes_of, verdict_of
from moesim.results.caveats import caveats_of
from moesim.results.simulate import ScenarioSource, as_scenario
from moesim.routing.balancer import Slots, check_slots, relative
from moesim.routing.placement import NAMED_PLACEMENTS, contiguous, count_slots, resolve_placement
from moesim.routing.pool import sample_demand, trace_of
from moesim.routing.spec import Routing
from moesim.scenario.scenario import Scenario
from moesim.train.job import Job
from moesim.train.step import prepare

LAYER_WEIGHT = 0.02
"""Where the host or another stage sets the pace, steps tie, and the faster MoE layer wins."""


def place(
    scenario: ScenarioSource,
    *,
    objective: str = "time",
    redundant: int | None = None,
    max_moved: float | None = None,
    test: TraceSource | None = None,
    holdout: float | None = None,
    effort: float = 1,
    progress: Progress | None = None,
) -> PlacementResult:
    """As `moesim.place`, which describes the options."""
    given = {"objective": objective, "redundant": redundant, "max_moved": max_moved, "holdout": holdout}
    options, advance = parse(Options, given | {"effort": effort}), stepping(progress)
    scenario = as_scenario(scenario)
    test_routing = load_test(scenario.routing, test, options.holdout)
    job, slots = _starting_job(scenario, options)
    model, plan = job.model, job.plan

    def for_layers(rows: Slots) -> Slots:
        return np.broadcast_to(rows, (len(model.moe_layer_ids), rows.shape[1]))

    whole, lasting = Workload(name_of(job.routing), scenario, plan), _has_lasting_skew(job)
    fitted, scored = _workloads(job, whole, test_routing, options.holdout, lasting)
    current, in_order = for_layers(job.placement.slots), for_layers(contiguous(model.experts, plan.ep).slots)
    origin = Origin(current, model.experts, plan.ep)
    domain_of = domains_of(job.wiring, job.first_group.ep_groups[0])
    problem = problem_of(_evidence(fitted), slots, domain_of, model, origin, options)

    def layer_times(slots: Slots) -> LayerTimes:
        timed = fitted.layer_times(slots)
        return timed._replace(experts_s=timed.experts_s * problem.risk(slots))

    baselines = problem.baselines() if lasting else {}
    defaults = [each for each in (current, in_order) if problem.allows(each)]
    if not lasting and slots == current.shape[1] == model.experts:
        best = _fastest_of([], defaults, fitted, whole)
    elif options.objective == "time":
        found = problem.fastest(layer_times, options.effort, advance) if lasting else [problem.most_even(False)]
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


def _starting_job(scenario: Scenario, options: Options) -> tuple[Job, int]:
    """The job as it runs today, and the slots of a layer that the new placement has."""
    model, ep = scenario.model, scenario.plan.ep
    require_experts(model)
    if scenario.placement in NAMED_PLACEMENTS and model.experts % ep:  # legal only with the slots that are added
        check_slots(model.experts + (options.redundant or 0), model.experts, ep)
        scenario = replace(scenario, placement=resolve_placement(scenario.placement, model, ep))
    job = prepare(scenario).job
    return job, options.slots(model, count_slots(scenario.placement, model), job.plan.ep)


def _has_lasting_skew(job: Job) -> bool:
    """Whether some experts are busier than others for longer than a sequence, in a way that a placement can use."""
    return job.plan.ep > 1 and not job.padded_rows and has_favourites(job.routing, job.model)


def _workloads(
    job: Job, whole: Workload, test: Routing | None, holdout: float | None, lasting: bool
) -> tuple[Workload, Workload]:
    """What is fitted, and what is scored."""

    def of(routing: Routing) -> Workload:
        demand = sample_demand(routing, job.model, job.batch, by_layer=True)
        return Workload(name_of(routing), replace(whole.setup, routing=routing), job.plan, demand)

    if not lasting:
        return whole, of(test) if test else whole
    earlier, later = fitted_and_scored(job.routing, job.model, test, holdout)
    fitted = of(earlier)
    return fitted, fitted if later is earlier else of(later)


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
