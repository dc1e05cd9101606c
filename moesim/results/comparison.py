"""Results of one kind, side by side."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

TRAINING_HEADLINES = (
    *("name", "gpus", "step_time_s", "tokens_per_s_per_gpu", "mfu", "peak_memory_gib", "peak_reserved_gib", "fits"),
    *("all_to_all_s", "gpu_hours", "days", "cost_usd", "goodput", "calendar_days", "calendar_cost_usd", "caveats"),
)
SERVING_HEADLINES = (
    *("name", "gpus", "tokens_per_s_per_gpu", "tokens_per_s_per_user", "ttft_ms", "tpot_ms", "e2e_ms", "ttft_p99_ms"),
    *("tpot_p99_ms", "usd_per_million_tokens", "fits", "overloaded", "caveats"),
)


@dataclass(frozen=True)
class Comparison:
    results: list[Any]

    @property
    def serves(self) -> bool:
        return any(hasattr(result, "serve") for result in self.results)

    def differences(self) -> dict[str, list[Any]]:
        """The settings in which the scenarios differ, each with a value for every result."""
        settings = [self._settings(result) for result in self.results]
        names = dict.fromkeys(name for each in settings for name in each)
        columns = {name: [each.get(name) for each in settings] for name in names}
        return {name: values for name, values in columns.items() if any(value != values[0] for value in values)}

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        names = SERVING_HEADLINES if self.serves else TRAINING_HEADLINES
        headlines = {name: [getattr(result, name) for result in self.results] for name in names}
        return pd.DataFrame(headlines | self.differences())

    def to_dict(self) -> dict[str, Any]:
        return {"results": [result.to_dict() for result in self.results], "differences": self.differences()}

    def _settings(self, result: Any) -> dict[str, Any]:
        scenario = result.scenario
        written = {key: value for key in ("model", "topology") if isinstance(value := scenario.document[key], Mapping)}
        if self.serves:
            choices, last = {"serve": result.serve}, {"workload": scenario.workload.given()}
        else:
            choices, last = {"plan": result.plan}, {"budget": scenario.budget.given()}
        return {
            "model": scenario.model.name,
            "topology": scenario.topology.name,
            "gpus": scenario.gpus,
            **_dotted(written, "base"),
            **_dotted(choices),
            "routing": scenario.routing.trace.name if scenario.routing.trace else scenario.routing.policy,
            **_dotted({"routing": scenario.routing.given()}, "policy", "trace"),
            "placement": Path(scenario.placement).name if isinstance(scenario.placement, str) else "optimised",
            **_dotted(last),
        }


def _dotted(sections: Mapping[str, Mapping[str, Any]], *left_out: str) -> dict[str, Any]:
    return {
        f"{key}.{name}": value for key, each in sections.items() for name, value in each.items() if name not in left_out
    }
