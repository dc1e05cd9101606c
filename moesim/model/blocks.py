"""The blocks that pipeline stages are made of: embedding, decoder layers, MTP and loss."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from moesim.model.architecture import Layer, Model
from moesim.model.operators import Operator, Shard, linear, norm
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Collective, Gemm, Memory


@dataclass(frozen=True, eq=False)
class Block:
    """Equal layers are one object, so whatever is computed for one serves them all."""

    name: str
    operators: tuple[Operator, ...]
    is_layer: bool = True

    @cached_property
    def segments(self) -> dict[str, tuple[Operator, ...]]:
        names = dict.fromkeys(op.segment for op in self.operators)
        return {name: tuple(op for op in self.operators if op.segment == name) for name in names}

    @cached_property
    def moe(self) -> bool:
        return "experts" in self.segments

    @cached_property
    def dense_parameters(self) -> int:
        return sum(op.parameters for op in self.operators if op.segment != "experts")

    @cached_property
    def expert_parameters(self) -> int:
        """Of one routed expert."""
        return sum(op.parameters for op in self.segments.get("experts", ()))


@lru_cache(maxsize=256)
def model_blocks(model: Model, shard: Shard) -> tuple[Block, ...]:
    """One block for each letter of a layout, in order. `table_parameters` counts the two vocabulary tables."""
    layers = model.decoder_layers()
    blocks = {layer: _layer(layer, shard) for layer in dict.fromkeys(layers)}
    embedding = Block("embedding", (_embedding(model, shard),), is_layer=False)
    mtp = (_mtp(model, shard, layers[-1]),) * model.mtp_layers if model.mtp_layers else ()
    return (embedding, *(blocks[layer] for layer in layers), *mtp, _loss(model, shard))


def table_parameters(model: Model, tp: int) -> int:
    """The embedding, or the output head, on one GPU."""
    return -(-model.vocab // tp) * model.hidden


def _layer(layer: Layer, shard: Shard) -> Block:
    name = " ".join(each.name for each in layer if each.name)
    return Block(f"{name} layer", tuple(operator for each in layer for operator in each.operators(shard)))


def _embedding(model: Model, shard: Shard) -> Operator:
    size, table = shard.tokens * model.hidden * BF16_BYTES, table_parameters(model, shard.tp)
    spread = (Collective("reduce_scatter", "tp", size),) if shard.tp > 1 else ()
    collect = (Collective("all_gather", "tp", size),) if shard.tp > 1 else ()
    # Backward fills a whole table of gradients and adds it to the accumulated ones.
    gradient = Memory(size + table * (2 * BF16_BYTES + shard.grad_bytes), launches=6)
    return Operator("embedding", (Memory(2 * size, launches=3), *spread), collect, (gradient,), scope="ends")


def _mtp(model: Model, shard: Shard, layer: Layer) -> Block:
    norms = [norm("MTP norm", shard.residual_tokens, model.hidden) for _ in range(3)]
    merge = linear(shard, "MTP projection", 2 * model.hidden, model.hidden, "column")
    operators = (*norms, _embedding(model, shard), merge, *_layer(layer, shard).operators)
    return Block("MTP layer", operators)


def _loss(model: Model, shard: Shard) -> Block:
    operators = [norm("final norm", shard.residual_tokens, model.hidden)]
    for _ in range(1 + model.mtp_layers):  # each MTP depth runs the same head again
        head = linear(shard, "output head", model.hidden, model.vocab, "column", precision="bf16")
        logits = next(kernel.m * kernel.n for kernel in head.forward if isinstance(kernel, Gemm)) * BF16_BYTES
        head.scratch_bytes = (head.parameters + (shard.tokens * model.hidden if shard.tp > 1 else 0)) * BF16_BYTES
        head.parameters = 0
        reduce = (Collective("all_reduce", "tp", shard.tokens * FP32_BYTES),) * 2 if shard.tp > 1 else ()
        forward, backward = (
            Memory(3 * logits, purpose="loss", launches=6),
            Memory(2 * logits, purpose="loss", launches=2),
        )
        operators += [head, Operator("cross entropy", (forward, *reduce), (backward,), saved_bytes=logits)]
    for operator in operators:
        operator.scope = "ends"
    return Block("loss", tuple(operators), is_layer=False)
