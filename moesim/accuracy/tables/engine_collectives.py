"""The table of inference engines' all-reduces and all-to-alls."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from moesim.accuracy.tables.engine_rows import OTHER_KERNEL, engine_constants, engine_scope
from moesim.accuracy.tables.kind import Predictor, TableKind
from moesim.accuracy.tables.network import DispatchRow, dispatch_predictor
from moesim.base.errors import InputError
from moesim.base.schema import AnyCase, Count, CountOrZero, NonNegative, Record, parse
from moesim.cost.collectives import Network
from moesim.cost.custom_all_reduce import custom_all_reduce
from moesim.cost.dispatch import SERVING_DISPATCHERS, Load, token_bytes
from moesim.cost.limits import US
from moesim.hardware.fabric import wire
from moesim.hardware.routes import ring_of
from moesim.hardware.topology import Topology
from moesim.train.plan.legality import MAX_EXPERT_RANKS

ALL_REDUCE, LOW_LATENCY, ONE_SIDED = "all-reduce", "deepep-low-latency", "nvlink"
LOW_LATENCY_EXPERTS = 256  # as DeepSeek-V3 has; the table does not say, and the traffic hardly depends on it
PICK_BYTES = 8  # an expert's number and its weight


class EngineCollectiveRow(Record):
    engine: str
    kernel: str
    op: Annotated[Literal["allreduce", "dispatch", "combine", "combine_low_precision", "prepare"], AnyCase]
    dtype: Annotated[Literal["bf16", "fp8", "nvfp4"], AnyCase] = "bf16"
    gpus: Count = Field(le=MAX_EXPERT_RANKS)
    hidden: CountOrZero = 0
    top_k: CountOrZero = 0
    tokens_per_gpu: CountOrZero = 0
    bytes: NonNegative = 0

    @property
    def section(self) -> str:
        if self.op == "allreduce":
            return ALL_REDUCE
        return {LOW_LATENCY: LOW_LATENCY, "NVLinkOneSided": ONE_SIDED}.get(self.kernel, OTHER_KERNEL)


def _predictor(row: EngineCollectiveRow, topology: Topology, folder: Path) -> Predictor:
    if not (row.bytes if row.op == "allreduce" else row.hidden and row.top_k and row.tokens_per_gpu):
        raise InputError("Give bytes for an allreduce, and hidden, top_k and tokens_per_gpu for any other op.")
    if row.section == LOW_LATENCY:
        cells = {"dispatcher": LOW_LATENCY, "ep": row.gpus, "tokens_per_rank": row.tokens_per_gpu}
        cells |= row.model_dump(include={"op", "dtype", "hidden", "top_k"})
        experts = -(-LOW_LATENCY_EXPERTS // row.gpus) * row.gpus
        return dispatch_predictor(parse(DispatchRow, cells | {"experts": experts}), topology, folder)
    ring = ring_of(wire(topology, row.gpus), np.arange(row.gpus)[None])
    if row.section != ALL_REDUCE and ring.domains > 1:
        raise InputError(f"{row.kernel} stays inside an NVLink domain, but {topology.name} has fewer than {row.gpus}.")

    def predict(hardware: Topology) -> dict[str, float]:
        network = Network(hardware, engine_constants(hardware, row.engine))
        if row.section == ALL_REDUCE:
            return {"time_us": custom_all_reduce(network, ring, row.bytes).seconds / US}
        return {"time_us": _all_to_all_s(row, network) / US}

    return Predictor(predict, framework=engine_scope(row.engine))


def _all_to_all_s(row: EngineCollectiveRow, network: Network) -> float:
    """The benchmark spreads each token's picks over as many ranks as it can."""
    copies = row.tokens_per_gpu * min(row.top_k, row.gpus)
    on_links = np.array([[copies * (1 - 1 / row.gpus)], [0], [0]])
    load = Load(on_links, np.array([copies]), row.op.startswith("combine"), row.gpus, 1)
    size = token_bytes(row.hidden, row.dtype == "fp8", row.dtype == "nvfp4")
    size = {"combine": token_bytes(row.hidden, False), "prepare": row.top_k * PICK_BYTES}.get(row.op, size)
    return float(SERVING_DISPATCHERS[ONE_SIDED].transfer(network, load, size).seconds.item())


KINDS = (
    TableKind(
        "serving_collectives",
        EngineCollectiveRow,
        ("time_us",),
        _predictor,
        group=lambda row: row.gpus,
        section=lambda row: row.section,
        # Training shares DeepEP's constants, which `dispatch` fits.
        fitted=lambda row: None if row.section in (ALL_REDUCE, ONE_SIDED) else (),
        noise=0.08,
    ),
)
