"""moesim predicts the step time, all-to-all cost and memory of Mixture-of-Experts training and serving.

Names load on first use, so that a command pays only for the libraries that it needs.
"""

from importlib import import_module
from typing import Any

_HOME = {
    "InputError": "base.errors",
    "Model": "model.architecture",
    "load_model": "model.load",
    "Topology": "hardware.topology",
    "load_topology": "hardware.topology",
    "Plan": "train.plan.fields",
    "Scenario": "scenario.scenario",
    "ServingScenario": "scenario.serving",
    "load": "scenario.either",
    "model_sizes": "scenario.sizes",
    "simulate": "results.either",
    "compare": "results.either",
    "budget": "results.budget",
    "layer": "results.layer",
    "Result": "results.result",
    "ServingResult": "results.serving.result",
    "read_trace": "routing.formats",
    "write_trace": "routing.formats",
    "trace_info": "routing.info",
    "capture_trace": "routing.capture",
    "record_routing": "routing.capture",
    "generate_trace": "routing.policies",
    "place": "placement.either",
    "search_plans": "search.either",
    "sweep": "search.sweeps",
    "what_if": "search.either",
    "advise": "search.advice",
    "export_launch": "interop.export",
    "import_launch": "interop.importing",
    "read_log": "interop.logs",
    "diagnose": "diagnosis.diagnose",
    "validate": "accuracy.validate",
    "calibrate": "accuracy.calibrate",
}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'moesim' has no attribute {name!r}")
    return getattr(import_module(f"moesim.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
