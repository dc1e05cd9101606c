"""The least memory and time that a block's weights cost the rank that holds them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from moesim.search.layer_bounds import Floats
from moesim.train.job import Job
from moesim.train.weights import Parameters, RankWeights


class Weights(NamedTuple):
    rates: Floats
    """[block, 4]: bytes of state; and seconds, where nothing hides them, to reduce, to update and to gather again."""
    whole_bytes: float
    """The state of every block."""
    traffic_s: float
    """Of sharded weights and gradients, in each micro-batch."""
    scatters: bool


def weights_of(job: Job) -> Weights:
    """From a rank that holds the whole model, where fixed costs weigh least, and whose replicas are nearest."""
    plan, gathers, scatters = job.plan, job.gathers_every_micro_batch, job.scatters_every_micro_batch
    rank = RankWeights(job, (plan.pp - 1) // 2 if plan.schedule == "dualpipe" else 0, range(len(job.layout)))
    blocks, total = list(dict.fromkeys(job.blocks)), rank.total
    counts = np.array([rank.of_block(block) for block in blocks], float)
    counts[-1] *= not job.model.tied_embeddings  # the head may be the embedding that the rank holds anyway
    whole = counts.sum(1) / sum(total)
    shard = counts @ [1 / each.shards.size for each in rank.replicas] / rank.shard
    state = rank.state_bytes()
    unsharded_bytes = state["weights"] * (not gathers) + state["gradients"] * (not scatters)
    state_bytes = whole * unsharded_bytes + shard * state["optimizer"]

    def exposed_s(time_of: Callable[[Parameters], float], hidden: bool) -> Floats:
        halves = (Parameters(total.dense, 0), Parameters(0, total.experts))
        return counts @ [0 if hidden else time_of(half) / max(sum(half), 1) for half in halves]

    rates = (
        state_bytes,
        exposed_s(rank.final_reduce_s, plan.dp_overlap),
        np.minimum(whole, shard) * rank.optimizer_s(),
        exposed_s(rank.gather_s, plan.dp_overlap or gathers),
    )
    traffic_s = 0.0
    if plan.pp == 1:
        traffic_s = (2 * rank.gather_s(total) if gathers else 0) + (rank.scatter_s(total) if scatters else 0)
    whole_bytes = float(state_bytes @ [job.blocks.count(block) for block in blocks])
    return Weights(np.array(rates).T, whole_bytes, traffic_s, scatters)
