"""Gated linear attention, as fla's chunk kernels run it: Gated DeltaNet, KDA and lightning attention."""

from typing import ClassVar

from pydantic import Field

from moesim.base.errors import InputError, divisors, suggest_number
from moesim.base.schema import Count, CountOrZero
from moesim.model.layers.attention import fused_rope
from moesim.model.layers.part import Cache, Heads
from moesim.model.layers.recurrent import (
    Recurrent,
    convolution,
    elementwise,
    gated_norm,
    local_bytes,
    scan,
    swap_heads_and_tokens,
)
from moesim.model.operators import Operator, Shard, norm
from moesim.model.scans import ScanShape, Step
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, ScanRule

FLA_CONVOLUTION_BACKWARD_PASSES = 6  # it convolves again for the activation's gradient


class LinearAttention(Recurrent):
    rule: ClassVar[ScanRule]
    heads: Count = Field(le=4096, description="Heads, each with a state of its own.")
    head_dim: Count = Field(128, le=4096, description="Query and key width of a head.")
    v_head_dim: CountOrZero = Field(0, le=4096, description="Value width of a head; 0 for `head_dim`.")

    @property
    def key_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def inner_width(self) -> int:
        return self.heads * (self.v_head_dim or self.head_dim)

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_width + self.inner_width

    def head_counts(self) -> tuple[Heads, ...]:
        return (Heads("the linear attention heads", self.heads, split_by_cp="always"),)

    def caches(self) -> tuple[Cache, ...]:
        return (Cache(state_bytes=self.head_dim * self.inner_width * FP32_BYTES),)

    def _shape(self, shard: Shard) -> ScanShape:
        heads = self.heads // (shard.tp * shard.cp)
        return ScanShape(self.rule, heads, heads, self.head_dim, self.v_head_dim or self.head_dim)


class DeltaRule(LinearAttention):
    """Each token first erases what the state holds under its key."""

    modules: ClassVar[tuple[str, ...]] = ("gdn",)
    recomputed_by: ClassVar[str] = "gdn"
    conv_size: Count = Field(4, le=64, description="Tokens that the convolution of queries, keys and values spans.")

    def caches(self) -> tuple[Cache, ...]:
        return *super().caches(), Cache(state_bytes=(self.conv_size - 1) * self.qkv_width * BF16_BYTES)

    def _recurrence(self, shard: Shard, decays: int, core: Operator) -> list[Operator]:
        """From the projections' outputs on. Each token has `decays` decays, and a write strength for each head."""
        projected = self.qkv_width + self.inner_width + decays + self.heads
        keys, repeated = (local_bytes(shard, 2 * width) for width in (self.key_width, self.heads * self.head_dim))
        # Queries and keys are copied out, scaled to unit length and copied for each head; values are copied out.
        copied = 2 * local_bytes(shard, self.qkv_width) + keys + repeated
        split = elementwise("split heads", copied, copied + 2 * local_bytes(shard, projected), launches=5)
        unit = elementwise("unit keys", 2 * keys, 3 * keys)
        unit.saved_bytes = keys
        gate_bytes = local_bytes(shard, 6 * self.heads)  # two values read, and written in FP32
        gates = elementwise("gates", gate_bytes, gate_bytes, launches=2)
        gates.parameters = (self.heads + decays) // shard.tp  # a rate for each head, and a bias for each decay
        gates.saved_bytes = (
            local_bytes(shard, decays + self.heads) + 2 * shard.tokens * self.heads / shard.tp * FP32_BYTES
        )
        return [
            *swap_heads_and_tokens(shard, projected),
            convolution(shard, self.qkv_width, self.conv_size, False, FLA_CONVOLUTION_BACKWARD_PASSES),
            split,
            unit,
            gates,
            core,
            gated_norm(shard, self.inner_width, self.v_head_dim or self.head_dim),
            *swap_heads_and_tokens(shard, self.inner_width),
        ]


class GatedDeltaNet(DeltaRule):
    """Gated DeltaNet, as in Qwen3-Next and Qwen3.5: linear attention by the delta rule, with one decay for each head.

    `tp` x `cp` divides its key heads, and `recompute: gdn` runs it again.
    """

    kind: ClassVar[str] = "gdn"
    rule: ClassVar[ScanRule] = "gdn"
    key_heads: CountOrZero = Field(0, description="Query and key heads, which the heads share; 0 for `heads`.")

    @property
    def key_width(self) -> int:
        return (self.key_heads or self.heads) * self.head_dim

    def check(self) -> None:
        if self.key_heads and self.heads % self.key_heads:
            raise InputError(
                f"key_heads = {self.key_heads} does not divide heads = {self.heads}. "
                + suggest_number(self.key_heads, divisors(self.heads))
            )

    def head_counts(self) -> tuple[Heads, ...]:
        return (Heads("the linear attention key heads", self.key_heads or self.heads, split_by_cp="always"),)

    def mixing(self, shard: Shard) -> list[Operator]:
        core = scan(shard, self._shape(shard), Step(keys=4, values=2, scores=2), Step(keys=10, values=10, states=4))
        entry = self.projection(shard, self.qkv_width, self.inner_width, self.heads, self.heads)
        return [entry, *self._recurrence(shard, self.heads, core)]


class KimiDeltaAttention(DeltaRule):
    """Kimi Delta Attention, as in Kimi Linear, Kimi K3 and Ling 3: the delta rule with a decay for each key channel.

    `tp` x `cp` divides its heads, and `recompute: gdn` runs it again.
    """

    kind: ClassVar[str] = "kda"
    rule: ClassVar[ScanRule] = "kda"
    decay_rank: CountOrZero = Field(0, le=2**16, description="Rank of the decays' projection; 0 for full rank.")
    gate_rank: CountOrZero = Field(0, le=2**16, description="Rank of the output gate's projection; 0 for full rank.")

    def mixing(self, shard: Shard) -> list[Operator]:
        widths, low_rank = [self.key_width, self.key_width, self.inner_width, self.heads], []
        for name, rank, width in (
            ("decay", self.decay_rank, self.key_width),
            ("gate", self.gate_rank, self.inner_width),
        ):
            if rank:
                low_rank += self.low_rank_projection(shard, name, rank, width)
            else:
                widths.append(width)
        kept, scratch = Step(keys=4, values=2, scores=4), Step(keys=22, values=10, scores=8, states=4)
        core = scan(shard, self._shape(shard), kept, scratch)
        return [self.projection(shard, *widths), *low_rank, *self._recurrence(shard, self.key_width, core)]


class LightningAttention(LinearAttention):
    """Lightning attention, as in MiniMax-Text-01 and Ling 2.5: linear attention with a fixed decay for each head.

    `tp` x `cp` divides its heads.
    """

    kind: ClassVar[str] = "lightning"
    rule: ClassVar[ScanRule] = "lightning"
    qk_norm: bool = Field(False, description="Queries and keys are normalised and rotated, in place of a SiLU.")

    def mixing(self, shard: Shard) -> list[Operator]:
        size, keys = local_bytes(shard, self.qkv_width), self.key_width // shard.tp
        if self.qk_norm:
            features = [norm(shard, f"{name} norm", shard.tokens, keys, self.head_dim) for name in "qk"]
            features.append(fused_rope(4 * local_bytes(shard, self.key_width), launches=4))
        else:
            features = [elementwise("activation", 2 * size, 3 * size)]
            features[0].saved_bytes = size
        return [
            self.projection(shard, self.qkv_width, self.inner_width),
            *features,
            elementwise("split heads", 2 * size, 2 * size, launches=3),
            *swap_heads_and_tokens(shard, self.qkv_width),
            scan(shard, self._shape(shard), Step(keys=4, values=2), Step(keys=4, values=4, states=8)),
            *swap_heads_and_tokens(shard, self.inner_width),
            gated_norm(shard, self.inner_width, self.inner_width // shard.tp),
        ]
