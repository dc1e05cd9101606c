"""Tables of inference engines' kernels, which tell what GPUs other than the H100 reach."""

from pathlib import Path
from typing import Annotated, Literal

from moesim.accuracy.tables.engine_rows import ENGINE_DTYPES, STANDALONE, KvDtype, in_engine, replayed_gemm_s
from moesim.accuracy.tables.kernels import gpu_of
from moesim.accuracy.tables.kind import Predictor, TableKind, direct
from moesim.base.schema import AnyCase, Count, CountOrZero, Record
from moesim.cost.kernels import Gpu
from moesim.cost.limits import US
from moesim.hardware.topology import Topology
from moesim.model.scans import ScanShape
from moesim.model.tasks import BF16_BYTES, Attention, EngineGemm, Gemm, Memory, PrefillAttention, Sequences

TRAINING_TOKENS = 1024
TRAINING_SIZED, DECODE_SIZED, OWN_KERNEL = "from 1,024 tokens", "under 1,024 tokens", "SGLang's own FP8"
SGLANG_FP8 = "sglang_sgl_kernel_fp8_scaled_mm"  # no trainer uses it, and on Blackwell it is far slower than DeepGEMM
NVFP4, FP8_CACHE = "NVFP4", "FP8 cache"
CAST_BYTES = BF16_BYTES + 1
# TensorRT-LLM's kernels are, like cuDNN's, the vendor's own for each GPU.
_ATTENTION_KERNELS = {
    "fa2": "flash2",
    "fa3": "flash3",
    "trtllm_mha": "cudnn",
    "torch_flow": "cudnn",
    "default": "cudnn",
}


class CastRow(Record):
    engine: str
    rows: Count
    columns: Count


def _cast(row: CastRow, topology: Topology) -> dict[str, float]:
    return {"time_us": gpu_of(topology).memory_s(Memory(row.rows * row.columns * CAST_BYTES)) / US}


class EngineGemmRow(Record):
    engine: str
    kernel: str
    dtype: Annotated[Literal["bf16", "fp8", "fp8_block", "nvfp4"], AnyCase] = "bf16"
    m: Count
    n: Count
    k: Count

    @property
    def section(self) -> str:
        if self.dtype == "nvfp4":
            return NVFP4
        if self.m < TRAINING_TOKENS:
            return DECODE_SIZED
        return OWN_KERNEL if self.kernel == SGLANG_FP8 else TRAINING_SIZED


def _gemm(row: EngineGemmRow, topology: Topology, folder: Path) -> Predictor:
    """Rows that no trainer runs test the serving price."""
    if row.section in (NVFP4, DECODE_SIZED) and row.engine != STANDALONE:
        gemm = EngineGemm(row.m, row.n, row.k, ENGINE_DTYPES[row.dtype])
        return in_engine(row.engine, lambda gpu: replayed_gemm_s(gpu, gemm))
    return Predictor(lambda hardware: _training_gemm(row, hardware))


def _training_gemm(row: EngineGemmRow, topology: Topology) -> dict[str, float]:
    gpu = gpu_of(topology, row.dtype)
    seconds = gpu.gemms_s([Gemm(row.m, row.n, row.k, row.dtype.replace("_block", "-blockwise"))])[0]
    if row.dtype != "bf16" and row.engine != STANDALONE:  # an engine quantises the activation first
        seconds += gpu.memory_s(Memory(row.m * row.k * CAST_BYTES))
    return {"time_us": seconds / US}


class PrefillRow(Record):
    engine: str
    kernel: Annotated[Literal["fa2", "fa3", "trtllm_mha", "torch_flow", "default"], AnyCase]
    dtype: KvDtype = "bf16"
    """Of the queries, which follows from the cache's."""
    kv_dtype: KvDtype = "bf16"
    heads: Count
    kv_heads: Count
    head_dim: Count
    v_head_dim: Count
    window: CountOrZero = 0
    batch: Count
    seq_len: Count

    @property
    def section(self) -> str:
        if "fp8" in (self.dtype, self.kv_dtype):
            return FP8_CACHE
        return DECODE_SIZED if self.batch * self.seq_len < TRAINING_TOKENS else TRAINING_SIZED


def _prefill(row: PrefillRow, topology: Topology, folder: Path) -> Predictor:
    sizes = (Sequences(row.batch, row.seq_len, row.seq_len), row.heads, row.kv_heads, row.head_dim, row.v_head_dim)
    kernel = Attention(*sizes, window=row.window, kernel=_ATTENTION_KERNELS[row.kernel])
    if row.section == FP8_CACHE:
        return in_engine(row.engine, lambda gpu: engine_prefill_s(gpu, row.engine, PrefillAttention(kernel, "fp8")))

    def predict(hardware: Topology) -> dict[str, float]:
        gpu = gpu_of(hardware)
        seconds = _as_engine_runs_s(gpu, row.engine, kernel, gpu.attention_s(kernel))
        return {"time_us": (seconds + (0 if row.engine == STANDALONE else gpu.constants.engine_call_us * US)) / US}

    return Predictor(predict)


def _as_engine_runs_s(gpu: Gpu, engine: str, kernel: Attention, seconds: float) -> float:
    """TensorRT-LLM's call also rotates the queries; of MLA's, only the part that V lacks."""
    if not engine.startswith("trtllm"):
        return seconds
    c, (number, query_len, _) = gpu.constants, kernel.sequences
    rotated = number * query_len * kernel.heads * (max(kernel.qk_dim - kernel.v_dim, 0) or kernel.qk_dim)
    return seconds / c.trtllm_attention_speed + rotated * c.trtllm_rotary_ps * 1e-12


def engine_prefill_s(gpu: Gpu, engine: str, call: PrefillAttention) -> float:
    return _as_engine_runs_s(gpu, engine, call.kernel, gpu.price(call).seconds)


class ScanRow(Record):
    rule: Annotated[Literal["gdn", "kda"], AnyCase]
    heads: Count
    head_dim: Count
    v_head_dim: Count
    batch: Count
    seq_len: Count


def _scan(row: ScanRow, topology: Topology) -> dict[str, float]:
    shape = ScanShape(row.rule, row.heads, row.heads, row.head_dim, row.v_head_dim)
    return {"time_us": gpu_of(topology).scan_s(shape.kernels(Sequences(row.batch, row.seq_len, row.seq_len))) / US}


KINDS = (
    TableKind("fp8_casts", CastRow, ("time_us",), direct(_cast), group=lambda row: row.columns, noise=0.1),
    TableKind(
        "gemm_by_gpu",
        EngineGemmRow,
        ("time_us",),
        _gemm,
        group=lambda row: (row.n, row.k),
        section=lambda row: row.section,
        fitted=lambda row: None if row.section == TRAINING_SIZED else (),  # small inputs stay in L2 there
        noise=0.05,
    ),
    TableKind(
        "prefill_attention",
        PrefillRow,
        ("time_us",),
        _prefill,
        group=lambda row: row.seq_len,
        section=lambda row: row.section,
        fitted=lambda row: () if row.section == FP8_CACHE else None,
        noise=0.04,
    ),
    TableKind("scans", ScanRow, ("time_us",), direct(_scan), group=lambda row: row.seq_len, noise=0.1),
)
