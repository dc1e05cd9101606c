"""The copies that put routed tokens in order for their experts, and back."""

from moesim.model import eager
from moesim.model.operators import Operator, Shard, chained, unfused
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Memory

SORT_LAUNCHES = 8
ROW_INDEX_BYTES = 44


def sort_routed_tokens(shard: Shard, routed_tokens: int) -> Operator:
    sort = Memory(8 * routed_tokens * FP32_BYTES, launches=SORT_LAUNCHES, eager=True)
    forward = () if shard.dispatcher_sorts else (sort,)
    return Operator("sort routed tokens", forward, (), saved_bytes=routed_tokens * ROW_INDEX_BYTES)


def token_permutes(shard: Shard, tokens: tuple[float, float], rows: tuple[float, float]) -> list[Operator]:
    """The permute copies each token to its rows, and the unpermute sums them.

    Both arguments are elements: a fixed number, and more for each expert row.
    """
    if shard.kernels.permutes == "fused":
        # Of tokens gathered from all ranks, only those routed here are read, but a sum is written for each.
        spread = Memory((tokens[0] + rows[0]) * BF16_BYTES, (min(tokens[1], rows[1]) + rows[1]) * BF16_BYTES, "gather")
        total = Memory((tokens[0] + rows[0]) * BF16_BYTES, (tokens[1] + rows[1]) * BF16_BYTES)
        return [Operator("permute", (spread,), (total,)), Operator("unpermute", (total,), (spread,))]
    counts = eager.MOE[shard.kernels.moe_style]
    if shard.kernels.permutes == "compiled":
        unpermute = eager.COMPILED_UNPERMUTE._replace(saved_bytes=counts.weigh.saved_bytes if counts.weigh else 0)
        return [unfused("permute", eager.COMPILED_PERMUTE, *rows), unfused("unpermute", unpermute, *rows)]
    steps = [unfused("unpermute", each, *rows) for each in (counts.weigh, counts.unpermute) if each]
    return [unfused("permute", eager.PERMUTE, *rows), chained(*steps, unfused("sums", counts.sums, *tokens))]


def permutes_in_loop(shard: Shard) -> bool:
    """transformers' loop sorts nothing: each expert picks out its own tokens, and adds to their sums."""
    kernels, is_local = shard.kernels, not shard.exchanges_tokens and shard.etp == 1
    return is_local and kernels.experts == "loop" and kernels.moe_style == "unsort" and kernels.permutes != "fused"


def loop_permutes(shard: Shard, width: int, top_k: int, syncs: int) -> tuple[list[Operator], list[Operator]]:
    """What that loop runs before and after an expert."""
    elements, mask, spread = shard.residual_tokens * width, eager.LOOP_MASK, eager.SLICE_GRADIENT
    search = mask.over(0)._replace(expert_bytes=shard.residual_tokens * top_k * mask.bytes)
    wait = Memory(0, launches=0, eager=True, expert_launches=syncs * eager.SYNC_LAUNCHES)
    gather = unfused("permute", eager.LOOP_GATHER, 0, width)
    gather.backward += (spread.over(0)._replace(expert_bytes=elements * spread.bytes),)
    scatter = chained(*(unfused("unpermute", counts, 0, width) for counts in (eager.LOOP_WEIGH, eager.LOOP_ADD)))
    scatter.forward += (Memory(elements * BF16_BYTES, eager=True),)
    find = Operator("find tokens", (search,), (), saved_row_bytes=ROW_INDEX_BYTES)
    return [find, Operator("wait for tokens", (wait,), ()), gather], [scatter]


def chunk_sorts(shard: Shard, hidden: int) -> list[Operator]:
    """An all-to-all delivers rows by sender. These order them by expert, and back."""
    names = ("group by expert", "group by rank")
    if shard.kernels.permutes == "eager":
        counts = eager.MOE[shard.kernels.moe_style].regroup
        return [unfused(name, each, 0, hidden) for name, each in zip(names, counts, strict=True)]
    copy = Memory(0, 2 * hidden * BF16_BYTES, launches=2, eager=shard.kernels.permutes == "compiled")
    return [Operator(name, (copy,), (copy,)) for name in names]
