"""Turns the scenario's `routing` into the demand of one expert-parallel group."""

from moesim.errors import InputError
from moesim.model.architecture import Model
from moesim.routing.demand import Batch, Demand, balanced_demand, capacity_rows, drop_overflow, natural_demand
from moesim.routing.spec import Routing


def sample_demand(routing: Routing, model: Model, batch: Batch, by_layer: bool = False) -> Demand:
    """Capacity is applied here; padding up to it is applied with the traffic.

    With `by_layer`, a draw that differs from the others belongs to one layer only.
    """
    if routing.trace:
        raise InputError("routing: traces cannot be replayed yet.")
    if routing.policy == "balanced":
        demand = balanced_demand(model, batch)
    else:
        demand = natural_demand(model, routing, batch, by_layer)
    capacity = capacity_rows(routing, model, batch.tokens)
    return demand if capacity is None else drop_overflow(demand, capacity)
