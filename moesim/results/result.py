"""What a simulation returns. Names end in their unit."""

from dataclasses import asdict, dataclass, field, fields, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moesim.results.ranges import PricedLeg, Ranges, ranges_of
from moesim.results.timeline import action_rows, task_rows, write_timeline
from moesim.scenario.scenario import Scenario
from moesim.train.budget.leg import Leg
from moesim.train.step import Step

if TYPE_CHECKING:
    import pandas as pd

# The parts of a step, in the order shown, with the words used for them.
PARTS = {
    "attention": "attention kernels",
    "dense_gemm": "dense GEMMs",
    "expert_gemm": "expert GEMMs",
    "elementwise": "norms, casts, permutes",
    "recompute": "recomputation",
    "sm_contention": "SMs lost to transfers",
    "all_to_all": "exposed all-to-all",
    "tp": "exposed TP traffic",
    "cp": "exposed CP traffic",
    "dp": "exposed DP traffic",
    "pp": "exposed PP traffic",
    "offload": "exposed offload",
    "waiting": "waiting on slowest rank",
    "bubble": "pipeline bubble",
    "host": "host overhead",
    "optimizer": "optimizer",
}
# Results on a topology with measured steps have one more.
SHOWN_PARTS = PARTS | {"unexplained": "unexplained"}
NETWORK_CASES = {
    "packed": "on packed nodes",
    "scattered": "on scattered nodes",
    "bad_ecmp_hashes": "in the worst of 20 launches under ECMP",
}
TRAFFIC = {
    "all_to_all": "all-to-all",
    "tp": "TP traffic",
    "cp": "CP traffic",
    "dp": "weights and gradients",
    "pp": "pipeline sends",
    "offload": "offloaded tensors",
}


@dataclass(frozen=True)
class Link:
    """The link that an all-to-all keeps busy the longest."""

    name: str
    kind: str
    gb_per_s: float
    """While an all-to-all runs."""
    limit_gb_per_s: float


@dataclass(frozen=True)
class Bottleneck:
    """The link that all traffic together keeps busy the longest."""

    name: str
    kind: str
    """`nvlink`, `pcie`, `nic`, `uplink` or `host`."""
    busy_s: float
    """At the payload rate that the traffic reaches."""
    busy_share: float
    """Of the step."""
    traffic_s: dict[str, float]
    """`busy_s` by kind of traffic, most first."""


@dataclass(frozen=True)
class AllToAll:
    """Over the step, on the pipeline rank that has the most. Bytes are those that an average GPU sends."""

    exposed_s: float = 0.0
    hidden_s: float = 0.0
    nvlink_bytes: float = 0.0
    nic_bytes: float = 0.0
    nvlink_s: float = 0.0
    """The busiest link of that kind at its full rate. The two kinds work at the same time."""
    nic_s: float = 0.0
    bottleneck_link: Link | None = None


@dataclass(frozen=True)
class HotRank:
    ep_rank: int
    """The position in every expert-parallel group."""
    share_of_excess: float
    """Of all the rows by which the most loaded rank exceeds the mean, the share in which that is this rank."""
    worst_layer: int
    worst_load: float
    """Its rows over the mean in that layer."""
    global_rank: int
    """The first GPU that holds this position for that layer."""


@dataclass(frozen=True)
class Imbalance:
    balanced_step_time_s: float
    cost_s: float
    """Negative where dropped tokens save more than skew costs."""
    expert_imbalance: float = 1.0
    """Max over mean in each layer and micro-batch, averaged over them."""
    rank_imbalance: float = 1.0
    dropped_share: float = 0.0
    hot_ranks: tuple[HotRank, ...] = ()
    """Empty where no rank is hot for long, as under natural routing."""


@dataclass(frozen=True)
class Result:
    name: str
    step_time_s: float
    step_time_interval_s: tuple[float, float]
    """Holds the real time in nine cases of ten."""
    step_time_by_network_s: dict[str, float]
    """Where it depends on luck: with nodes `packed` and `scattered`, and with `bad_ecmp_hashes`."""
    step_time_by_cause_s: dict[str, float]
    """After a calibration on steps: under each cause that would explain them."""
    tokens_per_s: float
    tokens_per_s_per_gpu: float
    tflops_per_gpu: float
    mfu: float
    """Model FLOPs (causal attention, no MTP, no recomputation) over the data sheet's dense BF16 rate."""
    gpus: int
    train_tokens: float
    gpu_hours: float
    days: float
    """Without downtime, as are `gpu_hours` and `cost_usd`."""
    cost_usd: float
    goodput: float
    """`days` over `calendar_days`."""
    calendar_days: float
    """Expected, with checkpoints, failures and waits for repairs."""
    calendar_gpu_hours: float
    """Of the job and its spares."""
    calendar_cost_usd: float
    failures: float
    """Expected."""
    checkpoint_bytes: float
    checkpoint_interval_s: float

    peak_memory_gib: float
    """Allocated on the most loaded GPU."""
    peak_reserved_gib: float
    """With the allocator's slack and the dispatcher's own buffers. It decides `fits`."""
    memory_limit_gib: float
    """The device's memory less the CUDA context and NCCL's buffers."""
    fits: bool
    memory_gib: dict[str, float]
    fullest_rank: int
    host_memory_gib: float
    """What the GPUs of one node offload. It must fit too."""
    trainable_parameters: int

    breakdown_s: dict[str, float]
    """Of the average GPU; sums to the step. A calibration on steps adds `unexplained`, which may be negative."""
    schedule_s: dict[str, float]
    """The same time by pipeline action; sums to the step."""
    all_to_all_s: float
    all_to_all: AllToAll
    bottleneck_link: Bottleneck | None
    """None where nothing is sent."""
    imbalance: Imbalance

    plan: dict[str, Any]
    """Every field, as simulated."""
    layout: str
    limit: str
    """What limits this plan, in plain words."""
    assumptions: list[str]
    uncalibrated: list[str]
    """What no measurement covers, which widens the interval."""
    caveats: list[str]
    """Whatever changes the meaning of these figures, such as dropped tokens."""
    scenario: Scenario = field(repr=False, compare=False)
    step: Step = field(repr=False, compare=False)
    leg: Leg = field(repr=False, compare=False)

    @property
    def priced_leg(self) -> PricedLeg:
        low, high = (seconds / self.step_time_s for seconds in self.step_time_interval_s)
        return PricedLeg(self.leg, self.calendar_cost_usd / self.leg.calendar_s, (low, high))

    @cached_property
    def ranges(self) -> Ranges:
        """Of the calendar. They take a simulation of the failures, so they are found only when asked for."""
        return ranges_of([self.priced_leg], self.scenario.budget.seed)

    def to_dict(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.repr} | asdict(self.ranges)
        return {name: asdict(value) if is_dataclass(value) else value for name, value in values.items()}  # type: ignore[arg-type]

    def breakdown(self) -> "pd.DataFrame":
        return _table(
            [{"part": part, "time_s": s, "share": s / self.step_time_s} for part, s in self.breakdown_s.items()]
        )

    def memory(self) -> "pd.DataFrame":
        """The most loaded GPU of each pipeline rank. `total_gib` is allocated, and `slack_gib` reserved besides."""
        rows = [{f"{part}_gib": size / 2**30 for part, size in rank.parts_bytes.items()} for rank in self.step.memory]
        ranks = _table([{"pipeline_rank": at, **row, "total_gib": sum(row.values())} for at, row in enumerate(rows)])
        reserved_gib = [self.step.reserved_gib(rank) for rank in self.step.memory]
        return ranks.assign(slack_gib=reserved_gib - ranks["total_gib"], reserved_gib=reserved_gib)

    def actions(self) -> "pd.DataFrame":
        """Every pipeline action with its start and end."""
        return _table(action_rows(self.step))

    def tasks(self, pipeline_rank: int, action: int) -> "pd.DataFrame":
        """Inside one action: compute and communication by stream."""
        return _table(task_rows(self.step, pipeline_rank, action))

    def write_timeline(self, path: str | Path) -> None:
        """Chrome trace JSON, which Perfetto opens."""
        write_timeline(self.step, Path(path), self.caveats, self.scenario.input_files())


def _table(rows: list[dict[str, Any]]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(rows)
