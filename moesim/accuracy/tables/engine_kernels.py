"""The tables that fit serving's dense GEMMs and attention."""

from pathlib import Path
from typing import Annotated, Literal

from moesim.accuracy.tables.engine_rows import (
    ENGINE_DTYPES,
    USUAL,
    KvDtype,
    WeightDtype,
    in_engine,
    missed_share,
    replayed_gemm_s,
)
from moesim.accuracy.tables.engines import engine_prefill_s
from moesim.accuracy.tables.kind import Predictor, TableKind
from moesim.base.errors import InputError
from moesim.base.schema import AnyCase, Count, CountOrZero, Record
from moesim.cost.engine_attention import cache_bytes
from moesim.cost.kernels import Gpu
from moesim.hardware.topology import Topology
from moesim.model.tasks import Attention, DecodeAttention, EngineGemm, PrefillAttention, Sequences

ROTARY_DIM = 64  # the part of MLA's latent that is no value
QUIRK = "quirks"
# As measured on Ampere, its MLA leaves a whole sequence to one SM, and its other rows imply more than HBM's rate.
QUIRKY_ENGINE = "trtllm 1.0.0"


class GemmRow(Record):
    engine: str
    kernel: str = ""
    weights: WeightDtype
    m: Count
    n: Count
    k: Count


def _gemm(row: GemmRow, topology: Topology, folder: Path) -> Predictor:
    gemm = EngineGemm(row.m, row.n, row.k, ENGINE_DTYPES[row.weights])
    return in_engine(row.engine, lambda gpu: replayed_gemm_s(gpu, gemm))


class DecodeRow(Record):
    kind: Annotated[Literal["gqa", "mla"], AnyCase]
    engine: str
    kernel: str = ""
    kv_dtype: KvDtype = "bf16"
    heads: Count
    kv_heads: Count
    head_dim: Count
    batch: Count
    kv_len: Count

    @property
    def section(self) -> str:
        # FlashAttention-3 reads an FP8 latent several times slower than a BF16 one, so deployments take FlashMLA.
        slow = (self.kind, self.kernel, self.kv_dtype) == ("mla", "flash_attention", "fp8")
        return QUIRK if slow or self.engine == QUIRKY_ENGINE else USUAL


def _decode(row: DecodeRow, topology: Topology, folder: Path) -> Predictor:
    latent = row.kind == "mla"
    if latent and row.head_dim <= ROTARY_DIM:
        raise InputError(f"head_dim = {row.head_dim}. For mla, give the latent with its rotary part, such as 576.")
    v_dim = row.head_dim - ROTARY_DIM if latent else row.head_dim
    kernel = DecodeAttention(
        row.batch, 1, row.kv_len, row.heads, row.kv_heads, row.head_dim, v_dim, latent, row.kv_dtype
    )

    def seconds(gpu: Gpu) -> float:
        return gpu.engine_attention.decode_s(
            kernel, missed_share(cache_bytes(kernel), gpu.constants.replay_cache_l2_mb)
        )

    return in_engine(row.engine, seconds)


class PrefillRow(Record):
    engine: str
    kernel: str = ""
    kv_dtype: KvDtype = "bf16"
    heads: Count
    kv_heads: Count
    qk_dim: Count
    v_dim: Count
    window: CountOrZero = 0
    batch: Count
    query_len: Count


def _prefill(row: PrefillRow, topology: Topology, folder: Path) -> Predictor:
    sequences = Sequences(row.batch, row.query_len, row.query_len)
    kernel = Attention(sequences, row.heads, row.kv_heads, row.qk_dim, row.v_dim, window=row.window)
    return in_engine(row.engine, lambda gpu: engine_prefill_s(gpu, row.engine, PrefillAttention(kernel, row.kv_dtype)))


KINDS = (
    TableKind("engine_gemm", GemmRow, ("time_us",), _gemm, group=lambda row: row.k, noise=0.08),
    TableKind(
        "decode_attention",
        DecodeRow,
        ("time_us",),
        _decode,
        group=lambda row: row.kv_len,
        section=lambda row: row.section,
        fitted=lambda row: None if row.section == USUAL else (),
        noise=0.08,
    ),
    TableKind("engine_prefill", PrefillRow, ("time_us",), _prefill, group=lambda row: row.query_len, noise=0.08),
)
