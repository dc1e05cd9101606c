"""The candidate causes of a step that differs from its prediction, and how large each would have to be."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from scipy.optimize import brentq

from moesim.hardware.topology import Slowdown, Topology, constants_for
from moesim.results.accounting import imbalance_of
from moesim.routing.spec import Routing
from moesim.scenario.scenario import Scenario
from moesim.train.job import Job
from moesim.train.step import Step, prepare

TOLERANCE = 0.002  # of the step
FULL_GPU_SHARE = 0.75  # below it, no likely error in the predicted memory fills the GPU
_KERNEL_RATES = ("bf16_tflops", "fp8_tflops", "hbm_tb_per_s")


class Cause(NamedTuple):
    name: str
    title: str
    sizes: tuple[float, float, float]
    """The least that is plausible, the one that changes nothing, and the most."""
    apply: Callable[[Scenario, float], Scenario]
    words: Callable[[Step, Step, float], str]
    """A size in the user's units, from the steps without and with it."""
    measurement: str
    """The cheapest one that would confirm it."""
    ruled_out: Callable[[Step], str] = lambda step: ""
    """Why this job cannot suffer from it, if so."""


@dataclass(frozen=True)
class Explanation:
    """One cause as the whole reason for a measured step."""

    cause: str
    title: str
    size: float | None
    """None if it cannot explain the step."""
    words: str
    """How large it would have to be, or why it cannot be the reason."""
    measurement: str

    @property
    def explains(self) -> bool:
        return self.size is not None


def _with(scenario: Scenario, section: str, value: Topology | Routing) -> Scenario:
    """The document follows, so that a later override keeps the cause."""
    written = value.given() if isinstance(value, Routing) else value
    others = {name: each for name, each in scenario.overrides.items() if name.partition(".")[0] != section}
    changes: dict[str, Any] = {section: value, "document": scenario.document | {section: written}, "overrides": others}
    return replace(scenario, **changes)


def _with_fields(scenario: Scenario, **fields: Any) -> Scenario:
    return _with(scenario, "topology", scenario.topology.model_copy(update=fields))


def _with_constant(scenario: Scenario, name: str, change: Callable[[float], float]) -> Scenario:
    """A fault may pass a constant's plausible range. The profile's scope wins over all others."""
    topology, software = scenario.topology, scenario.plan.software
    changed = {f"{software.name}.{name}": change(getattr(constants_for(topology, software), name))}
    return _with_fields(scenario, constants=tuple(sorted((dict(topology.constants) | changed).items())))


def _slow_fabric(scenario: Scenario, slowdown: float) -> Scenario:
    """The NICs, or the links between GPUs in a job that uses none."""
    name = "nic_efficiency" if scenario.gpus > scenario.topology.gpus_per_domain else "nvlink_efficiency"
    return _with_constant(scenario, name, lambda share: min(share / slowdown, 1))


def _fabric_words(plain: Step, slowed: Step, slowdown: float) -> str:
    topology = plain.job.topology
    if plain.job.gpus > topology.gpus_per_domain:
        link, name, gb_per_s = "each NIC", "nic_efficiency", topology.nic_gbps / 8
    else:
        link, name, gb_per_s = topology.scale_up_name, "nvlink_efficiency", topology.nvlink_gb_per_s
    usual, now = (gb_per_s * getattr(step.job.constants, name) for step in (plain, slowed))
    return f"{link} moves {now:.3g} GB/s instead of {usual:.3g}"


def _straggler(scenario: Scenario, slowdown: float) -> Scenario:
    """The last GPU, whose pipeline stage is seldom a light one."""
    slow = Slowdown(part="gpu", rank=scenario.gpus - 1, speed=1 / slowdown)
    return _with_fields(scenario, slow=(*scenario.topology.slow, slow))


def _skew(scenario: Scenario, lasting_skew: float) -> Scenario:
    kept = ("seed", "capacity_factor", "overflow", "pad_to_capacity")
    fields = {name: value for name, value in scenario.routing.given().items() if name in kept}
    return _with(scenario, "routing", Routing(policy="young", lasting_skew=lasting_skew, **fields))


def _skew_words(plain: Step, skewed: Step, lasting_skew: float) -> str:
    usual, now = (imbalance_of(step).rank_imbalance for step in (plain, skewed))
    return f"the most loaded rank gets {now:.2f} times the mean load instead of {usual:.2f}"


def _no_skew(step: Step) -> str:
    job = step.job
    if job.plan.ep == 1:
        return "no experts are spread over ranks"
    if job.routing.trace:
        return "the routing is a measured trace"
    return "the routing is forced to be even" if job.routing.policy == "balanced" else ""


def _slow_host(scenario: Scenario, slowdown: float) -> Scenario:
    return _with_constant(scenario, "host_slowdown", lambda usual: usual * slowdown)


def _host_words(plain: Step, slowed: Step, slowdown: float) -> str:
    usual, now = (step.job.constants.launch_us * step.job.constants.host_slowdown for step in (plain, slowed))
    return f"the host takes {slowdown:.2f} times as long to launch kernels: {now:.0f} us each instead of {usual:.0f}"


def _memory_pressure(scenario: Scenario, stall_s: float) -> Scenario:
    """A full allocator frees its cache and asks again, and every rank waits meanwhile."""
    return _with_constant(scenario, "step_overhead_ms", lambda usual_ms: usual_ms + 1e3 * stall_s)


def _memory_words(plain: Step, stalled: Step, stall_s: float) -> str:
    spare_gib = plain.memory_limit_gib - plain.peak_reserved_gib
    needs = f", which takes {spare_gib:.1f} GiB more than predicted" if spare_gib >= 0.05 else ""
    return f"the allocator stalls for {stall_s:.3g} s a step on a full GPU{needs}"


def _has_room(step: Step) -> str:
    if step.peak_reserved_gib >= FULL_GPU_SHARE * step.memory_limit_gib:
        return ""
    return f"the plan reserves only {step.peak_reserved_gib:.1f} of {step.memory_limit_gib:.1f} GiB"


def _slow_kernels(scenario: Scenario, slowdown: float) -> Scenario:
    return _with_fields(scenario, **{name: getattr(scenario.topology, name) / slowdown for name in _KERNEL_RATES})


def _alone(step: Step) -> str:
    return "the job has one GPU" if step.job.gpus == 1 else ""


_CAUSES = (
    Cause(
        "fabric",
        "a slow fabric",
        (0.8, 1, 100),
        _slow_fabric,
        _fabric_words,
        "run nccl-tests' all_reduce_perf and alltoall_perf on the job's nodes, and give the logs to `moesim validate`",
        _alone,
    ),
    Cause(
        "straggler",
        "a straggler",
        (1, 1, 10),
        _straggler,
        lambda plain, slowed, slowdown: f"one GPU runs at {1 / slowdown:.0%} of its speed",
        "compare the GPUs while the job runs: nvidia-smi --query-gpu=clocks.sm,temperature.gpu,power.draw --format=csv",
        _alone,
    ),
    Cause(
        "skew",
        "skewed routing",
        (0, 0, 10),
        _skew,
        _skew_words,
        "time a few steps with even routing forced (Megatron's --moe-router-force-load-balancing)",
        _no_skew,
    ),
    Cause(
        "host",
        "a slow host",
        (0.1, 1, 20),
        _slow_host,
        _host_words,
        "profile one step of one rank, and look for gaps in which no kernel runs",
    ),
    Cause(
        "memory",
        "memory pressure",
        (0, 0, 1000),
        _memory_pressure,
        _memory_words,
        "print torch.cuda.memory_stats()['num_alloc_retries'] after two steps, and see whether it grows",
        _has_room,
    ),
    Cause(
        "kernels",
        "slower kernels on every GPU",
        (0.7, 1, 5),
        _slow_kernels,
        lambda plain, slowed, slowdown: f"every GPU's kernels run at {1 / slowdown:.0%} of the predicted speed",
        "run `moesim measure` on one GPU, and give its folder to `moesim validate`",
    ),
)
CAUSES = {cause.name: cause for cause in _CAUSES}


def explanations(scenario: Scenario, step_time_s: float) -> list[Explanation]:
    """Every cause, in the order of `CAUSES`. A step time alone does not rank them."""
    plain = prepare(scenario)
    return [_explanation(cause, scenario, plain, step_time_s) for cause in CAUSES.values()]


def explanation(cause: Cause, scenario: Scenario, step_time_s: float) -> Explanation:
    return _explanation(cause, scenario, prepare(scenario), step_time_s)


def _explanation(cause: Cause, scenario: Scenario, plain: Step, step_time_s: float) -> Explanation:
    def outcome(size: float | None, words: str) -> Explanation:
        return Explanation(cause.name, cause.title, size, words, cause.measurement)

    @cache
    def step_at(size: float) -> Step:
        return plain if size == usual else Step(Job(cause.apply(scenario, size), plain.job.plan, plain.job.shared))

    def miss(size: float) -> float:
        error = step_at(size).seconds / step_time_s - 1
        return error if abs(error) > TOLERANCE else 0.0

    least, usual, most = cause.sizes
    if reason := cause.ruled_out(plain):
        return outcome(None, reason)
    if not miss(usual):
        return outcome(usual, "none is needed, as the step is as predicted")
    limit = most if miss(usual) < 0 else least
    if limit == usual:
        return outcome(None, "it cannot make a step faster")
    if miss(limit) * miss(usual) > 0:
        extreme = cause.words(plain, step_at(limit), limit)
        return outcome(None, f"the step takes {step_at(limit).seconds:.3g} s even if {extreme}")
    size = float(brentq(miss, usual, limit, xtol=1e-4))
    return outcome(size, cause.words(plain, step_at(size), size))
