"""Tables of single kernels, and of one MoE layer on one GPU."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from moesim.accuracy.tables.kind import TableKind, direct
from moesim.base.errors import InputError
from moesim.base.schema import AnyCase, Count, CountOrZero, Positive, Record
from moesim.cost.collectives import Network
from moesim.cost.gemm import expert_rows
from moesim.cost.kernels import Gpu
from moesim.cost.limits import US
from moesim.cost.price import Pricer
from moesim.hardware.topology import Topology, constants_for
from moesim.model.architecture import MAX_EXPERTS
from moesim.model.layers.moe import Moe
from moesim.model.operators import Operator, Shard, whole_sequences
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Attention, Gemm, GroupedGemm, Memory, Sequences

FOLDS = 5
Dtype = Annotated[Literal["bf16", "fp8", "fp8-blockwise", "mxfp8", "fp32"], AnyCase]
RowCounts = Annotated[
    tuple[CountOrZero, ...],
    Field(min_length=1, max_length=MAX_EXPERTS),
    BeforeValidator(lambda cell: cell.split() if isinstance(cell, str) else cell),
]


def gpu_of(topology: Topology, dtype: str = "bf16") -> Gpu:
    if "fp8" in dtype and not topology.fp8_tflops:
        raise InputError(f"{topology.name} has no FP8. Set fp8_tflops in its topology.")
    return Gpu(topology, constants_for(topology))


def pricer_of(topology: Topology, **place: Any) -> Pricer:
    gpu = gpu_of(topology)
    return Pricer(gpu, Network(topology, gpu.constants), **place)


class GemmRow(Record):
    dtype: Dtype = "bf16"
    layout: Annotated[Literal["nt", "nn", "tn"], AnyCase] = "nt"
    m: Count
    n: Count
    k: Count


def _gemm(row: GemmRow, topology: Topology) -> dict[str, float]:
    gemm = Gemm(row.m, row.n, row.k, row.dtype, row.layout, FP32_BYTES if row.dtype == "fp32" else BF16_BYTES)
    return {"time_us": gpu_of(topology, row.dtype).gemms_s([gemm])[0] / US}


class GroupedRow(Record):
    dtype: Dtype = "bf16"
    direction: Annotated[Literal["fwd", "dgrad", "wgrad"], AnyCase]
    in_features: Count
    out_features: Count
    tokens_per_expert: RowCounts


def _grouped(row: GroupedRow, topology: Topology) -> dict[str, float]:
    gemm = GroupedGemm(row.in_features, row.out_features, row.direction, row.dtype)
    load = expert_rows(np.array(row.tokens_per_expert, float), exact=True)
    return {"time_us": float(gpu_of(topology, row.dtype).grouped_gemm_s(gemm, load)) / US}


class AttentionRow(Record):
    batch: Count
    seq_len: Count
    heads: Count
    kv_heads: Count
    qk_dim: Count
    v_dim: Count


def _attention(row: AttentionRow, topology: Topology) -> dict[str, float]:
    sequences = Sequences(row.batch, row.seq_len, row.seq_len)
    gpu, kernel = gpu_of(topology), Attention(sequences, row.heads, row.kv_heads, row.qk_dim, row.v_dim)
    return {"fwd_us": gpu.attention_s(kernel) / US, "bwd_us": gpu.attention_s(kernel._replace(backward=True)) / US}


class MemoryRow(Record):
    op: Annotated[str, AnyCase]
    columns: CountOrZero = 0
    least_bytes: Positive


_ACCESS: dict[str, Any] = {"rmsnorm": "norm", "layernorm": "norm", "permute": "gather", "fused": "adam"}


def _memory(row: MemoryRow, topology: Topology) -> dict[str, float]:
    kernel = Memory(row.least_bytes, access=_ACCESS.get(row.op.partition("_")[0], "stream"))
    return {"time_us": gpu_of(topology).memory_s(kernel) / US}


class LayerRow(Record):
    hidden: Count
    expert_width: Count
    experts: Count
    top_k: Count
    tokens: Count
    tokens_per_expert: RowCounts

    def operators(self, **shard: bool) -> list[Operator]:
        """Of the layer that `moesim measure` times."""
        if len(self.tokens_per_expert) != self.experts:
            raise InputError(f"tokens_per_expert has {len(self.tokens_per_expert)} counts for {self.experts} experts.")
        if self.top_k > self.experts:
            raise InputError(f"top_k = {self.top_k} of {self.experts} experts. Choose 1 to {self.experts}.")
        measured = Shard(whole_sequences(1, self.tokens), grad_bytes=BF16_BYTES, fp32_router_input=True)
        moe = Moe(hidden=self.hidden, experts=self.experts, top_k=self.top_k, expert_width=self.expert_width)
        return moe.mixture(measured._replace(**shard))  # type: ignore[arg-type]


def _layer(row: LayerRow, topology: Topology) -> dict[str, float]:
    operators = row.operators()
    pricer = pricer_of(topology, experts=expert_rows(np.array(row.tokens_per_expert, float), exact=True))
    forward_s = sum(pricer.price(kernel).seconds for op in operators for kernel in op.forward)
    backward_s = sum(pricer.price(kernel).seconds for op in operators for kernel in (*op.backward, *op.weight))
    return {
        "fwd_us": float(forward_s) / US,
        "fwd_bwd_us": float(forward_s + backward_s) / US,
        "saved_bytes": float(sum(op.saved_bytes + op.saved_row_bytes * pricer.experts.rows for op in operators)),
    }


KINDS = (
    TableKind("memory_ops", MemoryRow, ("time_us",), direct(_memory), group=lambda row: row.columns),
    TableKind("gemm", GemmRow, ("time_us",), direct(_gemm), group=lambda row: row.m // 128 % FOLDS),
    TableKind("grouped_gemm", GroupedRow, ("time_us",), direct(_grouped), group=lambda row: row.in_features),
    TableKind("attention", AttentionRow, ("fwd_us", "bwd_us"), direct(_attention), group=lambda row: row.seq_len),
    TableKind("moe_layer", LayerRow, ("fwd_us", "fwd_bwd_us", "saved_bytes"), direct(_layer), fitted=lambda row: ()),
)
