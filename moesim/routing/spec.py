"""The scenario's `routing` entry."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from moesim.errors import InputError, suggest_name
from moesim.schema import AnyCase, CountOrZero, Numeric, Record, parse

Policy = Literal["natural", "balanced"]
POLICIES: tuple[str, ...] = get_args(Policy)


class Routing(Record):
    policy: Annotated[Policy, AnyCase] = Field("natural", description="How tokens choose experts, without a trace.")
    trace: Path | None = Field(None, description="A trace file to replay.")
    seed: CountOrZero = Field(0, description="Seeds every random draw.")
    skew: Annotated[float, Field(ge=0, le=10), Numeric] = Field(
        1, description="Scales how strongly each sequence favours some experts; 1 is a trained router."
    )
    capacity_factor: Annotated[float, Field(ge=0.01, le=1000), Numeric] | None = Field(
        None, description="Picks that one rank may send to an expert, over the even share. Without it none are dropped."
    )
    pad_to_capacity: bool = Field(False, description="Every expert is padded up to its capacity.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.trace and self.policy != "natural":
            raise InputError("a trace and a policy exclude each other. Keep one.")
        if self.skew != 1 and (self.trace or self.policy == "balanced"):
            raise InputError("skew does not apply to a trace or to balanced routing. Leave it out.")
        if self.pad_to_capacity and self.capacity_factor is None:
            raise InputError("pad_to_capacity needs a capacity. Set capacity_factor.")
        return self


def routing_fields(source: Any) -> Any:
    """The long form of a policy name, `capacity-1.0`, `capacity-1.0-padded` or a trace's path."""
    if not isinstance(source, str | Path):
        return source
    word = str(source).strip().lower()
    if word in POLICIES:
        return {"policy": word}
    if capacity := re.fullmatch(r"capacity-([0-9.]+)(-padded)?", word):
        return {"capacity_factor": capacity[1], "pad_to_capacity": bool(capacity[2])}
    return {"trace": str(source).strip()}


def load_routing(source: Routing | str | Path | Mapping[str, Any], folder: Path = Path()) -> Routing:
    routing = parse(Routing, routing_fields(source), "routing")
    if routing.trace is None:
        return routing
    path = (folder / routing.trace.expanduser()).absolute()
    if not path.exists():
        advice = "Check the path." if path.suffix else suggest_name(routing.trace, POLICIES)
        raise InputError(f"routing: {routing.trace} is not a policy, and there is no file {path}. {advice}")
    return routing.model_copy(update={"trace": path})
