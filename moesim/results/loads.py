"""The load that a simulated job puts on each expert and each expert-parallel rank, and the links between those."""

from typing import NamedTuple

import networkx as nx
import numpy as np
from numpy.typing import NDArray

from moesim.hardware.fabric import build_graph
from moesim.results.layer import LayerResult
from moesim.train.job import Job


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


def graph_of(job: Job, layer: LayerResult) -> nx.DiGraph:
    """The part of the cluster that holds `layer.links`, with the links that they leave unused."""
    groups = dict.fromkeys(each.ep_groups[0] for pipeline in job.pipelines for each in pipeline.groups)
    graphs = (build_graph(job.wiring, group) for group in groups)
    return next(graph for graph in graphs if all(graph.has_edge(link["from"], link["to"]) for link in layer.links))
