"""What would make a scenario fit that has no fitting plan: the loss kernel, offload, LoRA, or more GPUs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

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
        """A plan that changes fields which the user set: one if that will do. It offloads less than `needed` does."""
        given = scenario.plan.given()
        singles = [opened for names in MEMORY_SETTINGS if (opened := dict.fromkeys(given.keys() & names))]
        everything = dict.fromkeys(name for names in MEMORY_SETTINGS for name in names if name in given)
        offloads = OFFLOADS if needed is None else OFFLOADS[: OFFLOADS.index(needed.get("offload", []))]
        if not (singles and offloads):
            return None
        if (changes := self.least_changes(with_changes(scenario, everything), offloads)) is None:
            return None
        offloads, opened = OFFLOADS[: OFFLOADS.index(changes.get("offload", [])) + 1], everything
        for single in singles if len(singles) > 1 else ():
            if (found := self.least_changes(with_changes(scenario, single), offloads)) is not None:
                opened, changes = single, found
                break
        if not (best := self._offer(with_changes(scenario, opened), changes)):
            return None
        resolved = best.result.plan
        return replace(
            best, changes={name: resolved[name] for name in opened if resolved[name] != given[name]} | changes
        )

    def _on_larger(self, scenario: Scenario, changes: Fields) -> tuple[Scenario, Fields] | None:
        """The first larger cluster on which a plan fits, and a larger batch if its GPUs cannot share this one."""
        plan = scenario.plan
        for larger in _larger(scenario):
            if self._fits(larger, changes):
                return larger, {}
            sequences = plan.micro_batch * max(plan.dp(larger.gpus), 1)
            batch = {"global_batch": -(-plan.global_batch // sequences) * sequences}
            changed = with_changes(larger, changes)
            if plan.global_batch % sequences and cluster_may_hold_state(changed):
                if not self.space_of(changed).groups and self._fits(changed, batch):
                    return larger, batch
        return None

    def on_more_gpus(self, scenario: Scenario) -> RankedPlan | None:
        found = self._on_larger(scenario, {})
        return found and self._offer(*found)

    def with_lora(self, scenario: Scenario) -> RankedPlan | None:
        """With the widest base weights that fit: on the scenario's GPUs, or else on the fewest."""
        plan = scenario.plan
        if plan.lora_rank or not FRAMEWORKS[plan.framework].runs.lora:
            return None
        options = [{"lora_rank": LORA_RANK} | base for base in _offered(plan, "base_weights", BASE_WEIGHTS) or [{}]]
        changes = self._first_fitting(scenario, options)
        if not changes and (found := self._on_larger(scenario, _loss_changes(plan)[-1] | options[-1])):
            scenario, batch = found
            changes = self._first_fitting(scenario, [each | batch for each in options])
        return self._offer(scenario, changes) if changes else None
