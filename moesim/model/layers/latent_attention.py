"""Multi-head latent attention (MLA): queries, keys and values are projected up from narrow latents."""

from typing import ClassVar

from pydantic import Field

from moesim.base.errors import InputError
from moesim.base.schema import Count, CountOrZero
from moesim.model import eager
from moesim.model.layers.attention import GroupedAttention, fused_rope, unfused_rope
from moesim.model.layers.part import Cache
from moesim.model.layers.selection import batched_linear
from moesim.model.operators import Operator, Shard, adds, linear, norm, unfused
from moesim.model.tasks import BF16_BYTES, DecodeAttention, Gemm, Sequences


class LatentAttention(GroupedAttention):
    """Multi-head latent attention. It has the fields of `attention`, and these."""

    kind: ClassVar[str] = "mla"
    modules: ClassVar[tuple[str, ...]] = ("core_attn", "mla_up_proj")
    kv_lora_rank: Count = Field(le=2**16, description="The key-value latent.")
    q_lora_rank: CountOrZero = Field(0, le=2**16, description="The query latent; 0 for a direct projection.")
    rope_dim: CountOrZero = Field(0, description="The part of `head_dim` that carries position, and that heads share.")

    def check(self) -> None:
        super().check()
        if self.key_heads != self.heads:
            raise InputError(f"MLA has a key for every head, not kv_heads = {self.kv_heads}. Leave kv_heads out.")
        if self.rope_dim >= self.qk_dim:
            raise InputError(f"rope_dim = {self.rope_dim} is part of head_dim = {self.qk_dim}. Make it smaller.")
        if self.k_equals_v:
            raise InputError("MLA projects its values from the latent. Leave k_equals_v out.")

    def caches(self) -> tuple[Cache, ...]:
        return (Cache((self.kv_lora_rank + self.rope_dim) * BF16_BYTES, self.window),)

    def _absorbs(self, shard: Shard) -> bool:
        """The keys' up projection is absorbed into the queries, and the values' follows attention."""
        return shard.decodes

    def operators(self, shard: Shard) -> list[Operator]:
        heads, operators = self.heads // shard.tp, super().operators(shard)
        if not self._absorbs(shard):
            return operators
        names = [operator.name for operator in operators]
        keys = batched_linear(shard, "k up projection", heads, self.qk_dim - self.rope_dim, self.kv_lora_rank)
        values = batched_linear(shard, "v up projection", heads, self.kv_lora_rank, self.v_dim)
        # Attention keeps its input. Its own output is the one that `attention output` may count on attention to keep.
        values.saved_bytes = 0
        if self.gate_dim or not operators[names.index("attention output")].saved_bytes:
            values.saved_bytes = shard.tokens * heads * self.v_dim * BF16_BYTES
        operators[names.index("kv up projection")] = keys.within("mla_up_proj")
        operators.insert(names.index("attention result") + 1, values)
        return operators

    def _decode_kernel(self, shard: Shard, sequences: Sequences) -> DecodeAttention:
        rank, kernel = self.kv_lora_rank, super()._decode_kernel(shard, sequences)
        return kernel._replace(kv_heads=1, qk_dim=rank + self.rope_dim, v_dim=rank, values_in_keys=True)

    def _fused(self, shard: Shard, ring: int, split: int) -> Operator:
        operator = super()._fused(shard, ring, split)
        cached = sum(each.number * (each.key_len - each.query_len) for each in shard.batch)
        if cached and not shard.decodes:  # the cache holds latents, so a prefix is projected up again
            width = self._local_heads(shard)[0] * (self.qk_dim - self.rope_dim + self.v_dim)
            operator.forward += (Gemm(cached, width, self.kv_lora_rank),)
        return operator

    def _projections(self, shard: Shard) -> list[Operator]:
        key_value = self.qk_dim - self.rope_dim + self.v_dim
        query = [linear(shard, "q up projection", self.q_lora_rank or self.hidden, self.heads * self.qk_dim, "column")]
        rest = [
            linear(shard, "kv up projection", self.kv_lora_rank, self.heads * key_value, "column"),
            *self._assemble(shard),
        ]
        for operator in query + rest:
            operator.rerun_by = ("mla_up_proj",)
        if self.q_lora_rank:
            query = self._latent(shard, "q", self.q_lora_rank, self.q_lora_rank) + query
        latent = self._latent(shard, "kv", self.kv_lora_rank + self.rope_dim, self.kv_lora_rank)
        latent[0].freed_by = ("layernorm",)
        latent[0].backward += adds(1, shard.residual_tokens * self.hidden)
        if not shard.fp8:
            latent[0].saved_bytes = 0  # the query's projection keeps the same tensor
        if self.gate_dim:
            rest.append(linear(shard, "gate projection", self.hidden, self.heads * self.gate_dim, "column"))
        return query + latent + rest

    def _latent(self, shard: Shard, name: str, width: int, rank: int) -> list[Operator]:
        down = linear(shard, f"{name} down projection", self.hidden, width, None)
        return [down, norm(shard, "latent norm", shard.residual_tokens, rank)]

    def _assemble(self, shard: Shard) -> list[Operator]:
        """Keys are joined from their two parts and values split off. Fused, the queries are rotated in place."""
        heads = shard.tokens * self._local_heads(shard)[0]
        if self._absorbs(shard):  # each query is joined from its absorbed and its rotated part
            elements = (heads + shard.tokens) * (self.kv_lora_rank + self.rope_dim)
            return [fused_rope(2 * elements * BF16_BYTES, launches=6)]
        if "mla_rope" in shard.kernels.unfused:
            rotations = unfused_rope(shard, heads * self.rope_dim, shard.tokens * self.rope_dim)
            return [*rotations, unfused("join heads", eager.MLA_ASSEMBLY, heads * (2 * self.qk_dim + self.v_dim))]
        return [fused_rope(heads * (2 * self.qk_dim + 2 * self.v_dim + self.rope_dim) * BF16_BYTES, launches=6)]
