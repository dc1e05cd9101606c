"""Software profiles: what a framework of some date does, and which constants describe it."""

from typing import NamedTuple

from moesim.hardware.constants import Constants, resolve_constants
from moesim.hardware.topology import Topology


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


_MEGATRON_ERAS = {"2026-06": "megatron-2026h2", "2026": "megatron-2026h1", "": "megatron-2025"}  # by first release


def software_of(framework: str, release: str = "latest") -> Software:
    if framework == "megatron":
        era = next(name for since, name in _MEGATRON_ERAS.items() if release >= since)
        return Software(("megatron", era))
    if framework == "deepseek":
        return Software(("deepseek",), fp8_dispatch=True, fp8_saves=True, reserves_sms=True)
    scope = "pytorch" if framework == "pytorch" else "fsdp-native"
    return Software((scope,), trains_mtp=False, fp32_router_input=True, recompute_stops_early=True)


def constants_for(topology: Topology, software: Software | None = None) -> Constants:
    """Without `software`, those of the bare kernels."""
    scopes = (software or software_of("pytorch")).scopes
    return resolve_constants((topology.generation, topology.preset, topology.host, *scopes), topology.constants)
