"""The pool whose experts are placed, the step that it really runs, and the scenario with a new placement in it."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from moesim.base.errors import InputError
from moesim.results.serving.result import ServingResult
from moesim.results.serving.simulate import mean_shape
from moesim.routing.placement import Placement
from moesim.routing.spec import Routing
from moesim.scenario.serving import ServingScenario
from moesim.serve.experts import SERVED_PLACEMENTS
from moesim.serve.pools import Pool
from moesim.serve.service import Service
from moesim.serve.step import StepShape

Phase = Literal["decode", "prefill"]
BUSY = 0.9  # of its time; a prefill pool above it sets the pace


@dataclass(frozen=True)
class Target:
    scenario: ServingScenario
    phase: Phase
    index: int
    """Of the pool, in `Service.pools`."""
    field: str
    """Of the scenario, that holds the pool's placement."""
    shape: StepShape
    """The phase's mean step under the scenario's workload."""
    pinned: dict[str, str]
    """The other pool's placement, where it would otherwise change with this one."""

    def pool(self, service: Service) -> Pool:
        return service.pools[self.index]

    def settings(self, placement: Placement) -> dict[str, str | int]:
        """What must be set beside the placement itself."""
        given, redundant = self.scenario.serve.redundant_experts, placement.slot_count - self.scenario.model.experts
        if self.field == "placement" and given not in (None, redundant):
            return {**self.pinned, "serve.redundant_experts": redundant}
        return {**self.pinned}

    def variant(self, routing: Routing, placement: Placement | None) -> ServingScenario:
        """None is the scenario's own placement."""
        scenario = self.scenario
        if placement is not None:
            if settings := self.settings(placement):
                reread = scenario.override(settings)
                kept = {name: getattr(reread, name) for name in ("serve", "prefill_placement", "document", "overrides")}
                scenario = replace(scenario, **kept)
            scenario = replace(scenario, **{self.field: placement})  # type: ignore[arg-type]
        return replace(scenario, routing=routing)

    def step_time_s(self, service: Service) -> float:
        return sum(service.costs(self.pool(service)).time(*self.shape))

    def held(self, service: Service) -> Placement:
        """With a row for each MoE layer."""
        slots = service.costs(self.pool(service)).prices.placed.placement.slots
        return Placement(np.broadcast_to(slots, (len(service.model.moe_layer_ids), slots.shape[1])))


def target_of(today: ServingResult, phase: Phase | None) -> Target:
    scenario, service, last = today.scenario, today.service, len(today.pools) - 1
    phase = phase or _costlier_phase(today)
    index = last if phase == "decode" else 0
    shape = mean_shape(today.outcome.run.replicas[service.pools[index]], phase == "decode")
    if shape is None or service.serve.phase not in ("both", phase):
        other = "prefill" if phase == "decode" else "decode"
        raise InputError(f"phase: this service runs no {phase} step. Choose {other}, or leave phase out.")
    pinned = {}
    follows = service.prefill_pool and not scenario.prefill_placement and scenario.placement in SERVED_PLACEMENTS
    if index == last and follows and scenario.placement != "contiguous":
        pinned["prefill_placement"] = str(scenario.placement)
    return Target(scenario, phase, index, "placement" if index == last else "prefill_placement", shape, pinned)


def _costlier_phase(today: ServingResult) -> Phase:
    """A decode pool is busy whenever it holds a request, so a prefill pool that is nearly always busy comes first."""
    prefill, decode, pools = today.pools[0].prefill_step, today.pools[-1].decode_step, today.service.pools
    if not (prefill and decode):
        return "decode" if decode else "prefill"
    if (pools[0].ep > 1) != (pools[-1].ep > 1):  # only one has anything to place
        return "prefill" if pools[0].ep > 1 else "decode"
    return "prefill" if prefill.share_of_time > min(decode.share_of_time, BUSY) else "decode"
