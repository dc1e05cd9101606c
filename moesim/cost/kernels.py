"""The time of one kernel on an otherwise idle GPU, in seconds. Formulas and worked examples: docs/costs.md."""

from typing import Any, NamedTuple

from moesim.cost.attention import AttentionModel
from moesim.cost.gemm import NO_EXPERTS, ExpertRows, GemmModel, expert_rows
from moesim.cost.limits import US, Seconds, soft_max
from moesim.hardware.constants import Constants
from moesim.hardware.topology import Topology
from moesim.model.tasks import Attention, Gemm, GroupedGemm, Kernel, Memory

__all__ = ["GEMM_LAUNCHES", "NO_EXPERTS", "US", "ExpertRows", "Gpu", "Seconds", "expert_rows", "soft_max"]

GEMM_LAUNCHES = 2  # a library call costs the host about twice a plain kernel
ATTENTION_LAUNCHES = 4


class KernelPrice(NamedTuple):
    seconds: Seconds
    host_us: float
    part: str
    """Of the breakdown."""


class Gpu:
    def __init__(self, topology: Topology, constants: Constants) -> None:
        self.constants = constants
        self.sms = topology.sms
        self.hbm_bytes_per_s = topology.hbm_tb_per_s * 1e12
        self.bf16_flops_per_s = topology.bf16_tflops * 1e12
        self.fp8_flops_per_s = topology.fp8_tflops * 1e12
        gemms = GemmModel(topology, constants)
        self.gemms_s, self.grouped_gemm_s = gemms.gemms_s, gemms.grouped_gemm_s
        self.attention_s = AttentionModel(topology, constants).attention_s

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
