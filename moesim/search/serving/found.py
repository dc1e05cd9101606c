"""What a search of deployments returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moesim.base import units
from moesim.base.errors import InputError
from moesim.results.serving.explain import describe_deployment, describe_rate
from moesim.results.serving.result import ServingResult
from moesim.scenario.serving import ServingScenario
from moesim.search.saving import write_scenario
from moesim.search.serving.launchable import objections
from moesim.search.serving.limits import Limits
from moesim.search.serving.preference import THROUGHPUT, by_cost, cost_of
from moesim.serve.experts import BALANCER

if TYPE_CHECKING:
    import pandas as pd

FIGURES = (
    *("gpus", THROUGHPUT, "tokens_per_s_per_user", "requests_per_s", "usd_per_million_tokens", "ttft_ms", "tpot_ms"),
    *("e2e_ms", "ttft_p99_ms", "tpot_p99_ms", "fits", "overloaded"),
)


def describe_choices(result: ServingResult) -> str:
    """What a search chooses: the deployment without its engine and precisions, and its limits."""
    service, given = result.service, result.scenario.serve
    words = describe_deployment(service).split(", ")[1:-2]
    if result.scenario.placement == BALANCER:
        copies = service.decode_pool.redundant_experts
        words.append(f"{BALANCER} +{copies}" if copies else BALANCER)
    if step_tokens := given.prefill_max_step_tokens if service.prefill_pool else given.max_step_tokens:
        words.append(f"{step_tokens}-token steps")
    if given.max_batch:
        words.append(f"batch {given.max_batch}")
    return ", ".join(words)


@dataclass(frozen=True)
class ServingPlan:
    result: ServingResult
    """What `simulate` gives for `scenario`."""
    copies: int = 1
    """Of it, that fill the cluster. Above 1 only where no load is stated, and the cluster is large."""

    @property
    def scenario(self) -> ServingScenario:
        return self.result.scenario

    @property
    def summary(self) -> str:
        words = describe_choices(self.result)
        return words if self.copies == 1 else f"{self.copies} copies, each on {self.result.gpus:,} GPUs: {words}"

    def describe(self) -> str:
        result = self.result
        times = {"TTFT": result.ttft_ms, "TPOT": result.tpot_ms}
        means = "".join(f", {name} {units.seconds(ms / 1e3)}" for name, ms in times.items() if ms)
        return f"{result.tokens_per_s_per_gpu:,.0f} tokens/s per GPU on {result.gpus:,} GPUs{means}: {self.summary}"

    def to_dict(self) -> dict[str, Any]:
        scenario = self.scenario
        return {
            "summary": self.summary,
            "copies": self.copies,
            "topology": scenario.topology.name,
            **{
                name: getattr(self.result, name) for name in (*FIGURES, "intervals", "uncalibrated", "caveats", "serve")
            },
            "workload": scenario.workload.given(),
            "placement": scenario.placement if isinstance(scenario.placement, str) else None,
            "objections": objections(self.result.service),
        }

    def write(self, path: str | Path) -> None:
        """As a scenario file, whose paths lead from its own folder."""
        notes = [f"{self.copies} copies of this fill the cluster."] if self.copies > 1 else []
        write_scenario(self.scenario, Path(path), [*notes, *(f"Caveat: {caveat}" for caveat in self.result.caveats)])


@dataclass(frozen=True)
class ServingSearch:
    plans: list[ServingPlan]
    """The cheapest of each layout that was simulated within the limits, best first. Empty if none meets them."""
    front: list[ServingPlan]
    """Cheapest first, and each faster for a user than the last. They keep the limit on TTFT, not that on TPOT."""
    limits: Limits
    plans_considered: int
    """Kinds of replica and pairs of them, each of which was then sized."""
    plans_simulated: int
    rejected: dict[str, int]
    """Of those considered, by the first rule that they break."""
    is_cut_short: bool
    """It met its limit on effort while another plan still seemed cheaper."""
    closest: ServingPlan | None = None
    """If none meets the limits."""
    with_fields_open: ServingPlan | None = None
    """And then a plan that does, if the fields that the scenario sets are searched too."""
    with_more_gpus: ServingPlan | None = None

    @property
    def best(self) -> ServingPlan:
        if not self.plans:
            raise InputError(" ".join(self.why_none()))
        return self.plans[0]

    def why_first(self) -> str:
        first, cheapest = self.best.result, by_cost(plan.result for plan in self.plans)[0]
        if cost_of(cheapest) >= cost_of(first):
            return ""
        doubts = ", ".join(each for each in cheapest.uncalibrated if each not in first.uncalibrated)
        return f"Plan 2 seems {1 - cost_of(cheapest) / cost_of(first):.1%} cheaper, but no measured run has {doubts}."

    def why_none(self) -> list[str]:
        """Sentences on what fails, and on what would do. Empty if there is a plan."""
        if self.plans:
            return []
        lines = self._shortfall(self.closest) if self.closest else ["No deployment fits in memory."]
        if self.with_fields_open:
            lines.append(f"With --open all, one would do: {self.with_fields_open.describe()}.")
        if more := self.with_more_gpus:
            lines.append(f"{more.result.gpus:,} GPUs would do: {more.describe()}.")
        return lines

    def _shortfall(self, closest: ServingPlan) -> list[str]:
        result, limits = closest.result, self.limits
        if result.overloaded:
            return [
                f"No deployment keeps up with {describe_rate(result.offered_per_s)} requests a second.",
                f"The closest serves {describe_rate(result.capacity_per_s)}, with {closest.describe()}.",
            ]
        reached_ms = {name: limits.reached_ms(result, name) or 0 for name in limits.broken(result)}
        failed = Limits(p99=limits.p99, **{f"{name}_ms": limits.given()[name] for name in reached_ms})
        reached = Limits(p99=limits.p99, **{f"{name}_ms": ms for name, ms in reached_ms.items()})
        options = " ".join(f"--{name}-ms {_rounded_up(ms):g}" for name, ms in reached_ms.items())
        others = " within the other limit" if len(reached_ms) < len(limits.given()) else ""
        lines = [
            f"No deployment that was simulated reaches {failed.describe()}{others}.",
            f"The closest reaches {reached.describe()}, with {closest.describe()}.",
            f"{options} would do.",
        ]
        if "ttft" in reached_ms and closest.scenario.workload.concurrency and (cold_s := result.service.cold_start_s()):
            lines.append(
                f"Its first requests wait {units.seconds(cold_s)} for a cold server, unless workload.warmed_up is true."
            )
        return lines

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            {"summary": plan.summary, **{name: getattr(plan.result, name) for name in FIGURES}} for plan in self.plans
        )

    def to_dict(self) -> dict[str, Any]:
        offers = {name: getattr(self, name) for name in ("closest", "with_fields_open", "with_more_gpus")}
        return {
            "plans": [plan.to_dict() for plan in self.plans],
            "front": [plan.to_dict() for plan in self.front],
            "limits": vars(self.limits),
            **{
                name: getattr(self, name)
                for name in ("plans_considered", "plans_simulated", "rejected", "is_cut_short")
            },
            "why_none": " ".join(self.why_none()),
            **{name: plan and plan.to_dict() for name, plan in offers.items()},
        }


def _rounded_up(value: float) -> float:
    """To two digits, and with room for a search that aims a little below a limit."""
    return float(f"{value * 1.08:.2g}")
