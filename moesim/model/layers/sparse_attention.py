"""Attention over the keys that an indexer selects: single tokens under MLA, or blocks under grouped-query attention."""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from moesim.base.errors import InputError
from moesim.base.schema import Count, CountOrZero
from moesim.model.layers.attention import GroupedAttention, fused_rope
from moesim.model.layers.latent_attention import LatentAttention
from moesim.model.layers.part import Cache, Heads
from moesim.model.layers.selection import (
    attend,
    gathered_keys,
    index_slots,
    key_count,
    mean_keys,
    select_keys,
    side_projection,
)
from moesim.model.operators import Operator, Shard, linear, norm
from moesim.model.tasks import BF16_BYTES, Collective, IndexScores, SparseAttention


def _check_no_window(part: GroupedAttention) -> None:
    if part.window:
        raise InputError("the indexer selects among all earlier keys. Leave window out.")


class SparseLatentAttention(LatentAttention):
    """DeepSeek's sparse attention (DSA). An indexer selects keys for each query, and all heads attend to their latents.

    It has the fields of `mla`, and these. TP splits the heads, and every rank runs the whole indexer.
    CP gathers all keys.
    """

    kind: ClassVar[str] = "sparse_mla"
    index_top_k: Count = Field(le=2**24, description="Tokens that a query attends to.")
    index_heads: CountOrZero = Field(le=4096, description="The indexer's heads; 0 to reuse an earlier layer's choice.")
    index_dim: Count = Field(128, le=2**16, description="The width of each, and of the key that they share.")
    index_pool: Count = Field(1, le=2**16, description="Tokens that are pooled into one key of the indexer.")

    @property
    def name(self) -> str:
        return "sparse" if self.index_heads else "shared-index"

    @property
    def label(self) -> str:
        return self.kind if self.index_heads else f"shared_{self.kind}"

    def check(self) -> None:
        super().check()
        _check_no_window(self)
        if self.index_top_k % self.index_pool:
            raise InputError(f"index_pool = {self.index_pool} does not divide index_top_k. Change one of them.")

    def head_counts(self) -> tuple[Heads, ...]:
        return (Heads("the attention heads", self.heads),)

    def caches(self) -> tuple[Cache, ...]:
        index = (Cache(self.index_dim * BF16_BYTES / self.index_pool),) if self.index_heads else ()
        return (*super().caches(), *index)

    def _absorbs(self, shard: Shard) -> bool:
        return True

    def _sinks(self, shard: Shard) -> list[Operator]:
        return [Operator("sinks", (), (), parameters=self.heads // shard.tp)] if self.sinks else []

    def _projections(self, shard: Shard) -> list[Operator]:
        operators, width = super()._projections(shard), self.kv_lora_rank + self.rope_dim
        if shard.tp > 1:  # every rank's heads read all latents
            size = shard.tokens * width * BF16_BYTES
            gather = (Collective("all_gather", "tp", size),) if shard.sequence_parallel else ()
            total = Collective("reduce_scatter" if shard.sequence_parallel else "all_reduce", "tp", size)
            operators.append(Operator("share latents", gather, (total,)))
        operators += gathered_keys(shard, "gather keys", key_count(shard) * width * BF16_BYTES)
        return operators + (self._indexer(shard) if self.index_heads else [])

    def _indexer(self, shard: Shard) -> list[Operator]:
        heads, dim, pool = self.index_heads, self.index_dim, self.index_pool
        gates = dim if pool > 1 else 0
        top_k = self.index_top_k // pool
        seen, selected = mean_keys(shard.batch, 0, pool), mean_keys(shard.batch, top_k, pool)
        return [
            side_projection(shard, "index q projection", self.q_lora_rank or self.hidden, heads * dim),
            side_projection(shard, "index k projection", self.hidden, dim + heads + gates),  # and the heads' weights
            norm(shard, "index k norm", shard.tokens, dim, dim + pool * gates),
            # Position, and then a Hadamard rotation.
            replace(fused_rope(4 * shard.tokens * (heads + 1) * dim * BF16_BYTES, launches=8), name="index rotations"),
            *gathered_keys(shard, "gather index keys", key_count(shard, pool) * dim * BF16_BYTES),
            select_keys(shard, IndexScores(shard.tokens, seen, selected, heads, dim), self._kernel(shard), top_k, pool),
        ]

    def _kernel(self, shard: Shard) -> SparseAttention:
        keys, rank = mean_keys(shard.batch, self.index_top_k), self.kv_lora_rank
        heads = self.heads // shard.tp
        return SparseAttention(shard.tokens, keys, heads, 1, rank + self.rope_dim, rank, values_in_keys=True)

    def _core(self, shard: Shard) -> tuple[Operator, Operator]:
        kernel = self._kernel(shard)
        slots = index_slots(shard, self.index_top_k)
        return attend(kernel, key_count(shard) * kernel.qk_dim, slots, self.qk_dim + self.v_dim)


class BlockSparseAttention(GroupedAttention):
    """Grouped-query attention over the blocks of keys that an indexer selects, as in MiniMax-M3 and Qwen4.

    It has the fields of `attention`, and these. MiniMax's indexer has a head for each key-value head, which TP splits
    with them, and ranks a block by its best key. Qwen's scores each block's mean key. CP gathers all keys.
    """

    kind: ClassVar[str] = "block_sparse_attention"
    block: Count = Field(128, le=2**16, description="Tokens in a block.")
    top_blocks: Count = Field(le=2**16, description="Blocks that a query attends to, with its own.")
    index_dim: Count = Field(128, le=2**16, description="The width of the indexer's heads, and of their shared key.")
    index_heads: CountOrZero = Field(0, le=4096, description="Heads of an indexer of Qwen's kind; 0 for MiniMax's.")

    @property
    def name(self) -> str:
        return "block-sparse"

    @property
    def index_pool(self) -> int:
        return self.block if self.index_heads else 1

    def check(self) -> None:
        super().check()
        _check_no_window(self)

    def head_counts(self) -> tuple[Heads, ...]:
        return tuple(heads._replace(split_by_cp="never") for heads in super().head_counts())

    def caches(self) -> tuple[Cache, ...]:
        return (*super().caches(), Cache(self.index_dim * BF16_BYTES / self.index_pool))

    def _projections(self, shard: Shard) -> list[Operator]:
        kernel, dim, pool = self._kernel(shard), self.index_dim, self.index_pool
        heads, lists = (self.index_heads, 1) if self.index_heads else (kernel.kv_heads, kernel.kv_heads)
        index = linear(shard._replace(tp=1), "index projection", self.hidden, (heads + 1) * dim, None)
        index.backward, index.saved_bytes = (), 0  # its input is detached, and is that of the qkv projection
        seen, selected = mean_keys(shard.batch, 0, pool), kernel.keys_per_query / pool
        scores = IndexScores(shard.tokens, seen, selected, heads, dim, lists, self.block // pool)
        width = kernel.kv_heads * (self.qk_dim + self.v_dim) + dim / pool
        return [
            *super()._projections(shard),
            index,
            norm(shard, "index norms", shard.tokens, (heads + 1) * dim, 2 * dim),
            replace(fused_rope(2 * shard.tokens * (heads + 1) * dim * BF16_BYTES, launches=4), name="index rotations"),
            *gathered_keys(shard, "gather keys", key_count(shard) * width * BF16_BYTES),
            select_keys(shard, scores, kernel, self.top_blocks, pool),
        ]

    def _kernel(self, shard: Shard) -> SparseAttention:
        keys = mean_keys(shard.batch, self.top_blocks * self.block)
        return SparseAttention(shard.tokens, keys, *self._local_heads(shard), self.qk_dim, self.v_dim, self.block)

    def _core(self, shard: Shard) -> tuple[Operator, Operator]:
        kernel = self._kernel(shard)
        elements = key_count(shard) * kernel.kv_heads * (self.qk_dim + self.v_dim)
        return attend(kernel, elements, index_slots(shard, self.top_blocks, self.block))
