"""The load that a simulated job puts on each expert and each expert-parallel rank, and the links between those."""

from dataclasses import replace
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
from numpy.typing import NDArray

from moesim.hardware.fabric import build_graph
from moesim.results.accounting import account, token_traffic
from moesim.results.layer import layer_of
from moesim.train.job import Job
from moesim.train.step import Step


class Loads(NamedTuple):
    """Rows over their layer's mean, in one expert-parallel group."""

    layer_ids: tuple[int, ...]
    by_expert: NDArray[np.float64]
    """[MoE layers, experts]."""
    by_rank: NDArray[np.float64]
    """[MoE layers, ranks]."""


def loads_of(job: Job, micro_batch: int | None = None) -> Loads:
    """In one micro-batch, or by default over all that were sampled."""
    traffic, experts = job.traffic(), job.model.experts
    samples = (
        traffic.sample_of if micro_batch is None else traffic.sample_of[:, [micro_batch % traffic.sample_of.shape[1]]]
    )
    rows = np.array([traffic.slot_rows[layer].sum(0, dtype=float) for layer in samples])
    by_expert = np.array(
        [np.bincount(job.placement.of_layer(at), each.ravel(), experts) for at, each in enumerate(rows)]
    )
    shares = (load / np.maximum(load.mean(1, keepdims=True), 1e-9) for load in (by_expert, rows.sum(-1)))
    return Loads(job.model.moe_layer_ids, *shares)


class LinkLoads(NamedTuple):
    """Of a whole step's all-to-alls, in the group that `AllToAll` describes."""

    pipeline_rank: int
    graph: nx.DiGraph
    """With the links that they leave unused."""
    links: list[dict[str, Any]]
    """The busiest first. `use` is a link's bytes over what it could carry while all-to-alls run."""


def link_loads_of(step: Step) -> LinkLoads:
    traffic = token_traffic(step, account(step))
    routes, use = traffic.routes, traffic.link_bytes / traffic.bytes_per_s / traffic.running_s
    links: list[dict[str, Any]] = [
        {"from": start, "to": end, "kind": str(kind), "bytes": float(sent), "use": float(share)}
        for (start, end), kind, sent, share in zip(routes.links, routes.kinds, traffic.link_bytes, use, strict=True)
    ]
    links.sort(key=lambda link: -link["use"])
    return LinkLoads(traffic.pipeline_rank, build_graph(step.job.wiring, traffic.gpus), links)


def savings_by_doubling(job: Job) -> dict[str, float]:
    """The share of a layer's dispatch and combine that goes when one resource is doubled, by that resource.

    The busiest link need not be the limit: DeepEP's and HybridEP's own SMs may copy more slowly than it carries.
    """

    def seconds(changed: Job) -> float:
        layer = layer_of(changed)
        return layer.dispatch_s + layer.combine_s

    def doubled(field: str) -> Job:
        topology = job.topology.model_copy(update={field: 2 * getattr(job.topology, field)})
        return job.with_setup(replace(job.setup, topology=topology))

    jobs = {job.topology.scale_up_name: doubled("nvlink_gb_per_s"), "NIC": doubled("nic_gbps")}
    if job.dispatcher.sms and 2 * job.dispatcher_sms <= job.topology.sms // 2:
        jobs["SMs"] = Job(job.setup, job.plan.model_copy(update={"dispatcher_sms": 2 * job.dispatcher_sms}), job.shared)
    now_s = seconds(job)
    return {resource: 1 - seconds(changed) / now_s for resource, changed in jobs.items()}
