"""Reads a scenario of either kind."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

from moesim.scenario.overrides import Overrides
from moesim.scenario.written import Source, Written, is_serving, read_scenario

if TYPE_CHECKING:
    from moesim.scenario.scenario import Scenario
    from moesim.scenario.serving import ServingScenario

AnyScenario = Union["Scenario", "ServingScenario"]


def load(source: Source, overrides: Overrides = ()) -> AnyScenario:
    """Read a scenario from a YAML or JSON file, or from a mapping. `overrides` are as for `--set`, in any order."""
    return read_scenario(source, overrides, _from_document)


def as_any_scenario(source: AnyScenario | Source) -> AnyScenario:
    return source if isinstance(source, Written) else load(source)


def _from_document(document: Mapping[str, Any], folder: Path, path: Path | None) -> Any:
    """Each kind is imported only when it is met."""
    if is_serving(document):
        from moesim.scenario.serving import serving_from_document

        return serving_from_document(document, folder, path)
    from moesim.scenario.scenario import from_document

    return from_document(document, folder, path)
