"""The plans that a search covers: the values of each open field, and which combinations are legal.

There are up to millions, so they are never listed. A plan is a shape, a sharding, a staging and a set of options, and
legality is asked once for each part and for what that part depends on.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, islice, product
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError, divisors
from moesim.model.layout import AUTO, COUNT_ENDS, EVEN, format_layout, is_layout_string, parse_layout, splits_evenly
from moesim.routing.placement import NAMED_PLACEMENTS, count_slots, resolve_placement
from moesim.scenario.scenario import Scenario
from moesim.search.wording import describe_changes, describe_held
from moesim.software.frameworks import FRAMEWORKS
from moesim.train.plan.defaults import complete_plan, holds_degrees
from moesim.train.plan.fields import Plan
from moesim.train.plan.legality import MAX_EXPERT_RANKS, IllegalPlan, modules_lacking
from moesim.train.plan.libraries import dispatcher_limits
from moesim.train.plan.support import can_overlap_tp
from moesim.train.schedules import SCHEDULES
from moesim.train.stages import light_ends_layout

MAX_TP = 8
MAX_PP = 64
MIN_CP_TOKENS = 2048
MIN_EXPERT_WIDTH = 1024
MAX_RANK_TOKENS = 16_384
USUAL_VP = (2, 3, 4, 6, 8, 12)
MAX_VP = 24
MAX_LIGHT_ENDS_VP = 8
MAX_GROUPS = 200_000
REASONS_SHOWN = 3
CHEAP_MODULES = ("layernorm", "mhc", "mla_up_proj", "moe_act")
OVERLAPS = ((False, False), (False, True), (True, False))  # a2a_overlap, shared_expert_overlap
SEARCHED = (
    *("tp", "cp", "ep", "etp", "micro_batch", "zero", "fsdp", "fsdp_reshard", "pp", "schedule", "vp"),
    *("layout", "dispatcher", "a2a_overlap", "shared_expert_overlap", "tp_overlap", "recompute"),
)
OPTIONAL_DEGREES = ("tp", "cp", "pp", "ep")
_OPTION_FIELDS = {"dispatcher", "a2a_overlap", "shared_expert_overlap", "recompute", "dispatcher_sms", "cuda_graphs"}
_BATCH_FIELDS = {"micro_batch", "schedule", "vp", "layout"}

Fields = dict[str, Any]
Mask = NDArray[np.bool_]


class Shape(NamedTuple):
    """What decides the work of one layer on one GPU."""

    tp: int
    cp: int
    ep: int
    etp: int
    micro_batch: int


class Staging(NamedTuple):
    schedule: str
    vp: int
    layout: str


@dataclass(frozen=True, eq=False)
class Group:
    """The plans of one shape, sharding and pipeline depth."""

    shape: Shape
    sharding: Fields
    pp: int
    stagings: tuple[Staging, ...]
    legal: Mask
    """[staging, overlap, dispatcher, recompute]."""


def held_degrees(scenario: Scenario) -> list[str]:
    """The open degrees that stay at 1, since a trainer that spreads no experts unless asked may well lack them."""
    plan = scenario.plan
    if not holds_degrees(plan) or scenario.gpus == 1:
        return []
    applies = {"pp": FRAMEWORKS[plan.framework].runs.pipelines, "ep": scenario.model.experts}
    return [name for name in OPTIONAL_DEGREES if name not in plan.model_fields_set and applies.get(name, True)]


class Space:
    def __init__(self, scenario: Scenario, any_framework: bool = False, also: Collection[str] = ()) -> None:
        """`also` names degrees to search that would be held at 1."""
        self.scenario, self.any_framework = scenario, any_framework
        self.held = [] if any_framework else [name for name in held_degrees(scenario) if name not in also]
        self.model, self.gpus, plan = scenario.model, scenario.gpus, scenario.plan
        self.chosen: Fields = {name: getattr(plan, name) for name in plan.model_fields_set}
        self.slots = count_slots(scenario.placement, self.model)
        self.rejected: Counter[str] = Counter()
        self._frameworks = [each.runs for name, each in FRAMEWORKS.items() if any_framework or name == plan.framework]
        self._is_fsdp2 = plan.software.fsdp2 and not any_framework
        self._verdicts: dict[object, Any] = {}
        self._errors: dict[str, tuple[int, IllegalPlan]] = {}
        self._common_reasons: dict[int, tuple[list[str], Plan]] = {}
        """For each part: what the framework has against every plan that got so far, and one of those plans."""

        self.dispatchers = self._values("dispatcher", self._offered("dispatchers") if self.slots else ["alltoall"])
        self.overlaps = self._overlaps()
        self.recomputes = self._values("recompute", self._recomputes())
        self.lighter = [
            [at for at, fewer in enumerate(self.recomputes[:number]) if modules == ("full",) or {*fewer} < {*modules}]
            for number, modules in enumerate(self.recomputes)
        ]
        """For each recomputation, those that repeat only a part of it, and so take no longer."""
        if "activations" in plan.offload:  # what is recomputed need not cross the host link
            self.lighter = [[] for _ in self.recomputes]
        self.groups = list(self._groups())
        self.count = sum(int(np.count_nonzero(group.legal)) for group in self.groups)

    @property
    def questions(self) -> int:
        """Of legality, that it has asked."""
        return len(self._verdicts)

    def fields(self, group: Group, index: Iterable[Any]) -> Fields:
        """Of the plan at one place in `group.legal`."""
        staging, *options = index
        degrees = self._degrees(group.shape, group.sharding, group.pp)
        return degrees | group.stagings[staging]._asdict() | self._options(*options)

    def plan(self, fields: Fields, without: Iterable[str] = ()) -> Plan:
        """Complete, with the user's choices. Raises IllegalPlan, also where the framework cannot run it."""
        values = {name: value for name, value in self.chosen.items() if name not in without} | fields
        scenario, draft = self.scenario, self.scenario.plan.model_copy(update=_DEFAULTS | values)
        draft.model_fields_set.intersection_update(values)
        plan = complete_plan(draft, self.model, scenario.topology, self.gpus, self.slots)
        if self.any_framework:  # no framework lifts the limits of a dispatcher
            for reason in dispatcher_limits(plan, scenario.topology, self.gpus):
                raise IllegalPlan(reason, "dispatcher", reason)
            return plan
        reasons = scenario.unsupported(plan)
        shared, _ = self._common_reasons.get(part := -len(set(without)), (reasons, plan))
        self._common_reasons[part] = [each for each in shared if each in reasons], plan
        if reasons:
            raise IllegalPlan(reasons[0], "framework", reasons[0])
        return plan

    def first_plan(self, group: Group) -> Plan:
        return self.plan(self.fields(group, np.unravel_index(group.legal.argmax(), group.legal.shape)))

    def _values(self, name: str, candidates: Iterable[Any]) -> list[Any]:
        if name in self.held:
            return [1]
        return [self.chosen[name]] if name in self.chosen else list(candidates)

    def _offered(self, feature: str) -> list[Any]:
        return list(dict.fromkeys(value for each in self._frameworks for value in getattr(each, feature)))

    def _overlaps(self) -> list[tuple[bool, bool]]:
        def switches(name: str, applies: object) -> list[bool]:
            offered = bool(applies) and any(getattr(each, name) for each in self._frameworks)
            return self._values(name, {False, offered})

        shared = switches("shared_expert_overlap", self.model.shared_experts)
        both = list(product(switches("a2a_overlap", self.slots), shared))
        return [each for each in OVERLAPS if each in both] or both

    def _recomputes(self) -> list[tuple[str, ...]]:
        """Subsets come before their supersets."""
        model = self.model
        lacking = modules_lacking(model) | ({"mlp"} - model.modules)
        offered = [name for name in self._offered("recompute") if name not in lacking]
        cheap = [name for name in CHEAP_MODULES if name in offered]
        found = [names for size in range(len(cheap) + 1) for names in combinations(cheap, size)]
        if "mlp" in offered:
            found += [("mlp",), ("mla_up_proj", "mlp") if "mla_up_proj" in cheap else ("mlp",), (*cheap, "mlp")]
            found = [names for names in found if not {"mhc", "mlp"} <= set(names)]
        if "shared_experts" in offered and model.shared_experts:
            found += [(*cheap, *(["mlp"] if "mlp" in offered and "mhc" not in cheap else []), "shared_experts")]
        if "moe" in offered:
            found += [tuple(name for name in offered if name in ("layernorm", "mla_up_proj", "mlp", "moe"))]
        if "gdn" in offered:
            found += [(*cheap, "gdn"), tuple(name for name in offered if name in ("layernorm", "mlp", "moe", "gdn"))]
        found += [(name,) for name in ("selective", "full") if name in offered]
        return list(dict.fromkeys(tuple(sorted(names)) for names in found))

    def _shapes(self) -> Iterator[Shape]:
        model, gpus, seq_len = self.model, self.gpus, self.scenario.plan.seq_len
        sizes = divisors(gpus)
        tps = [
            n for n in sizes if n <= MAX_TP and all(each.copied or each.number % n == 0 for each in model.head_counts)
        ]
        cps = [n for n in sizes if n == 1 or (seq_len // n >= MIN_CP_TOKENS and seq_len % n == 0)]
        eps = [n for n in sizes if n <= MAX_EXPERT_RANKS and (self.slots or 1) % n == 0 and self._suits_placement(n)]
        splits = any(each.expert_tp for each in self._frameworks)
        etps = [n for n in sizes if n == 1 or (splits and n <= MAX_TP and model.expert_width // n >= MIN_EXPERT_WIDTH)]
        axes = {"ep": eps, "etp": etps, "tp": tps, "cp": cps}
        for ep, etp, tp, cp in product(*(self._values(*axis) for axis in axes.items())):
            batches = [2**n for n in range(17) if not n or 2**n * seq_len <= MAX_RANK_TOKENS * tp * cp // etp]
            for size in self._values("micro_batch", batches):
                yield Shape(tp, cp, ep, etp, size)

    def _suits_placement(self, ep: int) -> bool:
        try:
            if self.scenario.placement not in NAMED_PLACEMENTS:
                resolve_placement(self.scenario.placement, self.model, ep)
        except InputError:
            return False
        return True

    def _shardings(self) -> list[Fields]:
        if self.chosen.keys() & {"zero", "fsdp"}:
            return [{}]
        stages = {*self._offered("zero_stages")}
        if 1 in stages or self.scenario.plan.host_share:  # stage 1 beats it, and only a sharded optimizer is offloaded
            stages.discard(0)
        return [{"zero": stage} for stage in sorted(stages)]

    def _repeats_another(self, schedule: str, pp: int) -> bool:
        if pp == 1:
            return schedule != "1f1b"
        each = SCHEDULES[schedule]  # a mirrored one is repeated at another depth
        return pp >= (each.never_best_from_pp or inf) and not (each.mirrored and "pp" in self.chosen)

    def _stagings(self, pp: int) -> tuple[Staging, ...]:
        units, layout, found = self.model.layers + 2, self.chosen.get("layout", AUTO), []
        for schedule in self._values("schedule", self._offered("schedules")):
            if "schedule" not in self.chosen and self._repeats_another(schedule, pp):
                continue
            if fixed_vp := SCHEDULES[schedule].vp:
                vps = [fixed_vp]
            elif is_layout_string(layout):
                vps = [max(len(parse_layout(layout)) // pp, 2)]
            else:
                evenly = {n for n in range(2, MAX_VP + 1) if not units % (pp * n) or not self.model.layers % (pp * n)}
                evenly |= {n for n in range(2, MAX_LIGHT_ENDS_VP + 1) if light_ends_layout(self.model, pp * n)}
                vps = sorted(n for n in {*USUAL_VP, *evenly} if n == 2 or pp * n <= units)
            for vp in self._values("vp", vps):
                stages = SCHEDULES[schedule].stages(pp, vp)
                layouts = [
                    AUTO,
                    *(each for each in (EVEN, COUNT_ENDS) if stages > 1 and splits_evenly(self.model, stages, each)),
                ]
                if light_ends := light_ends_layout(self.model, stages):
                    layouts.append(format_layout(light_ends))
                found += [Staging(schedule, vp, each) for each in self._values("layout", layouts)]
        return tuple(found)

    def _degrees(self, shape: Shape, sharding: Fields, pp: int) -> Fields:
        if sharding.get("zero") == 2 and self._is_fsdp2:  # its stage 2 is FSDP that keeps the weights gathered
            sharding = sharding | {"fsdp": max(self.gpus // (shape.tp * pp), 1)}
        return shape._asdict() | sharding | {"pp": pp, "tp_overlap": self._hides_tp(shape)}

    def _hides_tp(self, shape: Shape) -> bool:
        if (key := ("tp_overlap", shape.tp, shape.cp)) not in self._verdicts:
            draft = self.scenario.plan.model_copy(update=shape._replace(micro_batch=1)._asdict())
            self._verdicts[key] = self.chosen.get(
                "tp_overlap", can_overlap_tp(draft, self.model, self.scenario.topology)
            )
        return self._verdicts[key]

    def _options(self, overlap: int, dispatcher: int, recompute: int) -> Fields:
        overlaps = dict(zip(("a2a_overlap", "shared_expert_overlap"), self.overlaps[overlap], strict=True))
        return overlaps | {"dispatcher": self.dispatchers[dispatcher], "recompute": self.recomputes[recompute]}

    def _broken_rule(self, key: object, fields: Fields, without: Iterable[str] = ()) -> str:
        if key not in self._verdicts:
            try:
                self.plan(fields, without)
                self._verdicts[key] = ""
            except IllegalPlan as error:
                self._verdicts[key] = error.rule
                self._errors.setdefault(error.rule, (-len(set(without)), error))
        return self._verdicts[key]

    def why_empty(self) -> str:
        """A rule of a later part was met by every plan that got so far, so the latest rules say most."""

        def lateness(reason: str) -> tuple[int, bool]:
            part, error = self._errors[reason]
            return part, error.fields[0] in self.chosen or error.fields[0] not in SEARCHED

        latest = max(map(lateness, self.rejected), default=None)
        reasons = [reason for reason in self.rejected if lateness(reason) == latest][:REASONS_SHOWN]
        lines, remedy = [f"  {self._errors[reason][1]}" for reason in reasons], ""
        if any(self._errors[reason][1].fields == ("framework",) for reason in reasons):
            remedy = "Change plan.framework"
        if latest and latest[0] in self._common_reasons and (shared := self._common_reasons[latest[0]])[0]:
            lines, remedy = [f"  {reason}" for reason in shared[0]], self._remedy(*shared)
        if remedy:
            lines.append(f"{remedy}, or pass --any-framework to search regardless.")
        if self.held:
            lines.append(describe_held(self.held))
        return "\n".join([f"no plan with the scenario's choices can run on {self.gpus:,} GPUs:", *lines])

    def _remedy(self, reasons: list[str], plan: Plan) -> str:
        """The user's fields that the reasons name, if their usual values answer them all."""
        names = [name for name in self.chosen if name in re.findall(r"\w+", " ".join(reasons))]
        for opened in (*([name] for name in sorted(names)), sorted(names)):
            with suppress(InputError):
                draft = plan.replace(**dict.fromkeys(opened))
                usual = complete_plan(draft, self.model, self.scenario.topology, self.gpus, self.slots)
                if not set(reasons) & set(self.scenario.unsupported(usual)):
                    return f"Set {describe_changes({f'plan.{name}': getattr(usual, name) for name in opened})}"
        return "Change what the scenario sets or plan.framework"

    def _groups(self) -> Iterator[Group]:
        deepest = min(MAX_PP, self.model.layers + 2) if any(each.pipelines for each in self._frameworks) else 1
        depths = self._values("pp", [n for n in divisors(self.gpus) if n <= deepest])
        stagings, shardings = {pp: self._stagings(pp) for pp in depths}, list(enumerate(self._shardings()))
        masks: dict[object, tuple[Mask, Counter[str]]] = {}
        uses: Counter[object] = Counter()
        shapes = list(islice(self._shapes(), MAX_GROUPS + 1))
        if len(shapes) * len(depths) * len(shardings) > MAX_GROUPS:
            raise InputError(
                f"the open degrees, micro_batch and zero make over {MAX_GROUPS:,} combinations, which is the limit of "
                "a search. Set plan.tp, plan.cp or plan.micro_batch."
            )
        for shape, pp, (number, sharding) in product(shapes, depths, shardings):
            if rule := self._degree_broken_rule(shape, sharding, pp, number):
                self.rejected[rule] += len(stagings[pp]) * int(self._distinct(shape.ep > 1).sum())
                continue
            key = (pp, shape.tp * shape.cp, shape.micro_batch, *self._expert_spread(shape))
            if key not in masks:
                masks[key] = self._legal(shape, sharding, pp, stagings[pp])
            uses[key] += 1
            if masks[key][0].any():
                yield Group(shape, sharding, pp, stagings[pp], masks[key][0])
        for each, times in uses.items():
            self.rejected.update({reason: count * times for reason, count in masks[each][1].items()})

    def _expert_spread(self, shape: Shape) -> tuple[object, ...]:
        """All that the rules for options ask of a shape."""
        if (key := ("spread", shape)) not in self._verdicts:
            plan, topology = self.scenario.plan, self.scenario.topology
            drafts = (plan.model_copy(update=shape._asdict() | {"dispatcher": name}) for name in self.dispatchers)
            limits = [next(dispatcher_limits(draft, topology, self.gpus), "") for draft in drafts]
            self._verdicts[key] = shape.ep > 1, shape.etp > 1, shape.ep * shape.etp > topology.gpus_per_domain, *limits
        return self._verdicts[key]

    def _degree_broken_rule(self, shape: Shape, sharding: Fields, pp: int, number: int) -> str:
        """Asked of a plan whose batch, schedule and options cannot be at fault."""
        if (key := (*shape[:4], pp, number)) in self._verdicts:
            return self._verdicts[key]
        batch = {"micro_batch": 1, "global_batch": max(self.gpus // (shape.tp * shape.cp), 1), "schedule": "1f1b"}
        fields = self._degrees(shape, sharding, pp) | batch | _PLAIN_OPTIONS
        return self._broken_rule(key, fields, _OPTION_FIELDS | _BATCH_FIELDS)

    def _distinct(self, spread: bool) -> Mask:
        """Without expert parallelism, dispatchers and overlaps are all one plan."""
        if (key := ("distinct", spread)) not in self._verdicts:
            self._verdicts[key] = np.full((len(self.overlaps), len(self.dispatchers), len(self.recomputes)), spread)
            self._verdicts[key][0, 0] = True
        return self._verdicts[key]

    def _legal(
        self, shape: Shape, sharding: Fields, pp: int, stagings: tuple[Staging, ...]
    ) -> tuple[Mask, Counter[str]]:
        degrees, distinct = self._degrees(shape, sharding, pp), self._distinct(shape.ep > 1)
        legal, broken = np.zeros((len(stagings), *distinct.shape), bool), Counter[str]()
        for at, staging in enumerate(stagings):
            fields = degrees | staging._asdict()
            plain, usual_layout = fields | _PLAIN_OPTIONS, {"layout": self.chosen.get("layout", AUTO)}
            batch_key = ("batch", pp, shape.tp * shape.cp / shape.micro_batch, shape.micro_batch > 1, staging[:2])
            rule = self._broken_rule(batch_key, plain | usual_layout, _OPTION_FIELDS)
            if rule := rule or self._broken_rule(("layout", pp, staging), plain, _OPTION_FIELDS):
                broken[rule] += int(distinct.sum())
                continue
            key = ("options", pp > 1, staging.schedule, *self._expert_spread(shape))
            if key not in self._verdicts:
                reasons = np.full(distinct.shape, "", object)
                for index in zip(*np.nonzero(distinct), strict=True):
                    reasons[index] = self._broken_rule((key, index), fields | self._options(*index))
                self._verdicts[key] = distinct & (reasons == ""), Counter(reasons[reasons != ""].tolist())
            legal[at] = self._verdicts[key][0]
            broken.update(self._verdicts[key][1])
        return legal, broken


_DEFAULTS = {name: field.default for name, field in Plan.model_fields.items() if not field.is_required()}
_PLAIN_OPTIONS = {"dispatcher": "alltoall", "a2a_overlap": False}
