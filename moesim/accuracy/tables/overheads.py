"""Tables of what kernels cost beyond their own time: launching them, and sharing the GPU with communication."""

import re
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from moesim.accuracy.tables.kernels import gpu_of, pricer_of
from moesim.accuracy.tables.kind import Predictor, TableKind, direct
from moesim.base.errors import InputError
from moesim.base.schema import AnyCase, CountOrZero, Record
from moesim.cost.dispatch import DISPATCHERS
from moesim.cost.gemm import expert_rows
from moesim.cost.limits import US
from moesim.hardware.topology import Topology
from moesim.model.architecture import MAX_EXPERTS
from moesim.model.layers.mlp import Mlp
from moesim.model.operators import Shard, linear, norm, whole_sequences
from moesim.model.tasks import BF16_BYTES, Attention, Gemm, GroupedGemm, Memory, Sequences


class LaunchRow(Record):
    operator: Annotated[Literal["linear", "norm", "mlp", "sync"], AnyCase]
    """Forward and backward of a tiny one; `sync` is the host reading token counts."""


def _launch(row: LaunchRow, topology: Topology) -> dict[str, float]:
    pricer, shard = pricer_of(topology), Shard(whole_sequences(1, 1))
    if row.operator == "sync":
        return {"time_us": pricer.gpu.constants.sync_us * pricer.gpu.constants.host_slowdown}
    operators = {
        "linear": [linear(shard, "linear", 1, 1, None)],
        "norm": [norm(shard, "norm", 1, 1)],
        "mlp": Mlp(hidden=1, width=1).projections(shard, "mlp", "mlp"),
    }[row.operator]
    kernels = [kernel for op in operators for kernel in (*op.forward, *op.backward, *op.weight)]
    return {"time_us": sum(pricer.price(kernel).host_s for kernel in kernels) / US}


class ContentionRow(Record):
    op: Annotated[str, Field(max_length=100), AnyCase]
    sms_held: Annotated[CountOrZero | Literal["nccl"], AnyCase]
    """`nccl` for as many as its all-to-all takes."""


_FORMS = "gemm_MxNxK, grouped_gemm_EXPERTSxROWSxINxOUT, attention_HEADSxLENGTHxWIDTH or swiglu_ROWSxWIDTH"


def _contention(row: ContentionRow, topology: Topology, folder: Path) -> Predictor:
    name, _, sizes = row.op.rpartition("_")
    kernel: Gemm | GroupedGemm | Attention | Memory
    load = expert_rows(np.zeros(1), exact=True)
    match name, *(map(int, sizes.split("x")) if re.fullmatch(r"[1-9][0-9]{0,8}(x[1-9][0-9]{0,8})*", sizes) else ()):
        case "gemm", int(m), int(n), int(k):
            kernel = Gemm(m, n, k)
        case "grouped_gemm", int(experts), int(rows), int(inputs), int(outputs) if experts <= MAX_EXPERTS:
            kernel, load = GroupedGemm(inputs, outputs, "fwd"), expert_rows(np.full(experts, float(rows)), exact=True)
        case "attention", int(heads), int(length), int(width):
            kernel = Attention(Sequences(1, length, length), heads, heads, width, width)
        case "swiglu", int(rows), int(width):
            kernel = Memory(3 * rows * width * BF16_BYTES)
        case _:
            raise InputError(f"op = {row.op!r} is not known. Write {_FORMS}.")
    if row.sms_held != "nccl" and row.sms_held >= topology.sms:
        raise InputError(f"sms_held = {row.sms_held} leaves none of the {topology.sms} SMs of {topology.name}.")

    def values(hardware: Topology) -> dict[str, float]:
        gpu = gpu_of(hardware)
        held = DISPATCHERS["alltoall"].usual_sms(gpu) if row.sms_held == "nccl" else row.sms_held
        loss = 0 if isinstance(kernel, Memory) else gpu.sm_loss(held)
        return {"time_us": float(gpu.price(kernel, load).seconds) * (1 + loss) / US}

    return Predictor(values)


KINDS = (
    TableKind("launch", LaunchRow, ("time_us",), direct(_launch), noise=0.05),
    TableKind("contention", ContentionRow, ("time_us",), _contention, group=lambda row: row.op, noise=0.05),
)
