"""The time of an inference engine's dense GEMM. Formulas and worked examples: docs/serving-costs.md."""

from moesim.cost.limits import US
from moesim.hardware.constants import Constants
from moesim.hardware.topology import Topology
from moesim.model.tasks import WEIGHT_BYTES, EngineGemm


def peak_flops_per_s(topology: Topology, dtype: str) -> float:
    if dtype in ("bf16", "int4") or not topology.fp8_tflops:
        return topology.bf16_tflops * 1e12
    if dtype.startswith("fp8"):
        return topology.fp8_tflops * 1e12
    if topology.generation != "blackwell":
        return topology.bf16_tflops * 1e12
    return topology.fp8_tflops * (2e12 if dtype == "nvfp4" else 1e12)


class EngineGemmModel:
    def __init__(self, topology: Topology, constants: Constants) -> None:
        self.topology, self.constants = topology, constants

    def gemm_s(self, gemm: EngineGemm) -> float:
        memory_s = gemm.n * gemm.k * WEIGHT_BYTES[gemm.dtype] / (self.topology.hbm_tb_per_s * 0.85e12)
        return 5 * US + max(memory_s, gemm.nominal_flops(0) / (0.65 * peak_flops_per_s(self.topology, gemm.dtype)))
