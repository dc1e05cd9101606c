"""The table of one GPU's routed experts in an inference engine."""

from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from moesim.accuracy.tables.engine_rows import ENGINE_DTYPES, OTHER_KERNEL, USUAL, WeightDtype, in_engine
from moesim.accuracy.tables.kind import Predictor, TableKind
from moesim.base.errors import InputError
from moesim.base.schema import AnyCase, Count, Record
from moesim.cost.gemm import ExpertRows
from moesim.hardware.topology import Topology
from moesim.model.architecture import MAX_EXPERTS
from moesim.model.tasks import FusedExperts

DRAWS = 16
MOST_TOKENS = 2**20
REROUTED, GEMMS_ONLY = "rerouted", "GEMMs alone"
BARE_GEMMS = "deepgemm_masked_two_gemms_only"
DISPATCHED_KERNELS = ("deepgemm", "deepepmoe", "wideep_compute_cutlass", BARE_GEMMS)
GROUPED_ROUTER = (7168, 256)  # DeepSeek-V3's hidden size and experts
MANY_ROWS = 128  # for each expert: from here CUTLASS is faster than TensorRT-LLM's low-latency kernels


class FusedMoeRow(Record):
    engine: str
    kernel: str = ""
    dtype: WeightDtype = "bf16"
    hidden: Count
    expert_width: Count
    experts: Count = Field(le=MAX_EXPERTS)
    top_k: Count
    etp: Count
    ep: Count = 1
    routing: Annotated[Literal["balanced", "near-balanced", "power_law_1.01", "power_law_1.2"], AnyCase]
    tokens: Count = Field(le=MOST_TOKENS)
    """Of the whole EP group."""

    @property
    def section(self) -> str:
        low_latency, triton = self.kernel == "moe_torch_flow_min_latency", self.kernel == "sglang_fused_moe_triton"
        many_rows = self.tokens * self.top_k >= MANY_ROWS * self.experts
        if self.kernel == BARE_GEMMS:
            return GEMMS_ONLY
        # These kernels apply the model's limit on groups, which moves evenly spread picks onto fewer experts.
        routes = low_latency or self.kernel.startswith(("sglang", "vllm"))
        if routes and self.routing == "balanced" and (self.hidden, self.experts) == GROUPED_ROUTER:
            return REROUTED
        if (triton and (self.ep > 1 or "mxfp4" in self.dtype)) or (self.kernel == "deepgemm" and self.etp > 1):
            return OTHER_KERNEL
        if self.kernel == "moe_torch_flow_cutlass" and self.dtype == "nvfp4" and not many_rows:
            return OTHER_KERNEL
        return OTHER_KERNEL if low_latency and many_rows and self.ep > self.top_k else USUAL


def _power_law_rows(exponent: float, tokens: int, top_k: int, experts: int, ep: int) -> np.ndarray:
    """[draws, ranks, local experts]. What rounding leaves over goes to the emptiest experts of each rank in turn."""
    picks, power = tokens * top_k, 1 - exponent
    low, high = (1, 0.8 * tokens) if picks > experts else (0.01, 2)
    quantiles = np.random.default_rng(0).random((DRAWS, experts))
    shares = (low**power + (high**power - low**power) * quantiles) ** (1 / power)
    counts = np.minimum(np.round(shares * picks / shares.sum(1, keepdims=True)), tokens)
    first = np.arange(0, experts, experts // ep)[:, None]
    for draw in counts:
        while missing := int(picks - draw.sum()):
            order = (first + np.argsort(draw.reshape(ep, -1) * np.sign(missing), 1, kind="stable")).T.ravel()
            movable = order[draw[order] < tokens] if missing > 0 else order[draw[order] > 0]
            draw[movable[: abs(missing)]] += np.sign(missing) * max(abs(missing) // len(movable) // 2, 1)
            draw.clip(0, tokens, out=draw)
    return counts.reshape(DRAWS, ep, -1)


@lru_cache(maxsize=4096)
def busiest_rank(routing: str, tokens: int, top_k: int, experts: int, ep: int) -> ExpertRows:
    if not routing.startswith("power_law"):
        rows = -(-tokens * top_k // ep)
        return ExpertRows(min(experts // ep, rows), rows, 0, 0)
    ranks = _power_law_rows(float(routing.removeprefix("power_law_")), tokens, top_k, experts, ep)
    busiest = ranks[np.arange(DRAWS), ranks.sum(2).argmax(1)]
    return ExpertRows(float((busiest > 0).sum(1).mean()), float(busiest.sum(1).mean()), 0, 0)


def _fused_moe(row: FusedMoeRow, topology: Topology, folder: Path) -> Predictor:
    if row.experts % row.ep or row.top_k > row.experts:
        raise InputError(f"experts = {row.experts} must be a multiple of ep = {row.ep}, and at least top_k.")
    load = busiest_rank(row.routing, row.tokens, row.top_k, row.experts, row.ep)
    sizes = (row.hidden, -(-row.expert_width // row.etp))
    kernel = FusedExperts(
        *sizes, True, ENGINE_DTYPES[row.dtype], row.tokens, row.top_k, row.kernel in DISPATCHED_KERNELS
    )
    return in_engine(row.engine, lambda gpu: gpu.fused_experts_s(kernel, load))


KINDS = (
    TableKind(
        "fused_moe",
        FusedMoeRow,
        ("time_us",),
        _fused_moe,
        group=lambda row: (row.hidden, row.expert_width),
        section=lambda row: row.section,
        fitted=lambda row: None if row.section == USUAL else (),
        noise=0.1,
    ),
)
