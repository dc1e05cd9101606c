"""Software profiles: what a framework of some date does, and which constants describe it."""

from typing import NamedTuple

from moesim.hardware.constants import Constants, resolve_constants
from moesim.hardware.topology import Topology
from moesim.train.plan.fields import Plan


class Software(NamedTuple):
    scopes: tuple[str, ...]
    """Of its constants, general first. The last names the profile."""
    trains_mtp: bool = True
    fp8_dispatch: bool = False
    fp8_saves: bool = False
    fp32_router_input: bool = False
    recompute_stops_early: bool = False
    reserves_sms: bool = False
    """GEMMs leave the dispatcher's SMs free at all times, and not only while it runs."""

    @property
    def name(self) -> str:
        return self.scopes[-1]


def software_of(plan: Plan | None = None) -> Software:
    """Without a plan, the bare kernels of moesim's own measuring stack."""
    framework = plan.framework if plan else "pytorch"
    if plan and framework == "megatron":
        if plan.release < "2026":
            return Software(("megatron", "megatron-2025"))
        # MXFP8 experts run as one fused kernel chain: first where whole iterations were captured, later everywhere.
        fused = plan.precision == "mxfp8" and (plan.release >= "2026-06" or "full_iteration" in plan.cuda_graphs)
        return Software(("megatron", "megatron-2026", *["megatron-fused"] * fused))
    if framework == "deepseek":
        return Software(("deepseek",), fp8_dispatch=True, fp8_saves=True, reserves_sms=True)
    return Software(
        (framework,), trains_mtp=False, fp32_router_input=framework != "automodel", recompute_stops_early=True
    )


def constants_for(topology: Topology, software: Software | None = None) -> Constants:
    """Without `software`, those of the bare kernels."""
    scopes = (software or software_of()).scopes
    return resolve_constants((topology.generation, topology.preset, topology.host, *scopes), topology.constants)
