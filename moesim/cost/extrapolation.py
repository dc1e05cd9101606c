"""Where a dispatcher's call lies outside the calls that its formula was fitted to."""

from collections.abc import Sequence
from typing import NamedTuple

from moesim.cost.dispatch import SERVING_DISPATCHERS, Load
from moesim.hardware.topology import Topology

SIZE_MARGIN = 2  # times are close to linear in sizes, so a formula holds a little past its measurements
MEASURED_WIDTH = 7168


class Measured(NamedTuple):
    """The extremes of a dispatcher's rows in the shipped tables."""

    domain_ranks: int
    domains: int
    sms: tuple[int, int] | None = None
    rank_copies: tuple[float, float] | None = None
    """None for NCCL, which sends bytes and knows nothing of tokens."""


MEASURED = {
    "alltoall": Measured(72, 8),
    "allgather": Measured(64, 2),
    "deepep": Measured(24, 8, (4, 48), (5, 160_000)),
    "deepep-low-latency": Measured(8, 32, None, (8, 2048)),
    "hybridep": Measured(36, 8, (4, 32), (22_000, 50_200)),
    "nvlink": Measured(32, 1, None, (4, 65_536)),
}


def extrapolations(name: str, loads: Sequence[Load], topology: Topology, sms: int, width: int) -> list[str]:
    """Phrases that complete "no measurement covers ...". They hold no sizes, so that plans can share them."""
    if not loads:
        return []
    if name not in MEASURED:
        return [f"the {name} dispatcher"]
    measured, domains = MEASURED[name], max(load.domains for load in loads)
    outside = {
        "on so many GPUs of a domain": max(load.ranks / load.domains for load in loads) > measured.domain_ranks,
        "across so many domains": domains > measured.domains,
        f"over {topology.transport}": domains > 1 and topology.transport != "infiniband",
        "across domains of more than a node": domains > 1
        and topology.nodes_per_domain > 1
        and SERVING_DISPATCHERS[name].gpu_posts_rdma,
        "without an NVSwitch": topology.nvlink_kind != "switch",
    }
    if measured.sms:
        outside["on so few SMs"] = sms < measured.sms[0]
        outside["on so many SMs"] = sms > measured.sms[1]
    if measured.rank_copies:
        copies = max(float(load.rank_copies.mean()) for load in loads)
        outside["with so few tokens"] = copies < measured.rank_copies[0] / SIZE_MARGIN
        outside["with so many tokens"] = copies > measured.rank_copies[1] * SIZE_MARGIN
        outside["with tokens of this width"] = not 1 / SIZE_MARGIN <= width / MEASURED_WIDTH <= SIZE_MARGIN
    return [f"{name} {phrase}" for phrase, applies in outside.items() if applies]
