"""The time of one kernel on an otherwise idle GPU, in seconds. Formulas and worked examples: docs/costs.md."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.hardware.constants import Constants
from moesim.hardware.topology import Topology
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Attention, Gemm, GroupedGemm, Kernel, Memory

Seconds = Any  # a float where ranks are alike, otherwise an array over [routing samples, ranks]
US = 1e-6
GEMM_LAUNCHES = 2  # a library call costs the host about twice a plain kernel
ATTENTION_LAUNCHES = 4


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
ATTENTION_TILE = 128


class ExpertRows(NamedTuple):
    """What a grouped GEMM needs to know of the rows of a rank's experts."""

    experts: int
    rows: Any
    row_tiles: Any
    k_steps: Any


NO_EXPERTS = ExpertRows(0, 0, 0, 0)


class KernelPrice(NamedTuple):
    seconds: Seconds
    host_us: float
    part: str
    """Of the breakdown."""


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
        self._gemm_s: dict[Gemm, float] = {}

    def _rates(self, dtype: str, weight_gradient: bool) -> tuple[float, float, float]:
        """Peak FLOP/s, the share of it that power allows, and the bytes of an input."""
        c = self.constants
        if dtype == "bf16":
            return self.bf16_flops_per_s, c.gemm_bf16_sustained * c.power_headroom, 2
        if dtype == "fp32":
            return self.bf16_flops_per_s * c.fp32_gemm_share, 1, 4
        scaled = c.blockwise_wgrad_speed if weight_gradient else c.blockwise_gemm_speed
        speed = scaled if dtype == "fp8-blockwise" else 1
        return self.fp8_flops_per_s * min(speed, 1), c.gemm_fp8_sustained * c.power_headroom * max(speed, 1), 1

    def price(self, kernel: Kernel, load: ExpertRows = NO_EXPERTS) -> KernelPrice:
        c = self.constants
        own_kernels_s = load.experts * c.expert_kernel_us * US  # where each expert has its own GEMM and cast
        match kernel:
            case Gemm():
                return KernelPrice(self.gemms_s([kernel])[0], GEMM_LAUNCHES * c.launch_us, "dense_gemm")
            case GroupedGemm():
                host_us = GEMM_LAUNCHES * c.launch_us + load.experts * c.expert_launch_us
                return KernelPrice(self.grouped_gemm_s(kernel, load) + own_kernels_s, host_us, "expert_gemm")
            case Attention():
                host_us = ATTENTION_LAUNCHES * kernel.ring * c.launch_us
                return KernelPrice(self.attention_s(kernel), host_us, "attention")
            case Memory(purpose="expert_cast"):
                host_us = kernel.launches * c.launch_us + load.experts * c.fp8_expert_launch_us
                return KernelPrice(self.memory_s(kernel, load.rows) + own_kernels_s, host_us, "elementwise")
            case Memory():
                return KernelPrice(self.memory_s(kernel, load.rows), kernel.launches * c.launch_us, "elementwise")
        raise TypeError(f"{type(kernel).__name__} has no price")

    def sm_loss(self, sms: float) -> float:
        """How much longer tensor-core kernels take while communication holds `sms`, as a share of their time."""
        return self.constants.sm_contention * sms / max(self.sms - sms, 1)

    def gemms_s(self, gemms: Sequence[Gemm]) -> list[float]:
        """Each with its best tile: waves of tiles, memory traffic, or the power limit, whichever is slowest."""
        if new := [gemm for gemm in dict.fromkeys(gemms) if gemm not in self._gemm_s]:
            self._gemm_s.update(zip(new, self._best_tiles_s(new), strict=True))
        return [self._gemm_s[gemm] for gemm in gemms]

    def _best_tiles_s(self, gemms: Sequence[Gemm]) -> list[float]:
        c = self.constants
        table = np.array([(g.m, g.n, g.k, g.output_bytes, *self._rates(g.dtype, g.layout == "tn")) for g in gemms])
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
        multiply_s = depth * (2 * tile_m * tile_n * self.sms / peak)
        tile_s = multiply_s / c.gemm_burst + self._tile_end_s(tile_m * tile_n * gemm.output_bytes)
        waves_s = np.ceil(tiles / self.sms) * tile_s
        useful_s, memory_s = load.rows * (2 * weights / peak), moved / self.hbm_bytes_per_s
        energy_s = useful_s + c.grouped_padding_energy * (tiles * multiply_s / self.sms - useful_s)
        power_s = energy_s / (sustained * c.grouped_sustained) + c.grouped_memory_energy * memory_s
        floor_s = (c.grouped_floor_us + c.grouped_expert_us * load.experts) * US
        busy_s = soft_max(c.grouped_overlap, waves_s, power_s) / c.expert_gemm_speed
        return floor_s + np.maximum(busy_s, np.maximum(useful_s, memory_s))

    def attention_s(self, kernel: Attention) -> float:
        """Products and softmax for each score in the tiles that the mask touches, and traffic for each query."""
        c = self.constants
        number, query_len, key_len = kernel.sequences
        queries = number * kernel.heads * query_len / kernel.ring
        edges = 2 if 0 < kernel.window < key_len and not kernel.chunked else 1
        scores = queries * (kernel.keys_per_query + edges * ATTENTION_TILE / 2)
        if kernel.backward:
            width, efficiency = 3 * kernel.qk_dim + 2 * kernel.v_dim, c.attention_backward_efficiency
            softmax_ps, floor_us = c.attention_backward_softmax_ps, c.attention_backward_floor_us
            passes = c.attention_backward_passes
            slowdown = c.attention_wide_head_slowdown if kernel.qk_dim > 128 else 1
        else:
            width, efficiency, slowdown = kernel.qk_dim + kernel.v_dim, 1, 1
            softmax_ps, floor_us = c.attention_softmax_ps, c.attention_floor_us
            passes = c.attention_passes * (1 + kernel.kv_heads / kernel.heads)
        product_s = 2 * width / self.bf16_flops_per_s
        score_s = product_s / (c.attention_efficiency * efficiency)
        score_s += softmax_ps * 1e-12 / self.sms * 16 / self.exp_per_sm_clock
        # SMs idle while the last tiles of queries finish, and those take longer the more keys they see.
        idle_scores = c.attention_tail * self.sms * ATTENTION_TILE * kernel.visible_keys
        query_s = passes * (kernel.qk_dim + kernel.v_dim) * BF16_BYTES / self.hbm_bytes_per_s
        total_s = (scores + idle_scores) * score_s * slowdown + kernel.ring * (queries * query_s + floor_us * US)
        key_bytes = number * kernel.visible_keys * kernel.kv_heads * (kernel.qk_dim + kernel.v_dim) * BF16_BYTES
        return max(total_s / c.attention_speed, scores * product_s, key_bytes / self.hbm_bytes_per_s)

    def memory_s(self, kernel: Memory, rows: Any = 0) -> Seconds:
        c = self.constants
        efficiency, passes = getattr(c, f"{kernel.access}_efficiency"), getattr(c, f"{kernel.purpose}_passes")
        moved = kernel.bytes + kernel.row_bytes * rows if kernel.row_bytes else kernel.bytes
        size = (moved / (c.l2_resident_mb * 1e6)) ** 4
        # A kernel that fits in L2 ends before its writes reach memory. Row reductions gain nothing from that.
        spilled = 1 if kernel.access == "norm" else size / (1 + size)
        full_rate_s = moved * ((1 if kernel.access == "adam" else passes) / self.hbm_bytes_per_s)
        in_l2, in_hbm = 1 / min(c.memory_kernel_speed, 1), 1 / min(c.memory_kernel_speed * efficiency, 1)
        return kernel.launches * c.kernel_floor_us * US + full_rate_s * (in_l2 + spilled * (in_hbm - in_l2))
