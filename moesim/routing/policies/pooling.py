"""A policy's demand, from a bounded pool of routed micro-batches.

A routing sample never holds one micro-batch twice under the same expert ids, which would inflate the skew, and
micro-batches have their real size, so their sampling noise is real too. Only where that is too much work is a
part of each one routed.
"""

from dataclasses import replace
from math import ceil

import numpy as np
from numpy.typing import NDArray

from moesim.model.architecture import Model
from moesim.routing.capacity import count_routed, join_ids, limit_demand
from moesim.routing.demand import Batch, Demand, spread_samples
from moesim.routing.policies.notes import dropped_share, policy_notes
from moesim.routing.policies.router import Router
from moesim.routing.spec import Routing

POOL_LOGITS = 2**24
POOL_SEQUENCES = (12, 256)
POOL_IDS = 2**25
POOL_SAMPLES = (16, 256)
MAX_WORK = 2**28  # logits routed, or ids counted
LEAST_SAMPLED_TOKENS = 4096
LEAST_SAMPLED_SEQUENCES = 4
_POOL, _LAYER, _SAMPLE = 2, 3, 4  # streams of random numbers


def policy_demand(routing: Routing, model: Model, batch: Batch, by_layer: bool) -> Demand:
    router, layers = Router(routing, model), len(model.moe_layer_ids)
    if router.fixed_rates is not None:
        return _load_demand(router, router.fixed_rates, batch)

    sharing = min(batch.sources_per_sequence, batch.sources)
    distinct = ceil(batch.sources / sharing)
    size = int(np.clip(POOL_LOGITS // (sharing * batch.tokens * model.experts), *POOL_SEQUENCES))
    least_size = distinct if router.has_hot_experts else 1
    size, tokens = max(size, least_size), batch.tokens
    samples = int(np.clip(POOL_IDS // (batch.sources * tokens * model.top_k), *POOL_SAMPLES))
    # Hot experts stay hot in every micro-batch of their layer, so layers cannot share routing samples.
    by_layer = by_layer or router.has_hot_experts
    work_per_token = max(size * sharing * model.experts, max(samples, layers * by_layer) * batch.sources * model.top_k)
    if tokens * work_per_token > MAX_WORK:
        tokens = min(max(POOL_LOGITS // work_per_token, LEAST_SAMPLED_TOKENS), tokens)
        size = max(ceil(size / sharing), LEAST_SAMPLED_SEQUENCES, least_size)

    random, seq_len = router.random(_POOL), ceil(batch.seq_len * tokens / batch.tokens)
    routed = [each for _ in range(size) for each in router.route(random, tokens, seq_len, sharing)]
    pool = join_ids([each.ids for each in routed]).reshape(size, sharing, tokens, -1)
    sample_of = spread_samples(random, layers, samples, by_layer)

    def ids(sample: int) -> NDArray[np.integer]:
        random = router.random(_SAMPLE, sample)
        if router.has_hot_experts:
            relabelling = layer_relabelling(router, sample // sample_of.shape[1])
            parts = [relabelling.take(pool[at]) for at in random.permutation(size)[:distinct]]
        else:  # all experts are alike, so new ids make a new sequence
            parts = [router.relabelling(random).take(pool[at]) for at in random.integers(size, size=distinct)]
        return np.concatenate(parts)[: batch.sources]

    demand = Demand(sample_of, ids=ids, dropped_share=dropped_share(routed), notes=policy_notes(router, model, routed))
    return demand if tokens == batch.tokens else _scaled_up(demand, tokens, batch, model)


def _scaled_up(partial: Demand, tokens: int, batch: Batch, model: Model) -> Demand:
    """The counts of whole micro-batches, from the routing of `tokens` of each."""
    assert partial.ids is not None
    samples = map(partial.ids, range(int(partial.sample_of.max()) + 1))
    counts = np.array([[count_routed(source, model.experts) for source in sample] for sample in samples], np.float32)
    note = (
        f"routing is scaled up from {tokens:,} of each rank's {batch.tokens:,} tokens, which slightly overstates skew "
        "and drops; token copies are expected values"
    )
    if model.top_groups < model.groups:
        note += " under the model's group limit"
    return replace(partial, ids=None, counts=counts * np.float32(batch.tokens / tokens), notes=(*partial.notes, note))


def layer_relabelling(router: Router, moe_layer: int) -> NDArray[np.int16]:
    return router.relabelling(router.random(_LAYER, moe_layer))


def _load_demand(router: Router, rates: NDArray[np.float32], batch: Batch) -> Demand:
    """All tokens are alike, so each layer has one routing sample of expected counts."""
    model, layers = router.model, range(len(router.model.moe_layer_ids))
    counts = np.stack([rates[layer_relabelling(router, layer)[:-1].argsort()] for layer in layers]) * batch.tokens
    counts = np.repeat(counts[:, None], batch.sources, axis=1)
    demand = Demand(np.array(layers)[:, None], counts, notes=policy_notes(router, model))
    return limit_demand(demand, router.routing, model, batch.tokens)
