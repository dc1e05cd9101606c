"""What every sparse attention shares: an indexer that selects keys for each query, and attention over those keys."""

from collections.abc import Sequence

from moesim.model.operators import Operator, Shard, linear
from moesim.model.tasks import (
    BF16_BYTES,
    FP32_BYTES,
    Attention,
    Collective,
    Gemm,
    IndexScores,
    Memory,
    Sequences,
    SparseAttention,
)

INDEX_BYTES = 4
SCORE_CHUNK_BYTES = 2**30  # Megatron scores so much at a time, and its top-k needs twice as much again
# Over each selected key, estimated from Megatron's code: indices are masked, sorted and made global, and the loss is a
# KL divergence in FP32.
INDEX_PASSES, INDEX_LAUNCHES = 12, 12
LOSS_PASSES, LOSS_LAUNCHES = 16, 20


def mean_keys(batch: Sequence[Sequences], most: int = 0, ratio: int = 1) -> float:
    """That a query sees under the causal mask, if a key stands for `ratio` tokens and it takes `most`; 0 for all."""
    total = sum(
        each.number * each.query_len * Attention(each, 1, 1, 1, 1, window=most * ratio).keys_per_query for each in batch
    )
    return total / ratio / sum(each.number * each.query_len for each in batch)


def key_count(shard: Shard, ratio: int = 1) -> int:
    """Of whole sequences, which every CP rank needs."""
    return sum(each.number * (each.key_len // ratio) for each in shard.batch)


def index_slots(shard: Shard, most: int, ratio: int = 1) -> int:
    """The width of the table of indices, which the last query fills."""
    longest = max(each.key_len for each in shard.batch) // ratio
    return min(most or longest, longest)


def gathered_keys(shard: Shard, name: str, size: float) -> list[Operator]:
    """A query may select any key, so CP gathers them all, whatever `cp_comm` says, and puts them in order."""
    if shard.cp == 1:
        return []
    order = Memory(2 * size, access="gather")
    gather, scatter = Collective("all_gather", "cp", size), Collective("reduce_scatter", "cp", size)
    return [Operator(name, (gather, order), (order, scatter))]


def side_projection(shard: Shard, name: str, inputs: int, outputs: int, precision: str = "") -> Operator:
    """Of the indexer. Its input is detached and kept by attention already, and each TP rank runs it on all tokens."""
    operator = linear(shard._replace(tp=1), name, inputs, outputs, None, precision)
    operator.backward = tuple(task for task in operator.backward if not isinstance(task, Gemm))
    if shard.residual_tokens < shard.tokens:
        operator.forward = (Collective("all_gather", "tp", shard.tokens * inputs * BF16_BYTES), *operator.forward)
    elif not shard.fp8 or precision:
        operator.saved_bytes = 0
    return operator


def batched_linear(shard: Shard, name: str, groups: int, inputs: int, outputs: int) -> Operator:
    """A weight of its own for each of this GPU's heads, or groups of heads."""
    rows = shard.tokens * groups
    return Operator(
        name,
        (Gemm(rows, outputs, inputs),),
        (Gemm(rows, inputs, outputs, layout="nn"),),
        (Gemm(groups * outputs, inputs, shard.tokens, "bf16", "tn", shard.grad_bytes),),
        parameters=groups * inputs * outputs,
        saved_bytes=rows * inputs * BF16_BYTES,
    )


def select_keys(
    shard: Shard, scores: IndexScores, taught_by: SparseAttention, top_k: int, ratio: int = 1, chunked: bool = True
) -> Operator:
    """Scores a key for every `ratio` tokens, and lists the best `top_k` keys or blocks for each query.

    The indexer learns from a loss of its own: to match attention's probabilities on the selected keys. That loss is
    skipped where a forward pass keeps nothing, so it runs once in a step, and is counted with backward.
    """
    lists, unit = scores.queries * scores.lists, ratio * scores.block
    table, keys = lists * index_slots(shard, top_k, unit) * INDEX_BYTES, key_count(shard, ratio)
    inputs = (scores.queries * scores.heads * (scores.dim + 1) + keys * scores.dim) * BF16_BYTES
    gradients = SparseAttention(
        scores.queries, scores.selected, scores.heads, scores.lists, scores.dim, 0, scores.block, backward=True
    )
    total = (Collective("all_reduce", "tp", table),) if shard.tp > 1 and scores.heads > scores.lists else ()
    loss = Memory(LOSS_PASSES * table + 2 * inputs, launches=LOSS_LAUNCHES, eager=True)
    matrix = lists * index_slots(shard, 0, unit) * FP32_BYTES
    chunk = min(matrix, SCORE_CHUNK_BYTES)
    return Operator(
        "indexer",
        (scores, Memory(INDEX_PASSES * table, launches=INDEX_LAUNCHES, eager=True)),
        (taught_by._replace(v_dim=0), *total, loss, gradients),
        saved_bytes=inputs,
        scratch_bytes=max((chunk if chunked else matrix) + 2 * chunk, inputs + 4 * table),
        # Training's FLOPs are three times these, and only the selected keys have gradients.
        products=scores.queries * scores.heads * scores.dim * (scores.keys_per_query + 2 * scores.selected) / 3,
        rerun_by=("core_attn",),
    )


def attend(kernel: SparseAttention, key_elements: int, slots: int, width: int = 0) -> tuple[Operator, Operator]:
    """Attention itself, which keeps its inputs, and the results that it keeps too.

    `width` is that of a head's query and value together in the model, if the kernel works on wider ones.
    """
    rows = kernel.queries * kernel.heads
    query, keys = rows * kernel.qk_dim * BF16_BYTES, key_elements * BF16_BYTES
    sums = Memory(key_elements * (2 * FP32_BYTES + BF16_BYTES), launches=2)  # key gradients are zeroed, and cast back
    core = Operator(
        "attention",
        (kernel,),
        (kernel._replace(backward=True), sums),
        saved_bytes=query + keys,
        scratch_bytes=query + keys + key_elements * FP32_BYTES + rows * kernel.v_dim * BF16_BYTES,
        products=rows * kernel.keys_per_query * (width or kernel.qk_dim + kernel.v_dim),
        rerun_by=("core_attn",),
        freed_by=("mla_up_proj",),
    )
    results = rows * (kernel.v_dim * BF16_BYTES + FP32_BYTES) + kernel.queries * kernel.kv_heads * slots * INDEX_BYTES
    return core, Operator("attention result", (), (), saved_bytes=results)
