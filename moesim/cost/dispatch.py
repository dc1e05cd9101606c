"""Dispatchers: which copies of a token each one sends, over which links, and how long that takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.cost.collectives import Network, ramped
from moesim.cost.kernels import US, soft_max
from moesim.hardware.fabric import Wiring
from moesim.hardware.routes import Routes, compile_routes
from moesim.model.kernels import BF16_BYTES, FP32_BYTES
from moesim.routing.traffic import Copies, Counts

Floats = NDArray[np.float64]
FP8_SCALE_BLOCK = 128
HYBRIDEP_SMS = 16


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
    hidden: int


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


def _links_s(network: Network, load: Load, nvlink_speed: float = 1, nic_speed: float = 1) -> tuple[Floats, Floats]:
    """On NVLink and on the NICs, at speeds relative to NCCL's, so that a slow fabric slows every dispatcher."""
    c = network.constants
    return load.nvlink_s / min(c.nvlink_efficiency * nvlink_speed, 1), load.nic_s / min(c.nic_efficiency * nic_speed, 1)


def _alltoall_s(network: Network, load: Load) -> Floats:
    wire_s = np.maximum(*_links_s(network, load))
    return network.direct_s(wire_s, load.copies * load.token_bytes, load.ranks, load.domains > 1)


def _allgather_s(network: Network, load: Load) -> Floats:
    wire_s, sent_bytes = np.maximum(*_links_s(network, load)), load.copies * load.token_bytes * (1 - 1 / load.ranks)
    return network.ring_s(wire_s, sent_bytes, load.ranks - 1, load.domains > 1)


def _deepep_s(network: Network, load: Load) -> Floats:
    c, local, crosses = network.constants, load.ranks / load.domains, load.domains > 1
    latency_us = c.deepep_latency_us + c.deepep_nic_latency_us * crosses
    if load.combine:
        rate = c.deepep_combine_gb_per_sm_s / (1 + c.deepep_peer_slowdown * max(local - 8, 0))
        rate /= c.deepep_combine_forwarding if crosses else 1
        latency_us, ramp_us = latency_us * c.deepep_combine_latency, c.deepep_combine_ramp_us
    else:
        rate = c.deepep_dispatch_gb_per_sm_s / (c.deepep_dispatch_forwarding if crosses else 1)
        ramp_us = c.deepep_dispatch_ramp_us
    copy_s = (
        (load.token_bytes + c.deepep_value_bytes * load.hidden)
        * (1 + c.deepep_few_peers / local)
        / (load.sms * rate * 1e9)
    )
    links_s = _links_s(network, load, c.deepep_nvlink_speed, c.deepep_nic_speed)
    return latency_us * US + ramped(soft_max(c.deepep_overlap, *links_s, load.copies * copy_s), ramp_us)


def _low_latency_s(network: Network, load: Load) -> Floats:
    c = network.constants
    wire_s = np.maximum(*_links_s(network, load, c.low_latency_nvlink_speed, c.low_latency_nic_speed))
    return (c.low_latency_us + c.low_latency_nic_us * (load.domains > 1)) * US + wire_s


def _hybridep_s(network: Network, load: Load) -> Floats:
    c = network.constants
    sm_s = (
        load.copies
        * (load.token_bytes + c.hybridep_value_bytes * load.hidden)
        / (load.sms * c.hybridep_gb_per_sm_s * 1e9)
    )
    wire_s = soft_max(c.hybridep_overlap, *_links_s(network, load, c.hybridep_nvlink_speed, c.hybridep_nic_speed))
    peers_s = c.hybridep_peer_fs * 1e-15 * load.ranks * load.copies * load.hidden * (HYBRIDEP_SMS / load.sms) ** 0.5
    return c.hybridep_latency_us * US + peers_s + soft_max(c.deepep_overlap, wire_s, sm_s)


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

    def arrivals_per_row(self, ep: int, top_k: int) -> float:
        """Copies that reach a rank for each row of its experts, under even routing."""
        if self.hops is _one_per_pick:
            return 1
        return ep / top_k * (1 if self.hops is _everything_everywhere else 1 - (1 - 1 / ep) ** top_k)


DISPATCHERS = {
    "alltoall": Dispatcher(
        _one_per_pick, _alltoall_s, None, 6, uses_pxn=True, sender_permutes=True, can_send_fp8=False
    ),
    "allgather": Dispatcher(_everything_everywhere, _allgather_s, None, 6, can_send_fp8=False),
    "deepep": Dispatcher(_one_per_domain, _deepep_s, 20, 6),
    "deepep-low-latency": Dispatcher(
        _one_per_pick, _low_latency_s, 0, 2, receiver_permutes=False, host_reads_counts=False
    ),
    "hybridep": Dispatcher(_one_per_domain, _hybridep_s, HYBRIDEP_SMS, 4),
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

    def seconds(self, network: Network, token_bytes: float, sms: int = 0, hidden: int = 0) -> Floats:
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
            hidden=hidden,
        )
        return self.dispatcher.seconds(network, load)


@lru_cache(maxsize=1024)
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
