"""The time of an inference engine's dense GEMM. Formulas and worked examples: docs/serving-costs.md."""

from typing import NamedTuple

from moesim.cost.gemm import GemmModel
from moesim.cost.limits import US, soft_max
from moesim.hardware.topology import Topology
from moesim.model.tasks import BF16_BYTES, WEIGHT_BYTES, EngineGemm

DEPTH_STEP = 1024


class Arithmetic(NamedTuple):
    """How a GPU multiplies weights of one dtype."""

    flops_per_s: float
    sustained: float
    """The share of that which power allows."""
    token_bytes: float
    """Of one value of a token, as it is multiplied."""
    weight_only: bool = False
    """The weights are unpacked to BF16 in registers."""

    def rate(self, speed: float) -> float:
        """FLOP/s of a kernel that reaches `speed` of a large GEMM's."""
        return self.flops_per_s * min(self.sustained * speed, 1)


class EngineGemmModel:
    def __init__(self, topology: Topology, gemms: GemmModel) -> None:
        self.gemms, self.constants, self.hbm_bytes_per_s = gemms, gemms.constants, gemms.hbm_bytes_per_s
        self.generation = topology.generation
        usual_fp4_tflops = 2 * topology.fp8_tflops if topology.generation == "blackwell" else 0
        self.fp4_flops_per_s = (topology.fp4_tflops or usual_fp4_tflops) * 1e12

    def arithmetic(self, dtype: str) -> Arithmetic:
        fp8_peak, fp8_sustained, _ = self.gemms.rates("fp8", False)
        if dtype == "nvfp4" and self.fp4_flops_per_s:
            # Blackwell Ultra's peak is three times FP8's, but its power allows about twice, as on the others.
            sustained = fp8_sustained * min(2 * fp8_peak / self.fp4_flops_per_s or 1, 1)
            return Arithmetic(self.fp4_flops_per_s, sustained, WEIGHT_BYTES[dtype])
        if fp8_peak and (dtype.startswith("fp8") or (dtype == "mxfp4" and self.fp4_flops_per_s)):
            return Arithmetic(fp8_peak, fp8_sustained, 1)
        return Arithmetic(*self.gemms.rates("bf16", False), weight_only=dtype != "bf16")

    def gemm_s(self, gemm: EngineGemm, missed: float = 1) -> float:
        """`missed` is the share of the weights that is not in L2, which is all of them in a real model."""
        c, (m, n, k, dtype) = self.constants, gemm
        arithmetic = self.arithmetic(dtype)
        speed, seconds = c.engine_gemm_speed, c.engine_gemm_floor_us * US
        if arithmetic.weight_only:
            speed, seconds = speed * c.weight_only_gemm_speed, seconds + c.weight_only_floor_us * US
        elif dtype == "fp8-blockwise":
            speed *= c.engine_blockwise_speed
        elif dtype == "nvfp4":
            speed *= c.engine_fp4_speed
        multiply_s = 2 * (m + c.engine_gemm_padding_rows) * n * k / arithmetic.rate(speed)
        moved = n * k * WEIGHT_BYTES[dtype] * missed + m * k * arithmetic.token_bytes + m * n * BF16_BYTES
        memory_s = moved / (self.hbm_bytes_per_s * c.engine_gemm_memory_efficiency)
        seconds += c.engine_gemm_depth_us * US * (k / DEPTH_STEP) ** 0.5  # a few tiles split k, and then sum
        if arithmetic.token_bytes < BF16_BYTES:
            cast_bytes = m * k * (BF16_BYTES + arithmetic.token_bytes)
            seconds += c.quantise_floor_us * US + cast_bytes / (self.hbm_bytes_per_s * c.quantise_efficiency)
        return seconds + soft_max(c.engine_gemm_overlap, multiply_s, memory_s)
