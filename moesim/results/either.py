"""`simulate` and `compare` for scenarios of either kind. Each kind's code is imported only when it is met."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Union

from moesim.base.errors import InputError
from moesim.results.comparison import Comparison
from moesim.scenario.either import AnyScenario, as_any_scenario
from moesim.scenario.written import Source, is_serving

if TYPE_CHECKING:
    from moesim.results.result import Result
    from moesim.results.serving.result import ServingResult

AnyResult = Union["Result", "ServingResult"]


def simulate(scenario: AnyScenario | Source) -> AnyResult:
    """One training step, or a service under its workload."""
    scenario = as_any_scenario(scenario)
    if is_serving(scenario.document):
        from moesim.results.serving.simulate import simulate_serving

        return simulate_serving(scenario)  # type: ignore[arg-type]
    from moesim.results.simulate import simulate as simulate_training

    return simulate_training(scenario)  # type: ignore[arg-type]


def compare(scenarios: Iterable[AnyScenario | Source | AnyResult]) -> Comparison:
    """Results side by side."""
    results: list[AnyResult] = [each if hasattr(each, "scenario") else simulate(each) for each in scenarios]  # type: ignore[misc, arg-type]
    if len({type(each) for each in results}) > 1:
        raise InputError("training and serving scenarios have no figure in common. Compare each kind by itself.")
    return Comparison(results)
