"""The time of attention over listed keys, and of the indexer that lists them. Formulas: docs/costs.md."""

from math import ceil

from moesim.cost.limits import US, power_speed
from moesim.hardware.constants import Constants
from moesim.hardware.topology import Topology
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, IndexScores, SparseAttention

TILE = 64  # keys, and rows of a tensor-core instruction


class SparseAttentionModel:
    def __init__(self, topology: Topology, constants: Constants) -> None:
        self.constants = constants
        self.bytes_per_s = topology.hbm_tb_per_s * 1e12 * constants.stream_efficiency
        self.flops_per_s = topology.bf16_tflops * 1e12 * power_speed(topology, constants)

    def attention_s(self, kernel: SparseAttention) -> float:
        c = self.constants
        pairs = kernel.queries * kernel.kv_heads * (kernel.keys_per_query + TILE / 2)
        pair_s = min(self._by_query_s(kernel), self._by_block_s(kernel))
        rows_s = kernel.queries * kernel.heads * (kernel.qk_dim + kernel.v_dim) * BF16_BYTES / self.bytes_per_s
        if kernel.backward:
            return c.attention_backward_floor_us * US + pairs * pair_s / c.sparse_attention_backward_speed + 2 * rows_s
        return c.attention_floor_us * US + pairs * pair_s + rows_s

    def _by_query_s(self, kernel: SparseAttention) -> float:
        """A tile holds one query's heads, padded. It gathers each key as it multiplies, and adds to its gradient."""
        products_s = self._products_s(kernel, ceil(kernel.heads / kernel.kv_heads / TILE) * TILE)
        key_width = kernel.qk_dim if kernel.values_in_keys else kernel.qk_dim + kernel.v_dim
        return products_s + (key_width * FP32_BYTES / self.bytes_per_s if kernel.backward else 0)

    def _by_block_s(self, kernel: SparseAttention) -> float:
        """A tile holds one block of keys. It gathers the queries that list it, and adds to their results."""
        heads = kernel.heads / kernel.kv_heads
        moved = (kernel.qk_dim + kernel.v_dim) * BF16_BYTES + (kernel.qk_dim * FP32_BYTES if kernel.backward else 0)
        padded = ceil(kernel.block / TILE) * TILE
        return (self._products_s(kernel, heads) * padded + heads * moved / self.bytes_per_s) / kernel.block

    def _products_s(self, kernel: SparseAttention, heads: float) -> float:
        width = 3 * kernel.qk_dim + 2 * kernel.v_dim if kernel.backward else kernel.qk_dim + kernel.v_dim
        return 2 * heads * width / (self.flops_per_s * self.constants.sparse_attention_efficiency)

    def indexer_s(self, kernel: IndexScores) -> float:
        """Scores are written while they are computed, and top-k reads them several times."""
        c = self.constants
        pairs = kernel.queries * (kernel.keys_per_query + TILE / 2)
        products_s = 2 * pairs * kernel.heads * kernel.dim / (self.flops_per_s * c.indexer_efficiency)
        pass_s = pairs * kernel.lists / kernel.block * FP32_BYTES / self.bytes_per_s
        queries_s = kernel.queries * kernel.heads * kernel.dim * BF16_BYTES / self.bytes_per_s
        return 2 * c.attention_floor_us * US + max(products_s, pass_s + queries_s) + c.indexer_top_k_passes * pass_s
