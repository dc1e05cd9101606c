"""The time of fused attention on an otherwise idle GPU. Formulas and worked examples: docs/costs.md."""

from moesim.cost.limits import US, power_speed, soft_max
from moesim.hardware.constants import Constants
from moesim.hardware.topology import Topology
from moesim.model.tasks import BF16_BYTES, Attention

ATTENTION_TILE = 128
USUAL_EXP_PER_SM_CLOCK = 16
MMA_SYNC_KERNELS = ("flash2", "efficient")  # written for Ampere's tensor-core instruction
PIPELINED_KERNELS = ("cudnn", "flash3", "flash4")  # some warps multiply while others take the softmax


class AttentionModel:
    def __init__(self, topology: Topology, constants: Constants) -> None:
        self.constants = constants
        self.sms = topology.sms
        self.hbm_bytes_per_s = topology.hbm_tb_per_s * 1e12
        self.bf16_flops_per_s = topology.bf16_tflops * 1e12
        self.exp_speed = topology.exp_per_sm_clock / USUAL_EXP_PER_SM_CLOCK
        self.power_speed = power_speed(topology, constants)

    def attention_s(self, kernel: Attention, score_speed: float = 1) -> float:
        """Products and softmax for each score in the tiles that the mask touches, and traffic for each query."""
        c = self.constants
        if kernel.kernel == "flash2":  # it takes heads of one width, so the narrower are padded
            widest = max(kernel.qk_dim, kernel.v_dim)
            kernel = kernel._replace(qk_dim=widest, v_dim=widest)
        number, query_len, _ = kernel.sequences
        queries = number * kernel.heads * query_len / kernel.ring
        edges: float = 2 if 0 < kernel.window < kernel.sequences.key_len and not kernel.chunked else 1
        edges += 1 - kernel.unmasked  # documents begin and end inside tiles
        scores = queries * (kernel.keys_per_query + edges * ATTENTION_TILE / 2)
        # SMs idle while the last tiles of queries finish, and those take longer the more keys they see.
        idle_scores = c.attention_tail * self.sms * ATTENTION_TILE * kernel.visible_keys * min(kernel.unmasked, 1)
        if kernel.backward:
            passes, floor_us = c.attention_backward_passes, c.attention_backward_floor_us
        else:
            passes, floor_us = c.attention_passes * (1 + kernel.kv_heads / kernel.heads), c.attention_floor_us
        head_bytes = (kernel.qk_dim + kernel.v_dim) * BF16_BYTES
        query_s = passes * head_bytes / self.hbm_bytes_per_s + c.attention_tile_us * US / (ATTENTION_TILE * self.sms)
        step_s = queries * query_s + floor_us * US
        total_s = (scores + idle_scores) * self._score_s(kernel) / score_speed + kernel.ring * step_s
        keys_s = number * kernel.visible_keys * kernel.kv_heads * head_bytes / self.hbm_bytes_per_s
        return max(total_s / c.attention_kernel_speed, scores * self._products_s(kernel) / score_speed, keys_s)

    def _products_s(self, kernel: Attention) -> float:
        """Of one score, at the data sheet's rate."""
        width = 3 * kernel.qk_dim + 2 * kernel.v_dim if kernel.backward else kernel.qk_dim + kernel.v_dim
        return 2 * width / self.bf16_flops_per_s

    def _score_s(self, kernel: Attention) -> float:
        c = self.constants
        efficiency, softmax_ps, speed = c.attention_efficiency, c.attention_softmax_ps, self.power_speed
        if kernel.backward:
            efficiency *= c.attention_backward_efficiency
            softmax_ps = c.attention_backward_softmax_ps
            if kernel.qk_dim > 128:
                speed /= c.attention_wide_head_slowdown
        if kernel.kernel in MMA_SYNC_KERNELS:
            efficiency *= c.mma_sync_share
        if kernel.kernel != "cudnn":
            speed *= getattr(c, f"{kernel.kernel}_backward_speed" if kernel.backward else f"{kernel.kernel}_speed")
        softmax_s = softmax_ps * 1e-12 / self.sms * (1 - c.attention_exp_share + c.attention_exp_share / self.exp_speed)
        overlap = c.attention_overlap if kernel.kernel in PIPELINED_KERNELS else 1
        return soft_max(overlap, self._products_s(kernel) / efficiency, softmax_s) / speed
