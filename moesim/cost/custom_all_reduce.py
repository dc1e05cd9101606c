"""Inference engines' own all-reduce kernels. Formulas and a worked example: docs/serving-costs.md."""

from moesim.cost.collectives import Network, Transfer
from moesim.cost.limits import US
from moesim.hardware.routes import Ring

MOST_BYTES = 16 * 2**20  # that the engines' registered buffers hold


def custom_all_reduce(network: Network, ring: Ring, size_bytes: float) -> Transfer:
    """In one shot each rank reads every other's buffer. In two it sums one slice, then gathers the other slices."""
    nccl = network.collective("all_reduce", ring, size_bytes)
    if ring.size == 1 or ring.domains > 1 or network.shares_pcie_port or size_bytes > MOST_BYTES:
        return nccl
    c = network.constants
    buffer_s = size_bytes / (ring.nvlink_lanes * network.nvlink_bytes_per_s * c.nvlink_efficiency)
    one_shot_s = buffer_s * (ring.size - 1) / c.one_shot_speed
    two_shot_s = buffer_s * 2 * (1 - 1 / ring.size) / c.two_shot_speed
    latency_s = (c.one_shot_us * c.one_shot_scale + c.one_shot_peer_us * ring.size) * US
    one_shot = Transfer(latency_s + one_shot_s, (one_shot_s, 0.0, 0.0))
    two_shot = Transfer(latency_s + c.two_shot_us * US + two_shot_s, (two_shot_s, 0.0, 0.0))
    return min(nccl, one_shot, two_shot, key=lambda transfer: transfer.seconds)
