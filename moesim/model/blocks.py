"""The blocks that pipeline stages are made of: embedding, decoder layers, MTP and loss."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from math import ceil, log2

from moesim.model import eager
from moesim.model.architecture import Model
from moesim.model.kernel_choice import LOSS_CHUNKS, Checkpointing
from moesim.model.layers.hyper_connections import Streams
from moesim.model.operators import Operator, Shard, linear, norm, unfused
from moesim.model.structure import Layer
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Collective, Gemm, Memory

CHUNK_LAUNCHES = 12
_FP32_LOSSES = {"eager": eager.LOSS, "vocab_parallel": eager.VOCAB_PARALLEL_LOSS, "upcast": eager.UPCAST_FUSED_LOSS}


@dataclass(frozen=True, eq=False)
class Block:
    """Equal layers are one object, so whatever is computed for one serves them all."""

    name: str
    operators: tuple[Operator, ...]
    is_layer: bool = True
    input_bytes: int = 0
    checkpointing: Checkpointing = field(default_factory=Checkpointing)
    even_rows: int = 0
    """Of this GPU's experts, under even routing."""
    offloaded_share: float = 0
    """Of what it keeps for backward."""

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

    @cached_property
    def frozen_bytes(self) -> tuple[float, float]:
        """Outside the routed experts, and of one of them."""
        of_expert = sum(op.frozen_bytes for op in self.segments.get("experts", ()))
        return sum(op.frozen_bytes for op in self.operators) - of_expert, of_expert


@lru_cache(maxsize=256)
def model_blocks(model: Model, shard: Shard) -> tuple[Block, ...]:
    """One block for each letter of a layout, in order. `table_parameters` counts the two vocabulary tables."""
    layers = model.decoder_layers()
    blocks = {layer: _layer(model, shard, layer) for layer in dict.fromkeys(layers)}
    lookup = replace(_embedding(model, shard), parameters=model.extra_embedding_parameters // shard.tp)
    embedding = Block("embedding", (lookup, *_streams(model, shard).expand()), is_layer=False)
    return (embedding, *(blocks[layer] for layer in layers), *_mtp_blocks(model, shard), _loss(model, shard))


def table_parameters(model: Model, tp: int) -> int:
    """The embedding, or the output head, on one GPU."""
    return -(-model.vocab // tp) * model.hidden


def _streams(model: Model, shard: Shard) -> Streams:
    return Streams(shard, model.residual_streams, model.hidden, model.stream_rank)


def _layer(model: Model, shard: Shard, layer: Layer) -> Block:
    name = " ".join(each.name for each in layer if each.name) or "attention"
    operators = _streams(model, shard).around([each.operators(shard) for each in layer])
    input_bytes = shard.residual_tokens * model.residual_width * BF16_BYTES
    even_rows = shard.residual_tokens * model.top_k * shard.etp
    return Block(f"{name} layer", operators, True, input_bytes, shard.kernels.checkpointing, even_rows)


def _embedding(model: Model, shard: Shard) -> Operator:
    size, table = shard.tokens * model.hidden * BF16_BYTES, table_parameters(model, shard.tp)
    spread = (Collective("reduce_scatter", "tp", size),) if shard.tp > 1 else ()
    collect = (Collective("all_gather", "tp", size),) if shard.tp > 1 else ()
    # Backward fills a whole table of gradients and adds it to the accumulated ones.
    gradient = Memory(size + table * (2 * BF16_BYTES + shard.grad_bytes), launches=6)
    return Operator("embedding", (Memory(2 * size, launches=3), *spread), collect, (gradient,), scope="ends")


def _mtp_blocks(model: Model, shard: Shard) -> tuple[Block, ...]:
    if not model.mtp_layers:
        return ()
    norms = [norm(shard, "MTP norm", shard.residual_tokens, model.hidden) for _ in range(3)]
    merge = linear(shard, "MTP projection", 2 * model.hidden, model.hidden, "column")
    block = _layer(model, shard, model.mtp_layer())
    streams = _streams(model, shard)
    operators = (*norms, _embedding(model, shard), merge, *streams.further_mtp_inputs(), *block.operators)
    first = replace(block, name="MTP layer", operators=(*operators, *streams.contract(after=operators[-1])))
    again = (
        replace(first, operators=tuple(replace(op, parameters=0) for op in first.operators))
        if model.tied_mtp
        else first
    )
    return (first, *[again] * (model.mtp_layers - 1))


def _loss(model: Model, shard: Shard) -> Block:
    operators = [*_streams(model, shard).contract(), norm(shard, "final norm", shard.residual_tokens, model.hidden)]
    for _ in range(1 + model.mtp_layers):  # each MTP depth runs the same head again
        head = linear(shard, "output head", model.hidden, model.vocab, "column", precision="bf16")
        logits = next(kernel.m * kernel.n for kernel in head.forward if isinstance(kernel, Gemm))
        head.scratch_bytes += (head.parameters + (shard.tokens * model.hidden if shard.tp > 1 else 0)) * BF16_BYTES
        chunks = _loss_chunks(model, shard)
        operators += [head, _cross_entropy(shard, logits, chunks)]
        if shard.kernels.chunked_loss:  # each further chunk's GEMM adds to the head's gradient, or writes its own
            widens = shard.kernels.chunked_loss == "liger_widening"
            moved = shard.grad_bytes + (chunks - 1) * (1 if widens else 2) * BF16_BYTES
            head.weight = tuple(t._replace(output_bytes=moved) if isinstance(t, Gemm) else t for t in head.weight)
            head.weight += (Memory(0, launches=(chunks - 1) * CHUNK_LAUNCHES, eager=True),)
            head.weight += (eager.WIDENED_SUM.over(chunks * head.parameters),) if widens else ()
            operators[-1].scratch_bytes += head.scratch_bytes
        head.parameters = 0
    for operator in operators:
        operator.scope = "ends"
    return Block("loss", tuple(operators), is_layer=False)


def _loss_chunks(model: Model, shard: Shard) -> int:
    if not shard.kernels.chunked_loss.startswith("liger"):
        return LOSS_CHUNKS if shard.kernels.chunked_loss else 1
    least_tokens = ceil(shard.tokens / ceil(model.vocab / model.hidden))
    return ceil(shard.tokens / 2 ** ceil(log2(least_tokens)))


def _cross_entropy(shard: Shard, logits: int, chunks: int) -> Operator:
    kernels, size = shard.kernels, logits * BF16_BYTES
    if kernels.loss in _FP32_LOSSES:
        operator = unfused("cross entropy", _FP32_LOSSES[kernels.loss], logits)
    else:  # a fused kernel writes the gradient over the logits, and a compiled one beside them
        forward, backward = Memory(3 * size, launches=6), Memory(2 * size, launches=2)
        scratch = size if kernels.loss == "compiled" else 0
        operator = Operator("cross entropy", (forward,), (backward,), saved_bytes=size, scratch_bytes=scratch)
    if shard.tp > 1:
        operator.forward += (Collective("all_reduce", "tp", shard.tokens * FP32_BYTES),) * 2
    if kernels.chunked_loss:
        operator.scratch_bytes = (operator.saved_bytes + operator.scratch_bytes) / chunks
        operator.saved_bytes = 0
    return operator
