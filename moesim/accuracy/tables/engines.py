"""Tables of inference engines' kernels, which tell what GPUs other than the H100 reach."""

from typing import Annotated, Literal

from moesim.accuracy.tables.kernels import gpu_of
from moesim.accuracy.tables.kind import TableKind, direct
from moesim.base.schema import AnyCase, Count, CountOrZero, Record
from moesim.cost.limits import US
from moesim.hardware.topology import Topology
from moesim.model.scans import ScanShape
from moesim.model.tasks import BF16_BYTES, Attention, Gemm, Memory, Sequences

TRAINING_TOKENS = 1024
TRAINING_SIZED, DECODE_SIZED, OWN_KERNEL = "from 1,024 tokens", "under 1,024 tokens", "SGLang's own FP8"
SGLANG_FP8 = "sglang_sgl_kernel_fp8_scaled_mm"  # no trainer uses it, and on Blackwell it is far slower than DeepGEMM
STANDALONE = "standalone"  # the kernel alone, with no engine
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
    dtype: Annotated[Literal["bf16", "fp8", "fp8_block"], AnyCase] = "bf16"
    m: Count
    n: Count
    k: Count

    @property
    def section(self) -> str:
        if self.m < TRAINING_TOKENS:
            return DECODE_SIZED
        return OWN_KERNEL if self.kernel == SGLANG_FP8 else TRAINING_SIZED


def _gemm(row: EngineGemmRow, topology: Topology) -> dict[str, float]:
    gpu = gpu_of(topology, row.dtype)
    seconds = gpu.gemms_s([Gemm(row.m, row.n, row.k, row.dtype.replace("_block", "-blockwise"))])[0]
    if row.dtype != "bf16" and row.engine != STANDALONE:  # an engine quantises the activation first
        seconds += gpu.memory_s(Memory(row.m * row.k * CAST_BYTES))
    return {"time_us": seconds / US}


class PrefillRow(Record):
    engine: str
    kernel: Annotated[Literal["fa2", "fa3", "trtllm_mha", "torch_flow", "default"], AnyCase]
    dtype: Annotated[Literal["bf16"], AnyCase] = "bf16"
    kv_dtype: Annotated[Literal["bf16"], AnyCase] = "bf16"
    heads: Count
    kv_heads: Count
    head_dim: Count
    v_head_dim: Count
    window: CountOrZero = 0
    batch: Count
    seq_len: Count

    @property
    def section(self) -> str:
        return DECODE_SIZED if self.batch * self.seq_len < TRAINING_TOKENS else TRAINING_SIZED


def _prefill(row: PrefillRow, topology: Topology) -> dict[str, float]:
    gpu, sequences = gpu_of(topology), Sequences(row.batch, row.seq_len, row.seq_len)
    sizes = (row.heads, row.kv_heads, row.head_dim, row.v_head_dim)
    seconds = gpu.attention_s(Attention(sequences, *sizes, window=row.window, kernel=_ATTENTION_KERNELS[row.kernel]))
    c = gpu.constants
    if row.engine.startswith("trtllm"):  # its call also rotates the queries; of MLA's, only the part that V lacks
        rotated = row.batch * row.seq_len * row.heads * (max(row.head_dim - row.v_head_dim, 0) or row.head_dim)
        seconds = seconds / c.trtllm_attention_speed + rotated * c.trtllm_rotary_ps * 1e-12
    if row.engine != STANDALONE:
        seconds += c.engine_call_us * US
    return {"time_us": seconds / US}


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
        direct(_gemm),
        group=lambda row: (row.n, row.k),
        section=lambda row: row.section,
        fitted=lambda row: None if row.section == TRAINING_SIZED else (),  # small inputs stay in L2 there
        noise=0.05,
    ),
    TableKind(
        "prefill_attention",
        PrefillRow,
        ("time_us",),
        direct(_prefill),
        group=lambda row: row.seq_len,
        section=lambda row: row.section,
        noise=0.04,
    ),
    TableKind("scans", ScanRow, ("time_us",), direct(_scan), group=lambda row: row.seq_len, noise=0.1),
)
