"""How skewed a trace is, and what looks wrong with it."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError, divisors
from moesim.model.architecture import Model
from moesim.model.load import ModelSource, load_model
from moesim.routing.demand import routing_rates
from moesim.routing.fit import fit_to_model
from moesim.routing.formats import read_trace
from moesim.routing.suspects import suspects
from moesim.routing.trace import Ids, Trace
from moesim.routing.traffic import reach

if TYPE_CHECKING:
    import pandas as pd

USUAL_EP = 8
COMPARED_EP = (2, 4, 8, 16, 32, 64, 128, 256)
REACH_TOKENS = 2**15
Figures = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class TraceInfo:
    """An imbalance is max/mean load in each MoE layer, averaged over layers, with experts placed contiguously."""

    name: str
    layers: int
    experts: int
    top_k: int | None
    tokens: int | None
    per_token: bool
    ep: int
    gpus_per_node: int
    expert_imbalance: float
    worst_expert_imbalance: float
    rank_imbalance: float
    worst_rank_imbalance: float
    rank_imbalance_by_ep: dict[int, float]
    dead_experts: int
    """Summed over layers."""
    nodes_per_token: float | None
    """Counted in a per-token trace, modelled from counts, and None where top-k is unknown."""
    ranks_per_token: float | None
    drift: float | None
    """The share of routed tokens that go to other experts in the second half than in the first."""
    aux_loss: float
    """Switch's experts x sum(f x P), with shares of routed tokens f in place of the probabilities P; 1 when even."""
    suspect: tuple[str, ...]
    notes: tuple[str, ...]
    by_layer: dict[str, list[Any]]
    rank_load: list[float]
    """Over the mean, averaged over layers."""
    expert_load: Figures = field(repr=False)
    """[layers, experts], over the layer's mean."""

    def to_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}

    def layers_frame(self) -> "pd.DataFrame":
        return _frame(self.by_layer)

    def experts_frame(self) -> "pd.DataFrame":
        row, expert = np.indices(self.expert_load.shape).reshape(2, -1)
        layer, rank = np.array(self.by_layer["layer"])[row], expert * self.ep // self.experts
        return _frame({"layer": layer, "expert": expert, "rank": rank, "load": self.expert_load.ravel()})

    def ranks_frame(self) -> "pd.DataFrame":
        return _frame({"rank": range(self.ep), "load": self.rank_load})


def _frame(columns: dict[str, Any]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(columns)


def trace_info(
    trace: Trace | str | Path, model: ModelSource | None = None, ep: int | None = None, gpus_per_node: int = 8
) -> TraceInfo:
    """`ep` is 8 by default, or the nearest size below it that divides the experts."""
    known = None if model is None else load_model(model)
    if not isinstance(trace, Trace):
        trace = read_trace(trace, known)
    elif known:
        trace = fit_to_model(trace, known)
    experts, notes = trace.experts, trace.notes
    ep = max(size for size in divisors(experts) if size <= USUAL_EP) if ep is None else ep
    if not 1 <= ep <= experts:
        raise InputError(f"ep = {ep} for the {experts} experts of {trace.name}. Choose 1 to {experts}.")
    if gpus_per_node < 1:
        raise InputError(f"gpus_per_node = {gpus_per_node}. Give 1 or more.")
    if experts % ep:
        notes += (f"ep = {ep} does not divide {experts} experts, so some ranks hold one more. No plan can use it.",)
    if not trace.experts_stated:
        notes += (f"{experts} experts is the highest id plus one. If there are more, give --model or --experts.",)

    totals = trace.counts.sum(0)
    load = _over_mean(totals)
    ranks, rank_of = _rank_load(load, ep), np.arange(experts) * ep // experts
    nodes_reached, ranks_reached = (_reached(trace, known, bin_of) for bin_of in (rank_of // gpus_per_node, rank_of))
    drift = _drift(trace.counts)
    by_layer = {
        "layer": np.array(trace.layer_ids or range(trace.layers)),
        "expert_imbalance": load.max(1),
        "busiest_expert": load.argmax(1),
        "rank_imbalance": ranks.max(1),
        "busiest_rank": ranks.argmax(1),
        "dead_experts": (totals == 0).sum(1),
        "aux_loss": (load**2).mean(1),
        "nodes_per_token": nodes_reached,
        "drift": drift,
    }
    compared = sorted({ep, *(size for size in COMPARED_EP if experts % size == 0)})
    return TraceInfo(
        *(trace.name, trace.layers, experts, trace.top_k, trace.tokens, trace.ids is not None, ep, gpus_per_node),
        expert_imbalance=float(load.max(1).mean()),
        worst_expert_imbalance=float(load.max()),
        rank_imbalance=float(ranks.max(1).mean()),
        worst_rank_imbalance=float(ranks.max()),
        rank_imbalance_by_ep={size: float(_rank_load(load, size).max(1).mean()) for size in compared},
        dead_experts=int((totals == 0).sum()),
        nodes_per_token=_mean(nodes_reached),
        ranks_per_token=_mean(ranks_reached),
        drift=_mean(drift),
        aux_loss=float((load**2).mean()),
        suspect=(*trace.suspect, *suspects(trace, load)),
        notes=notes,
        by_layer={name: values.tolist() for name, values in by_layer.items() if values is not None},
        rank_load=ranks.mean(0).tolist(),
        expert_load=load,
    )


def _mean(values: Figures | None) -> float | None:
    return None if values is None else float(values.mean())


def _over_mean(loads: Figures) -> Figures:
    return loads / np.maximum(loads.mean(-1, keepdims=True), 1e-300)


def _rank_load(load: Figures, ep: int) -> Figures:
    return _over_mean(np.add.reduceat(load, -(-np.arange(ep) * load.shape[1] // ep), axis=1))


def _drift(counts: Figures) -> Figures | None:
    if len(counts) < 2:
        return None
    assignments = np.cumsum(counts.sum((1, 2)))
    middle = int(np.abs(assignments[:-1] - assignments[-1] / 2).argmin()) + 1
    return np.abs(_over_mean(counts[:middle].sum(0)) - _over_mean(counts[middle:].sum(0))).mean(1) / 2


def _reached(trace: Trace, model: Model | None, bin_of: NDArray[np.int64]) -> Figures | None:
    """In each layer, the distinct bins that a token's experts are in."""
    if trace.ids is not None:
        sample = np.linspace(0, len(trace.ids) - 1, min(len(trace.ids), REACH_TOKENS)).round().astype(np.int64)
        return np.array([_distinct(trace.ids[sample, row], bin_of) for row in range(trace.layers)])
    if not trace.top_k:
        return None
    model = model or Model.model_construct(experts=trace.experts, top_k=trace.top_k)  # type: ignore[call-arg]
    rates = routing_rates((_over_mean(trace.counts.sum(0)) + 1e-12).astype(np.float32), model)
    return reach(rates, np.arange(trace.experts), bin_of, model).sum(1, dtype=float)


def _distinct(ids: Ids, bin_of: NDArray[np.int64]) -> float:
    chosen = ids.astype(np.int64)
    bins = np.sort(np.append(bin_of, -1)[np.where((chosen < 0) | (chosen >= len(bin_of)), -1, chosen)])
    return float((np.diff(bins, prepend=-1) != 0).sum() / len(bins))
