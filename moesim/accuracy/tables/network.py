"""Tables of NCCL collectives, and of the dispatchers."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from moesim.accuracy.tables.kind import Predictor, TableKind
from moesim.base.errors import InputError
from moesim.base.schema import AnyCase, Count, CountOrZero, NonNegative, Record, parse
from moesim.cost.collectives import Network
from moesim.cost.dispatch import DISPATCHERS, domains_of, exchanges, token_bytes
from moesim.cost.limits import US
from moesim.hardware.fabric import Wiring, wire
from moesim.hardware.routes import ring_of
from moesim.hardware.topology import MAX_GPUS, Topology, constants_for
from moesim.model.architecture import Model
from moesim.routing.demand import Batch, balanced_demand
from moesim.routing.placement import resolve_placement
from moesim.routing.traffic import route
from moesim.train.plan.fields import DispatcherName
from moesim.train.plan.legality import MAX_EXPERT_RANKS

LARGE_BYTES = 2**20
SMALL = "under 1 MiB"


def wiring_of(topology: Topology, gpus: int, gpus_per_domain: int) -> Wiring:
    """A benchmark may use only some GPUs of each node, each with the NIC share that it always has."""
    wiring = wire(topology, gpus)
    if not gpus_per_domain:
        return wiring
    if min(gpus, gpus_per_domain) > topology.gpus_per_domain:
        raise InputError(f"gpus_per_domain = {gpus_per_domain}, but {topology.name} has {topology.gpus_per_domain}.")
    used = min(gpus_per_domain, wiring.gpus_per_node)
    nics = max(wiring.nics_per_node * used // wiring.gpus_per_node, 1)
    return wiring._replace(gpus_per_domain=gpus_per_domain, gpus_per_node=used, nics_per_node=nics)


def network_of(topology: Topology) -> Network:
    return Network(topology, constants_for(topology))


class CollectiveRow(Record):
    gpus: Count = Field(le=MAX_GPUS)
    gpus_per_domain: CountOrZero = 0
    op: Annotated[Literal["alltoall", "all_reduce", "all_gather", "reduce_scatter", "sendrecv"], AnyCase]
    bytes_per_rank: NonNegative


def _collective(row: CollectiveRow, topology: Topology, folder: Path) -> Predictor:
    ring = ring_of(wiring_of(topology, row.gpus, row.gpus_per_domain), np.arange(row.gpus)[None])
    return Predictor(
        lambda hardware: {"time_us": network_of(hardware).collective(row.op, ring, row.bytes_per_rank).seconds / US}
    )


class DispatchRow(Record):
    dispatcher: Annotated[DispatcherName, AnyCase]
    op: Annotated[Literal["dispatch", "combine"], AnyCase]
    dtype: Annotated[Literal["bf16", "fp8"], AnyCase] = "bf16"
    ep: Count = Field(le=MAX_EXPERT_RANKS)
    gpus_per_domain: CountOrZero = 0
    tokens_per_rank: Count
    hidden: Count
    top_k: Count
    experts: Count
    max_nodes_per_token: CountOrZero = 0
    sms: CountOrZero = 0
    timed: Annotated[Literal["call", "kernel"], AnyCase] = "call"


def dispatch_predictor(row: DispatchRow, topology: Topology, folder: Path) -> Predictor:
    if row.experts % row.ep:
        raise InputError(f"ep = {row.ep} does not divide experts = {row.experts}.")
    wiring, ranks = wiring_of(topology, row.ep, row.gpus_per_domain), range(row.ep)
    domain_of = domains_of(wiring, ranks)
    domains = int(domain_of[-1]) + 1
    limit = {"groups": domains, "top_groups": row.max_nodes_per_token} if 0 < row.max_nodes_per_token < domains else {}
    sizes = {"hidden": row.hidden, "experts": row.experts, "top_k": row.top_k, **limit}
    model = parse(Model, {"layers": 1, "vocab": 1, "heads": 1, "head_dim": 1, "expert_width": 1, **sizes})
    demand = balanced_demand(model, Batch(row.ep, row.tokens_per_rank, row.tokens_per_rank))
    traffic = route(demand, resolve_placement("contiguous", model, row.ep), model, domain_of, row.tokens_per_rank)
    dispatcher = DISPATCHERS[row.dispatcher]
    hops = dispatcher.hops(traffic.copies, domain_of, row.tokens_per_rank)
    load = exchanges(dispatcher, hops, wiring, ranks)[row.op == "combine"].load()
    size, sms = token_bytes(row.hidden, row.dtype == "fp8"), row.sms or dispatcher.sms or 0
    staged = dispatcher.stages_tokens and row.timed == "call"
    copied_bytes = 2 * size * float(traffic.copies.ranks.sum(1).max()) if staged else 0

    def predict(hardware: Topology) -> dict[str, float]:
        network = network_of(hardware)
        copy_s = copied_bytes / (hardware.hbm_tb_per_s * 1e12 * network.constants.stream_efficiency)
        return {"time_us": (dispatcher.transfer(network, load, size, row.hidden, sms).seconds.item() + copy_s) / US}

    return Predictor(predict)


KINDS = (
    TableKind(
        "collectives",
        CollectiveRow,
        ("time_us",),
        _collective,
        group=lambda row: row.gpus,
        section=lambda row: "from 1 MiB" if row.bytes_per_rank >= LARGE_BYTES else SMALL,
        noise=0.04,
    ),
    TableKind("dispatch", DispatchRow, ("time_us",), dispatch_predictor, group=lambda row: row.ep, noise=0.04),
)
