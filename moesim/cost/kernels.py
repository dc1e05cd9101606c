"""The time of one kernel on an otherwise idle GPU, in seconds. Formulas and worked examples: docs/model.md."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.hardware.constants import Constants
from moesim.hardware.topology import Topology
from moesim.model.kernels import BF16_BYTES, Attention, Gemm, GroupedGemm, Kernel, Memory

Seconds = Any  # a float where ranks are alike, otherwise an array over [draws, ranks]
US = 1e-6

# Tile rows, tile columns and split-K of the kernels that cuBLAS chooses among.
_TILE_M, _TILE_N, _SPLIT_K = np.array(
    [
        *((256, 128, 1), (128, 256, 1), (192, 128, 1), (128, 192, 1), (160, 128, 1), (128, 128, 1)),
        *((128, 64, 1), (64, 128, 1), (64, 64, 1), (64, 64, 4), (128, 64, 4), (128, 128, 8)),
    ],
    float,
).T
GROUPED_TILE = (256, 128)
GROUPED_K_STEP = 64
ATTENTION_TILE = 128


class ExpertRows(NamedTuple):
    """What a grouped GEMM needs to know of the rows of a rank's experts."""

    experts: int
    rows: Any
    row_tiles: Any
    k_steps: Any


def expert_rows(rows: NDArray[np.floating], exact: bool) -> ExpertRows:
    """From [..., local experts]. Unless `exact`, rows are expectations, so the last tile is half empty on average."""

    def pieces(size: int) -> Any:
        if exact:
            return np.ceil(rows / size).sum(-1, dtype=float)
        return np.maximum(rows / size + 0.5, 1).sum(-1, dtype=float)

    return ExpertRows(rows.shape[-1], rows.sum(-1, dtype=float), pieces(GROUPED_TILE[0]), pieces(GROUPED_K_STEP))


def soft_max(exponent: float, *limits: Any) -> Any:
    """The largest of several limits, and a little more where they are close."""
    return sum((limit / US) ** exponent for limit in limits) ** (1 / exponent) * US


class Gpu:
    def __init__(self, topology: Topology, constants: Constants) -> None:
        self.constants = constants
        self.sms = topology.sms
        self.hbm_bytes_per_s = topology.hbm_tb_per_s * 1e12
        self.bf16_flops_per_s = topology.bf16_tflops * 1e12
        self.fp8_flops_per_s = topology.fp8_tflops * 1e12
        self.exp_per_sm_clock = topology.exp_per_sm_clock

    def _rates(self, dtype: str, weight_gradient: bool) -> tuple[float, float, float]:
        """Peak FLOP/s, the share of it that power allows, and the bytes of an input."""
        c = self.constants
        if dtype == "bf16":
            return self.bf16_flops_per_s, c.gemm_bf16_sustained, 2
        if dtype == "fp32":
            return self.bf16_flops_per_s * c.fp32_gemm_share, 1, 4
        scaled = c.blockwise_wgrad_speed if weight_gradient else c.blockwise_gemm_speed
        return self.fp8_flops_per_s * (scaled if dtype == "fp8-blockwise" else 1), c.gemm_fp8_sustained, 1

    def kernel_s(self, kernel: Kernel, load: ExpertRows) -> Seconds:
        """Any kernel but a transfer, whose time depends on the network."""
        match kernel:
            case Gemm():
                return self.gemms_s([kernel])[0]
            case GroupedGemm():
                return self.grouped_gemm_s(kernel, load)
            case Attention():
                return self.attention_s(kernel)
        assert isinstance(kernel, Memory)
        return self.memory_s(kernel, load.rows)

    def gemms_s(self, gemms: Sequence[Gemm]) -> list[float]:
        """Each with its best tile: waves of tiles, memory traffic, or the power limit, whichever is slowest."""
        c = self.constants
        table = np.array([(g.m, g.n, g.k, g.output_bytes, *self._rates(g.dtype, g.layout == "tn")) for g in gemms])
        m, n, k, output_bytes, peak, sustained, input_bytes = table.T[..., None]
        tiles = np.ceil(m / _TILE_M) * np.ceil(n / _TILE_N) * _SPLIT_K
        multiply_s = 2 * _TILE_M * _TILE_N * k / _SPLIT_K / (peak / self.sms)
        load = c.gemm_tile_traffic * (64 / _TILE_M + 64 / _TILE_N)
        write_s = _TILE_M * _TILE_N * output_bytes * self.sms / (self.hbm_bytes_per_s * c.gemm_epilogue_efficiency)
        waves_s = np.ceil(tiles / self.sms) * (multiply_s * np.maximum(1 / c.gemm_burst, load) + write_s)
        waves_s += (_SPLIT_K > 1) * (c.gemm_split_us * US + 4 * m * n * _SPLIT_K / self.hbm_bytes_per_s)
        memory_s = ((m + n) * k * input_bytes + m * n * output_bytes) / (self.hbm_bytes_per_s * c.stream_efficiency)
        power_s = tiles * multiply_s / self.sms / sustained * (1 + load) / (1 + 0.75 * c.gemm_tile_traffic)
        return (c.gemm_floor_us * US + soft_max(c.gemm_overlap, waves_s, memory_s, power_s).min(1)).tolist()

    def grouped_gemm_s(self, gemm: GroupedGemm, load: ExpertRows) -> Seconds:
        c = self.constants
        peak, sustained, input_bytes = self._rates(gemm.dtype, gemm.direction == "wgrad")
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
        multiply_s = depth * (2 * tile_m * tile_n * self.sms / (peak * c.gemm_burst))
        write_s = tile_m * tile_n * gemm.output_bytes * self.sms / (self.hbm_bytes_per_s * c.gemm_epilogue_efficiency)
        waves_s = np.ceil(tiles / self.sms) * (multiply_s + write_s)
        memory_s = moved / self.hbm_bytes_per_s
        power_s = (
            load.rows * (2 * weights / (peak * sustained * c.grouped_sustained)) + c.grouped_memory_energy * memory_s
        )
        floor_s = (c.grouped_floor_us + c.grouped_expert_us * load.experts) * US
        return floor_s + soft_max(c.grouped_overlap, waves_s, power_s) / c.expert_gemm_speed

    def attention_s(self, kernel: Attention) -> float:
        """Products and softmax for each score in the tiles that the mask touches, and traffic for each query."""
        c = self.constants
        queries = kernel.batch * kernel.heads * kernel.seq_len / kernel.ring
        edges = 2 if 0 < kernel.window < kernel.seq_len and not kernel.chunked else 1
        scores = queries * (kernel.keys_per_query + edges * ATTENTION_TILE / 2)
        if kernel.backward:
            width = (3 * kernel.qk_dim + 2 * kernel.v_dim) / c.attention_backward_efficiency
            softmax_ps, passes = c.attention_backward_softmax_ps, c.attention_backward_passes
            floor_us = c.attention_backward_floor_us
            slowdown = c.attention_wide_head_slowdown if kernel.qk_dim > 128 else 1
        else:
            width, slowdown = kernel.qk_dim + kernel.v_dim, 1
            softmax_ps, passes, floor_us = c.attention_softmax_ps, c.attention_passes, c.attention_floor_us
        score_s = 2 * width / (self.bf16_flops_per_s * c.attention_efficiency)
        score_s += softmax_ps * 1e-12 / self.sms * 16 / self.exp_per_sm_clock
        query_s = passes * (kernel.qk_dim + kernel.v_dim) * BF16_BYTES / self.hbm_bytes_per_s
        return (scores * score_s * slowdown + kernel.ring * (queries * query_s + floor_us * US)) / c.attention_speed

    def memory_s(self, kernel: Memory, rows: Any = 0) -> Seconds:
        c = self.constants
        efficiency, passes = getattr(c, f"{kernel.access}_efficiency"), getattr(c, f"{kernel.purpose}_passes")
        moved = kernel.bytes + kernel.row_bytes * rows if kernel.row_bytes else kernel.bytes
        seconds_per_byte = (1 if kernel.access == "adam" else passes) / (
            self.hbm_bytes_per_s * efficiency * c.memory_kernel_speed
        )
        return kernel.launches * c.kernel_floor_us * US + moved * seconds_per_byte
