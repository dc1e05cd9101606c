"""What bounds a kernel's speed: the largest of several limits, and the GPU's power."""

from typing import Any

from moesim.hardware.constants import Constants
from moesim.hardware.topology import Topology

Seconds = Any  # a float where ranks are alike, otherwise an array over [routing samples, ranks]
US = 1e-6


def soft_max(exponent: float, *limits: Any) -> Any:
    """The largest of several limits, and a little more where they are close."""
    return sum((limit / US) ** exponent for limit in limits) ** (1 / exponent) * US


def power_speed(topology: Topology, constants: Constants) -> float:
    """The rate of a power-bound kernel under `power_limit_w`, against its rate at the rated power."""
    if not topology.power_limit_w:
        return 1
    static = constants.static_power_share
    dynamic = (topology.power_limit_w / topology.rated_power_w - static) / (1 - static)
    return dynamic ** (1 / constants.power_exponent)
