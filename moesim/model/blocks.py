"""The blocks that pipeline stages are made of: embedding, decoder layers, MTP and loss."""

from dataclasses import dataclass
from functools import lru_cache

from moesim.model.architecture import LayerKind, Model
from moesim.model.kernels import BF16_BYTES, FP32_BYTES, Gemm, Memory, Transfer
from moesim.model.layers.attention import attention_operators
from moesim.model.layers.mlp import mlp_operators, moe_operators
from moesim.model.operators import Operator, Shard, linear, norm, residual_add


@dataclass(frozen=True, eq=False)
class Block:
    """Equal layers are one object, so whatever is computed for one serves them all."""

    name: str
    operators: tuple[Operator, ...]
    moe: bool = False
    is_layer: bool = True

    def parameters(self, segment_is_experts: bool) -> int:
        return sum(op.parameters for op in self.operators if (op.segment == "experts") == segment_is_experts)


@lru_cache(maxsize=256)
def model_blocks(model: Model, shard: Shard) -> tuple[Block, ...]:
    """One block for each letter of a layout, in order. `table_parameters` counts the two vocabulary tables."""
    kinds = model.layer_kinds()
    layers = {kind: _layer(model, shard, kind) for kind in dict.fromkeys(kinds)}
    embedding = Block("embedding", (_embedding(model, shard),), is_layer=False)
    mtp = (_mtp(model, shard, kinds[-1]),) * model.mtp_layers if model.mtp_layers else ()
    return (embedding, *(layers[kind] for kind in kinds), *mtp, _loss(model, shard))


def table_parameters(model: Model, tp: int) -> int:
    """The embedding, or the output head, on one GPU."""
    return -(-model.vocab // tp) * model.hidden


def _layer_operators(model: Model, shard: Shard, kind: LayerKind) -> list[Operator]:
    second_norm = norm("mlp norm", shard.residual_tokens, model.hidden)
    second_norm.rerun_by = ("layernorm",)
    add = residual_add(shard.residual_tokens, model.hidden, inputs=3 if kind.moe and model.shared_experts else 2)
    if kind.moe:
        second_half = moe_operators(model, shard)
        second_norm.scope, add.scope, add.segment = "moe_router", "moe", "tail"
    else:
        second_half = mlp_operators(model, shard, model.dense_width, "mlp", "mlp")
        for operator in (second_norm, *second_half, add):
            operator.scope = "mlp"
    return [*attention_operators(model, shard, kind.windowed), second_norm, *second_half, add]


def _layer(model: Model, shard: Shard, kind: LayerKind) -> Block:
    name = f"{'windowed ' if kind.windowed else ''}{'MoE' if kind.moe else 'dense'} layer"
    return Block(name, tuple(_layer_operators(model, shard, kind)), kind.moe)


def _embedding(model: Model, shard: Shard) -> Operator:
    size, table = shard.tokens * model.hidden * BF16_BYTES, table_parameters(model, shard.tp)
    spread = (Transfer("reduce_scatter", "tp", size),) if shard.tp > 1 else ()
    collect = (Transfer("all_gather", "tp", size),) if shard.tp > 1 else ()
    # Backward fills a whole table of gradients and adds it to the accumulated ones.
    gradient = Memory(size + table * (2 * BF16_BYTES + shard.grad_bytes), launches=6)
    return Operator("embedding", (Memory(2 * size, launches=3), *spread), collect, (gradient,), scope="ends")


def _mtp(model: Model, shard: Shard, kind: LayerKind) -> Block:
    norms = [norm("MTP norm", shard.residual_tokens, model.hidden) for _ in range(3)]
    merge = linear(shard, "MTP projection", 2 * model.hidden, model.hidden, "column")
    operators = (*norms, _embedding(model, shard), merge, *_layer_operators(model, shard, kind))
    return Block("MTP layer", operators, kind.moe)


def _loss(model: Model, shard: Shard) -> Block:
    operators = [norm("final norm", shard.residual_tokens, model.hidden)]
    for _ in range(1 + model.mtp_layers):  # each MTP depth runs the same head again
        head = linear(shard, "output head", model.hidden, model.vocab, "column", precision="bf16")
        logits = next(kernel.m * kernel.n for kernel in head.forward if isinstance(kernel, Gemm)) * BF16_BYTES
        head.scratch_bytes = head.parameters * BF16_BYTES + shard.tokens * model.hidden * BF16_BYTES * (shard.tp > 1)
        head.parameters = 0
        reduce = (Transfer("all_reduce", "tp", shard.tokens * FP32_BYTES),) * 2 if shard.tp > 1 else ()
        forward, backward = (
            Memory(3 * logits, purpose="loss", launches=6),
            Memory(2 * logits, purpose="loss", launches=2),
        )
        operators += [head, Operator("cross entropy", (forward, *reduce), (backward,), saved_bytes=logits)]
    for operator in operators:
        operator.scope = "ends"
    return Block("loss", tuple(operators), is_layer=False)
