"""Simulations and searches of a serving scenario. A run cannot leave its worker, so they return figures and tables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from moesim.base.schema import Positive
from moesim.dashboard.limits import MAX_USERS
from moesim.dashboard.tasks.task import Context, Task
from moesim.results.serving.result import ServingResult
from moesim.results.serving.simulate import simulate_serving
from moesim.scenario.overrides import apply_changes
from moesim.scenario.serving import ServingScenario
from moesim.search.serving.found import ServingPlan
from moesim.search.serving.search import opened_fields, search_deployments
from moesim.search.serving.what_if import what_if_served
from moesim.search.sweeps import Sweep, sweep
from moesim.serve.capacity import places
from moesim.serve.service import Service

LATENCIES = ("ttft_ms", "tpot_ms", "e2e_ms")
MOMENTS = 400
MOST_LOADS = 9
Held = Literal["tp", "dp", "ep", "prefill_gpus", "dispatcher", "two_batch_overlap", "draft_tokens", "placement"]
HELD = get_args(Held)
_HELD_FIELDS = {
    "placement": ["placement", "prefill_placement"],
    "draft_tokens": ["serve.draft_tokens", "serve.accepted_tokens"],
}
_NO_LOAD = dict.fromkeys(f"workload.{name}" for name in ("concurrency", "rate_per_s", "requests"))


@dataclass(frozen=True)
class Served:
    figures: dict[str, Any]
    """As `simulate --json` prints them."""
    breakdown: pd.DataFrame
    latencies: pd.DataFrame
    """Of the requests and the latencies that the figures count."""
    over_time: pd.DataFrame


class SimulateService(Task):
    title = "simulation"
    is_quick, is_saved = True, False

    def run(self, scenario: ServingScenario, context: Context) -> Served:
        result = simulate_serving(scenario)
        meaningless = [name for name in LATENCIES if getattr(result, name) is None]
        latencies = result.latencies().iloc[result.outcome.counted].drop(columns=meaningless)
        return Served(result.to_dict(), result.breakdown(), latencies, _over_time(result))


def _over_time(result: ServingResult) -> pd.DataFrame:
    """At even moments: a pool's running requests, and the KV use of its fullest replica."""
    steps = result.steps()
    moments_s = (np.arange(MOMENTS) + 0.5) / MOMENTS * steps["end_s"].max()
    pools = []
    for role, pool in steps.groupby("pool", sort=False):
        running, kv_share = np.zeros(MOMENTS, int), np.zeros(MOMENTS)
        for _, replica in pool.groupby("replica"):
            at = replica.iloc[np.maximum(np.searchsorted(replica["start_s"], moments_s, "right") - 1, 0)]
            is_busy = (at["start_s"].to_numpy() <= moments_s) & (moments_s < at["end_s"].to_numpy())
            running += at["running"].to_numpy() * is_busy
            kv_share = np.maximum(kv_share, at["kv_share"].to_numpy() * is_busy)
        pools.append(pd.DataFrame({"pool": role, "time_s": moments_s, "running": running, "kv_share": kv_share}))
    return pd.concat(pools, ignore_index=True)


class VaryLoad(Task):
    title = "load curve"
    is_saved = False

    def depends_on(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        return apply_changes(document, _NO_LOAD)

    def run(self, scenario: ServingScenario, context: Context) -> Sweep:
        """From one user to as many as the service has places for."""
        unloaded = scenario.override(_NO_LOAD)
        most = min(places(Service(unloaded)), MAX_USERS)
        users = sorted({int(float(f"{each:.2g}")) for each in np.geomspace(1, most, MOST_LOADS).round()})
        return sweep(unloaded, {"workload.concurrency": users}, workers=1, progress=context.progress)


class TryServingChanges(Task):
    title = "trial of changes"
    is_saved = False

    def run(self, scenario: ServingScenario, context: Context) -> dict[str, Any]:
        return what_if_served(scenario, (), context.progress).to_dict()


@dataclass(frozen=True)
class Found:
    figures: dict[str, Any]
    """As `search --json` prints a plan."""
    changes: dict[str, Any]
    """By dotted field: what the search chose."""


@dataclass(frozen=True)
class Deployments:
    plans: list[Found]
    front: list[Found]
    offers: list[Found]
    """If none meets the limits: the closest, and one with more GPUs."""
    why_none: list[str]
    why_first: str
    plans_considered: int
    plans_simulated: int
    is_cut_short: bool


class SearchDeployments(Task):
    title = "search of deployments"
    ttft_ms: Positive | None = 2000
    tpot_ms: Positive | None = 50
    p99: bool = False
    held: tuple[Held, ...] = ()
    choose_users: bool = False
    exhaustive: bool = False

    def _opened(self) -> list[str]:
        fields = opened_fields(["all", "placement", *(["concurrency"] if self.choose_users else [])])
        held = [field for name in self.held for field in _HELD_FIELDS.get(name, [f"serve.{name}"])]
        return [field for field in (*fields, "prefill_placement") if field not in held]

    def depends_on(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        """A field that is held takes its value from the whole deployment."""
        return document if self.held else apply_changes(document, dict.fromkeys(self._opened()))

    def run(self, scenario: ServingScenario, context: Context) -> Deployments:
        resolved = Service(scenario).serve if self.held else scenario.serve
        held = {f"serve.{name}": getattr(resolved, name) for name in self.held if name != "placement"}
        if "prefill_gpus" in self.held:
            held["serve.prefill_gpus"] = resolved.prefill_gpus or 0
        found = search_deployments(
            scenario.override(dict.fromkeys(self._opened()) | held),
            progress=context.progress,
            best_so_far=context.say,
            **self.model_dump(include={"ttft_ms", "tpot_ms", "p99", "exhaustive"}),
        )

        def figures(plan: ServingPlan) -> Found:
            chosen = {field: _written(plan.scenario.document, field) for field in ("gpus", *self._opened(), *held)}
            if plan.scenario.workload.warmed_up != scenario.workload.warmed_up:
                chosen["workload.warmed_up"] = plan.scenario.workload.warmed_up
            return Found(plan.to_dict(), chosen)

        return Deployments(
            plans=list(map(figures, found.plans)),
            front=list(map(figures, found.front)),
            offers=[figures(plan) for plan in (found.closest, found.with_fields_open, found.with_more_gpus) if plan],
            why_none=found.why_none(),
            why_first=found.why_first() if found.plans else "",
            plans_considered=found.plans_considered,
            plans_simulated=found.plans_simulated,
            is_cut_short=found.is_cut_short,
        )


def _written(document: Mapping[str, Any], field: str) -> Any:
    section, _, name = field.rpartition(".")
    return (document.get(section, {}) if section else document).get(name)
