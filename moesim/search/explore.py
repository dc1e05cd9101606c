"""Branch and bound: takes plans in the order of their bounds, and simulates those that could still be listed."""

from bisect import insort
from collections.abc import Callable, Iterator
from functools import partial
from heapq import heappop, heappush
from itertools import count, zip_longest
from math import inf
from typing import Any, NamedTuple

import numpy as np

from moesim.base.errors import InputError
from moesim.model.layout import format_layout
from moesim.search.bounds import Bounds
from moesim.search.chunk_bounds import chunk_bound_s
from moesim.search.effort import Effort
from moesim.search.layouts import Sketch, better_layouts, cuts_of, needed_gib
from moesim.search.ranking import EFFORT, SIMULATIONS, RankedPlan, ranked_plan
from moesim.search.resource_totals import Floats
from moesim.search.scout import Scout
from moesim.search.space import SEARCHED, Group, Space
from moesim.train.job import Job
from moesim.train.plan.fields import Plan
from moesim.train.run import Run
from moesim.train.step import Step, prepare

LOOKS_PER_SIMULATION = 20
SCOUT_SHARE = 0.95  # of the effort
SIMULATIONS_TO_LIST = 2  # with the switches, and with balanced routing
PLANS_PROMISED = 10  # a longer list takes longer, and gets no worse a winner
LAYOUT_SHARE = 0.12  # more, after the rest
PLANS_LAID_OUT = 6
MOST_SKETCHES = 3  # of one plan
MOST_OVERFLOW = 1.25  # of the memory limit, for a layout to be tuned when nothing fits
TIGHT_PLANS_TRIED = 2
FEW_CHUNKS = 1024  # in an MoE's step; up to here, exact memory is quicker to find than a closer bound on time

Index = tuple[int, ...]


class Candidate(NamedTuple):
    group: Group
    at: Index
    least_gib: Floats
    """Of the plans that differ from it in recomputation alone."""
    looks: int = 0
    """How often its own bound has been tightened."""


class Simulated(NamedTuple):
    seconds: float
    reserved_gib: float
    plan: Plan
    family: tuple[Group, Index]
    """Equal for plans that differ in recomputation alone."""
    group: Group
    at: Index


class Explorer:
    """Of one cluster."""

    def __init__(self, space: Space, headroom: float, effort: float = inf, wanted: int = 1) -> None:
        """The limit on `effort` holds only once `wanted` plans are ranked."""
        self.effort, self.wanted = Effort(effort), wanted
        self.effort.count_legality(space.questions)
        self.space, self.bounds = space, Bounds(space, self.effort)
        self.limit_gib = Step(self.bounds.sample).memory_limit_gib
        self.cap_gib = self.limit_gib * (1 - headroom)
        self.runs: dict[Plan, Run] = {}
        """Of the ranked plans, so that they are not simulated twice."""
        self.ranked: list[Simulated] = []
        self.fitting: list[Simulated] = []
        self.too_large = 0
        self.near_limit: Step | None = None
        """A plan that was faster than the best, and fits only without the headroom."""
        self.unexplored_s = inf
        """The least time of the plans that the limit on simulations or on effort left out."""
        self.limits_met: set[str] = set()
        self.untuned_s = inf
        """Of the fastest plan before layouts are tuned, which is what the bounds can be held against."""
        self._near_misses: list[tuple[Group, Index]] = []
        self.needed_gib: dict[tuple[Group, Index], list[float]] = {}
        """To stay under the cap, and under the limit. Unlike reserved memory, these go on rising past it."""
        self._seconds: dict[tuple[Group, Index], float] = {}
        self._scouted: dict[Group, tuple[Floats, Floats]] = {}
        self._tight: list[tuple[Group, Index]] = []
        self._listing: dict[Plan, float] = {}
        self._family_s: dict[object, float] = {}
        self._heap: list[tuple[float, int, Candidate | None, Iterator[Any]]] = []
        self._own_s: dict[tuple[Group, Index], float] = {}
        self._turns = count()
        self._gib: dict[tuple[Group, Index], float] = {}
        """Reserved memory, which `cap_gib` limits."""
        self._over_host: set[tuple[Group, Index]] = set()

    def _job(self, group: Group, at: Index, **changes: Any) -> Job | None:
        """The space checks plans part by part; this checks the whole."""
        try:
            return Job(self.space.scenario, self.space.plan(self.space.fields(group, at) | changes), self.bounds.shared)
        except InputError:
            self._gib.setdefault((group, at), inf)
            return None

    def _step_at(self, group: Group, at: Index) -> Step | None:
        if not (job := self._job(group, at)):
            return None
        step = Step(job)
        if (group, at) not in self._gib:
            self.effort.count_memory(job)
            self._gib[group, at] = step.peak_reserved_gib
            self.needed_gib[group, at] = [needed_gib(step, cap).max() for cap in (self.cap_gib, self.limit_gib)]
            if not step.fits_host:
                self._over_host.add((group, at))
            self.too_large += not self.fits(group, at)
        return step

    def reserved_gib(self, group: Group, at: Index) -> float:
        if (group, at) not in self._gib:
            self._step_at(group, at)
        return self._gib[group, at]

    def fits(self, group: Group, at: Index) -> bool:
        return self.reserved_gib(group, at) <= self.cap_gib and (group, at) not in self._over_host

    def state_may_fit(self, group: Group) -> bool:
        bounds, host_gib = self.bounds, self.space.scenario.topology.host_memory_gib
        return bounds.least_state_gib(group) <= self.cap_gib and bounds.least_host_gib(group) <= host_gib

    def recomputes_needlessly(self, group: Group, at: Index, least_gib: Floats) -> bool:
        *family, recompute = at
        return any(
            group.legal[(*family, fewer)] and least_gib[fewer] <= self.cap_gib and self.fits(group, (*family, fewer))
            for fewer in reversed(self.space.lighter[recompute])
        )

    def _has_few_chunks(self, candidate: Candidate) -> bool:
        group, at, *_ = candidate
        chunks = self.bounds.micro_batches(group) * group.pp * group.stagings[at[0]].vp
        return bool(self.space.model.experts) and chunks <= FEW_CHUNKS

    def _lighter_bound_s(self, candidate: Candidate) -> float:
        """Recomputing more takes no less time, so the bounds of the plans that recompute a part of it hold too."""
        group, (*family, recompute), *_ = candidate
        bounds_s = [self._own_s.get((group, (*family, fewer)), 0.0) for fewer in self.space.lighter[recompute]]
        return max(bounds_s, default=0.0)

    def _refine(self, group: Group) -> Iterator[tuple[float, Candidate | None]]:
        """Ever higher bounds on the group's remaining plans, and in the end the plans themselves."""
        left = int(np.count_nonzero(group.legal))
        if not self.state_may_fit(group):
            self.too_large += left
            return
        yield self.bounds.least_traffic_s(group), None
        for routed in (False, True) if self.bounds.samples_vary else (True,):
            seconds, gib = self.bounds.of(group, routed)
            places = np.flatnonzero(group.legal & (gib <= self.cap_gib))
            self.too_large, left = self.too_large + left - len(places), len(places)
            if not left:
                return
            yield float(seconds.flat[places].min()), None
        for place in places[np.argsort(seconds.flat[places], kind="stable")]:
            at = tuple(map(int, np.unravel_index(place, seconds.shape)))
            yield float(seconds[at]), Candidate(group, at, gib[at[:3]])

    def _candidates(self, worth_s: Callable[[], float], budget: int) -> Iterator[tuple[float, Candidate]]:
        """In the order of their bounds, while those are at most `worth_s()`."""
        for group in self.space.groups:
            self._wait(0.0, None, self._refine(group))
        while self._heap and self._heap[0][0] <= worth_s():
            is_out_of_simulations = len(self.fitting) >= budget
            if self.effort.is_past() and (self.has_enough or is_out_of_simulations):
                self.limits_met |= {EFFORT} if self.has_enough else set()
                self.limits_met |= {SIMULATIONS} if is_out_of_simulations else set()
                self.unexplored_s = min(self.unexplored_s, max(self._heap[0][0], self.bounds.at_peak_rate_s()))
                return
            least_s, _, candidate, rest = heappop(self._heap)
            if following := next(rest, None):
                self._wait(following[0], following[1], rest)
            if candidate:
                yield least_s, candidate

    def _wait(self, least_s: float, candidate: Candidate | None, rest: Iterator[Any]) -> None:
        heappush(self._heap, (least_s, next(self._turns), candidate, rest))

    @property
    def has_enough(self) -> bool:
        return len(self.ranked) >= self.wanted

    def last_listed_s(self, top: int) -> float:
        return self.ranked[top - 1].seconds if len(self.ranked) >= top else inf

    def closer_bound_s(self, group: Group, at: Index, every_sample: bool) -> float:
        if not (job := self._job(group, at)):
            return inf
        self.effort.count_chunk_bound(job)
        return self.bounds.least_ratio * chunk_bound_s(self.bounds, group, at, job, every_sample)

    def simulate(self, group: Group, at: Index, top: int, may_rank: bool = True) -> float:
        """The step time of a plan that fits."""
        if (group, at) not in self._seconds:
            step = self._step_at(group, at)
            assert step
            self._seconds[group, at] = step.seconds
            self._record(step, group, at, top, may_rank)
        return self._seconds[group, at]

    def _record(self, step: Step, group: Group, at: Index, top: int, may_rank: bool = True) -> None:
        self._listing[step.job.plan] = SIMULATIONS_TO_LIST * self.effort.count_simulation(step)
        found = Simulated(step.seconds, step.peak_reserved_gib, step.job.plan, (group, at[:3]), group, at)
        self.fitting.append(found)
        if may_rank and found.seconds < self._family_s.get(found.family, inf):
            self._family_s[found.family] = found.seconds
            self._rank(found)
            self.effort.promised = sum(self._listing[each.plan] for each in self.ranked[:PLANS_PROMISED])
            self.runs[found.plan] = step.run
            self.runs = {each.plan: self.runs[each.plan] for each in self.ranked[:top] if each.plan in self.runs}

    def search(
        self, top: int, full_front: bool, budget: int, exhaustive: bool, report: Callable[[float], None]
    ) -> None:
        """Scouts, proves what the effort allows, and tunes layouts. An `exhaustive` proof has no limit on effort."""
        self._scout(top, budget, report)
        self.effort.limit = inf if exhaustive else self.effort.limit
        self.explore(top, full_front, budget, report)
        untuned_s = self.last_listed_s(1)
        if "layout" not in self.space.chosen:
            self._lay_out_best(top, budget, report)
            if not self.ranked:
                self._lay_out_smallest(top)
        self.untuned_s = untuned_s if untuned_s < inf else self.last_listed_s(1)
        if self.ranked and self.cap_gib < self.limit_gib:
            self._look_past_headroom()

    def _scout(self, top: int, budget: int, report: Callable[[float], None]) -> None:
        scout = Scout(self)
        for _ in scout.run(top, budget, SCOUT_SHARE):
            report(self.effort.spent / self.effort.limit)
        self._scouted, self._near_misses, self._tight = scout.priced, scout.near_misses, scout.tight

    def left_out(self) -> tuple[int, float]:
        """The shapes that were not priced, and the least time of the other shapes' plans that were not simulated."""
        shapes = {group.shape for group in self.space.groups} - {group.shape for group in self._scouted}
        least_s = {
            group: np.where(group.legal & (gib <= self.cap_gib), s, inf) for group, (s, gib) in self._scouted.items()
        }
        for group, at in self._gib:
            if group in least_s and ((group, at) in self._seconds or not self.fits(group, at)):
                least_s[group][at] = inf
        return len(shapes), float(min((each.min() for each in least_s.values()), default=inf))

    def _lay_out_best(self, top: int, budget: int, report: Callable[[float], None]) -> None:
        """Tunes the layouts of the best plans, and of those that would be among them if they fitted."""
        starts: dict[object, tuple[Group, Index]] = {}
        for pair in zip_longest([(each.group, each.at) for each in self.ranked], self._near_misses):
            for misses, start in enumerate(pair):
                if start and (group := start[0]).pp > 1:
                    starts.setdefault((group, group.stagings[start[1][0]][:2], misses), start)
        until = self.effort.spent + LAYOUT_SHARE * self.effort.limit
        for group, at in list(starts.values())[:PLANS_LAID_OUT]:
            if self.effort.spent < until and len(self.fitting) < budget:
                self._lay_out(group, at, top)
                report(1)

    def _lay_out_smallest(self, top: int) -> None:
        """Before it is said that nothing fits: the plans that come closest, however slow they are."""
        starts: dict[object, tuple[float, Group, Index]] = {}
        for group, (_, all_gib) in self._scouted.items():
            for staging, gib in enumerate(np.where(group.legal, all_gib, inf) if group.pp > 1 else ()):
                at = (staging, *map(int, np.unravel_index(gib.argmin(), gib.shape)))
                key = group, group.stagings[staging][:2]
                if gib.min() < starts.get(key, (MOST_OVERFLOW * self.cap_gib,))[0]:
                    starts[key] = gib.min(), group, at
        for _, group, at in sorted(starts.values(), key=lambda each: each[0])[:PLANS_LAID_OUT]:
            self._lay_out(group, at, top)

    def _lay_out(self, group: Group, at: Index, top: int) -> None:
        if (start := self._start(group, at)) and (step := self._laid_out(start, group, at, self.cap_gib)):
            self._record(step, group, at, top)

    def _look_past_headroom(self) -> None:
        """So that the report can say what the headroom costs."""
        starts = {(group, group.stagings[at[0]][:2]): (group, at) for group, at in reversed(self._tight)}
        for group, at in sorted(starts.values(), key=self._tight.index)[:TIGHT_PLANS_TRIED]:
            if not (step := self._start(group, at)):
                continue
            if group.pp > 1 and "layout" not in self.space.chosen:
                step = self._laid_out(step, group, at, self.limit_gib) or step
            to_beat_s = self.near_limit.seconds if self.near_limit else self.last_listed_s(1)
            if step.fits and step.peak_reserved_gib > self.cap_gib and step.seconds < to_beat_s:
                self.near_limit = step

    def _start(self, group: Group, at: Index) -> Step | None:
        if not (job := self._job(group, at)):
            return None
        self.effort.count_memory(job)
        return Step(job)

    def _laid_out(self, start: Step, group: Group, at: Index, cap_gib: float) -> Step | None:
        """A sketch errs in the memory of the blocks that it moves, so it starts again from a layout that overflows."""
        rates, margin_gib = self.bounds.block_rates(group, at), 0.0
        for _ in range(MOST_SKETCHES):
            sketch, missed = Sketch(start, rates, cap_gib, margin_gib), []
            for layout in better_layouts(sketch, self.effort):
                if job := self._job(group, at, layout=format_layout(layout)):
                    if (step := Step(job)).peak_reserved_gib <= cap_gib and step.fits_host:
                        return step
                    missed.append(step)
            if not missed or not (start := missed[0]).fits_host:
                break
            expected_gib = sketch.gib(cuts_of(start.job.layout)[None])[0]
            if self.ranked and expected_gib.max() > cap_gib:
                break
            margin_gib += max((needed_gib(start, cap_gib) - expected_gib).max(), 0)
        return None

    def explore(self, top: int, full_front: bool, budget: int, report: Callable[[float], None]) -> None:
        """Fills `ranked`. With `full_front`, `fitting` then holds every plan that none beats in time and memory."""
        last_listed_s, family_s = partial(self.last_listed_s, top), self._family_s
        looks = 0
        passes = (False, True) if self.bounds.samples_vary else (False,)
        for least_s, candidate in self._candidates(lambda: inf if full_front else last_listed_s(), budget):
            group, at, least_gib, _ = candidate
            if (group, at) in self._seconds:
                continue
            looked_at = candidate.looks == len(passes)
            family, to_beat_gib = (group, at[:3]), -inf
            may_rank = least_s <= min(last_listed_s(), family_s.get(family, inf))
            knows_memory = looked_at or (not full_front and self._has_few_chunks(candidate))
            may_rank = may_rank and not (knows_memory and self.recomputes_needlessly(group, at, least_gib))
            if full_front:
                to_beat_gib = min((each.reserved_gib for each in self.fitting if each.seconds <= least_s), default=inf)
            if not may_rank and least_gib[at[3]] >= to_beat_gib:
                continue
            if len(self.fitting) >= budget:
                self.unexplored_s = min(self.unexplored_s, least_s)
                self.limits_met.add(SIMULATIONS)
                break
            if not looked_at and not full_front and (lighter_s := self._lighter_bound_s(candidate)) > least_s:
                self._wait(lighter_s, candidate, iter(()))
                continue
            if not candidate.looks and (looks := looks + 1) > LOOKS_PER_SIMULATION * budget:
                self.unexplored_s = least_s  # what is left of the budget goes to the plans already looked at
                self.limits_met.add(SIMULATIONS)
                self._heap = sorted(each for each in self._heap if each[2] and each[2].looks)
                continue
            if knows_memory and not looked_at and not self.fits(group, at):
                continue
            if not looked_at:
                if (closer_s := max(self.closer_bound_s(group, at, passes[candidate.looks]), least_s)) < inf:
                    self._own_s[group, at] = closer_s
                    self._wait(closer_s, candidate._replace(looks=candidate.looks + 1), iter(()))
                continue
            if self.fits(group, at) and (may_rank or self._gib[group, at] < to_beat_gib):
                self.simulate(group, at, top, may_rank)
                proved = 0 if full_front else (least_s / last_listed_s()) ** 16
                report(max(len(self.fitting) / budget, self.effort.spent / self.effort.limit, proved))
        self._heap.clear()  # its generators refer to the explorer, and would keep its routing samples alive

    def _rank(self, found: Simulated) -> None:
        """Plans of exactly equal time and memory differ in name only, so the first stands for all."""
        self.ranked = [each for each in self.ranked if each.family != found.family]
        if all(each[:2] != found[:2] for each in self.ranked):
            insort(self.ranked, found, key=lambda each: each[:2])

    def any_fits(self, budget: int) -> bool:
        """From memory alone, by looking at `budget` plans at most."""
        for group in sorted(filter(self.state_may_fit, self.space.groups), key=self.bounds.least_state_gib):
            gib = self.bounds.of(group, routed=False)[1]
            places = np.flatnonzero(group.legal & (gib <= self.cap_gib))
            for place in places[np.argsort(gib.flat[places], kind="stable")]:
                if (budget := budget - 1) < 0:
                    return False
                if self.fits(group, tuple(map(int, np.unravel_index(place, gib.shape)))):
                    return True
        return False

    def written_out(self, plan: Plan) -> Step:
        """Every choice of the search is written out, so that the plan does not depend on the rules for open fields."""
        space = self.space
        idle = {"fsdp_reshard": not plan.fsdp, "fsdp": plan.zero != 2 or not plan.fsdp, "tp_overlap": plan.tp == 1}
        names = {name for name in SEARCHED if not idle.get(name)} | space.chosen.keys()
        scenario = space.scenario.with_plan(
            space.scenario.plan.replace(**{name: getattr(plan, name) for name in names})
        )
        step = prepare(scenario, self.bounds.shared)
        if plan in self.runs and step.job.plan.__dict__ == plan.__dict__:
            step.run = self.runs[plan]
        return step

    def listed(self, plan: Plan) -> RankedPlan:
        return ranked_plan(self.written_out(plan))

    def smallest(self, budget: int) -> Plan | None:
        """The plan that needs the least memory."""
        groups = sorted(self.space.groups, key=self.bounds.least_state_gib)
        best: tuple[float, Plan | None] = (inf, None)
        for group in groups:
            if self.bounds.least_state_gib(group) >= best[0]:
                break
            gib = np.where(group.legal, self.bounds.of(group, routed=False)[1], inf)
            while gib.min() < best[0] and (budget := budget - 1) >= 0:
                at = tuple(map(int, np.unravel_index(gib.argmin(), gib.shape)))
                gib[at], counted = inf, self.too_large
                if (step := self._step_at(group, at)) and self._gib[group, at] < best[0]:
                    best = self._gib[group, at], step.job.plan
                self.too_large = counted
        return best[1]
