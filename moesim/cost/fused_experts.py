"""The time of one GPU's routed experts in an inference engine. Formulas: docs/serving-costs.md."""

import numpy as np

from moesim.cost.engine_gemm import peak_flops_per_s
from moesim.cost.gemm import ExpertRows
from moesim.cost.limits import US, Seconds
from moesim.hardware.constants import Constants
from moesim.hardware.topology import Topology
from moesim.model.tasks import WEIGHT_BYTES, FusedExperts
from moesim.routing.active import ActiveRows


def fused_load(active: ActiveRows) -> ExpertRows:
    """Engines choose a tile to suit the rows, so tiles are not counted in advance."""
    return ExpertRows(active.experts, active.rows, 0, 0)


class FusedExpertsModel:
    def __init__(self, topology: Topology, constants: Constants) -> None:
        self.topology, self.constants = topology, constants

    def experts_s(self, kernel: FusedExperts, load: ExpertRows) -> Seconds:
        expert_s = kernel.expert_weights * WEIGHT_BYTES[kernel.dtype] / (self.topology.hbm_tb_per_s * 0.8e12)
        row_s = kernel.nominal_flops(1) / (0.5 * peak_flops_per_s(self.topology, kernel.dtype))
        return 20 * US + np.maximum(load.experts * expert_s, load.rows * row_s)
