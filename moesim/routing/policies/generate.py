"""`generate_trace`: a policy's routing, token by token."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from pydantic import Field

from moesim.base.errors import InputError, suggest_name
from moesim.base.schema import Count, Record, parse
from moesim.model.load import ModelSource, load_model
from moesim.routing.capacity import count_routed, join_ids
from moesim.routing.policies.notes import dropped_share, policy_notes
from moesim.routing.policies.pooling import layer_relabelling
from moesim.routing.policies.router import Routed, Router
from moesim.routing.spec import POLICIES, Routing, routed_model, routing_fields
from moesim.routing.trace import Trace

MAX_IDS = 2**30
MAX_COUNTS = 2**27
_TRACE = 5  # a stream of random numbers


class Extent(Record):
    tokens: Count = Field(description="Tokens in the trace.")
    seq_len: Count = Field(description="Tokens in a sequence.")


def generate_trace(
    model: ModelSource,
    routing: Routing | str | Mapping[str, Any] = "natural",
    tokens: int = 32768,
    seq_len: int = 4096,
    progress: Callable[[int, int], None] | None = None,
) -> Trace:
    """Each sequence is one rank's micro-batch: capacity and balancing apply to it, and it is one step of the counts.

    `progress` is told the layers done and their number.
    """
    routing, extent = _policy(routing), parse(Extent, {"tokens": tokens, "seq_len": seq_len})
    given = load_model(model)
    if not given.experts:
        raise InputError(f"{given.name} has no experts to route to. Choose an MoE model.")
    model = routed_model(routing, given)
    layers = len(model.moe_layer_ids)
    most = min(MAX_IDS // (layers * model.top_k), MAX_COUNTS // (layers * model.experts) * extent.seq_len)
    if extent.tokens > most:
        raise InputError(f"tokens = {extent.tokens:,} is too many for this model and seq_len. Choose up to {most:,}.")
    seq_lens = np.diff(np.append(np.arange(0, extent.tokens, extent.seq_len), extent.tokens))

    router = Router(routing, model)
    routed: list[Routed] = []
    counts = np.empty((len(seq_lens), layers, model.experts))
    for layer in range(layers):
        # A hash sees the same text in every layer.
        random = router.random(_TRACE, 0 if routing.policy == "hash" else layer)
        relabelling = layer_relabelling(router, layer)
        sequences = [next(router.route(random, length, length)) for length in seq_lens.tolist()]
        sequences = [each._replace(ids=relabelling.take(each.ids)) for each in sequences]
        counts[:, layer] = [count_routed(each.ids, model.experts) for each in sequences]
        routed.append(Routed(join_ids([each.ids for each in sequences]), sum(each.dropped for each in sequences)))
        if progress:
            progress(layer + 1, layers)

    notes = [*policy_notes(router, model, routed), *model.assumptions[len(given.assumptions) :]]
    if routing.capacity_factor:
        notes.append(f"capacity dropped {dropped_share(routed):.2%} of the routed tokens")
    ids = join_ids([each.ids for each in routed]).reshape(layers, extent.tokens, -1).transpose(1, 0, 2)
    name = f"{routing.policy} on {model.name}"
    return Trace(name, counts, model.moe_layer_ids, model.top_k, ids, seq_lens, tuple(notes))


def _policy(source: Routing | str | Mapping[str, Any]) -> Routing:
    routing = parse(Routing, routing_fields(source), "routing")
    if routing.trace:
        raise InputError(f"routing: {routing.trace.name} is not a policy. {suggest_name(routing.trace.name, POLICIES)}")
    if routing.pad_to_capacity:
        raise InputError("routing: a trace holds no padding. Set pad_to_capacity in the scenario that replays it.")
    return routing
