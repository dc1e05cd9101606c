"""Dispatchers: which copies of a token each one sends, over which links, and how long that takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, log2
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.cost import dispatch_buffers as buffers
from moesim.cost.collectives import Network, Transfer, ramped
from moesim.cost.kernels import Gpu
from moesim.cost.limits import US, soft_max
from moesim.hardware.fabric import LINKS, Wiring
from moesim.hardware.routes import Routes, compile_routes
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, WEIGHT_BYTES
from moesim.routing.traffic import Copies, Counts

Floats = NDArray[np.float64]
FP8_SCALE_BLOCK = 128
HYBRIDEP_SMS = 16
WARP_THREADS = 32
NODE_PEERS = 8  # that DeepEP was written for
DEEPEP_COMBINE_WARPS = 24
PROXY_TRIPS = 4  # a barrier, the token counts, another barrier, and the tokens


class Load(NamedTuple):
    """One all-to-all of one group, in token copies. Arrays are over routing samples."""

    link_copies: Floats
    """[kinds of link, routing samples]: on the busiest link of that kind, for each of its lanes."""
    rank_copies: Floats
    """That the busiest rank sends or receives, its own included."""
    returns: bool
    ranks: int
    domains: int


class Call(NamedTuple):
    """What a dispatcher's time depends on."""

    load: Load
    nvlink_s: Floats
    nic_s: Floats
    """On the busiest link inside a domain and outside, at the dispatcher's payload rate."""
    token_bytes: float
    width: int
    sms: int


def token_bytes(width: int, fp8: bool, fp4: bool = False) -> int:
    if fp4:
        return ceil(width * WEIGHT_BYTES["nvfp4"])
    return width + -(-width // FP8_SCALE_BLOCK) * FP32_BYTES if fp8 else width * BF16_BYTES


def _one_per_assignment(copies: Copies, domain_of: NDArray[np.int64], tokens: int) -> Counts:
    return copies.assignments


def _everything_everywhere(copies: Copies, domain_of: NDArray[np.int64], tokens: int) -> Counts:
    """A ring with a channel on each rail, so that a token enters each domain once."""
    everyone = (np.full_like(each[:1], tokens) for each in copies)
    return np.broadcast_to(_one_per_domain(Copies(*everyone), domain_of, tokens), copies.assignments.shape)


def _one_per_domain(copies: Copies, domain_of: NDArray[np.int64], tokens: int) -> Counts:
    """One copy goes to the GPU in the sender's position in each other domain, which fans it out over NVLink."""
    if not domain_of.any():
        return copies.ranks
    first, members = np.searchsorted(domain_of, np.arange(domain_of[-1] + 1)), np.bincount(domain_of)
    rank = np.arange(len(domain_of))
    relay = first + (rank - first[domain_of])[:, None] % members  # [source, domain]
    hops = np.zeros_like(copies.ranks)
    for domain, (start, count) in enumerate(zip(first, members, strict=True)):
        block = slice(start, start + count)
        hops[:, block, block] = (relay[:, domain] == rank[block, None]).astype(np.float32) @ copies.ranks[:, :, block]
    source, remote = np.nonzero(domain_of[:, None] != np.arange(len(first)))
    hops[:, source, relay[source, remote]] = copies.domains[:, source, remote]
    return hops


def _one_per_rank(copies: Copies, domain_of: NDArray[np.int64], tokens: int) -> Counts:
    return copies.ranks


def _alltoall_s(network: Network, call: Call) -> Floats:
    load, wire_s = call.load, np.maximum(call.nvlink_s, call.nic_s)
    return network.direct_s(wire_s, load.rank_copies * call.token_bytes, load.ranks, load.domains)


def _allgather_s(network: Network, call: Call) -> Floats:
    load, wire_s = call.load, np.maximum(call.nvlink_s, call.nic_s)
    sent_bytes = load.rank_copies * call.token_bytes * (1 - 1 / load.ranks)
    return network.ring_s(wire_s, sent_bytes, load.ranks - 1, load.domains > 1)


def _deepep_s(network: Network, call: Call) -> Floats:
    c, load = network.constants, call.load
    local, crosses = load.ranks / load.domains, load.domains > 1
    latency_us = c.deepep_latency_us + (c.deepep_nic_latency_us if crosses else 0)
    if load.returns:
        # A block's warps are divided among the peers, until each has only one.
        extra_peers = max(min(local, DEEPEP_COMBINE_WARPS) - NODE_PEERS, 0)
        rate = c.deepep_combine_gb_per_sm_s / (1 + c.deepep_peer_slowdown * extra_peers)
        rate /= c.deepep_combine_forwarding if crosses else 1
        latency_us, ramp_us = latency_us * c.deepep_combine_latency, c.deepep_combine_ramp_us
    else:
        rate = c.deepep_dispatch_gb_per_sm_s / (c.deepep_dispatch_forwarding if crosses else 1)
        ramp_us = c.deepep_dispatch_ramp_us
    copy_bytes = (call.token_bytes + c.deepep_value_bytes * call.width) * (1 + c.deepep_few_peers / local)
    sm_s = load.rank_copies * (copy_bytes / (call.sms * rate * 1e9))
    return latency_us * US + ramped(soft_max(c.deepep_overlap, call.nvlink_s, call.nic_s, sm_s), ramp_us)


def _low_latency_s(network: Network, call: Call) -> Floats:
    c = network.constants
    latency_us = c.low_latency_us + (c.low_latency_nic_us if call.load.domains > 1 else 0)
    return latency_us * US + np.maximum(call.nvlink_s, call.nic_s)


def _hybridep_s(network: Network, call: Call) -> Floats:
    c, load = network.constants, call.load
    copy_bytes = call.token_bytes + c.hybridep_value_bytes * call.width
    sm_s = load.rank_copies * (copy_bytes / (call.sms * c.hybridep_gb_per_sm_s * 1e9))
    peers = min(load.ranks, WARP_THREADS)  # a warp looks up that many destinations at once
    sm_s += load.rank_copies * (c.hybridep_peer_fs * 1e-15 * call.width * peers * HYBRIDEP_SMS / call.sms)
    wire_s = soft_max(c.hybridep_overlap, call.nvlink_s, call.nic_s)
    return c.hybridep_latency_us * US + soft_max(c.deepep_overlap, wire_s, sm_s)


def _nvlink_s(network: Network, call: Call) -> Floats:
    c = network.constants
    latency_us = c.one_sided_us + c.one_sided_doubling_us * log2(call.load.ranks)
    if call.load.returns:
        latency_us *= c.one_sided_combine_latency
    return latency_us * US + np.maximum(call.nvlink_s, call.nic_s)


class Dispatcher(NamedTuple):
    hops: Callable[[Copies, NDArray[np.int64], int], Counts]
    """[routing samples, from, to]: token copies of a dispatch, hop by hop. Combine sends them back."""
    seconds: Callable[[Network, Call], Floats]
    own_buffer_bytes: Callable[[buffers.Group], int]
    """Outside PyTorch's allocator, so in neither its allocated nor its reserved memory."""
    launches: int
    sms: int | None = None
    """Held while it overlaps with compute, unless the plan says otherwise; None for NCCL's."""
    sms_alone: int | None = None
    """Where no compute needs them, if that differs."""
    speeds: str = ""
    """The prefix of its constants `_nvlink_speed` and `_nic_speed`, if its payload rates differ from NCCL's."""
    proxy_trips: int = 0
    """Where GPUs cannot post to the NIC: passes through a host thread in one call. NCCL has a proxy everywhere."""
    uses_pxn: bool = False
    needs_nvlink: bool = False
    crosses_by_proxy: bool = True
    """It, or a port of it, runs between domains on such NICs."""
    lacks_generations: tuple[str, ...] = ()
    one_node_generations: tuple[str, ...] = ()
    """Of GPU: those that it does not run on, and those on which it cannot leave a node."""
    node_gpus: int = 0
    """Where set, it crosses only between nodes of that many GPUs."""
    rank_counts: tuple[int, ...] = ()
    """Where set, the only sizes of group that it has a configuration for."""
    pairs_sms: bool = False
    most_crossing_tokens: int = 0
    """Where set, the tokens that a rank can send at once if its group spans NVLink domains."""
    sender_permutes: bool = False
    receiver_permutes: bool = True
    host_reads_counts: bool = True
    can_send_fp8: bool = True
    stages_tokens: bool = False
    """Tokens arrive in its own buffer. A bare call copies them out, which in training is the receiver's permute."""
    gathered_copies: Callable[[int], int] = lambda local_experts: 0
    """Of every token of the group, that it holds in PyTorch's tensors: as the experts' input and as their output."""

    @property
    def gpu_posts_rdma(self) -> bool:
        return self.proxy_trips > 0

    def arrivals_per_row(self, ep: int, top_k: int) -> float:
        """Copies that reach a rank for each row of its experts, under even routing."""
        if self.hops is _one_per_assignment:
            return 1
        return ep / top_k * (1 if self.hops is _everything_everywhere else 1 - (1 - 1 / ep) ** top_k)

    def usual_sms(self, gpu: Gpu, overlaps: bool = True) -> int:
        """That it holds unless a plan says otherwise: at most half of the GPU."""
        sms = gpu.constants.nccl_sms if self.sms is None else self.sms
        if self.sms_alone and not overlaps:
            sms = self.sms_alone
        return min(round(sms), (gpu.sms + 1) // 2)

    def transfer(self, network: Network, load: Load, token_bytes: float, width: int = 0, sms: int = 0) -> Transfer:
        c = network.constants
        # Speeds are relative to NCCL's, so that a slow fabric slows every dispatcher. One that has none has NCCL's.
        nvlink, nic = (getattr(c, f"{self.speeds}_{kind}_speed", 1) for kind in ("nvlink", "nic"))
        nvlink_rate = network.nvlink_bytes_per_s * min(c.nvlink_efficiency * nvlink, 1)
        nic_rate = network.nic_bytes_per_s * min(c.nic_efficiency * nic, 1)
        link_s = load.link_copies * (token_bytes / np.array([[nvlink_rate], [nic_rate], [nic_rate]]))
        nic_s, proxy_s = link_s[1:].max(0), 0.0
        if self.gpu_posts_rdma and load.domains > 1:
            if network.needs_proxy:  # a host thread posts each copy as a message of its own
                messages = load.link_copies[1] * network.nics_per_gpu
                nic_s = np.maximum(nic_s, messages * (c.proxy_message_us * US))
                proxy_s = self.proxy_trips * c.proxy_trip_us * US
            elif network.pins_roce_paths:
                speed = c.pinned_roce_combine_speed if load.returns else c.pinned_roce_dispatch_speed
                nic_s = np.maximum(nic_s, link_s[1] / speed)
        call = Call(load, link_s[0], nic_s, token_bytes, width, sms)
        return Transfer(proxy_s + self.seconds(network, call), tuple(link_s))


DISPATCHERS = {
    "alltoall": Dispatcher(
        _one_per_assignment,
        _alltoall_s,
        buffers.alltoall_bytes,
        launches=6,
        uses_pxn=True,
        sender_permutes=True,
        can_send_fp8=False,
    ),
    "allgather": Dispatcher(
        _everything_everywhere,
        _allgather_s,
        buffers.allgather_bytes,
        launches=6,
        can_send_fp8=False,
        gathered_copies=lambda local_experts: 2,
    ),
    "deepep": Dispatcher(
        _one_per_domain,
        _deepep_s,
        buffers.deepep_bytes,
        launches=6,
        sms=20,
        speeds="deepep",
        proxy_trips=PROXY_TRIPS,
        needs_nvlink=True,
        one_node_generations=("ampere", "ada"),
        node_gpus=NODE_PEERS,
        rank_counts=(2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160),
        pairs_sms=True,
    ),
    "deepep-low-latency": Dispatcher(
        _one_per_assignment,
        _low_latency_s,
        buffers.low_latency_bytes,
        launches=2,
        sms=0,
        speeds="low_latency",
        proxy_trips=1,
        receiver_permutes=False,
        host_reads_counts=False,
        gathered_copies=lambda local_experts: 2 * local_experts,
    ),
    "hybridep": Dispatcher(
        _one_per_domain,
        _hybridep_s,
        buffers.hybridep_bytes,
        launches=2,
        sms=HYBRIDEP_SMS,
        sms_alone=2 * HYBRIDEP_SMS,
        speeds="hybridep",
        proxy_trips=PROXY_TRIPS,
        needs_nvlink=True,
        crosses_by_proxy=False,
        lacks_generations=("ampere", "ada", "cdna3", "cdna4"),
        most_crossing_tokens=21_844,
        stages_tokens=True,
    ),
}
SERVING_DISPATCHERS = DISPATCHERS | {
    "nvlink": Dispatcher(
        _one_per_rank,
        _nvlink_s,
        buffers.nvlink_bytes,
        launches=2,
        sms=0,
        speeds="one_sided",
        needs_nvlink=True,
        host_reads_counts=False,
    )
}
"""With TensorRT-LLM's all-to-all, which writes into its peers' memory, and so stays inside one NVLink domain."""


@dataclass(frozen=True, eq=False)
class Exchange:
    """One direction of a dispatcher's traffic on the links of one group, in token copies."""

    routes: Routes
    hops: Counts
    link_copies: Floats
    """[routing samples, links]."""
    returns: bool
    domain_of: NDArray[np.int64]

    def load(self) -> Load:
        per_lane = self.link_copies / self.routes.lanes
        return Load(
            link_copies=np.array([per_lane[:, self.routes.kinds == kind].max(1, initial=0) for kind in LINKS]),
            rank_copies=np.maximum(self.hops.sum(1), self.hops.sum(2)).max(1).astype(float),
            returns=self.returns,
            ranks=len(self.domain_of),
            domains=int(self.domain_of[-1]) + 1,
        )


@lru_cache(maxsize=1024)
def domains_of(wiring: Wiring, ranks: range) -> NDArray[np.int64]:
    """Each rank's NVLink domain, numbered from 0."""
    return np.unique(wiring.domain(np.array(ranks)), return_inverse=True)[1]


def exchanges(dispatcher: Dispatcher, hops: Counts, wiring: Wiring, ranks: range) -> tuple[Exchange, Exchange]:
    """Dispatch and combine."""
    routes = compile_routes(wiring, ranks, wiring.rail_only or (dispatcher.uses_pxn and wiring.pxn))
    back, domain_of = hops.transpose(0, 2, 1), domains_of(wiring, ranks)
    return (
        Exchange(routes, hops, routes.loads(hops), False, domain_of),
        Exchange(routes, back, routes.loads(back), True, domain_of),
    )
