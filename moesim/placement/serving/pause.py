"""How long a running pool stands still while it moves its experts, as SGLang and a blocking vLLM do it.

Layer by layer, a GPU receives each expert that it lacks once, from its own node if that holds it, into a buffer.
Then it copies the buffer over its weights.
"""

from dataclasses import dataclass

import numpy as np

from moesim.cost.dispatch import DISPATCHERS, exchanges
from moesim.cost.limits import US
from moesim.hardware.fabric import LINKS
from moesim.placement.moves import Origin, held_by_rank
from moesim.routing.balancer import Slots
from moesim.routing.traffic import Counts
from moesim.serve.memory import expert_bytes
from moesim.serve.pools import Pool
from moesim.serve.service import Service

REPORTED_PAUSE_S = 42.0
"""That one rearrangement has cost an engine. Its model and cluster are not known, so nothing is fitted to it."""


@dataclass(frozen=True)
class Pause:
    moved_bytes: float
    """Over all replicas, which move at the same time."""
    busiest_gpu_bytes: float
    """That it receives."""
    busiest_link: str
    """The kind that sets `wire_s`."""
    wire_s: float
    """Each layer's busiest link at its payload rate: the least that the pause can be."""
    estimate_s: float
    """With latencies, copies and the engine's host time. It is uncalibrated."""
    high_s: float
    """The pause that has been reported, unless the estimate is longer."""


def transfers(origin: Origin, slots: Slots, node_of: Slots) -> Counts:
    """[layers, sender, receiver]: experts. Their holders take turns."""
    wanted = (held_by_rank(slots, origin.experts, origin.ranks) > 0) & (origin.lacks > 0)
    sent = np.zeros((len(slots), origin.ranks, origin.ranks), np.float32)
    for layer, (lacks, new) in enumerate(zip(origin.lacks, wanted, strict=True)):
        expert, receiver = np.nonzero(new.T)
        holds = lacks.T[expert] == 0
        near = holds & (node_of == node_of[receiver, None])
        able = np.where(near.any(1, keepdims=True), near, holds).cumsum(1)
        turn = np.arange(len(expert)) % able[:, -1]
        np.add.at(sent[layer], ((able > turn[:, None]).argmax(1), receiver), 1)
    return sent


def pause_of(service: Service, pool: Pool, origin: Origin, slots: Slots) -> Pause | None:
    """None if no expert travels."""
    gpus, stack, c = range(pool.first_gpu, pool.first_gpu + pool.stage_gpus), service.stack, service.constants
    sent = transfers(origin, slots, np.array(gpus[:: pool.etp]) // service.topology.gpus_per_node)
    if not sent.any():
        return None
    size_bytes, nccl = expert_bytes(service.model, service.precisions) / pool.etp, DISPATCHERS["alltoall"]
    between_gpus = np.kron(sent, np.eye(pool.etp, dtype=np.float32))  # each shard goes to its like
    transfer = nccl.transfer(stack.network, exchanges(nccl, between_gpus, service.wiring, gpus)[0].load(), size_bytes)
    link_s, received = np.array(transfer.link_s), sent.sum(1)
    copy_s = received.max(1) * 2 * size_bytes / stack.gpu.hbm_bytes_per_s
    host_s = (c.rearrange_layer_us + c.rearrange_expert_us * (received + sent.sum(2)).max(1)) * US
    layer_s = np.where(received.any(1), transfer.seconds, 0) + copy_s + host_s
    stage_of = np.array(service.model.moe_layer_ids) * pool.pp // service.model.layers
    stages = [stage_of == stage for stage in range(pool.pp)]  # they move at the same time
    estimate_s = max(float(layer_s[stage].sum()) for stage in stages)
    return Pause(
        moved_bytes=float(sent.sum()) * size_bytes * pool.etp * pool.replicas,
        busiest_gpu_bytes=max(float(received[stage].sum(0).max()) for stage in stages) * size_bytes,
        busiest_link=LINKS[int(link_s.sum(1).argmax())],
        wire_s=max(float(link_s.max(0)[stage].sum()) for stage in stages),
        estimate_s=estimate_s,
        high_s=max(estimate_s, REPORTED_PAUSE_S),
    )
