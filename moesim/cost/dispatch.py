"""Dispatchers: which copies of a token each one sends, over which links, and how long that takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.cost.collectives import Network
from moesim.cost.kernels import US, soft_max
from moesim.hardware.fabric import Wiring
from moesim.hardware.routes import Routes, compile_routes
from moesim.model.kernels import BF16_BYTES, FP32_BYTES
from moesim.routing.traffic import Copies, Counts

Floats = NDArray[np.float64]
FP8_SCALE_BLOCK = 128


class Load(NamedTuple):
    """What a dispatcher's time depends on. Arrays are over draws."""

    nvlink_s: Floats
    """On the busiest link of that kind, at its full rate."""
    nic_s: Floats
    copies: Floats
    """That the busiest rank sends or receives, its own included."""
    token_bytes: float
    combine: bool
    ranks: int
    domains: int
    sms: int


def token_bytes(hidden: int, fp8: bool) -> int:
    return hidden + -(-hidden // FP8_SCALE_BLOCK) * FP32_BYTES if fp8 else hidden * BF16_BYTES


def _one_per_pick(copies: Copies, domain_of: NDArray[np.int64], tokens: int) -> Counts:
    return copies.picks


def _everything_everywhere(copies: Copies, domain_of: NDArray[np.int64], tokens: int) -> Counts:
    """A ring with a channel on each rail, so that a token enters each domain once."""
    everyone = (np.full_like(each[:1], tokens) for each in copies)
    return np.broadcast_to(_one_per_domain(Copies(*everyone), domain_of, tokens), copies.picks.shape)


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


def _nccl_s(network: Network, load: Load) -> Floats:
    c = network.constants
    wire_s = np.maximum(load.nvlink_s / c.nvlink_efficiency, load.nic_s / c.nic_efficiency)
    return network.call_s(
        np.maximum(wire_s, network.copy_s(load.copies * load.token_bytes)), load.ranks, load.domains > 1
    )


def _deepep_s(network: Network, load: Load) -> Floats:
    c = network.constants
    rate = c.deepep_dispatch_gb_per_sm_s
    if load.combine:
        rate = c.deepep_combine_gb_per_sm_s / (1 + c.deepep_peer_slowdown * max(load.ranks / load.domains - 8, 0))
        rate /= c.deepep_forwarding_slowdown if load.domains > 1 else 1
    sm_s = load.copies * (load.token_bytes + c.deepep_token_bytes) / (load.sms * rate * 1e9)
    limits = (load.nvlink_s / c.deepep_nvlink_efficiency, load.nic_s / c.deepep_nic_efficiency, sm_s)
    return c.deepep_latency_us * US + soft_max(c.deepep_overlap, *limits)


def _low_latency_s(network: Network, load: Load) -> Floats:
    c = network.constants
    wire_s = np.maximum(load.nvlink_s / c.low_latency_nvlink_efficiency, load.nic_s / c.deepep_nic_efficiency)
    return (c.low_latency_us + c.low_latency_nic_us * (load.domains > 1)) * US + wire_s


def _hybridep_s(network: Network, load: Load) -> Floats:
    c = network.constants
    sm_s = load.copies * load.token_bytes / (load.sms * c.hybridep_gb_per_sm_s * 1e9)
    wire_s = soft_max(
        c.hybridep_overlap, load.nvlink_s / c.hybridep_nvlink_efficiency, load.nic_s / c.hybridep_nic_efficiency
    )
    return (c.hybridep_latency_us + c.hybridep_peer_us * load.ranks) * US + soft_max(c.deepep_overlap, wire_s, sm_s)


class Dispatcher(NamedTuple):
    hops: Callable[[Copies, NDArray[np.int64], int], Counts]
    """[draws, from, to]: token copies of a dispatch, hop by hop. Combine sends them back."""
    seconds: Callable[[Network, Load], Floats]
    sms: int | None
    """Held while it runs, unless the plan says otherwise; None for NCCL's."""
    launches: int
    uses_pxn: bool = False
    sender_permutes: bool = False
    receiver_permutes: bool = True
    host_reads_counts: bool = True
    can_send_fp8: bool = True


DISPATCHERS = {
    "alltoall": Dispatcher(_one_per_pick, _nccl_s, None, 6, uses_pxn=True, sender_permutes=True, can_send_fp8=False),
    "allgather": Dispatcher(_everything_everywhere, _nccl_s, None, 6, can_send_fp8=False),
    "deepep": Dispatcher(_one_per_domain, _deepep_s, 20, 6),
    "deepep-low-latency": Dispatcher(
        _one_per_pick, _low_latency_s, 0, 2, receiver_permutes=False, host_reads_counts=False
    ),
    "hybridep": Dispatcher(_one_per_domain, _hybridep_s, 16, 4),
}


@dataclass(frozen=True, eq=False)
class Exchange:
    """One direction of a dispatcher's traffic on the links of one group, in token copies."""

    dispatcher: Dispatcher
    routes: Routes
    hops: Counts
    link_copies: Floats
    """[draws, links]."""
    combine: bool
    domain_of: NDArray[np.int64]

    def seconds(self, network: Network, token_bytes: float, sms: int) -> Floats:
        per_lane, on_nvlink = self.link_copies * (token_bytes / self.routes.lanes), self.routes.kinds == "nvlink"
        load = Load(
            nvlink_s=per_lane[:, on_nvlink].max(1, initial=0) / network.nvlink_bytes_per_s,
            nic_s=per_lane[:, ~on_nvlink].max(1, initial=0) / network.nic_bytes_per_s,
            copies=np.maximum(self.hops.sum(1), self.hops.sum(2)).max(1).astype(float),
            token_bytes=token_bytes,
            combine=self.combine,
            ranks=len(self.domain_of),
            domains=int(self.domain_of[-1]) + 1,
            sms=sms,
        )
        return self.dispatcher.seconds(network, load)


def domains_of(wiring: Wiring, ranks: range) -> NDArray[np.int64]:
    """Each rank's NVLink domain, numbered from 0."""
    return np.unique(wiring.domain(np.array(ranks)), return_inverse=True)[1]


def exchanges(dispatcher: Dispatcher, hops: Counts, wiring: Wiring, ranks: range) -> tuple[Exchange, Exchange]:
    """Dispatch and combine."""
    routes = compile_routes(wiring, ranks, dispatcher.uses_pxn and wiring.pxn)
    back, domain_of = hops.transpose(0, 2, 1), domains_of(wiring, ranks)
    return (
        Exchange(dispatcher, routes, hops, routes.loads(hops), False, domain_of),
        Exchange(dispatcher, routes, back, routes.loads(back), True, domain_of),
    )
