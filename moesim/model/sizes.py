"""Parameters and FLOPs, counted from the same operators that are timed."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from moesim.base.errors import InputError
from moesim.model.architecture import Model
from moesim.model.blocks import Block, model_blocks, table_parameters
from moesim.model.load import ModelSource, load_model
from moesim.model.operators import Shard, whole_sequences
from moesim.model.pattern import compact
from moesim.model.tasks import Attention

TRAINING_PASSES = 3  # forward, input gradient, weight gradient


@dataclass(frozen=True)
class ModelSizes:
    """Without biases, and without MTP except in `mtp_parameters`."""

    name: str
    parameters: int
    active_parameters: int
    """That one token uses, with the embedding and the head."""
    flops_per_token: float
    """To train, forward and backward, with causal attention over `seq_len`."""
    seq_len: int
    parameters_by_part: dict[str, int]
    mtp_parameters: int
    layer_pattern: list[str]
    """The parts of each layer by their kinds, repeated to fill the model."""
    cache_bytes_per_token: float
    """What inference keeps for each further token of a long sequence, in BF16."""
    state_bytes_per_sequence: float
    """What it keeps besides, however long the sequence: recurrent states and full windows."""
    architecture: dict[str, Any]
    assumptions: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def model_sizes(source: ModelSource, seq_len: int = 4096) -> ModelSizes:
    if seq_len < 1:
        raise InputError(f"seq_len = {seq_len}. Give 1 or more.")
    model = load_model(source)
    blocks = model_blocks(model, Shard(whole_sequences(1, seq_len)))
    layers, mtp = blocks[1 : 1 + model.layers], blocks[1 + model.layers : -1]
    parts = {"embeddings": table_parameters(model, 1) * (1 if model.tied_embeddings else 2)}
    parts["embeddings"] += model.extra_embedding_parameters
    for operator in (operator for block in (*layers, blocks[-1]) for operator in block.operators):
        part = {"experts": "routed_experts", "shared": "shared_experts"}.get(operator.segment)
        part = part or {"attn": "attention", "mamba": "attention", "mlp": "dense_mlps"}.get(operator.scope)
        part = part if part and operator.weight else "routers_and_norms"
        parts[part] = parts.get(part, 0) + operator.parameters * (model.experts if part == "routed_experts" else 1)
    idle = sum(block.expert_parameters for block in layers) * (model.experts - model.top_k)
    caches = [cache for layer in model.decoder_layers() for part in layer for cache in part.caches()]
    kinds = ["+".join(part.label for part in layer) for layer in model.decoder_layers()]
    return ModelSizes(
        name=model.name,
        parameters=sum(parts.values()),
        active_parameters=sum(parts.values()) - idle - model.extra_embedding_parameters,
        flops_per_token=flops_per_token(model, seq_len),
        seq_len=seq_len,
        parameters_by_part={part: count for part, count in parts.items() if count},
        mtp_parameters=sum(block.dense_parameters + block.expert_parameters * model.experts for block in mtp),
        layer_pattern=list(compact(kinds)),
        cache_bytes_per_token=sum(cache.token_bytes for cache in caches if not cache.window),
        state_bytes_per_sequence=sum(cache.state_bytes + cache.window * cache.token_bytes for cache in caches),
        architecture=model.given(),
        assumptions=[*model.assumptions, *model.notes],
    )


def flops_per_token(
    model: Model, seq_len: int, weight_passes: int = TRAINING_PASSES, masked: Callable[[Block], Block] | None = None
) -> float:
    """`masked` takes scores out of a layer's attention."""
    layers = Counter(model_blocks(model, Shard(whole_sequences(1, seq_len)))[1 : 1 + model.layers])
    products = sum(
        number * _products_per_token(masked(block) if masked else block, model, seq_len, weight_passes)
        for block, number in layers.items()
    )
    return 2 * (products + weight_passes * table_parameters(model, 1))


def _products_per_token(block: Block, model: Model, seq_len: int, weight_passes: int) -> float:
    weights = sum(
        op.parameters * (model.top_k if op.segment == "experts" else 1) for op in block.operators if op.weight
    )
    cores = [kernel for op in block.operators for kernel in op.forward if isinstance(kernel, Attention)]
    others = sum(op.products for op in block.operators) / seq_len
    scores = sum(core.keys_per_query * core.heads * (core.qk_dim + core.v_dim) for core in cores)
    return weight_passes * weights + TRAINING_PASSES * (others + scores)
