"""The time of one GPU's routed experts in an inference engine. Formulas and an example: docs/serving-costs.md."""

from typing import NamedTuple

from moesim.cost.engine_gemm import Arithmetic, EngineGemmModel
from moesim.cost.gemm import ExpertRows
from moesim.cost.limits import US, Seconds
from moesim.model.tasks import WEIGHT_BYTES, FusedExperts
from moesim.routing.active import ActiveRows

WIDTH_STEP = 128  # engines pad an expert's weights to whole tiles


def fused_load(active: ActiveRows) -> ExpertRows:
    """Engines choose a tile to suit the rows, so tiles are not counted in advance."""
    return ExpertRows(active.experts, active.rows, 0, 0)


class Backend(NamedTuple):
    """What sets one family of kernels apart."""

    floor_us: float
    speed: float
    padding_rows: float
    row_bytes: float


class FusedExpertsModel:
    def __init__(self, gemms: EngineGemmModel) -> None:
        self.gemms, self.constants, self.hbm_bytes_per_s = gemms, gemms.constants, gemms.hbm_bytes_per_s

    def _backend(self, kernel: FusedExperts, arithmetic: Arithmetic) -> Backend:
        c, blockwise = self.constants, kernel.dtype == "fp8-blockwise"
        floor_us, row_bytes = c.experts_floor_us, c.experts_row_bytes
        if self.gemms.generation != "blackwell":  # on it, all three engines run TensorRT-LLM's kernels
            floor_us, row_bytes = floor_us * c.experts_floor_scale, row_bytes * c.experts_row_scale
        if arithmetic.weight_only and kernel.dtype == "mxfp4":
            return Backend(c.triton_mxfp4_floor_us, c.triton_mxfp4_speed, c.triton_mxfp4_padding_rows, row_bytes)
        if arithmetic.weight_only:
            return Backend(floor_us, c.marlin_speed, c.marlin_padding_rows, row_bytes)
        if kernel.dispatched and blockwise:
            return Backend(c.deepgemm_floor_us, c.deepgemm_speed, c.dispatched_padding_rows, c.dispatched_row_bytes)
        if kernel.dispatched:
            return Backend(c.cutlass_floor_us, c.experts_speed, c.dispatched_padding_rows, c.dispatched_row_bytes)
        if blockwise:
            floor_us += c.experts_blockwise_floor_us
        speed = c.experts_blockwise_speed if blockwise else c.experts_speed
        return Backend(floor_us, speed, c.experts_padding_rows, row_bytes)

    def experts_s(self, kernel: FusedExperts, load: ExpertRows) -> Seconds:
        """The weights of the experts that got a token stream in while their rows are multiplied."""
        c, arithmetic = self.constants, self.gemms.arithmetic(kernel.dtype)
        backend, widths = self._backend(kernel, arithmetic), (kernel.token_width, kernel.expert_width)
        token_width, expert_width = (-(-width // WIDTH_STEP) * WIDTH_STEP for width in widths)
        weights = kernel._replace(token_width=token_width, expert_width=expert_width).expert_weights
        byte_us = 1 / (self.hbm_bytes_per_s * US)
        expert_us = weights * WEIGHT_BYTES[kernel.dtype] * byte_us / c.experts_memory_efficiency
        product_us = 2 * weights / (arithmetic.rate(backend.speed) * US)
        row_us = (token_width * backend.row_bytes + expert_width * c.experts_activation_bytes) * byte_us
        fixed_us, overlap = backend.floor_us, c.dispatched_overlap
        if not kernel.dispatched:
            value_bytes = c.experts_token_bytes + c.experts_pick_bytes * kernel.top_k
            fixed_us, overlap = fixed_us + kernel.tokens * token_width * value_bytes * byte_us, c.experts_overlap
        multiply_us = (load.rows + load.experts * backend.padding_rows) * product_us
        busy_us = ((load.experts * expert_us) ** overlap + multiply_us**overlap) ** (1 / overlap)
        return (fixed_us + busy_us + load.rows * row_us) * US
