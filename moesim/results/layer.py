"""One MoE layer's forward pass in one expert-parallel group, rank by rank, with nothing overlapped."""

from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError, suggest_number
from moesim.model.operators import ALL_TO_ALLS
from moesim.results.caveats import caveats_of
from moesim.results.simulate import ScenarioSource, as_scenario
from moesim.train.job import Job
from moesim.train.rank_groups import RankGroup
from moesim.train.step import prepare

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class LayerResult:
    """Times are the slowest rank's in each layer and micro-batch, averaged over them."""

    layer: int | None
    """None for the average over all MoE layers."""
    dispatch_s: float
    experts_s: float
    combine_s: float
    total_s: float
    rank_imbalance: float
    nvlink_bytes: float
    """Of one dispatch, over the whole group."""
    nic_bytes: float
    ranks: list[dict[str, float]]
    """Means for each expert-parallel rank. Bytes are those of a dispatch, without what a rank keeps."""
    links: list[dict[str, Any]] = field(repr=False)
    traffic_bytes: NDArray[np.float64] = field(repr=False, compare=False)
    """[from rank, to rank] of one dispatch, hop by hop, with what a rank keeps on the diagonal."""
    caveats: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)} | {
            "traffic_bytes": self.traffic_bytes.tolist()
        }

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.ranks)


def layer(scenario: ScenarioSource, layer: int | None = None) -> LayerResult:
    """`layer` counts decoder layers from 0."""
    step = prepare(as_scenario(scenario))
    return replace(layer_of(step.job, layer), caveats=caveats_of(step))


def layer_of(job: Job, layer: int | None = None) -> LayerResult:
    layer_ids = job.model.moe_layer_ids
    if not layer_ids:
        raise InputError(f"{job.model.name} has no MoE layer. Choose a model with experts, or upcycle this one.")
    if layer is not None and layer not in layer_ids:
        raise InputError(f"layer {layer} is not an MoE layer of {job.model.name}. {suggest_number(layer, layer_ids)}")
    groups = dict.fromkeys(group for pipeline in job.pipelines for group in pipeline.groups)
    return max((_in_group(job, group, layer) for group in groups), key=lambda result: result.total_s)


def _in_group(job: Job, group: RankGroup, layer: int | None) -> LayerResult:
    traffic = job.traffic()
    samples = traffic.sample_of if layer is None else traffic.sample_of[job.model.moe_layer_ids.index(layer)]
    weights = np.bincount(samples.ravel(), minlength=len(traffic.slot_rows)) / samples.size
    rows = traffic.slot_rows.sum(-1, dtype=float)
    works = job.costs(group).works(job.moe_block)
    experts_s = np.broadcast_to(works["experts", "F"].seconds, rows.shape)
    dispatch_s, combine_s = (
        float(weights @ np.broadcast_to(works[name, "F"].seconds, (len(rows), 1))[:, 0]) if job.plan.ep > 1 else 0.0
        for name in ALL_TO_ALLS
    )
    exchange, size = job.exchanges(group.ep_groups[0])[0], job.token_bytes(returns=False)
    matrix, link_bytes = np.tensordot(weights, exchange.hops, 1) * size, weights @ exchange.link_copies * size
    routes = exchange.routes
    rates = job.network.link_bytes_per_s(routes)
    links: list[dict[str, Any]] = [
        {"from": start, "to": end, "kind": str(kind), "bytes": float(sent), "use": float(sent / rate / dispatch_s)}
        for (start, end), kind, sent, rate in zip(routes.links, routes.kinds, link_bytes, rates, strict=True)
    ]
    columns = {
        "rank": np.arange(job.plan.ep),
        "rows": weights @ rows,
        "experts_s": weights @ experts_s,
        "waiting_s": weights @ (experts_s.max(1, keepdims=True) - experts_s),
        "sent_bytes": matrix.sum(1) - matrix.diagonal(),
        "received_bytes": matrix.sum(0) - matrix.diagonal(),
    }
    slowest_s = float(weights @ experts_s.max(1))
    return LayerResult(
        layer=layer,
        dispatch_s=dispatch_s,
        experts_s=slowest_s,
        combine_s=combine_s,
        total_s=dispatch_s + slowest_s + combine_s,
        rank_imbalance=float(weights @ (rows.max(1) / np.maximum(rows.mean(1), 1e-9))),
        nvlink_bytes=sum(link["bytes"] for link in links if link["from"].startswith("gpu")),
        nic_bytes=sum(link["bytes"] for link in links if link["from"].startswith("nic")),
        ranks=[{name: column[rank].item() for name, column in columns.items()} for rank in range(job.plan.ep)],
        links=links,
        traffic_bytes=matrix.astype(float),
    )
