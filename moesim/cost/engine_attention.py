"""The time of an inference engine's attention. Formulas and worked examples: docs/serving-costs.md."""

from moesim.cost.attention import ATTENTION_TILE, AttentionModel
from moesim.cost.limits import US, soft_max
from moesim.hardware.constants import Constants
from moesim.hardware.topology import Topology
from moesim.model.tasks import BF16_BYTES, KV_BYTES, DecodeAttention, PrefillAttention

SPLIT_KEYS = 1024


def cache_bytes(kernel: DecodeAttention) -> float:
    width = kernel.qk_dim if kernel.values_in_keys else kernel.qk_dim + kernel.v_dim
    return kernel.sequences * kernel.key_len * kernel.kv_heads * width * KV_BYTES[kernel.kv_dtype]


class EngineAttentionModel(AttentionModel):
    def __init__(self, topology: Topology, constants: Constants) -> None:
        super().__init__(topology, constants)
        self.has_fp8, self.is_hopper = topology.fp8_tflops > 0, topology.generation == "hopper"

    def decode_s(self, kernel: DecodeAttention, missed: float = 1) -> float:
        """`missed` is the share of the cache that is not in L2, which is all of it in a real model."""
        c, fp8 = self.constants, kernel.kv_dtype == "fp8"
        memory_speed = c.decode_memory_efficiency
        if self.is_hopper and not kernel.values_in_keys:  # only here do the engines bring different kernels
            memory_speed *= c.hopper_fp8_cache_speed if fp8 else c.hopper_bf16_cache_speed
        memory_s = cache_bytes(kernel) * missed / (self.hbm_bytes_per_s * min(memory_speed, 1))

        caches, width = kernel.sequences * kernel.kv_heads, kernel.qk_dim + kernel.v_dim
        rows = kernel.query_len * kernel.heads / kernel.kv_heads
        least_rows = c.decode_latent_least_rows if kernel.values_in_keys else c.decode_least_rows
        rate = self.bf16_flops_per_s * min(c.decode_efficiency * self.power_speed, 1)
        if fp8 and self.has_fp8:
            rate *= c.decode_fp8_speed
        multiply_s = 2 * caches * kernel.key_len * max(rows, least_rows) * width / rate

        queries_s = c.decode_query_passes * caches * rows * width * BF16_BYTES / self.hbm_bytes_per_s
        waves = caches / self.sms
        # Too few caches to fill the SMs are each split along their keys, and the parts are summed afterwards.
        split_us = c.decode_split_us * (kernel.key_len / SPLIT_KEYS) ** 0.5 / (1 + waves)
        floor_us = c.decode_latent_floor_us if kernel.values_in_keys else c.decode_floor_us
        fixed_s = (floor_us + split_us + c.decode_wave_us * waves) * US
        return fixed_s + queries_s + soft_max(c.decode_overlap, memory_s, multiply_s)

    def prefill_s(self, call: PrefillAttention) -> float:
        """Training's forward kernel, with the KV append. With an FP8 cache it multiplies in FP8, after a cast."""
        c, kernel = self.constants, call.kernel
        number, query_len, _ = kernel.sequences
        waves = number * query_len * kernel.heads / (ATTENTION_TILE * self.sms)
        call_s = (c.prefill_call_us + c.prefill_wave_us * waves) * US
        if call.kv_dtype == "bf16" or not self.has_fp8:
            return call_s + self.attention_s(kernel)
        values = number * query_len * (kernel.heads * kernel.qk_dim + kernel.kv_heads * (kernel.qk_dim + kernel.v_dim))
        cast_s = c.quantise_floor_us * US + values * c.prefill_cast_bytes / self.hbm_bytes_per_s
        return call_s + cast_s + self.attention_s(kernel, c.prefill_fp8_speed)
