"""The time of one kernel on an otherwise idle GPU, in seconds. Formulas and worked examples: docs/costs.md."""

from typing import NamedTuple

from moesim.cost.attention import AttentionModel
from moesim.cost.engine_attention import EngineAttentionModel
from moesim.cost.engine_gemm import EngineGemmModel
from moesim.cost.fused_experts import FusedExpertsModel
from moesim.cost.gemm import NO_EXPERTS, ExpertRows, GemmModel
from moesim.cost.limits import US, Seconds
from moesim.cost.scan import ScanModel
from moesim.cost.sparse_attention import SparseAttentionModel
from moesim.hardware.constants import Constants
from moesim.hardware.topology import Topology
from moesim.model.tasks import (
    Attention,
    DecodeAttention,
    EngineGemm,
    FusedExperts,
    Gemm,
    GroupedGemm,
    IndexScores,
    Kernel,
    Memory,
    PrefillAttention,
    Scan,
    SparseAttention,
    Straggler,
)

GEMM_LAUNCHES = 2  # a library call costs the host about twice a plain kernel
ATTENTION_LAUNCHES = 4
FUSED_EXPERTS_LAUNCHES = 6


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
        self.sparse = SparseAttentionModel(topology, constants)
        self.scan_s = ScanModel(topology, constants).scan_s
        engine_gemms = EngineGemmModel(topology, gemms)
        self.engine_gemm_s = engine_gemms.gemm_s
        self.fused_experts_s = FusedExpertsModel(engine_gemms).experts_s
        self.engine_attention = EngineAttentionModel(topology, constants)

    def price(self, kernel: Kernel, load: ExpertRows = NO_EXPERTS) -> KernelPrice:
        c = self.constants
        match kernel:
            case Gemm():
                return KernelPrice(self.gemms_s([kernel])[0], GEMM_LAUNCHES * c.launch_us, "dense_gemm")
            case GroupedGemm(kernel="loop"):
                one = ExpertRows(1, *(each / load.experts for each in load[1:]))
                host_us = load.experts * GEMM_LAUNCHES * c.launch_us
                return KernelPrice(load.experts * self.grouped_gemm_s(kernel, one), host_us, "expert_gemm")
            case GroupedGemm():
                separate = load.experts if kernel.kernel == "streams" else 0
                seconds = self.grouped_gemm_s(kernel, load) + separate * c.expert_kernel_us * US
                return KernelPrice(seconds, GEMM_LAUNCHES * c.launch_us + separate * c.expert_launch_us, "expert_gemm")
            case Attention():
                host_us = ATTENTION_LAUNCHES * kernel.ring * c.launch_us
                return KernelPrice(self.attention_s(kernel), host_us, "attention")
            case Scan():
                return KernelPrice(self.scan_s(kernel), kernel.launches * c.launch_us, "attention")
            case SparseAttention():
                return KernelPrice(self.sparse.attention_s(kernel), ATTENTION_LAUNCHES * c.launch_us, "attention")
            case IndexScores():
                return KernelPrice(self.sparse.indexer_s(kernel), ATTENTION_LAUNCHES * c.launch_us, "attention")
            case Straggler():
                return KernelPrice(self.price(kernel.slowest).seconds - self.price(kernel.mean).seconds, 0, "waiting")
            case Memory():
                separate = load.experts * kernel.expert_launches
                seconds = self.memory_s(kernel, load) + separate * c.expert_kernel_us * US
                # The framework's own code runs once around a step, however many operators that holds.
                host_us = c.launch_us + (kernel.launches - 1) * c.operator_us if kernel.launches else 0
                host_us += separate * (c.fp8_expert_launch_us if kernel.casts else c.operator_us)
                return KernelPrice(seconds, host_us, "elementwise")
            case EngineGemm():
                return KernelPrice(self.engine_gemm_s(kernel), GEMM_LAUNCHES * c.launch_us, "dense_gemm")
            case FusedExperts():
                host_us = FUSED_EXPERTS_LAUNCHES * c.launch_us
                return KernelPrice(self.fused_experts_s(kernel, load), host_us, "expert_gemm")
            case DecodeAttention():
                host_us = ATTENTION_LAUNCHES * c.launch_us
                return KernelPrice(self.engine_attention.decode_s(kernel), host_us, "attention")
            case PrefillAttention():
                host_us = ATTENTION_LAUNCHES * c.launch_us
                return KernelPrice(self.engine_attention.prefill_s(kernel), host_us, "attention")
        raise TypeError(f"{type(kernel).__name__} has no price")

    def sm_loss(self, sms: float) -> float:
        """How much longer tensor-core kernels take while communication holds `sms`, as a share of their time."""
        return self.constants.sm_contention * sms / max(self.sms - sms, 1)

    def memory_s(self, kernel: Memory, load: ExpertRows = NO_EXPERTS) -> Seconds:
        c = self.constants
        moved = kernel.bytes + kernel.expert_bytes * load.experts
        if kernel.row_bytes:
            moved = moved + kernel.row_bytes * load.rows
        floor_s = kernel.launches * c.kernel_floor_us * US
        if kernel.access in ("strided", "index"):  # an address is worked out for each element, so the SMs set the pace
            rate = self.sms * getattr(c, f"{kernel.access}_gb_per_sm_s") * 1e9
            return floor_s + moved / min(rate, self.hbm_bytes_per_s * c.stream_efficiency)
        size = (moved / (c.l2_resident_mb * 1e6 * (max(kernel.launches, 1) if kernel.eager else 1))) ** 4
        # A kernel that fits in L2 ends before its writes reach memory. Row reductions gain nothing from that.
        spilled = 1 if kernel.access == "norm" else size / (1 + size)
        speed = c.memory_kernel_speed
        if not kernel.eager and kernel.access != "adam":
            speed *= c.cast_kernel_speed if kernel.casts else c.fused_kernel_speed
        in_l2, in_hbm = 1 / min(speed, 1), 1 / min(speed * getattr(c, f"{kernel.access}_efficiency"), 1)
        return floor_s + moved / self.hbm_bytes_per_s * (in_l2 + spilled * (in_hbm - in_l2))
