"""The candidate causes of a step that differs from its prediction, and how large each would have to be."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from scipy.optimize import brentq

from moesim.base import units
from moesim.hardware.unexplained import FAULT_SIZES, FAULT_TITLES
from moesim.results.accounting import imbalance_of
from moesim.scenario.scenario import Scenario
from moesim.train.faults import FAULTS, without_unexplained
from moesim.train.job import Setup
from moesim.train.step import Step, prepare

TOLERANCE = 0.002  # of the step
# A step that is as predicted may still hide a fault, such as a slow GPU behind a busy host. These are the ratios at
# which causes are sized to add 1% all the same.
AS_PREDICTED = (0.98, 1.01)


class Cause(NamedTuple):
    name: str
    words: Callable[[Step, Step, float], str]
    """A size in the user's units, from the steps without and with it."""
    measurement: str
    """The cheapest one that would confirm it."""

    @property
    def title(self) -> str:
        return FAULT_TITLES[self.name]

    @property
    def sizes(self) -> tuple[float, float, float]:
        """The least that is plausible, the one that changes nothing, and the most."""
        return FAULT_SIZES[self.name]

    def fault(self, setup: Setup) -> str:
        """The fabric of a job that uses no NICs is the links between its GPUs."""
        return "nvlink" if self.name == "fabric" and setup.gpus <= setup.topology.gpus_per_domain else self.name

    def ruled_out(self, step: Step) -> str:
        """Why this job cannot suffer from it, if so."""
        return FAULTS[self.name].ruled_out(step)

    def apply(self, scenario: Scenario, size: float) -> Scenario:
        """The document follows, so that a later override keeps the cause."""
        changed = FAULTS[self.fault(scenario)].apply(without_unexplained(scenario), size)
        written: dict[str, object] = {"topology": changed.topology}
        if changed.routing is not scenario.routing:
            written["routing"] = changed.routing.given()
        others = {name: each for name, each in scenario.overrides.items() if name.partition(".")[0] not in written}
        return replace(changed, document=scenario.document | written, overrides=others)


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


def _fabric_words(plain: Step, slowed: Step, slowdown: float) -> str:
    topology = plain.job.topology
    if plain.job.gpus > topology.gpus_per_domain:
        link, name, gb_per_s = "each NIC", "nic_efficiency", topology.nic_gbps / 8
    else:
        link, name, gb_per_s = topology.scale_up_name, "nvlink_efficiency", topology.nvlink_gb_per_s
    usual, now = (gb_per_s * getattr(step.job.constants, name) for step in (plain, slowed))
    return f"{link} moves {now:.3g} GB/s instead of {usual:.3g}"


def _skew_words(plain: Step, skewed: Step, lasting_skew: float) -> str:
    usual, now = (imbalance_of(step).rank_imbalance for step in (plain, skewed))
    return f"the most loaded rank gets {now:.2f} times the mean load instead of {usual:.2f}"


def _host_words(plain: Step, slowed: Step, slowdown: float) -> str:
    usual, now = (step.job.constants.launch_us * step.job.constants.host_slowdown for step in (plain, slowed))
    return f"the host takes {slowdown:.2f} times as long to launch kernels: {now:.0f} us each instead of {usual:.0f}"


def _memory_words(plain: Step, stalled: Step, stall_s: float) -> str:
    spare_gib = plain.memory_limit_gib - plain.peak_reserved_gib
    needs = f", which takes {spare_gib:.1f} GiB more than predicted" if spare_gib >= 0.05 else ""
    return f"the allocator stalls for {units.seconds(stall_s)} a step on a full GPU{needs}"


_CAUSES = (
    Cause(
        "fabric",
        _fabric_words,
        "run nccl-tests' all_reduce_perf and alltoall_perf on the job's nodes, and give the logs to `moesim validate`",
    ),
    Cause(
        "straggler",
        lambda plain, slowed, slowdown: f"one GPU runs at {1 / slowdown:.0%} of its speed",
        "compare the GPUs while the job runs: nvidia-smi --query-gpu=clocks.sm,temperature.gpu,power.draw --format=csv",
    ),
    Cause(
        "skew",
        _skew_words,
        "time a few steps with even routing forced (Megatron's --moe-router-force-load-balancing)",
    ),
    Cause(
        "host",
        _host_words,
        "profile one step of one rank, and look for gaps in which no kernel runs",
    ),
    Cause(
        "memory",
        _memory_words,
        "print torch.cuda.memory_stats()['num_alloc_retries'] after two steps, and see whether it grows",
    ),
    Cause(
        "kernels",
        lambda plain, slowed, slowdown: f"every GPU's kernels run at {1 / slowdown:.0%} of the predicted speed",
        "run `moesim measure` on one GPU, and give its folder to `moesim validate`",
    ),
    Cause(
        "offload",
        lambda plain, slowed, slowdown: f"copies to the host and its updates take {slowdown:.2f} times as long",
        "profile one step of one rank, and time the copies to the host and the optimizer's step",
    ),
)
CAUSES = {cause.name: cause for cause in _CAUSES}


def explanations(scenario: Scenario, step_time_s: float) -> list[Explanation]:
    """Every cause, in the order of `CAUSES`. A step time alone does not rank them."""
    plain = prepare(without_unexplained(scenario))
    return [explain_step(cause, plain, step_time_s) for cause in CAUSES.values()]


def step_to_explain_s(plain: Step, measured_s: float) -> float:
    is_as_predicted = AS_PREDICTED[0] < measured_s / plain.simulated_s < AS_PREDICTED[1]
    return AS_PREDICTED[1] * plain.simulated_s if is_as_predicted else measured_s


def explain_step(cause: Cause, plain: Step, step_time_s: float) -> Explanation:
    def outcome(size: float | None, words: str) -> Explanation:
        return Explanation(cause.name, cause.title, size, words, cause.measurement)

    @cache
    def step_at(size: float) -> Step:
        return plain if size == usual else plain.with_fault(cause.fault(plain.job.setup), size)

    def miss(size: float) -> float:
        error = step_at(size).simulated_s / step_time_s - 1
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
        return outcome(None, f"the step takes {units.seconds(step_at(limit).simulated_s)} even if {extreme}")
    size = float(brentq(miss, usual, limit, xtol=1e-4))
    return outcome(size, cause.words(plain, step_at(size), size))
