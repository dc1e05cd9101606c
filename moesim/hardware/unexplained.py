"""A topology's `unexplained` section: measured steps that no benchmark accounts for, and what could be behind them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema, model_validator

from moesim.base.errors import InputError
from moesim.base.schema import Numeric, Positive, Record

MAX_MEASURED_RUNS = 200
FaultName = Literal["fabric", "nvlink", "straggler", "skew", "host", "memory", "kernels", "offload"]
FAULT_TITLES = {
    "fabric": "a slow fabric",
    "nvlink": "slow links between GPUs",
    "straggler": "a straggler",
    "skew": "skewed routing",
    "host": "a slow host",
    "memory": "memory pressure",
    "kernels": "slower kernels on every GPU",
    "offload": "slow offloading",
}
# The least size that is plausible, the one that changes nothing, and the most. Sizes are slowdowns, except that skew's
# is a `lasting_skew` and memory's the seconds lost in a step.
FAULT_SIZES: dict[str, tuple[float, float, float]] = {
    "fabric": (0.8, 1, 100),
    "nvlink": (0.8, 1, 100),
    "straggler": (1, 1, 10),
    "skew": (0, 0, 10),
    "host": (0.1, 1, 20),
    "memory": (0, 0, 1000),
    "kernels": (0.7, 1, 5),
    "offload": (0.3, 1, 20),
}


def _pairs(values: Any) -> Any:
    return tuple(values.items()) if isinstance(values, Mapping) else values


Shares = Annotated[
    tuple[tuple[str, Annotated[float, Field(ge=0, le=1), Numeric]], ...],
    BeforeValidator(_pairs),
    PlainSerializer(lambda pairs: dict(pairs)),
    WithJsonSchema({"type": "object"}),
]


class RunTraits(Record):
    """What makes two runs alike."""

    job: str = Field(description="Its model, GPU and framework, as `name=value` words.")
    settings: str = Field(description="Its main plan fields, in the same way.")
    shares: Shares = Field(description="Of the simulated step, by what it is spent on.")


class MeasuredRun(Record):
    name: str = Field(description="Of its scenario, log or row.")
    step_time_s: Positive = Field(description="As measured.")
    predicted_s: Positive = Field(description="As simulated with the topology's constants.")
    traits: RunTraits = Field(description="They decide how far its gap carries over to another plan.")
    scenario: str = Field("", description="As JSON, so that a later calibration can simulate it again.")


class Candidate(Record):
    cause: FaultName = Field(description="A fault that would by itself give the measured steps.")
    size: Annotated[float, Numeric] = Field(description="A slowdown; a `lasting_skew`; or, for memory, seconds a step.")
    words: str = Field(description="The same for people.")
    predicted_s: tuple[Positive, ...] = Field(description="Each run, simulated with it.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        least, _, most = FAULT_SIZES[self.cause]
        if not least <= self.size <= most:
            raise InputError(f"the size of {self.cause} is {self.size:g}. Give {least:g} to {most:g}.")
        return self


class Unexplained(Record):
    runs: tuple[MeasuredRun, ...] = Field(min_length=1, max_length=MAX_MEASURED_RUNS, description="The measured steps.")
    candidates: tuple[Candidate, ...] = Field((), max_length=len(FAULT_SIZES), description="The closest fit first.")
    narrowed: bool = Field(False, description="The runs ruled other causes out, so predictions follow the first.")
    benchmarked: tuple[FaultName, ...] = Field((), description="Causes that a table of measurements rules out.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(len(each.predicted_s) != len(self.runs) for each in self.candidates):
            raise InputError("each candidate needs a predicted_s for every run. Run `moesim calibrate` again.")
        if self.narrowed and not self.candidates:
            raise InputError("narrowed needs a candidate. Set it to false.")
        return self

    @property
    def ratios(self) -> list[float]:
        """Of each measured step to its prediction."""
        return [run.step_time_s / run.predicted_s for run in self.runs]

    @property
    def least_ratio(self) -> float:
        """No plan's step is taken to be shorter than this share of its simulated time."""
        return min(1, *self.ratios)
