"""Multi-head latent attention (MLA): queries, keys and values are projected up from narrow latents."""

from typing import ClassVar

from pydantic import Field

from moesim.base.errors import InputError
from moesim.base.schema import Count, CountOrZero
from moesim.model import eager
from moesim.model.layers.attention import GroupedAttention, fused_rope, unfused_rope
from moesim.model.layers.part import Cache
from moesim.model.operators import Operator, Shard, adds, linear, norm, unfused
from moesim.model.tasks import BF16_BYTES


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
        if "mla_rope" in shard.kernels.unfused:
            rotations = unfused_rope(shard, heads * self.rope_dim, shard.tokens * self.rope_dim)
            return [*rotations, unfused("join heads", eager.MLA_ASSEMBLY, heads * (2 * self.qk_dim + self.v_dim))]
        return [fused_rope(heads * (2 * self.qk_dim + 2 * self.v_dim + self.rope_dim) * BF16_BYTES, launches=6)]
