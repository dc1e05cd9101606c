"""Tables of uneven traffic: an all-to-all with a given matrix, and the expert-parallel layer. Both only test a fit."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field

from moesim.accuracy.tables.kernels import LayerRow, RowCounts, gpu_of, pricer_of
from moesim.accuracy.tables.kind import Predictor, TableKind, direct
from moesim.accuracy.tables.network import network_of, wiring_of
from moesim.base.errors import InputError
from moesim.base.schema import Count, Record
from moesim.cost.dispatch import DISPATCHERS, exchanges
from moesim.cost.gemm import expert_rows
from moesim.cost.limits import US, Seconds
from moesim.cost.price import Dispatch
from moesim.hardware.fabric import wire
from moesim.hardware.topology import Topology, constants_for
from moesim.model.blocks import Block
from moesim.model.operators import ALL_TO_ALLS
from moesim.sim.streams import COMPUTE, Launch, Streams
from moesim.train.block_costs import BlockCosts, Host
from moesim.train.chunks import ALL_TO_ALL_STREAM, overlap_share
from moesim.train.plan.legality import MAX_EXPERT_RANKS

NCCL = DISPATCHERS["alltoall"]
KIB = 2**10
# Each stretch of compute, and the all-to-all that it feeds.
_FORWARD = (("main", "dispatch"), ("experts", "combine"), ("tail", ""))
_BACKWARD = (("tail", "combine"), ("experts", "dispatch"), ("main", ""))


class SkewedRow(Record):
    gpus: Count = Field(ge=2, le=MAX_EXPERT_RANKS)
    sent_kib: Annotated[
        tuple[RowCounts, ...], BeforeValidator(lambda cell: cell.split("/") if isinstance(cell, str) else cell)
    ]
    """From each rank to each, with / between the senders."""


def _skewed(row: SkewedRow, topology: Topology, folder: Path) -> Predictor:
    if {len(row.sent_kib), *map(len, row.sent_kib)} != {row.gpus}:
        raise InputError(f"sent_kib needs {row.gpus} groups of {row.gpus} numbers, with / between the groups.")
    sent, wiring = np.array([row.sent_kib], np.float32), wiring_of(topology, row.gpus, 0)
    load = exchanges(NCCL, sent, wiring, range(row.gpus))[0].load()
    return Predictor(lambda hardware: {"time_us": NCCL.transfer(network_of(hardware), load, KIB).seconds.item() / US})


class ParallelLayerRow(LayerRow):
    """`tokens` and `tokens_per_expert` are those of each rank."""

    ep: Count = Field(le=MAX_EXPERT_RANKS)
    micro_batches: Count = Field(1, le=2)
    """Two overlap each other's all-to-alls."""


def _parallel_layer(row: ParallelLayerRow, topology: Topology) -> dict[str, float]:
    spread = row.ep > 1
    operators = row.operators(exchanges_tokens=spread, receiver_permutes=spread and row.experts > row.ep)
    counts = np.array(row.tokens_per_expert, float)
    if row.experts % row.ep:
        raise InputError(f"ep = {row.ep} does not divide experts = {row.experts}.")
    if counts.sum() > row.tokens * row.top_k:
        raise InputError("tokens_per_expert sums to more than tokens x top_k. Give the counts of one rank.")
    by_rank, c = counts.reshape(1, row.ep, -1), constants_for(topology)
    sent = np.tile(by_rank.sum(-1).astype(np.float32), (1, row.ep, 1))
    loads = [each.load() for each in exchanges(NCCL, sent, wire(topology, row.ep, row.ep), range(row.ep))]
    dispatch = Dispatch(NCCL, NCCL.usual_sms(gpu_of(topology)), loads)
    pricer = pricer_of(topology, experts=expert_rows(by_rank * row.ep, exact=True), dispatch=dispatch)
    host = Host(sync_s=c.sync_us * c.host_slowdown * US, serial_share=c.host_serial_share)
    costs, layer = BlockCosts(pricer, host, row.ep), Block("MoE", tuple(operators))
    forward, backward = (list(_launches(costs, layer, phases, row.micro_batches)) for phases in ("F", "BW"))
    saved = sum(op.saved_bytes + op.saved_row_bytes * pricer.experts.rows.max() for op in operators)
    return {
        "fwd_us": _repeated_s(host, forward) / US,
        "fwd_bwd_us": _repeated_s(host, forward + backward) / US,
        "saved_bytes": float(saved) * row.micro_batches,
    }


def _launches(costs: BlockCosts, layer: Block, phases: str, micro_batches: int) -> Iterator[Launch]:
    """In the measured layer's order: micro-batches take turns whenever one has started an all-to-all."""
    priced, overlaps = costs.works(layer), micro_batches > 1
    transfers = [priced[name, "F"] for name in ALL_TO_ALLS if name in layer.segments]
    slowdown = costs.constants.overlapped_transfer_slowdown if overlaps else 1
    for segment, transfer in _FORWARD if phases == "F" else _BACKWARD:
        works, sm_loss = [priced[segment, phase] for phase in phases if (segment, phase) in priced], 0.0
        if segment == "experts" and overlaps and transfers:  # with the other micro-batch's all-to-all
            share = overlap_share(max(each.seconds for each in transfers), sum(work.seconds for work in works))
            sm_loss = share * costs.pricer.gpu.sm_loss(transfers[0].sms)
        for chain in range(micro_batches):
            for work in works:
                yield Launch(
                    segment, COMPUTE, chain, work.seconds + work.tensor_core_s * sm_loss, work.host_s, (chain,)
                )
            if sent := priced.get((transfer, phases[0])):
                sync_s = costs.host.sync_s if (transfer, phases) == ("dispatch", "F") else None
                yield Launch(
                    transfer, ALL_TO_ALL_STREAM, chain, sent.seconds * slowdown, sent.host_s, key=chain, sync_s=sync_s
                )


def _repeated_s(host: Host, launches: list[Launch]) -> float:
    """Calls are timed back to back, so the host may run ahead: the second call is the one that counts."""

    def length_s(calls: int) -> Seconds:
        streams = Streams(True, 0, host.serial_share)
        for launch in launches * calls:
            streams.run(launch)
        return streams.finish()

    once, twice = length_s(1), length_s(2)
    return float(np.max(twice - once))


KINDS = (
    TableKind("skewed_alltoall", SkewedRow, ("time_us",), _skewed, fitted=lambda row: ()),
    TableKind(
        "ep_layer",
        ParallelLayerRow,
        ("fwd_us", "fwd_bwd_us", "saved_bytes"),
        direct(_parallel_layer),
        fitted=lambda row: (),
    ),
)
