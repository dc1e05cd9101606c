"""Named constants, and which value of each applies to a job.

`values/*.yaml` declares them, each with a unit, a plausible range and prior values. A key is `name`, or `scope.name`
for a GPU generation, a host, a transport or a software profile.
Fitted values replace priors, and a topology's own replace both.
"""

from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from moesim.base.errors import InputError, suggest_name
from moesim.software.frameworks import FRAMEWORKS

FOLDER = Path(__file__).with_name("values")
FITTED_FILE = FOLDER / "fitted.yaml"
GENERATIONS = ("ampere", "ada", "hopper", "blackwell", "cdna3", "cdna4", "cpu")
TRANSPORTS = ("infiniband", "roce", "efa", "slingshot")
ENGINE_SCOPES = ("sglang", "vllm", "trtllm")
SCOPES = (*GENERATIONS, "b200", "gb300-nvl72", "x86", "grace", *TRANSPORTS, *FRAMEWORKS, *ENGINE_SCOPES)


class Constant(NamedTuple):
    unit: str
    range: tuple[float, float]
    about: str
    prior: float
    by_scope: Mapping[str, float] = {}
    fit: Mapping[str, list[str]] = {}
    """For each table, the scopes whose value it fits; `all` is the unscoped value."""
    spread: float = 0
    """How far its logarithm may plausibly be from the prior, if that is known better than usual."""


def _read(path: Path) -> dict[str, Any]:
    return yaml.load(path.read_text(encoding="utf-8"), yaml.CSafeLoader) or {}


@cache
def declared() -> dict[str, Constant]:
    topics = ("kernels", "network", "software", "engine_kernels", "serving", "rearranging")
    files = [FOLDER / f"{topic}.yaml" for topic in topics]
    return {name: Constant(**entry) for path in files for name, entry in _read(path).items()}


@cache
def priors() -> dict[str, float]:
    values = {name: float(constant.prior) for name, constant in declared().items()}
    return values | {f"{scope}.{name}": v for name, each in declared().items() for scope, v in each.by_scope.items()}


@cache
def fitted() -> dict[str, float]:
    return _read(FITTED_FILE)


def check_constant(key: object, value: Any) -> tuple[str, float]:
    key = str(key).strip().lower()
    scope, _, name = key.rpartition(".")
    if name not in declared():
        raise InputError(f"unknown constant {name!r}. {suggest_name(name, declared())}")
    if scope and scope not in SCOPES:
        raise InputError(f"unknown scope {scope!r} in {key}. {suggest_name(scope, SCOPES)}")
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = float("nan")
    low, high = declared()[name].range
    if not low <= number <= high:
        raise InputError(f"{key} = {value!r}. Give a number from {low:g} to {high:g} ({declared()[name].unit}).")
    return key, number


class Constants:
    """The values in force, as attributes."""

    def __init__(self, values: Mapping[str, float]) -> None:
        self.__dict__.update(values)

    def __getattr__(self, name: str) -> float:
        raise AttributeError(f"no constant is named {name}")


@lru_cache(maxsize=256)
def resolve_constants(scopes: tuple[str, ...], overrides: tuple[tuple[str, float], ...] = ()) -> Constants:
    """`scopes` run from the most general to the most specific, which wins."""
    values: dict[str, float] = {}
    for source in (priors() | fitted(), dict(overrides)):
        for scope in dict.fromkeys(("", *scopes)):
            values |= {key.rpartition(".")[2]: v for key, v in source.items() if key.rpartition(".")[0] == scope}
    return Constants(values)
