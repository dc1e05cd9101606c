"""What a user asks of `place`, for training and for serving, and the checks on it."""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from moesim.base.errors import InputError
from moesim.base.schema import AnyCase, CountOrZero, Record
from moesim.model.architecture import Model
from moesim.placement.evidence import split
from moesim.routing.balancer import check_slots
from moesim.routing.formats import trace_files
from moesim.routing.pool import trace_of
from moesim.routing.spec import Routing, load_routing
from moesim.routing.trace import Trace
from moesim.scenario.written import Written

HOLDOUT = 0.3
MAX_SLOTS_PER_EXPERT = 4
STAGES = 5

Progress = Callable[[int, int], None]
TraceSource = Trace | str | Path


class Options(Record):
    objective: Annotated[Literal["time", "balance", "balance-by-node"], AnyCase] = "time"
    phase: Annotated[Literal["decode", "prefill"], AnyCase] | None = None
    redundant: CountOrZero | None = None
    max_moved: float | None = Field(None, ge=0, le=1)
    holdout: float | None = Field(None, ge=0, le=0.9)
    effort: float = Field(1, ge=0.01, le=100)

    def slots(self, model: Model, held: int, ep: int) -> int:
        """Of a layer in the new placement, where it has `held` today."""
        slots = held if self.redundant is None else model.experts + self.redundant
        check_slots(slots, model.experts, ep)
        if slots > max(MAX_SLOTS_PER_EXPERT * model.experts, held):
            raise InputError(f"redundant is over the limit of {(MAX_SLOTS_PER_EXPERT - 1) * model.experts}. Lower it.")
        if slots < held and self.max_moved is not None:
            raise InputError(
                f"max_moved keeps the scenario's placement, which has {held - model.experts} redundant experts. Set "
                "redundant to at least that, or leave max_moved out."
            )
        return slots


def require_experts(model: Model) -> None:
    if not model.experts:
        raise InputError(f"{model.name} has no experts to place. Choose a model with experts, or upcycle this one.")


def input_files(scenario: Written, test: TraceSource | None) -> list[Path]:
    """What the written placement must not replace. A trace may be a set of files."""
    return scenario.input_files() + (trace_files(test) if isinstance(test, str | Path) else [])


def load_test(routing: Routing, test: TraceSource | None, holdout: float | None) -> Routing | None:
    if not routing.trace and (test is not None or holdout is not None):
        raise InputError("test and holdout need a trace to fit on. Set routing to a trace file, or leave them out.")
    if test is None:
        return None
    if holdout is not None:
        raise InputError("test and holdout exclude each other: with a test trace, all of the routing is fitted.")
    if not isinstance(test, Trace) and not Path(test).exists():
        raise InputError(f"test: there is no file {test}. Check the path.")
    return routing.replace(trace=load_routing({"trace": test}).trace)


def fitted_and_scored(
    routing: Routing, model: Model, test: Routing | None, holdout: float | None
) -> tuple[Routing, Routing]:
    """Each is `routing` itself where it is all of it."""
    if routing.trace and not test and holdout != 0:
        if parts := split(trace_of(routing, model), holdout or HOLDOUT):
            return routing.replace(trace=parts[0]), routing.replace(trace=parts[1])
        if holdout:
            raise InputError(
                f"holdout: {routing.trace.name} is too short to split, or holds only totals. Give a test trace."
            )
    return routing, test or routing


def stepping(progress: Progress | None) -> Callable[[], None]:
    """Each call reports one more stage, but never the last."""
    done = count(1)

    def advance() -> None:
        if progress:
            progress(min(next(done), STAGES - 1), STAGES)

    return advance
