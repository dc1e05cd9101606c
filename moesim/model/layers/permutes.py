"""The copies that put routed tokens in order for their experts, and back."""

from moesim.model import eager
from moesim.model.operators import Operator, Shard, unfused
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Memory

SORT_LAUNCHES = 8
ROW_INDEX_BYTES = 44


def sort_routed_tokens(routed_tokens: int) -> Operator:
    sort = Memory(8 * routed_tokens * FP32_BYTES, launches=SORT_LAUNCHES, eager=True)
    return Operator("sort routed tokens", (sort,), (), saved_bytes=routed_tokens * ROW_INDEX_BYTES)


def token_permutes(shard: Shard, tokens: tuple[float, float], rows: tuple[float, float]) -> list[Operator]:
    """The permute copies each token to its rows, and the unpermute sums them.

    Both arguments are elements: a fixed number, and more for each expert row.
    """
    if shard.kernels.permutes == "fused":
        size, row_size = ((token + row) * BF16_BYTES for token, row in zip(tokens, rows, strict=True))
        spread, total = Memory(size, row_size, "gather"), Memory(size, row_size)
        return [Operator("permute", (spread,), (total,)), Operator("unpermute", (total,), (spread,))]
    if shard.kernels.permutes == "compiled":
        return [
            unfused("permute", eager.COMPILED_PERMUTE, *rows),
            unfused("unpermute", eager.COMPILED_UNPERMUTE, *rows),
        ]
    permute, unpermute = unfused("permute", eager.PERMUTE, *rows), unfused("unpermute", eager.UNPERMUTE, *rows)
    zeros = eager.ZEROED_SUM.over(*tokens)
    permute.backward, unpermute.forward = (zeros, *permute.backward), (zeros, *unpermute.forward)
    if shard.kernels.permutes == "chunks":
        return [permute, unpermute]
    weigh = unfused("unpermute", eager.WEIGH_OUTPUTS, *rows)
    weigh.forward, weigh.backward = weigh.forward + unpermute.forward, unpermute.backward + weigh.backward
    return [permute, weigh]


def chunk_sorts(shard: Shard, hidden: int) -> list[Operator]:
    """An all-to-all delivers rows by sender. These order them by expert, and back."""
    names = ("group by expert", "group by rank")
    if shard.kernels.permutes == "indexing":
        counts = (eager.INDEX_BY_EXPERT, eager.INDEX_BY_RANK)
        return [unfused(name, each, 0, hidden) for name, each in zip(names, counts, strict=True)]
    copy = Memory(0, 2 * hidden * BF16_BYTES, launches=2, eager=shard.kernels.permutes != "fused")
    return [Operator(name, (copy,), (copy,)) for name in names]
