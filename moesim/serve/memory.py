"""What one GPU holds while serving. What weights and activations leave is the KV cache."""

from functools import lru_cache
from math import ceil
from typing import NamedTuple

from moesim.model.architecture import Model
from moesim.model.blocks import table_parameters
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, KV_BYTES, WEIGHT_BYTES, Sequences
from moesim.serve.graph import Precisions, caches_of, step_graph
from moesim.serve.pools import Degrees

RESIDUAL_COPIES = 8  # the residual, a norm's output, and attention's inputs and output, as multiples of `hidden`
MOST_LOGIT_ROWS = 512


class KvSize(NamedTuple):
    """Of one request on one GPU."""

    token_bytes: float
    fixed_bytes: float
    """Recurrent states, and the windows that a request of the usual length fills."""

    def bytes_of(self, tokens: float) -> float:
        return self.fixed_bytes + tokens * self.token_bytes


@lru_cache(maxsize=256)
def kv_size(
    model: Model, degrees: Degrees, kv_cache: str, usual_len: float, drafts: bool, window_share: float
) -> KvSize:
    token_bytes = fixed_bytes = 0.0
    for cache in caches_of(model):
        own = cache.token_bytes * KV_BYTES[kv_cache] / BF16_BYTES / min(degrees.tp, cache.heads)
        kept = window_share if cache.window else 1
        token_bytes += kept * own
        fixed_bytes += cache.state_bytes / degrees.tp + (1 - kept) * own * min(cache.window, usual_len)
    share = _layer_share(model, degrees, drafts)
    return KvSize(token_bytes * share, fixed_bytes * share)


def _layer_share(model: Model, degrees: Degrees, drafts: bool) -> float:
    """That the largest stage holds. Drafts come from one more layer."""
    return (ceil(model.layers / degrees.pp) + (1 if drafts else 0)) / model.layers


def expert_bytes(model: Model, precisions: Precisions) -> float:
    """Of one whole routed expert."""
    return (3 if model.gated else 2) * model.token_width * model.expert_width * WEIGHT_BYTES[precisions.experts]


def weight_bytes(model: Model, degrees: Degrees, precisions: Precisions, redundant: int, drafts: bool) -> float:
    slots = ceil((model.experts + redundant) / degrees.ep)
    layers = step_graph(model, degrees.tp, precisions, Sequences(1, 1, 1), True).weight_bytes
    layers += len(model.moe_layer_ids) * slots * expert_bytes(model, precisions) / degrees.etp
    tables = 1 if model.tied_embeddings or degrees.pp > 1 else 2
    return layers * _layer_share(model, degrees, drafts) + tables * table_parameters(model, degrees.tp) * BF16_BYTES


def activation_bytes(model: Model, degrees: Degrees, step_tokens: int, max_batch: int) -> float:
    """One layer's tensors in the largest step, and the logits."""
    rows = step_tokens * degrees.dp * model.top_k / degrees.ep
    experts = rows * (model.token_width + 3 * model.expert_width / degrees.etp)
    layer = step_tokens * RESIDUAL_COPIES * model.hidden + max(
        experts, 3 * step_tokens * model.dense_width / degrees.tp
    )
    return layer * BF16_BYTES + min(max_batch, MOST_LOGIT_ROWS) * model.vocab * FP32_BYTES
