"""`place` for a service: the placement that shortens one pool's decode or prefill step, and what moving to it costs."""

from collections.abc import Callable

import numpy as np

from moesim.base.errors import InputError
from moesim.placement.candidates import Problem, problem_of
from moesim.placement.evidence import has_favourites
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
from moesim.placement.serving.candidates import by_weights_read
from moesim.placement.serving.pause import pause_of
from moesim.placement.serving.pool import target_of
from moesim.placement.serving.result import ServingPlacementResult
from moesim.placement.serving.scoring import LayerTimer, ServingScore, Trial, score_of
from moesim.placement.serving.verdict import BOTH_POOLS, MADE_UP, NOISE, OUTDONE, drawback_of, gain_in_words, speedup_of
from moesim.placement.verdict import FLATTERING, LEAST_GAIN, LEFT_OUT, nothing_to_gain, worse_than
from moesim.results.serving.result import ServingResult
from moesim.results.serving.simulate import simulate_serving
from moesim.routing.balancer import Slots, balance
from moesim.routing.spec import Routing
from moesim.scenario.serving import ServingScenario
from moesim.serve.experts import BALANCER, SERVED_PLACEMENTS, place_experts

ANNEALING = 0.25
"""Of the effort that training spends. On real traces, more moved a step by under half a percent."""


def place_serving(
    scenario: ServingScenario, options: Options, test: TraceSource | None, progress: Progress | None
) -> ServingPlacementResult:
    model, routing, advance = scenario.model, scenario.routing, stepping(progress)
    require_experts(model)
    routings = fitted_and_scored(routing, model, load_test(routing, test, options.holdout), options.holdout)
    today = simulate_serving(scenario)
    target = target_of(today, options.phase)
    pool, phase, whole = target.pool(today.service), target.phase, Trial(target, routing, today)
    if pool.ep == 1 and options.redundant:
        raise InputError(f"redundant: with ep = 1, every GPU that runs {phase} holds every expert. Leave it out.")
    slots = options.slots(model, model.experts + pool.redundant_experts, pool.ep)
    fitted, scored = (whole if each is routing else Trial(target, each) for each in routings)
    is_made_up = not routing.trace and routing.policy == "natural"
    lasting = pool.ep > 1 and (is_made_up or has_favourites(routing, model))

    timer = LayerTimer(target, fitted.service(None))
    current = target.held(timer.service).slots  # the engine's balancer, too, has seen only the fitted routing
    origin = Origin(current, model.experts, pool.ep)
    problem = problem_of(timer.evidence, slots, timer.domain_of, model, origin, options)
    found = None
    if options.objective != "time":
        found = problem.most_even(options.objective == "balance-by-node")
    elif lasting:
        found = _worth_its_slots(problem, timer, fitted, options, advance)

    advance()
    source = today.service.placement_of(pool)
    own_name = str(source) if source in SERVED_PLACEMENTS else "current"
    own = scored.result(current if source == BALANCER and scored is not whole else None)
    new = own if found is None else scored.result(found)
    before, after = score_of(own_name, own, target, origin), score_of("optimised", new, target, origin)
    is_open_loop = today.offered_per_s is not None
    speedup = speedup_of(before, after, is_open_loop)
    if found is None:
        verdict = nothing_to_gain(own_name, routing, pool.ep, lasting)
    elif drawback := drawback_of(before, after, speedup, phase):
        verdict = worse_than(own_name, drawback, options.objective)
        found = None if options.objective == "time" else found
    else:
        verdict = gain_in_words(before, after, speedup, phase, new.limit)
    rivals = []
    if lasting and (source != BALANCER or slots != current.shape[1]):
        name = BALANCER if source != BALANCER else f"{BALANCER}, {slots - model.experts} redundant"
        rivals.append(score_of(name, scored.result(_engines_own(timer, slots)), target, origin))
    chosen = before if found is None else after
    lead = max((speedup_of(chosen, each, is_open_loop) for each in rivals if each.fits), default=1) - 1

    advance()
    promised = whole.result(found)
    placement, moves = target.held(promised.service), 0 if found is None else int(origin.moves(found).sum())
    pause = None if found is None else pause_of(today.service, pool, origin, found)
    paid_s = None
    if pause and speedup >= 1 + NOISE:
        paid_s = [each / (speedup - 1) for each in (pause.wire_s, pause.estimate_s, pause.high_s)]
    notes = {
        MADE_UP.format(name=whole.name): lasting and not routing.trace,
        FLATTERING: bool(routing.trace and moves) and scored is fitted,
        OUTDONE.format(share=lead): lead > NOISE,
        BOTH_POOLS: len(today.pools) > 1 and "serve.redundant_experts" in target.settings(placement),
        LEFT_OUT: lasting and placement.slot_count < slots,
    }
    scores = [before, *rivals, after, _balanced(whole, today, current.shape)]
    if progress:
        progress(STAGES, STAGES)
    return ServingPlacementResult(
        ep=pool.ep,
        redundant=placement.slot_count - model.experts,
        fitted_on=fitted.name,
        scored_on=scored.name,
        unseen=scored is not fitted,
        scores=scores,
        gain=1 - after.step_time_ms / before.step_time_ms,
        moves=moves,
        moved_share=moves / placement.slots.size,
        verdict=verdict,
        recommended=chosen.placement,
        caveats=promised.caveats,
        notes=[note for note, applies in notes.items() if applies],
        placement=placement,
        scenario=target.variant(routing, placement),
        inputs=input_files(scenario, test),
        phase=phase,
        step_tokens=target.shape.group_tokens,
        field=target.field,
        settings=target.settings(placement),
        before=score_of(own_name, today, target, None),
        after=score_of(chosen.placement, promised, target, None),
        speedup=speedup,
        pause=pause,
        break_even_s=paid_s[1] if paid_s else None,
        break_even_range_s=(paid_s[0], paid_s[2]) if paid_s else None,
    )


def _engines_own(timer: LayerTimer, slots: int) -> Slots:
    """What `placement: eplb` gives on the fitted routing."""
    service, redundant = timer.service, slots - timer.service.model.experts
    placed = place_experts(service.model, service.setup.routing, BALANCER, redundant, service.wiring, timer.ranks, ())
    return placed.placement.slots


def _worth_its_slots(
    problem: Problem, timer: LayerTimer, fitted: Trial, options: Options, advance: Callable[[], None]
) -> Slots | None:
    """The fastest, with today's number of slots unless the further ones beat a plain balance of those."""
    found, held = _fastest(problem, timer, fitted, options.effort, advance), problem.origin.slots.shape[1]
    if problem.slots <= held:
        return found
    lean = problem_of(problem.evidence, held, problem.domain_of, timer.service.model, problem.origin, options)
    if found is not None and _beats(fitted, found, lean.most_even(False)):
        return found
    return _fastest(lean, timer, fitted, options.effort, advance)


def _fastest(
    problem: Problem, timer: LayerTimer, fitted: Trial, effort: float, advance: Callable[[], None]
) -> Slots | None:
    """None unless one beats the scenario's placement on the fitted routing."""
    step_rows = timer.group_tokens * timer.service.model.top_k
    further = [_engines_own(timer, problem.slots)]
    further += by_weights_read(problem.evidence.loads, problem.slots, problem.ranks, step_rows)
    composed = problem.fastest(timer.layer_times, ANNEALING * effort, advance, further)
    found = {each.tobytes(): each for each in composed}
    steps_s = {key: fitted.target.step_time_s(fitted.service(each)) for key, each in found.items()}
    best = min(steps_s, key=steps_s.__getitem__)
    return found[best] if steps_s[best] < (1 - LEAST_GAIN) * fitted.target.step_time_s(timer.service) else None


def _beats(trial: Trial, slots: Slots, rival: Slots) -> bool:
    """In the whole service too, whose KV cache pays for redundant experts."""
    before, after = (score_of("", trial.result(each), trial.target, None) for each in (rival, slots))
    return not drawback_of(before, after, speedup_of(before, after, trial.result(slots).offered_per_s is not None), "")


def _balanced(whole: Trial, today: ServingResult, shape: tuple[int, ...]) -> ServingScore:
    """The same service if no expert were hot, with today's slots."""
    target = whole.target
    row = balance(np.ones((1, today.service.model.experts)), shape[1], target.pool(today.service).ep)
    return score_of("balanced routing", Trial(target, Routing(policy="balanced")).result(row), target, None)
