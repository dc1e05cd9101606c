"""The time of a dense or grouped GEMM on an otherwise idle GPU. Formulas and worked examples: docs/costs.md."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.cost.limits import US, Seconds, power_speed, soft_max
from moesim.hardware.constants import Constants
from moesim.hardware.topology import Topology
from moesim.model.tasks import FP32_BYTES, Gemm, GroupedGemm


def _gemm_kernels() -> NDArray[np.float64]:
    """Tile rows, tile columns, split-K and cluster width of the kernels that a library chooses among.

    The two tiles of a cluster lie side by side and load their left operand once.
    """
    most_accumulators = 320 * 128  # what an SM's registers hold
    tiles = {(long, short) for long in range(64, 321, 64) for short in range(32, 257, 32)}
    whole = [(m, n, 1, 2) for m, n in sorted(tiles | {tile[::-1] for tile in tiles}) if m * n <= most_accumulators]
    split = [(m, n, parts, 1) for m in (64, 128) for n in (64, 128) for parts in (2, 3, 4, 8)]
    return np.array(whole + split, float).T


_TILE_M, _TILE_N, _SPLIT_K, _CLUSTER = _gemm_kernels()
# Operands loaded for each product, against a lone 128 x 128 tile's.
_SHARED_MEMORY_LOAD = 64 / _TILE_M + 64 / _TILE_N
_L2_LOAD = 64 / _TILE_M + 64 / (_TILE_N * _CLUSTER)
GROUPED_TILE = (256, 128)
GROUPED_K_STEP = 64


class ExpertRows(NamedTuple):
    """What a grouped GEMM needs to know of the rows of a rank's experts."""

    experts: Any
    rows: Any
    row_tiles: Any
    k_steps: Any


NO_EXPERTS = ExpertRows(0, 0, 0, 0)


def expert_rows(rows: NDArray[np.floating], exact: bool) -> ExpertRows:
    """From [..., local experts]. Unless `exact`, rows are expectations, so the last tile is half empty on average."""

    def pieces(size: int) -> Any:
        if exact:
            return np.ceil(rows / size).sum(-1, dtype=float)
        return np.maximum(rows / size + 0.5, 1).sum(-1, dtype=float)

    return ExpertRows(rows.shape[-1], rows.sum(-1, dtype=float), pieces(GROUPED_TILE[0]), pieces(GROUPED_K_STEP))


class GemmModel:
    def __init__(self, topology: Topology, constants: Constants) -> None:
        self.constants = constants
        self.sms = topology.sms
        self.hbm_bytes_per_s = topology.hbm_tb_per_s * 1e12
        self.bf16_flops_per_s = topology.bf16_tflops * 1e12
        self.fp8_flops_per_s = topology.fp8_tflops * 1e12
        self.power_speed = power_speed(topology, constants) * constants.power_headroom
        self._gemm_s: dict[Gemm, float] = {}

    def rates(self, dtype: str, weight_gradient: bool) -> tuple[float, float, float]:
        """Peak FLOP/s, the share of it that power allows, and the bytes of an input."""
        c = self.constants
        if dtype == "bf16":
            return self.bf16_flops_per_s, c.gemm_bf16_sustained * self.power_speed, 2
        if dtype == "fp32":
            return self.bf16_flops_per_s * c.fp32_gemm_share, 1, 4
        scaled = c.blockwise_wgrad_speed if weight_gradient else c.blockwise_gemm_speed
        speed = scaled if dtype == "fp8-blockwise" else 1
        return self.fp8_flops_per_s * min(speed, 1), c.gemm_fp8_sustained * self.power_speed * max(speed, 1), 1

    def gemms_s(self, gemms: Sequence[Gemm]) -> list[float]:
        """Each with its best tile: waves of tiles, memory traffic, or the power limit, whichever is slowest."""
        if new := [gemm for gemm in dict.fromkeys(gemms) if gemm not in self._gemm_s]:
            self._gemm_s.update(zip(new, self._best_tiles_s(new), strict=True))
        return [self._gemm_s[gemm] for gemm in gemms]

    def _best_tiles_s(self, gemms: Sequence[Gemm]) -> list[float]:
        c = self.constants
        table = np.array([(g.m, g.n, g.k, g.output_bytes, *self.rates(g.dtype, g.layout == "tn")) for g in gemms])
        m, n, k, output_bytes, peak, sustained, input_bytes = table.T[..., None]
        fp8 = input_bytes == 1
        tiles = np.ceil(m / _TILE_M) * np.ceil(n / (_TILE_N * _CLUSTER)) * (_CLUSTER * _SPLIT_K)
        multiply_s = (2 * _TILE_M * _TILE_N / _SPLIT_K) * (k * self.sms / peak)
        burst = c.gemm_burst * np.where(fp8, c.gemm_fp8_burst, 1)
        traffic = np.where(input_bytes == FP32_BYTES, 2 * c.fp32_gemm_share, 1)  # its slow products hide their loads
        loop_s = multiply_s * np.maximum(1 / burst, c.gemm_tile_traffic * traffic * _SHARED_MEMORY_LOAD)
        waves_s = np.ceil(tiles / self.sms) * (loop_s + self._tile_end_s(_TILE_M * _TILE_N * output_bytes))
        memory_s = ((m + n) * k * input_bytes + m * n * output_bytes) / self.hbm_bytes_per_s
        energy = (1 + c.gemm_l2_energy * _L2_LOAD) / (1 + c.gemm_l2_energy * _L2_LOAD.min())
        power_s = tiles * multiply_s * energy / (self.sms * sustained) + c.gemm_memory_energy * memory_s
        floor_s = (c.gemm_floor_us + c.gemm_fp8_floor_us * fp8) * US
        busy_s = floor_s + soft_max(c.gemm_overlap, waves_s, memory_s / c.gemm_memory_efficiency)
        return (soft_max(c.gemm_overlap, busy_s, power_s) + (_SPLIT_K > 1) * c.gemm_split_us * US).min(1).tolist()

    def _tile_end_s(self, tile_bytes: Any) -> Seconds:
        """Every SM writes its finished tile, and starts the next."""
        c = self.constants
        return tile_bytes * (self.sms / (self.hbm_bytes_per_s * c.gemm_epilogue_efficiency)) + c.gemm_wave_us * US

    def grouped_gemm_s(self, gemm: GroupedGemm, load: ExpertRows) -> Seconds:
        c = self.constants
        peak, sustained, input_bytes = self.rates(gemm.dtype, gemm.direction == "wgrad")
        (tile_m, tile_n), weights = GROUPED_TILE, gemm.in_features * gemm.out_features
        if gemm.direction == "wgrad":
            tiles = load.experts * -(-gemm.out_features // tile_m) * -(-gemm.in_features // tile_n)
            depth = load.k_steps * (GROUPED_K_STEP / load.experts)
            moved = load.rows * (gemm.in_features + gemm.out_features) * input_bytes
            moved = moved + load.experts * weights * gemm.output_bytes
        else:
            depth, width = (gemm.in_features, gemm.out_features)[:: 1 if gemm.direction == "fwd" else -1]
            tiles = load.row_tiles * -(-width // tile_n)
            moved = load.rows * (depth * input_bytes + width * gemm.output_bytes) + load.experts * weights * input_bytes
        multiply_s = depth * (2 * tile_m * tile_n * self.sms / peak)
        tile_s = multiply_s / c.gemm_burst + self._tile_end_s(tile_m * tile_n * gemm.output_bytes)
        waves_s = np.ceil(tiles / self.sms) * tile_s
        useful_s, memory_s = load.rows * (2 * weights / peak), moved / self.hbm_bytes_per_s
        energy_s = useful_s + c.grouped_padding_energy * (tiles * multiply_s / self.sms - useful_s)
        power_s = energy_s / (sustained * c.grouped_sustained) + c.grouped_memory_energy * memory_s
        floor_s = (c.grouped_floor_us + c.grouped_expert_us * load.experts) * US
        busy_s = soft_max(c.grouped_overlap, waves_s, power_s) / (
            c.fused_expert_speed if gemm.kernel == "fused" else c.expert_gemm_speed
        )
        return floor_s + np.maximum(busy_s, np.maximum(useful_s, memory_s))
