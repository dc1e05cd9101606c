"""Turns the scenario's `routing` into the demand of one expert-parallel group."""

from functools import lru_cache
from pathlib import Path

from moesim.base.errors import InputError
from moesim.model.architecture import Model
from moesim.routing.capacity import limit_demand
from moesim.routing.demand import Batch, Demand, balanced_demand, natural_demand, young_demand
from moesim.routing.spec import Routing
from moesim.routing.trace import Trace


def sample_demand(routing: Routing, model: Model, batch: Batch, by_layer: bool = False) -> Demand:
    """Capacity is applied here; padding up to it is applied with the traffic.

    With `by_layer`, a routing sample that differs from the others belongs to one layer only.
    """
    if routing.trace:
        from moesim.routing.replay import replay_demand

        demand = replay_demand(trace_of(routing, model), model, batch, seed=routing.seed, adapt=routing.adapt)
    elif routing.policy == "balanced":
        demand = balanced_demand(model, batch)
    elif routing.policy == "natural":
        demand = natural_demand(model, routing, batch, by_layer)
    elif routing.policy == "young":
        demand = young_demand(model, routing, batch)
    else:
        from moesim.routing.policies.pooling import policy_demand

        return policy_demand(routing, model, batch, by_layer)
    return limit_demand(demand, routing, model, batch.tokens)


def trace_of(routing: Routing, model: Model) -> Trace:
    """The routing's trace. A search asks many times, so the last file is kept until it changes."""
    assert routing.trace is not None
    if isinstance(routing.trace, Trace):
        return routing.trace
    from moesim.routing.formats import trace_files

    files = [path.stat() for path in trace_files(routing.trace)]
    stamps = tuple((file.st_ino, file.st_mtime_ns, file.st_size) for file in files)
    return _read(routing.trace, model, routing.adapt, routing.drop_repeats, stamps)


@lru_cache(maxsize=1)
def _read(path: Path, model: Model, adapt: bool, drop_repeats: bool, stamps: object) -> Trace:
    from moesim.routing.formats import read_trace

    try:
        return read_trace(path, model, drop_repeats=drop_repeats)
    except InputError:
        if not adapt:
            raise
    return read_trace(path, drop_repeats=drop_repeats)  # another model's trace
