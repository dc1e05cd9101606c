"""Multi-head latent attention (MLA): queries, keys and values are projected up from narrow latents."""

from dataclasses import dataclass

from moesim.model.layers.attention import GroupedAttention, rotary_embedding
from moesim.model.operators import Operator, Shard, linear, norm
from moesim.model.tasks import BF16_BYTES


@dataclass(frozen=True, kw_only=True)
class LatentAttention(GroupedAttention):
    kv_rank: int
    q_rank: int
    """0 for a direct projection."""
    rope_dim: int

    def _projections(self, shard: Shard) -> list[Operator]:
        heads, _ = self._local_heads(shard)
        key_value = self.qk_dim - self.rope_dim + self.v_dim
        down = [linear(shard, "latent projection", self.hidden, self.q_rank + self.kv_rank + self.rope_dim, None)]
        down += [norm("latent norm", shard.residual_tokens, rank) for rank in (self.q_rank, self.kv_rank) if rank]
        # Keys are assembled from their two parts, and values split off; queries are rotated in place.
        assembled = heads * (key_value + self.qk_dim + self.v_dim + 2 * self.rope_dim)
        up = [
            linear(shard, "q up projection", self.q_rank or self.hidden, self.heads * self.qk_dim, "column"),
            linear(shard, "kv up projection", self.kv_rank, self.heads * key_value, "column"),
            rotary_embedding(shard.tokens * assembled * BF16_BYTES, launches=6),
        ]
        for operator in up:
            operator.rerun_by = ("mla_up_proj",)
        return down + up
