"""Faults that slow a job, each as a change of its setup at some size."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from moesim.hardware.topology import Slowdown, constants_for
from moesim.routing.spec import Routing
from moesim.train.job import Setup

if TYPE_CHECKING:
    from moesim.train.step import Step

S = TypeVar("S", bound=Setup)
FULL_GPU_SHARE = 0.75  # below it, no likely error in the predicted memory fills the GPU
_KERNEL_RATES = ("bf16_tflops", "fp8_tflops", "hbm_tb_per_s")


class Fault(NamedTuple):
    apply: Callable[[Any, float], Any]
    """To a setup or a scenario."""
    ruled_out: Callable[["Step"], str] = lambda step: ""
    """Why a job cannot suffer from it, if so."""


def _with_fields(setup: S, **fields: Any) -> S:
    return replace(setup, topology=setup.topology.model_copy(update=fields))


def without_unexplained(setup: S) -> S:
    return _with_fields(setup, unexplained=None) if setup.topology.unexplained else setup


def _with_constant(setup: S, name: str, change: Callable[[float], float]) -> S:
    """A fault may pass a constant's plausible range. The profile's scope wins over all others."""
    topology, software = setup.topology, setup.plan.software
    changed = {f"{software.name}.{name}": change(getattr(constants_for(topology, software), name))}
    return _with_fields(setup, constants=tuple(sorted((dict(topology.constants) | changed).items())))


def _slow_links(efficiency: str) -> Callable[[S, float], S]:
    return lambda setup, slowdown: _with_constant(setup, efficiency, lambda share: min(share / slowdown, 1))


def _straggler(setup: S, slowdown: float) -> S:
    """The last GPU, whose pipeline stage is seldom a light one."""
    slow = Slowdown(part="gpu", rank=setup.gpus - 1, speed=1 / slowdown)
    return _with_fields(setup, slow=(*setup.topology.slow, slow))


def _skew(setup: S, lasting_skew: float) -> S:
    kept = ("seed", "capacity_factor", "overflow", "pad_to_capacity")
    fields = {name: value for name, value in setup.routing.given().items() if name in kept}
    return replace(setup, routing=Routing(policy="young", lasting_skew=lasting_skew, **fields))


def _slow_host(setup: S, slowdown: float) -> S:
    return _with_constant(setup, "host_slowdown", lambda usual: usual * slowdown)


def _memory_pressure(setup: S, stall_s: float) -> S:
    """A full allocator frees its cache and asks again, and every rank waits meanwhile."""
    return _with_constant(setup, "step_overhead_ms", lambda usual_ms: usual_ms + 1e3 * stall_s)


def _slow_kernels(setup: S, slowdown: float) -> S:
    return _with_fields(setup, **{name: getattr(setup.topology, name) / slowdown for name in _KERNEL_RATES})


def _slow_offload(setup: S, slowdown: float) -> S:
    """Both the copies to the host and its optimizer."""
    slowed = _slow_links("host_link_efficiency")(setup, slowdown)
    return _with_constant(slowed, "cpu_update_gb_per_s", lambda usual: usual / slowdown)


def _alone(step: "Step") -> str:
    return "the job has one GPU" if step.job.gpus == 1 else ""


def _no_skew(step: "Step") -> str:
    job = step.job
    if job.plan.ep == 1:
        return "no experts are spread over ranks"
    if job.routing.trace:
        return "the routing is a measured trace"
    if job.routing.pad_to_capacity:
        return "every expert is padded to its capacity"
    return "the routing is forced to be even" if job.routing.policy == "balanced" else ""


def _no_offload(step: "Step") -> str:
    return "" if step.job.plan.offload else "nothing is offloaded"


def _has_room(step: "Step") -> str:
    if step.peak_reserved_gib >= FULL_GPU_SHARE * step.memory_limit_gib:
        return ""
    return f"the plan reserves only {step.peak_reserved_gib:.1f} of {step.memory_limit_gib:.1f} GiB"


FAULTS = {
    "fabric": Fault(_slow_links("nic_efficiency"), _alone),
    "nvlink": Fault(_slow_links("nvlink_efficiency"), _alone),
    "straggler": Fault(_straggler, _alone),
    "skew": Fault(_skew, _no_skew),
    "host": Fault(_slow_host),
    "memory": Fault(_memory_pressure, _has_room),
    "kernels": Fault(_slow_kernels),
    "offload": Fault(_slow_offload, _no_offload),
}
