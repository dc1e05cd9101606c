"""The scenario's `routing` entry."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, WithJsonSchema, model_validator

from moesim.base.errors import InputError, suggest_name
from moesim.base.files import locate
from moesim.base.schema import AnyCase, Count, CountOrZero, Numeric, Record, parse
from moesim.model.architecture import Model
from moesim.routing.trace import Trace

Policy = Literal[
    "natural", "young", "balanced", "softmax", "sigmoid", "noisy", "sampled", "switch", "gshard", "deepseek-v2",
    "deepseek-v3", "sinkhorn", "base", "expert-choice", "hash", "random", "zipf", "collapsed",
]  # fmt: skip
POLICIES: tuple[str, ...] = get_args(Policy)
FIXED_TOP_K = {"switch": 1, "gshard": 2}

_GROUPED = ("deepseek-v2", "deepseek-v3")
SCORED = ("softmax", "sigmoid", "noisy", "sampled", "switch", "gshard", *_GROUPED, "sinkhorn", "base", "expert-choice")
_CAN_OVERFLOW = ("a trace", *(name for name in POLICIES if name not in ("base", "expert-choice")))
APPLIES_TO = {
    "adapt": ("a trace",),
    "drop_repeats": ("a trace",),
    "skew": ("natural", *SCORED),
    "lasting_skew": ("young", *SCORED),
    "noise": ("noisy",),
    "temperature": ("sampled",),
    "groups": _GROUPED,
    "top_groups": _GROUPED,
    "exponent": ("zipf",),
    "hot_experts": ("collapsed",),
    "hot_share": ("collapsed",),
    "capacity_factor": _CAN_OVERFLOW,
    "overflow": tuple(name for name in _CAN_OVERFLOW if name not in ("hash", "balanced")),
}
# These fields default to None, so that one given to the wrong policy is an error whatever its value.
DEFAULTS = {"lasting_skew": 0.5, "noise": 1.0, "temperature": 1.0, "exponent": 1.0, "hot_share": 0.9}


def _policy_name(value: Any) -> Any:
    return re.sub("[_ ]", "-", value.strip().lower()) if isinstance(value, str) else value


def _trace_source(value: Any) -> Path | Trace:
    if not isinstance(value, str | Path | Trace):
        raise ValueError("give the path of a trace file")
    return value if isinstance(value, Trace) else Path(value)


TraceSource = Annotated[
    Path | Trace,
    PlainValidator(_trace_source),
    PlainSerializer(lambda trace: trace.name if isinstance(trace, Trace) else str(trace), when_used="json"),
    WithJsonSchema({"type": "string"}),
]
Strength = Annotated[float, Field(ge=0, le=10), Numeric]


class Routing(Record):
    policy: Annotated[Policy, BeforeValidator(_policy_name)] = Field(
        "natural", description="How tokens choose experts, without a trace."
    )
    trace: TraceSource | None = Field(None, description="A trace file to replay.")
    adapt: bool = Field(False, description="Apply the trace's skew to a model of another shape.")
    drop_repeats: bool = Field(True, description="Leave out the trace's long runs of identical (warm-up) tokens.")
    seed: CountOrZero = Field(0, description="Seeds every random choice.")
    skew: Strength = Field(
        1, description="Scales how strongly each sequence favours some experts; 1 is a trained router."
    )
    lasting_skew: Strength | None = Field(
        None,
        description="How strongly all sequences favour the same experts; by default 1 for `young`, and otherwise 0.5.",
    )
    noise: Strength | None = Field(None, description="`noisy`: noise over the spread of the logits; 1 by default.")
    temperature: Strength | None = Field(None, description="`sampled`: divides the logits; 1 by default.")
    groups: Count | None = Field(None, description="`deepseek-v2`, `deepseek-v3`: devices or nodes to choose among.")
    top_groups: Count | None = Field(None, description="`deepseek-v2`, `deepseek-v3`: those that one token may use.")
    exponent: Strength | None = Field(None, description="`zipf`: load falls as rank to this power; 1 by default.")
    hot_experts: Count | None = Field(None, description="`collapsed`: experts that take the load; top_k by default.")
    hot_share: Annotated[float, Field(gt=0, le=1), Numeric] | None = Field(
        None, description="`collapsed`: their share of all routed tokens; 0.9 by default."
    )
    capacity_factor: Annotated[float, Field(ge=0.01, le=1000), Numeric] | None = Field(
        None,
        description="Tokens that one rank may send to an expert, over the even share. Without it none are dropped.",
    )
    overflow: Annotated[Literal["drop", "spill"], AnyCase] = Field(
        "drop",
        description="A routed token past the capacity is dropped, or spills to the token's next choice with room.",
    )
    pad_to_capacity: bool = Field(False, description="Every expert is padded up to its capacity.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.trace and self.policy != "natural":
            raise InputError("a trace and a policy exclude each other. Keep one.")
        chosen = "a trace" if self.trace else self.policy
        for name, users in APPLIES_TO.items():
            if chosen not in users and getattr(self, name) != Routing.model_fields[name].default:
                raise InputError(f"{name} does not apply to {chosen}. Leave it out, or use {', '.join(users)}.")
        if self.capacity_factor is None and (self.pad_to_capacity or self.spills):
            needy = "overflow: spill" if self.spills else "pad_to_capacity"
            raise InputError(f"{needy} needs a capacity. Set capacity_factor.")
        return self

    @property
    def spills(self) -> bool:
        return self.overflow == "spill"

    def option(self, name: str) -> float:
        """One of `DEFAULTS`, as given or by default."""
        value = getattr(self, name)
        if value is None:
            return 1.0 if (self.policy, name) == ("young", "lasting_skew") else DEFAULTS[name]
        return value


def routed_model(routing: Routing, model: Model) -> Model:
    """The model with the top_k that the policy fixes, so that FLOPs, buffers and traffic all follow it."""
    top_k = FIXED_TOP_K.get(routing.policy, model.top_k)
    if not model.experts or top_k == model.top_k:
        return model
    note = f"{routing.policy} routing makes top_k {top_k}, not {model.top_k}: FLOPs and active parameters change too"
    return model.replace(top_k=top_k, assumptions=(*model.assumptions, note))


def routing_fields(source: Any) -> Any:
    """The long form of a policy name, `capacity-1.0`, `young-capacity-1.0-padded` or a trace's path."""
    if isinstance(source, Trace):
        return {"trace": source}
    if not isinstance(source, str | Path):
        return source
    if (policy := _policy_name(str(source))) in POLICIES:
        return {"policy": policy}
    if capacity := re.fullmatch(r"(?:([a-z0-9-]+)-)?capacity-([0-9.]+)(-padded)?", policy):
        policy, factor, padded = capacity.groups()
        return {"policy": policy or "natural", "capacity_factor": factor, "pad_to_capacity": bool(padded)}
    return {"trace": str(source).strip()}


def load_routing(source: Routing | Trace | str | Path | Mapping[str, Any], folder: Path = Path()) -> Routing:
    routing = parse(Routing, routing_fields(source), "routing")
    if not isinstance(routing.trace, Path):
        return routing
    path = locate(routing.trace, folder).absolute()
    if not path.exists():
        advice = "Check the path." if path.suffix else suggest_name(routing.trace, POLICIES)
        raise InputError(f"routing: {routing.trace} is not a policy, and there is no file {path}. {advice}")
    return routing.model_copy(update={"trace": path})
