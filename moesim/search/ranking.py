"""What a search returns."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from moesim.base import units
from moesim.base.errors import InputError
from moesim.results.result import Result
from moesim.results.simulate import summarise
from moesim.scenario.scenario import Scenario
from moesim.search.saving import write_scenario
from moesim.search.wording import describe_changes, describe_plan, describe_switches
from moesim.software.frameworks import FRAMEWORKS
from moesim.train.step import Step

if TYPE_CHECKING:
    import pandas as pd

FIGURES = (
    *("step_time_s", "tokens_per_s_per_gpu", "mfu", "peak_memory_gib", "peak_reserved_gib", "fits", "gpu_hours"),
    *("days", "cost_usd", "goodput", "calendar_days", "host_memory_gib", "trainable_parameters"),
)
EFFORT, SIMULATIONS = "effort", "simulations"
_TO_LIFT = {EFFORT: "pass --exhaustive", SIMULATIONS: "raise --max-simulations"}


class Switch(NamedTuple):
    """A software switch that a search turned on."""

    name: str
    change: dict[str, Any]
    """To the plan's fields."""
    speedup: float
    """Over the plan with only the switches before it."""


@dataclass(frozen=True)
class RankedPlan:
    result: Result
    """What `simulate` gives for `scenario`."""
    scenario: Scenario = field(repr=False)
    too_close_to_call: bool = False
    """The model cannot tell it from the first plan."""
    objections: tuple[str, ...] = ()
    """Why the framework cannot run it, which only `any_framework` lets through."""
    changes: dict[str, Any] = field(default_factory=dict)
    """The plan's fields that had to change from the scenario as written, for it to fit."""
    switches: tuple[Switch, ...] = ()
    """Of the first plan of a cluster: the software switches that the search turned on. They are in `plan`."""

    @property
    def plan(self) -> dict[str, Any]:
        """As a scenario's `plan`."""
        return self.scenario.plan.given()

    @property
    def step_time_s(self) -> float:
        return self.result.step_time_s

    @property
    def summary(self) -> str:
        return describe_plan(self.result.plan)

    def describe(self) -> str:
        result = self.result
        on_host = f" and {result.host_memory_gib:,.0f} GiB on each host" if result.host_memory_gib else ""
        return (
            f"A step takes {units.seconds(result.step_time_s)}, with {result.peak_reserved_gib:,.1f} of "
            f"{result.memory_limit_gib:.1f} GiB reserved{on_host}: {self.summary}"
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "summary": self.summary,
            "gpus": self.scenario.gpus,
            "topology": self.scenario.topology.name,
            **{name: getattr(self.result, name) for name in (*FIGURES, "step_time_interval_s", "layout", "caveats")},
            "too_close_to_call": self.too_close_to_call,
            "objections": list(self.objections),
            "changes": self.changes,
            "switches": [each._asdict() for each in self.switches],
            "plan": self.plan,
        }

    def write(self, path: str | Path) -> None:
        """As a scenario file, whose paths lead from its own folder."""
        notes = [f"To fit, it needs {describe_changes(self.changes)}."] if self.changes else []
        notes += [describe_switches(self.switches)] if self.switches else []
        write_scenario(self.scenario, Path(path), [*notes, *(f"Caveat: {caveat}" for caveat in self.result.caveats)])


def ranked_plan(step: Step, switches: tuple[Switch, ...] = ()) -> RankedPlan:
    result, job = replace(summarise(step), step=Step(step.job)), step.job
    for group in {group for pipeline in job.pipelines for group in pipeline.groups}:
        job.costs(group).chunks.clear()  # their explanations take up to 200 MB, and a timeline can make them again
    objections = tuple(result.scenario.unsupported(step.job.plan))
    return RankedPlan(result, result.scenario, objections=objections, switches=switches)


@dataclass(frozen=True)
class Search:
    plans: list[RankedPlan]
    """Best first; empty if nothing fits."""
    pareto: list[RankedPlan]
    """Fastest first: those that no other plan equals or beats in all of time, reserved memory and cost."""
    pareto_covers: str
    """`listed plans` or `all plans`."""
    plans_considered: int
    """Legal plans, pruned ones included."""
    plans_simulated: int
    rejected: dict[str, int]
    """Legal plans that are not listed, by reason."""
    illegal: dict[str, int]
    """Combinations that break a rule or that the framework cannot run, by the first such rule."""
    headroom: float
    unexplored_s: float | None
    """None if the search is complete. Otherwise it met its limit, and no plan left out is faster than this."""
    held_degrees: list[str]
    """Left at 1, since the framework uses them only when asked. `reopen` searches them."""
    rank_by: str = "time"
    unpriced_shapes: int = 0
    """If it met its limit on effort: the combinations of tp, cp, ep, etp and micro_batch that it did not price."""
    unexplored_priced_s: float | None = None
    """And then, as `unexplored_s`, of the plans of the other combinations."""
    plans_wanted: int = 0
    """`top`, for each cluster."""
    limits_met: list[str] = field(default_factory=list)
    """`effort`, `simulations` or both, unless the search is complete."""
    untuned_s: float | None = None
    """Of the fastest plan before layouts and switches are tuned, as the bounds on those left out are."""
    preferred_to: RankedPlan | None = None
    """A plan that seems better than the first, but is too close to call and less calibrated."""
    without_headroom: RankedPlan | None = None
    """A better plan that the search met, and that fits only without the headroom."""
    closest: RankedPlan | None = None
    """If nothing fits as written: the plan that needs the least memory."""
    with_more_gpus: RankedPlan | None = None
    """If nothing fits: a plan on the first larger cluster that has one."""
    with_other_settings: RankedPlan | None = None
    """If changing fields that the scenario sets would fit, or fit with less offload than `plans`: such a plan."""
    with_lora: RankedPlan | None = None
    """If nothing fits as written: a plan with LoRA, on more GPUs if it must be. It is never among `plans`."""

    @property
    def best(self) -> RankedPlan:
        if not self.plans:
            raise InputError(self.why_nothing_fits())
        return self.plans[0]

    def why_nothing_fits(self) -> str:
        """Of the scenario as written; empty if it has a plan."""
        if not self.plans and self.unexplored_s is not None:
            return "The search met its limit before it found a plan that fits. Raise --max-simulations."
        if self.plans and not self.plans[0].changes:
            return ""
        words = "No plan fits as written." if self.plans else "No plan fits."
        if self.closest:
            words += f" The closest {self._shortfall(self.closest)}: {self.closest.summary}."
        if self.plans:
            return f"{words} The plans listed need {describe_changes(self.plans[0].changes)}."
        if larger := self.with_more_gpus:
            batch = f" and {describe_changes(larger.changes)}" if larger.changes else ""
            return f"{words} {larger.scenario.gpus:,} GPUs would do, with {larger.summary}{batch}."
        return f"{words} Use more or larger GPUs, a shorter sequence, or leave more of the plan open."

    def how_far_from_best(self) -> str:
        """What a search that met its limit has proved; empty if it is complete."""
        if self.unexplored_s is None or not (fastest_s := self.untuned_s):
            return ""

        def gap(least_s: float) -> str:
            share = 1 - least_s / fastest_s
            return f"take at least {units.seconds(least_s)}, {share:.0%} less" if share > 0 else "are slower"

        short = f", with {len(self.plans)} of {self.plans_wanted} plans" if len(self.plans) < self.plans_wanted else ""
        words = (
            f"The search met its limit on {' and on '.join(self.limits_met)}{short}. Before layouts and switches are "
            f"tuned, its fastest plan takes {units.seconds(fastest_s)}, and"
        )
        if self.unpriced_shapes and self.unexplored_priced_s:
            return (
                f"{words} the plans that it priced and left out "
                f"{gap(self.unexplored_priced_s)}. It did not price {self.unpriced_shapes:,} unpromising combinations "
                f"of tp, cp, ep, etp and micro_batch, and knows only that their plans {gap(self.unexplored_s)}."
            )
        return f"{words} the plans that it left out {gap(self.unexplored_s)}."

    def how_to_go_on(self) -> str:
        return f"To go on, {' and '.join(_TO_LIFT[name] for name in self.limits_met)}, or set more of the plan."

    def why_first(self) -> str:
        """Empty unless plan 1 is first for being better calibrated."""
        if not (other := self.preferred_to):
            return ""
        return (
            f"Plan 1 comes first because measured runs cover more of it. Another is too close to call, at "
            f"{units.seconds(other.step_time_s)} a step: {other.summary}."
        )

    def _shortfall(self, plan: RankedPlan) -> str:
        step = plan.result.step
        if not step.fits_host:
            return f"offloads {step.host_memory_gib:,.0f} GiB on a node with {step.job.topology.host_memory_gib:,.0f}"
        return (
            f"needs {step.peak_reserved_gib:,.1f} GiB, where {step.memory_limit_gib:.1f} less "
            f"{self.headroom:.0%} headroom are free"
        )

    def alternatives(self) -> list[tuple[str, RankedPlan | None]]:
        """Words on the headroom, other settings and LoRA, each with the plan that it offers and does not rank."""
        found: list[tuple[str, RankedPlan | None]] = []
        if plan := self.without_headroom:
            words = f"A faster plan fits only without the {self.headroom:.0%} headroom, so it is not ranked."
            found.append((f"{words} {plan.describe()}, as {plan.result.layout}.", plan))
        if plan := self.with_other_settings:
            gain = "would fit with less offload" if self.plans else "would fit"
            words = f"Changing what the scenario sets {gain}: {describe_changes(plan.changes)}."
            found.append((f"{words} {plan.describe()}.", plan))
        if self.closest and not self.closest.scenario.plan.lora_rank:
            found.append((_describe_lora(self.with_lora, self.closest.scenario), self.with_lora))
        return found

    def table(self) -> "pd.DataFrame":
        return _table(self.plans)

    def to_dict(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return [plain(each) for each in value]
            return value.to_dict() if isinstance(value, RankedPlan) else value

        return {name: plain(value) for name, value in vars(self).items()}


def _describe_lora(plan: RankedPlan | None, written: Scenario) -> str:
    if not FRAMEWORKS[framework := written.plan.framework].runs.lora:
        return f"{framework} has no LoRA. To see what it would need, change plan.framework."
    if not plan:
        return "LoRA would not fit either, on these GPUs or on more of them."
    trained = f"{units.count(plan.result.trainable_parameters)} parameters ({plan.result.plan['lora_targets']})"
    gpus = plan.scenario.gpus
    where = f"needs {gpus:,} GPUs" if gpus > written.gpus else "would fit"
    return (
        f"LoRA is another kind of training, so it is not ranked: it freezes the model and trains adapters of "
        f"{trained}. It {where}, with {describe_changes(plan.changes)}. {plan.describe()}."
    )


def _table(plans: list[RankedPlan]) -> "pd.DataFrame":
    import pandas as pd

    rows = [each.to_dict() for each in plans]
    for row, each in zip(rows, plans, strict=True):
        row["step_time_low_s"], row["step_time_high_s"] = row.pop("step_time_interval_s")
        del row["plan"]
        row["switches"] = ", ".join(switch.name for switch in each.switches)
        row["changes"] = describe_changes(each.changes)
        row |= {f"plan.{name}": value for name, value in each.result.plan.items()}
    return pd.DataFrame(rows)
