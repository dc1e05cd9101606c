"""What would make a scenario fit that has no fitting plan: the loss kernel, offload, LoRA, or more GPUs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from moesim.hardware.topology import MAX_GPUS, NAMED_ALLOCATIONS
from moesim.scenario.scenario import Scenario
from moesim.search.bounds import cluster_may_hold_state
from moesim.search.explore import Explorer
from moesim.search.ranking import RankedPlan
from moesim.search.space import Fields, Space
from moesim.software.frameworks import FRAMEWORKS, release_of
from moesim.train.plan.fields import Plan

LOSS_KERNELS = ("plain", "fused", "chunked")  # each holds fewer logits than the one before
OFFLOADS: tuple[list[str], ...] = (  # cheapest first
    [],
    ["activations"],
    ["optimizer"],
    ["activations", "optimizer"],
    ["optimizer", "parameters"],
    ["activations", "optimizer", "parameters"],
)
BASE_WEIGHTS = ("bf16", "fp8", "int4")  # not MXFP4, which only a checkpoint made in it has
LORA_RANK = 16
MEMORY_SETTINGS = (("loss_kernel",), ("recompute",), ("micro_batch",), ("zero", "fsdp", "fsdp_reshard"), ("offload",))
GROWTH = (1.5, 2, 3, 4, 6, 8, 16, 32, 64, 128, 256)
NODES_COUNTED = 8
OFFER_SIMULATIONS = 10


def with_changes(scenario: Scenario, changes: Fields) -> Scenario:
    """Of the plan's fields. None opens one."""
    return scenario.with_plan(scenario.plan.replace(**changes)) if changes else scenario


def _offered(plan: Plan, name: str, values: Sequence[str]) -> list[Fields]:
    """A change to each of the values that the framework has; none if the user set the field."""
    has = FRAMEWORKS[plan.framework].runs.switches.get(name, values)
    return [{name: value} for value in values if value in has and name not in plan.model_fields_set]


def _loss_changes(plan: Plan) -> list[Fields]:
    """None first, and the leanest kernel last."""
    usual = release_of(plan.framework, plan.release).defaults.get("loss_kernel", plan.loss_kernel)
    return [{}, *_offered(plan, "loss_kernel", LOSS_KERNELS[LOSS_KERNELS.index(usual) + 1 :])]


def _offload_changes(plan: Plan, offloads: Sequence[list[str]]) -> list[Fields]:
    if "offload" in plan.model_fields_set:
        return [{}]
    has = set(FRAMEWORKS[plan.framework].runs.offload)
    return [{"offload": list(names)} if names else {} for names in offloads if has.issuperset(names)]


def _openings(plan: Plan) -> list[Fields]:
    """Of the user's settings that cost memory: none, each alone, and all."""
    singles = [[name for name in names if name in plan.model_fields_set] for names in MEMORY_SETTINGS]
    return [dict.fromkeys(names) for names in dict.fromkeys(map(tuple, ([], *singles, chain(*singles))))]


def _larger(scenario: Scenario) -> Iterator[Scenario]:
    gpus, node = scenario.gpus, scenario.topology.gpus_per_node
    counts = {int(gpus * factor) for factor in GROWTH} | {2**power for power in range(19)}
    counts |= {node * nodes for nodes in range(1, NODES_COUNTED + 1)}
    listed = scenario.topology.allocation not in NAMED_ALLOCATIONS  # and then too few
    for count in sorted(n for n in counts if gpus < n <= min(gpus * GROWTH[-1], MAX_GPUS)):
        if count <= node or count % node == 0:
            yield scenario.override({"gpus": count} | ({"topology.allocation": "packed"} if listed else {}))


class Remedies:
    def __init__(self, space_of: Callable[[Scenario], Space], headroom: float, budget: int) -> None:
        self.space_of, self.headroom, self.budget = space_of, headroom, budget
        self._found: dict[tuple[int, str], Explorer | None] = {}

    def _explorer(self, scenario: Scenario) -> Explorer | None:
        """Of a space in which a plan fits. The degrees that are seldom best make it far larger, so they come second."""
        if (key := (scenario.gpus, repr(scenario.plan.given()))) not in self._found:
            seldom = {"cp", "etp", *(["tp"] if scenario.model.experts else [])} - scenario.plan.model_fields_set
            tried = (with_changes(scenario, dict.fromkeys(sorted(seldom), 1)), scenario) if seldom else (scenario,)
            spaces = map(self.space_of, tried if cluster_may_hold_state(scenario) else ())
            explorers = (Explorer(space, self.headroom) for space in spaces if space.groups)
            self._found[key] = next((each for each in explorers if each.any_fits(self.budget)), None)
        return self._found[key]

    def _fits(self, scenario: Scenario, changes: Fields) -> bool:
        return self._explorer(with_changes(scenario, changes)) is not None

    def _offer(self, scenario: Scenario, changes: Fields) -> RankedPlan | None:
        """The best plan of a short search."""
        if explorer := self._explorer(with_changes(scenario, changes)):
            for budget in (OFFER_SIMULATIONS, self.budget):
                explorer.explore(1, False, budget, lambda share: None)
                if explorer.ranked:
                    return replace(explorer.listed(explorer.ranked[0].plan), changes=changes)
        return None

    def _first_fitting(self, scenario: Scenario, options: Sequence[Fields]) -> Fields | None:
        """The first of `options` that fits with some loss kernel, and that kernel if it takes one."""
        *others, leanest = _loss_changes(scenario.plan)
        for option in options:
            if self._fits(scenario, leanest | option):
                return next((loss for loss in others if self._fits(scenario, loss | option)), leanest) | option
        return None

    def least_changes(self, scenario: Scenario, offloads: Sequence[list[str]] = OFFLOADS) -> Fields | None:
        """To the loss kernel and to offload, where they are open, after which a plan fits."""
        return self._first_fitting(scenario, _offload_changes(scenario.plan, offloads))

    def with_other_settings(self, scenario: Scenario, needed: Fields | None) -> RankedPlan | None:
        """A plan that changes fields which the user set. It offloads less than `needed` does, if that has a plan."""
        offloads = OFFLOADS if needed is None else OFFLOADS[: OFFLOADS.index(needed.get("offload", []))]
        if not (offloads and (everything := _openings(scenario.plan)[-1])):
            return None
        if (changes := self.least_changes(with_changes(scenario, everything), offloads)) is None:
            return None
        offloads = OFFLOADS[: OFFLOADS.index(changes.get("offload", [])) + 1]
        return self._with_least_opened(scenario, lambda opened: self.least_changes(opened, offloads))

    def _with_least_opened(
        self, scenario: Scenario, changes_for: Callable[[Scenario], Fields | None]
    ) -> RankedPlan | None:
        given = scenario.plan.given()
        for names in _openings(scenario.plan):
            changes = changes_for(opened := with_changes(scenario, names))
            if changes is not None and (plan := self._offer(opened, changes)):
                resolved = plan.result.plan
                moved = {name: resolved[name] for name in names if resolved[name] != given[name]}
                return replace(plan, changes=moved | changes)
        return None

    def _on_larger(self, scenario: Scenario) -> tuple[Scenario, Fields] | None:
        """The first larger cluster on which a plan fits, and a larger batch if its GPUs cannot share this one."""
        plan = scenario.plan
        for larger in filter(cluster_may_hold_state, _larger(scenario)):
            if self._fits(larger, {}):
                return larger, {}
            sequences = plan.micro_batch * max(plan.dp(larger.gpus), 1)
            batch = {"global_batch": -(-plan.global_batch // sequences) * sequences}
            if plan.global_batch % sequences and not self.space_of(larger).groups and self._fits(larger, batch):
                return larger, batch
        return None

    def on_more_gpus(self, scenario: Scenario) -> RankedPlan | None:
        found = self._on_larger(scenario)
        return self._offer(*found) if found else None

    def with_lora(self, scenario: Scenario) -> RankedPlan | None:
        """With the widest base weights that fit: on the scenario's GPUs, or else on the fewest."""
        plan = scenario.plan
        if plan.lora_rank or not FRAMEWORKS[plan.framework].runs.lora:
            return None
        options = [{"lora_rank": LORA_RANK} | base for base in _offered(plan, "base_weights", BASE_WEIGHTS) or [{}]]
        if scenario.model.experts and options[-1].get("base_weights") == "int4":
            options[-1] |= {} if "quantized_experts" in plan.model_fields_set else {"quantized_experts": True}
        if offer := self._with_least_opened(scenario, lambda opened: self._first_fitting(opened, options)):
            return offer
        leanest: Fields = {name: None for name in _openings(plan)[-1] if name != "offload"}
        leanest |= _loss_changes(plan.replace(**leanest))[-1] | options[-1]
        if not (found := self._on_larger(with_changes(scenario, leanest))):
            return None
        larger, batch = found
        options = [each | batch for each in options]
        return self._with_least_opened(larger.with_plan(plan), lambda opened: self._first_fitting(opened, options))
