"""The time of an inference engine's attention. Formulas and worked examples: docs/serving-costs.md."""

from moesim.cost.attention import AttentionModel
from moesim.cost.limits import US
from moesim.hardware.constants import Constants
from moesim.hardware.topology import Topology
from moesim.model.tasks import KV_BYTES, DecodeAttention, PrefillAttention


class EngineAttentionModel(AttentionModel):
    def __init__(self, topology: Topology, constants: Constants) -> None:
        super().__init__(topology, constants)

    def decode_s(self, kernel: DecodeAttention) -> float:
        width = kernel.qk_dim if kernel.values_in_keys else kernel.qk_dim + kernel.v_dim
        cached = kernel.sequences * kernel.key_len * kernel.kv_heads * width * KV_BYTES[kernel.kv_dtype]
        return 12 * US + max(cached / self.hbm_bytes_per_s / 0.9, kernel.nominal_flops(0) / self.bf16_flops_per_s / 0.6)

    def prefill_s(self, call: PrefillAttention) -> float:
        return self.attention_s(call.kernel) + self.constants.engine_call_us * US
