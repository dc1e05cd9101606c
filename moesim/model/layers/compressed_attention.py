"""DeepSeek-V4's attention: a short window of tokens, and a compressed key for every few tokens before it."""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from moesim.base.errors import InputError, divisors, suggest_number
from moesim.base.schema import Count, CountOrZero
from moesim.model.layers.attention import fused_rope
from moesim.model.layers.part import Cache, Heads, Part
from moesim.model.layers.selection import (
    attend,
    batched_linear,
    gathered_keys,
    index_slots,
    key_count,
    mean_keys,
    select_keys,
    side_projection,
)
from moesim.model.operators import Operator, Shard, adds, linear, norm, residual_add
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Collective, IndexScores, Memory, Sequences, SparseAttention


class CompressedAttention(Part):
    """DeepSeek-V4's attention. All heads share one key, which is the value too, and each head has a sink.

    A query attends to a window of tokens and to compressed keys: all of them, or those that an indexer selects.
    TP splits the groups of heads. CP gives each rank one stretch of the sequence, and gathers the compressed keys.
    """

    kind: ClassVar[str] = "compressed_attention"
    attends: ClassVar[bool] = True
    modules: ClassVar[tuple[str, ...]] = ("mla_up_proj",)
    heads: Count = Field(le=4096, description="Query heads.")
    head_dim: Count = Field(512, le=2**16, description="The width of each, and of the key.")
    rope_dim: CountOrZero = Field(64, description="The part of `head_dim` that carries position.")
    q_lora_rank: Count = Field(le=2**16, description="The query latent.")
    output_groups: Count = Field(1, description="Groups of heads, each with its own projection down.")
    output_rank: Count = Field(le=2**16, description="The width that each group is projected down to.")
    window: Count = Field(128, le=2**24, description="The latest tokens, which a query attends to uncompressed.")
    ratio: CountOrZero = Field(0, le=2**16, description="Tokens for each compressed key; 0 for the window alone.")
    index_top_k: CountOrZero = Field(
        0, le=2**24, description="Compressed keys that an indexer selects, each pooled from twice `ratio`; 0 for all."
    )
    index_heads: Count = Field(64, le=4096, description="The indexer's heads.")
    index_dim: Count = Field(128, le=2**16, description="The width of each, and of the key that they share.")

    @property
    def name(self) -> str:
        return "compressed sparse" if self.index_top_k else "compressed" if self.ratio else "windowed"

    @property
    def label(self) -> str:
        return f"{self.name.replace(' ', '_')}_attention"

    @property
    def overlap(self) -> int:
        """Compressed keys that each token goes into."""
        return 2 if self.index_top_k else 1

    def check(self) -> None:
        if self.heads % self.output_groups:
            raise InputError(
                f"output_groups = {self.output_groups} does not divide heads = {self.heads}. "
                + suggest_number(self.output_groups, divisors(self.heads))
            )
        if self.rope_dim > self.head_dim:
            raise InputError(f"rope_dim = {self.rope_dim} is part of head_dim = {self.head_dim}. Make it smaller.")
        if self.index_top_k and not self.ratio:
            raise InputError("index_top_k selects among compressed keys. Set ratio, or leave it out.")
        if not self.index_top_k and {"index_heads", "index_dim"} & self.given().keys():
            raise InputError("index_heads and index_dim need an indexer. Set index_top_k, or leave them out.")

    def head_counts(self) -> tuple[Heads, ...]:
        return (Heads("the groups of attention heads", self.output_groups),)

    def caches(self) -> tuple[Cache, ...]:
        window = Cache(self.head_dim * BF16_BYTES, self.window)
        if not self.ratio:
            return (window,)
        width = self.head_dim + (self.index_dim if self.index_top_k else 0)
        waiting = self.overlap * self.ratio * 2 * self.overlap * width  # values and gates that are yet to be pooled
        return window, Cache(width * BF16_BYTES / self.ratio, state_bytes=waiting * FP32_BYTES)

    def operators(self, shard: Shard) -> list[Operator]:
        first = norm(shard, "attention norm", shard.residual_tokens, self.hidden)
        first.rerun_by = ("layernorm",)
        last = residual_add(shard.residual_tokens, self.hidden)
        return [first, *self._queries(shard), *self._keys(shard), *self._core(shard), *self._output(shard), last]

    def _queries(self, shard: Shard) -> list[Operator]:
        down = linear(shard, "q down projection", self.hidden, self.q_lora_rank, None)
        up = linear(shard, "q up projection", self.q_lora_rank, self.heads * self.head_dim, "column")
        down.freed_by, up.rerun_by = ("layernorm",), ("mla_up_proj",)
        heads = shard.tokens * self.heads // shard.tp
        scale = replace(norm(shard, "q norm", heads, self.head_dim), parameters=0)
        rope = fused_rope(2 * (heads + shard.tokens) * self.rope_dim * BF16_BYTES, launches=4)
        latent = norm(shard, "latent norm", shard.residual_tokens, self.q_lora_rank)
        return [down, latent, up, scale.within("mla_up_proj"), rope.within("mla_up_proj")]

    def _keys(self, shard: Shard) -> list[Operator]:
        operators = [self._from_input(shard, "kv projection", self.head_dim)]
        operators.append(norm(shard, "kv norm", shard.tokens, self.head_dim))
        if shard.cp > 1:  # the window and the first compressed key reach into the rank before
            tokens = sum(each.number for each in shard.batch) * max(self.window, self.overlap * self.ratio)
            edge = (Collective("sendrecv", "cp", tokens * self.hidden * BF16_BYTES),)
            operators.append(Operator("window edge", edge, edge))
        if self.ratio:  # values and gates
            operators.append(self._from_input(shard, "compressor", 2 * self.overlap * self.head_dim, "bf16"))
            operators += self._pool(shard, "compressed", self.head_dim)
        return operators

    def _from_input(self, shard: Shard, name: str, width: int, precision: str = "") -> Operator:
        operator = linear(shard, name, self.hidden, width, None, precision)
        operator.backward += adds(1, shard.residual_tokens * self.hidden)
        operator.freed_by = ("layernorm",)
        if not shard.fp8:
            operator.saved_bytes = 0  # the query's projection keeps the same tensor
        if shard.residual_tokens < shard.tokens:
            size = shard.tokens * width * BF16_BYTES
            operator.forward += (Collective("all_gather", "tp", size),)
            operator.backward += (Collective("reduce_scatter", "tp", size),)
        return operator

    def _pool(self, shard: Shard, name: str, dim: int) -> list[Operator]:
        """A softmax over the gates of a key's tokens, with a bias for each position, weighs their values."""
        size = shard.tokens * self.overlap * dim * BF16_BYTES
        forward, backward = (Memory(passes * size, launches=12, eager=True) for passes in (16, 24))
        biases = self.ratio * self.overlap * dim
        return [
            Operator(f"{name} pooling", (forward,), (backward,), parameters=biases, saved_bytes=4 * size),
            norm(shard, f"{name} norm", shard.tokens // self.ratio, dim),
            *gathered_keys(shard, f"gather {name} keys", key_count(shard, self.ratio) * dim * BF16_BYTES),
        ]

    def _core(self, shard: Shard) -> list[Operator]:
        # The last CP rank sees the most keys, and the others wait for it.
        batch = [Sequences(each.number, max(each.query_len // shard.cp, 1), each.key_len) for each in shard.batch]
        keys, slots, held = mean_keys(batch, self.window), index_slots(shard, self.window), key_count(shard) // shard.cp
        far = mean_keys(batch, self.index_top_k, self.ratio) if self.ratio else 0
        if self.ratio:
            slots += index_slots(shard, self.index_top_k, self.ratio)
            held += key_count(shard, self.ratio)
        heads, dim = self.heads // shard.tp, self.head_dim
        kernel = SparseAttention(shard.tokens, keys + far, heads, 1, dim, dim, values_in_keys=True)
        core, result = attend(kernel, held * dim, slots)
        core.parameters = heads  # the sinks
        if not self.index_top_k:
            return [core, result]
        scores = IndexScores(shard.tokens, mean_keys(batch, 0, self.ratio), far, self.index_heads, self.index_dim)
        return [*self._indexer(shard, scores, kernel._replace(keys_per_query=far)), core, result]

    def _indexer(self, shard: Shard, scores: IndexScores, taught_by: SparseAttention) -> list[Operator]:
        heads, dim = self.index_heads, self.index_dim
        return [
            side_projection(shard, "index q projection", self.q_lora_rank, heads * dim),
            side_projection(shard, "index compressor", self.hidden, 2 * self.overlap * dim + heads, "bf16"),
            *self._pool(shard, "index", dim),
            replace(fused_rope(4 * shard.tokens * heads * dim * BF16_BYTES, launches=8), name="index rotations"),
            select_keys(shard, scores, taught_by, self.index_top_k, self.ratio, chunked=False),
        ]

    def _output(self, shard: Shard) -> list[Operator]:
        """The values carry their keys' rotation, which is undone in a copy."""
        width = self.heads * self.head_dim
        unrotate = fused_rope(2 * shard.tokens * width // shard.tp * BF16_BYTES, launches=2)
        groups = self.output_groups
        return [
            replace(unrotate, name="inverse rotation"),
            batched_linear(shard, "output down projection", groups // shard.tp, width // groups, self.output_rank),
            linear(shard, "attention output", groups * self.output_rank, self.hidden, "row"),
        ]
