"""`search_plans` and `what_if` for scenarios of either kind. Each kind's code is imported only when it is met."""

from collections.abc import Callable, Iterable, Mapping
from inspect import signature
from typing import TYPE_CHECKING, Any, Union

from moesim.base.errors import InputError
from moesim.scenario.either import AnyScenario, as_any_scenario
from moesim.scenario.written import Source, is_serving

if TYPE_CHECKING:
    from moesim.search.ranking import Search
    from moesim.search.serving.found import ServingSearch
    from moesim.search.serving.what_if import ServingWhatIf
    from moesim.search.what_if import WhatIf


def _search_of(serves: bool) -> Callable[..., Any]:
    if serves:
        from moesim.search.serving.search import search_deployments

        return search_deployments
    from moesim.search.plans import search_plans

    return search_plans


def refuse_option(name: str, serves: bool) -> InputError:
    own, other = ("serving", "training") if serves else ("training", "serving")
    return InputError(f"--{name.replace('_', '-')} is for {other}, and this is a {own} scenario. Leave it out.")


def search_plans(scenario: AnyScenario | Source, **options: Any) -> Union["Search", "ServingSearch"]:
    """The best plans among everything that the scenario leaves open.

    Both kinds take `top`, `reopen`, `gpus`, `topologies`, `any_framework`, `exhaustive`, `progress` and `best_so_far`.
    Training also takes `rank_by`, `headroom`, `full_front`, `max_simulations` and `keep_switches`; serving takes
    `ttft_ms`, `tpot_ms` and `p99`. An option that is None keeps its default.
    """
    scenario = as_any_scenario(scenario)
    search = _search_of(serves := is_serving(scenario.document))
    options = {name: value for name, value in options.items() if value is not None}
    for name in sorted(options.keys() - signature(search).parameters.keys()):
        if name in signature(_search_of(not serves)).parameters:
            raise refuse_option(name, serves)
    return search(scenario, **options)


def what_if(
    scenario: AnyScenario | Source,
    changes: Iterable[Mapping[str, Any]] = (),
    progress: Callable[[int, int], None] | None = None,
) -> Union["WhatIf", "ServingWhatIf"]:
    """What would help most. `changes` are tried beside the usual ones, each as `{"topology.nic_gbps": 200}`."""
    scenario = as_any_scenario(scenario)
    if is_serving(scenario.document):
        from moesim.search.serving.what_if import what_if_served

        return what_if_served(scenario, changes, progress)  # type: ignore[arg-type]
    from moesim.search.what_if import what_if as what_if_trained

    return what_if_trained(scenario, changes, progress)  # type: ignore[arg-type]
