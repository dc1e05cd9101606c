"""Multi-head latent attention (MLA): queries, keys and values are projected up from narrow latents."""

from dataclasses import dataclass

from moesim.model import eager
from moesim.model.layers.attention import GroupedAttention, fused_rope, unfused_rope
from moesim.model.operators import Operator, Shard, adds, linear, norm, unfused
from moesim.model.tasks import BF16_BYTES


@dataclass(frozen=True, kw_only=True)
class LatentAttention(GroupedAttention):
    kv_rank: int
    q_rank: int
    """0 for a direct projection."""
    rope_dim: int

    def _projections(self, shard: Shard) -> list[Operator]:
        key_value = self.qk_dim - self.rope_dim + self.v_dim
        query = [linear(shard, "q up projection", self.q_rank or self.hidden, self.heads * self.qk_dim, "column")]
        rest = [
            linear(shard, "kv up projection", self.kv_rank, self.heads * key_value, "column"),
            *self._assemble(shard),
        ]
        for operator in query + rest:
            operator.rerun_by = ("mla_up_proj",)
        if self.q_rank:
            query = self._latent(shard, "q", self.q_rank, self.q_rank) + query
        latent = self._latent(shard, "kv", self.kv_rank + self.rope_dim, self.kv_rank)
        latent[0].freed_by = ("layernorm",)
        latent[0].backward += adds(1, shard.residual_tokens * self.hidden)
        if not shard.fp8:
            latent[0].saved_bytes = 0  # the query's projection keeps the same tensor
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
