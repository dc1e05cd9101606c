"""What a search returns."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moesim.base.documents import to_comments
from moesim.base.errors import InputError
from moesim.base.files import is_stream, write_text
from moesim.hardware.topology import topology_presets
from moesim.model.load import model_presets
from moesim.results.result import Result
from moesim.routing.placement import NAMED_PLACEMENTS
from moesim.routing.spec import POLICIES
from moesim.scenario.scenario import Scenario
from moesim.search.wording import describe_plan

if TYPE_CHECKING:
    import pandas as pd

FIGURES = (
    *("step_time_s", "tokens_per_s_per_gpu", "mfu", "peak_memory_gib", "peak_reserved_gib", "fits", "gpu_hours"),
    *("days", "cost_usd"),
)


@dataclass(frozen=True)
class RankedPlan:
    result: Result
    """What `simulate` gives for `scenario`."""
    scenario: Scenario = field(repr=False)
    too_close_to_call: bool = False
    """The model cannot tell it from the first plan."""
    objections: tuple[str, ...] = ()
    """Why the framework cannot run it, which only `any_framework` lets through."""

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

    def to_dict(self) -> dict[str, Any]:
        return {
            "summary": self.summary,
            "gpus": self.scenario.gpus,
            "topology": self.scenario.topology.name,
            **{name: getattr(self.result, name) for name in (*FIGURES, "step_time_interval_s", "layout", "caveats")},
            "too_close_to_call": self.too_close_to_call,
            "objections": list(self.objections),
            "plan": self.plan,
        }

    def write(self, path: str | Path) -> None:
        """As a scenario file, whose paths lead from its own folder."""
        target = Path(path)
        folder = Path.cwd() if is_stream(target) else target.absolute().parent.resolve()
        moved = replace(self.scenario, document=_moved(self.scenario, folder))
        if target.suffix.lower() == ".json":
            text = json.dumps({"version": 1, **moved.document}, indent=2) + "\n"
        else:
            text = to_comments(f"Caveat: {caveat}" for caveat in self.result.caveats) + moved.to_yaml()
        write_text(target, text, self.scenario.input_files())


def _moved(scenario: Scenario, folder: Path) -> dict[str, Any]:
    def named(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: named(each) if str(key).lower() in ("base", "trace") else each for key, each in value.items()}
        if not isinstance(value, str | Path):
            raise InputError(f"the scenario holds a {type(value).__name__} made in memory. Save it, and name its file.")
        source = scenario.folder / os.path.expanduser(text := str(value).strip())
        if os.path.isabs(os.path.expanduser(text)) or text.lower() in _presets() or not os.path.exists(source):
            return text
        return os.path.join(os.curdir, os.path.relpath(source.parent.resolve() / source.name, folder))

    document = dict(scenario.document)
    if not isinstance(scenario.placement, str):
        named(scenario.placement)
    return document | {key: named(document[key]) for key in _NAMING_KEYS if document.get(key) is not None}


_NAMING_KEYS = ("model", "topology", "routing", "placement")


def _presets() -> set[str]:
    return {*model_presets(), *topology_presets(), *POLICIES, *NAMED_PLACEMENTS}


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
    closest: RankedPlan | None = None
    """If nothing fits: the plan that needs the least memory."""
    with_more_gpus: RankedPlan | None = None
    """If nothing fits: the best plan on the first larger cluster that has one."""

    @property
    def best(self) -> RankedPlan:
        if not self.plans:
            raise InputError(self.why_nothing_fits())
        return self.plans[0]

    def why_nothing_fits(self) -> str:
        if self.unexplored_s is not None:
            return "The search met its limit before it found a plan that fits. Raise --max-simulations."
        words = "No plan fits."
        if self.closest:
            step = self.closest.result.step
            words += (
                f" The closest needs {step.peak_reserved_gib:,.1f} GiB, where {step.memory_limit_gib:.1f} less "
                f"{self.headroom:.0%} headroom are free: {self.closest.summary}."
            )
        if larger := self.with_more_gpus:
            return f"{words} {larger.scenario.gpus:,} GPUs would do, with {larger.summary}."
        return f"{words} Use more or larger GPUs, a shorter sequence, or leave more of the plan open."

    def table(self) -> "pd.DataFrame":
        return _table(self.plans)

    def to_dict(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return [each.to_dict() for each in value]
            return value.to_dict() if isinstance(value, RankedPlan) else value

        return {name: plain(value) for name, value in vars(self).items()}


def _table(plans: list[RankedPlan]) -> "pd.DataFrame":
    import pandas as pd

    rows = [each.to_dict() for each in plans]
    for row, each in zip(rows, plans, strict=True):
        row["step_time_low_s"], row["step_time_high_s"] = row.pop("step_time_interval_s")
        del row["plan"]
        row |= {f"plan.{name}": value for name, value in each.result.plan.items()}
    return pd.DataFrame(rows)
