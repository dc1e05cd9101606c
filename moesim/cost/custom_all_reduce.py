"""Inference engines' own all-reduce kernels. Formulas and worked examples: docs/serving-costs.md."""

from moesim.cost.collectives import Network, Transfer
from moesim.cost.limits import US
from moesim.hardware.routes import Ring


def custom_all_reduce(network: Network, ring: Ring, size_bytes: float) -> Transfer:
    nccl = network.collective("all_reduce", ring, size_bytes)
    if ring.size == 1 or ring.domains > 1:
        return nccl
    return nccl._replace(seconds=min(nccl.seconds, 6 * US + 1.5 * nccl.link_s[0]))
