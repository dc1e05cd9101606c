"""Tables of uneven traffic: an all-to-all with a given matrix, and the expert-parallel layer. Both only test a fit."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from moesim.accuracy.tables.kernels import LayerRow, RowCounts
from moesim.accuracy.tables.kind import Predictor, TableKind, direct
from moesim.accuracy.tables.network import network_of, wiring_of
from moesim.base.errors import InputError
from moesim.base.schema import Count, Record
from moesim.cost.dispatch import DISPATCHERS, exchanges
from moesim.cost.kernels import US, Seconds, expert_rows
from moesim.hardware.topology import Topology
from moesim.model.kernels import BF16_BYTES
from moesim.model.layers.mlp import moe_operators
from moesim.model.operators import Operator, Shard
from moesim.routing.demand import Demand
from moesim.scenario.scenario import from_document
from moesim.sim.streams import COMPUTE, Streams, Task
from moesim.train.chunks import Chunks
from moesim.train.job import Job
from moesim.train.order import Item
from moesim.train.plan.defaults import complete_plan
from moesim.train.plan.legality import MAX_EXPERT_RANKS
from moesim.train.work import SiteCosts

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
    exchange, _ = exchanges(DISPATCHERS["alltoall"], sent, wiring, range(row.gpus))
    return Predictor(lambda hardware: {"time_us": float(exchange.seconds(network_of(hardware), KIB, 0)[0]) / US})


class ParallelLayerRow(LayerRow):
    """`tokens` and `tokens_per_expert` are those of each rank."""

    ep: Count = Field(le=MAX_EXPERT_RANKS)
    micro_batches: Count = Field(1, le=2)
    """Two overlap each other's all-to-alls."""


def layer_job(topology: Topology, ep: int = 1, tokens: int = 1, **sizes: int) -> Job:
    """A model of one layer on the measuring stack."""
    model = dict.fromkeys(("layers", "vocab", "heads", "head_dim", "hidden", "expert_width", "experts", "top_k"), 1)
    plan = {"global_batch": ep, "seq_len": tokens, "ep": ep, "framework": "pytorch"}
    scenario = from_document({"model": model | sizes, "topology": topology, "gpus": ep, "plan": plan}, Path())
    return Job(scenario, complete_plan(scenario.plan, scenario.model, topology, ep))


def _parallel_layer(row: ParallelLayerRow, topology: Topology) -> dict[str, float]:
    counts = np.array(row.tokens_per_expert, float)
    if len(counts) != row.experts or counts.sum() > row.tokens * row.top_k:
        raise InputError(f"tokens_per_expert needs {row.experts} counts that sum to at most tokens x top_k.")
    sizes = {name: getattr(row, name) for name in ("hidden", "expert_width", "experts", "top_k")}
    job = layer_job(topology, row.ep, row.tokens, **sizes)
    job.demand = Demand(np.zeros((1, 1), np.int64), np.tile(counts.astype(np.float32), (1, row.ep, 1)))
    costs = SiteCosts(job, job.pipelines[0].sites[0])
    costs.rows = expert_rows(counts.reshape(1, row.ep, -1) * row.ep, exact=True)
    regroups = row.ep > 1 and job.local_experts > 1
    shard = Shard(seq_len=row.tokens, grad_bytes=BF16_BYTES, fp32_router_input=True, receiver_permutes=regroups)
    operators = moe_operators(job.model, shard)
    forward, backward = (list(_tasks(costs, operators, phases, row.micro_batches)) for phases in ("F", "BW"))
    saved = sum(op.saved_bytes + op.saved_row_bytes * costs.rows.rows.max() for op in operators)
    return {
        "fwd_us": _repeated_s(job, forward) / US,
        "fwd_bwd_us": _repeated_s(job, forward + backward) / US,
        "saved_bytes": float(saved) * row.micro_batches,
    }


def _tasks(costs: SiteCosts, operators: list[Operator], phases: str, micro_batches: int) -> Iterator[Task]:
    """In the measured layer's order: micro-batches take turns whenever one has started an all-to-all."""
    job, chunks = costs.job, Chunks(costs.job)
    for segment, transfer in _FORWARD if phases == "F" else _BACKWARD:
        own = [op for op in operators if op.segment == segment]
        works = [work for phase in phases if (work := costs.work_of(segment, phase, own))]
        # The other micro-batch's all-to-all runs beneath the experts, for as long as it lasts.
        beneath_s: Any = max(costs.all_to_all_s) if segment == "experts" and micro_batches > 1 else 0
        share = np.minimum(beneath_s / sum(work.seconds for work in works), 1)
        for chain in range(micro_batches):
            for work in works:
                seconds = work.seconds + work.tensor_core_s * share * job.sm_loss(job.dispatcher_sms)
                yield Task(segment, COMPUTE, chain, seconds, work.host_s, (chain,))
            if transfer and job.plan.ep > 1:
                yield chunks.all_to_all(Item(chain, 0, transfer, phases[0]), costs, None, paired=micro_batches > 1)


def _repeated_s(job: Job, tasks: list[Task]) -> float:
    """Calls are timed back to back, so the host may run ahead: the second call is the one that counts."""

    def length_s(calls: int) -> Seconds:
        streams = Streams(True, 0, job.constants.host_serial_share)
        for task in tasks * calls:
            streams.run(task)
        return streams.finish(0)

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
