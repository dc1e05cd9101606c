"""The time of fused attention on an otherwise idle GPU. Formulas and worked examples: docs/costs.md."""

from moesim.cost.limits import US, power_speed
from moesim.hardware.constants import Constants
from moesim.hardware.topology import Topology
from moesim.model.tasks import BF16_BYTES, Attention

ATTENTION_TILE = 128


class AttentionModel:
    def __init__(self, topology: Topology, constants: Constants) -> None:
        self.constants = constants
        self.sms = topology.sms
        self.hbm_bytes_per_s = topology.hbm_tb_per_s * 1e12
        self.bf16_flops_per_s = topology.bf16_tflops * 1e12
        self.exp_per_sm_clock = topology.exp_per_sm_clock
        self.power_speed = power_speed(topology, constants)

    def attention_s(self, kernel: Attention) -> float:
        """Products and softmax for each score in the tiles that the mask touches, and traffic for each query."""
        c = self.constants
        if kernel.kernel == "flash2":  # it needs heads of one width
            kernel = kernel._replace(v_dim=max(kernel.qk_dim, kernel.v_dim))
        speed = 1 if kernel.kernel == "cudnn" else getattr(c, f"{kernel.kernel}_speed")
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
        return max(
            total_s / (c.attention_speed * speed * self.power_speed),
            scores * product_s,
            key_bytes / self.hbm_bytes_per_s,
        )
