"""A stretch of training at one step time, and its expected calendar time in closed form."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, exp, expm1, floor, lgamma, log, sqrt

from moesim.train.budget.checkpoint import Checkpoint
from moesim.train.budget.fields import Budget

DAY_S = 86_400
LARGEST_EXPONENT = 300  # far past any run that ends, and still a float
HOPELESS_SLOWDOWN = 100
LONG_RUN_FAILURES = 2000


@dataclass(frozen=True)
class Leg:
    """Failures are a Poisson process. Each loses the work since the last stored checkpoint, and one that strikes
    during a recovery starts it again. Saves run one at a time, and the leg ends when its last is stored."""

    work_s: float
    interval_s: float
    """Of work between checkpoints."""
    checkpoint: Checkpoint
    failures_per_s: float
    recovery_s: float
    """Detection, restart and load."""
    spare_nodes: int | None = None
    repair_s: float = 0.0
    launch_s: float = 0.0
    """Before the first step."""
    starts_with_all_spares: bool = True

    @property
    def checkpoints(self) -> int:
        return max(ceil(self.work_s / self.interval_s - 1e-9), 1)

    @property
    def last_work_s(self) -> float:
        """Between the last two checkpoints."""
        return max(self.work_s - (self.checkpoints - 1) * self.interval_s, 0)

    def first_stored_s(self, work_s: float) -> float:
        """From the job's first step until a checkpoint after `work_s` is stored."""
        return work_s + self.checkpoint.stall_s + self.checkpoint.background_s

    def next_stored_s(self, work_s: float) -> float:
        """From one stored checkpoint to the next."""
        return max(work_s, self.checkpoint.background_s) + self.checkpoint.stall_s

    def _expected_s(self, undisturbed_s: float, work_s: float) -> float:
        """Until the next stored checkpoint: `undisturbed_s`, or after any failure a recovery and all of `work_s`."""
        rate = self.failures_per_s
        if rate * undisturbed_s < 1e-200:
            return undisturbed_s
        retry_s = self.recovery_s + self.first_stored_s(work_s)
        return -expm1(-rate * undisturbed_s) / rate * exp(min(rate * retry_s, LARGEST_EXPONENT))

    @cached_property
    def running_s(self) -> float:
        """The expected time, without waits for a repair."""
        first_s = min(self.interval_s, self.work_s)
        seconds = self._expected_s(self.launch_s + self.first_stored_s(first_s), first_s)
        if self.checkpoints > 1:
            seconds += (self.checkpoints - 2) * self._expected_s(self.next_stored_s(self.interval_s), self.interval_s)
            seconds += self._expected_s(self.next_stored_s(self.last_work_s), self.last_work_s)
        return seconds

    @property
    def failures(self) -> float:
        """Expected."""
        return self.failures_per_s * self.running_s

    @cached_property
    def calendar_s(self) -> float:
        """Expected."""
        if not self.failures or self.spare_nodes is None:
            return self.running_s
        group = self.spare_nodes + 1
        # In the long run, the job waits while every spare and one more node are in repair: Erlang's loss system.
        repairs = self.failures / group * _erlang_loss(self.spare_nodes, self.failures_per_s * self.repair_s)
        if self.starts_with_all_spares and self.spare_nodes and self.failures < LONG_RUN_FAILURES:
            repairs = min(repairs, _whole_groups(self.failures, group))  # only each such group can exhaust the spares
        return self.running_s + repairs * self.repair_s

    @property
    def retry_s(self) -> float:
        """From a failure to the next stored checkpoint."""
        return self.recovery_s + self.first_stored_s(min(self.interval_s, self.work_s))

    @property
    def is_hopeless(self) -> bool:
        """Failures come so fast that the job hardly ever gets from one checkpoint to the next."""
        return exp(-self.failures_per_s * self.retry_s) < 1 / HOPELESS_SLOWDOWN


def _erlang_loss(servers: int, load: float) -> float:
    """The share of the time in which all are busy."""
    share = 1.0
    for count in range(1, servers + 1):
        share = load * share / (count + load * share)
        if share < 1e-15:
            return 0.0
    return share


def _whole_groups(mean: float, group: int) -> float:
    """The expected number in a Poisson count."""
    reach = 5 * sqrt(mean) + 5
    counts = range(max(int(mean - reach), group), int(mean + reach))
    return sum(count // group * exp(count * log(mean) - mean - lgamma(count + 1)) for count in counts)


def best_interval_s(failures_per_s: float, stall_s: float) -> float:
    """Daly's estimate. Its first term is Young's, the root of twice the stall times the time between failures."""
    half = failures_per_s * stall_s / 2
    if half >= 1:
        return 1 / failures_per_s
    return sqrt(2 * stall_s / failures_per_s) * (1 + sqrt(half) / 3 + half / 9) - stall_s


def leg_of(budget: Budget, nodes: int, checkpoint: Checkpoint, work_s: float, step_s: float) -> Leg:
    rate = budget.failures_per_1000_node_days / 1000 * nodes / DAY_S
    recovery_s = budget.detection_s + budget.restart_s + checkpoint.load_s
    saves_once = Leg(work_s, work_s, checkpoint, rate, recovery_s, budget.spare_nodes, budget.repair_hours * 3600)
    if budget.checkpoint_interval_s:
        return replace(saves_once, interval_s=max(round(budget.checkpoint_interval_s / step_s), 1) * step_s)
    if not rate:
        return saves_once
    # A shorter interval than a save takes would only wait for that save.
    steps = min(max(best_interval_s(rate, checkpoint.stall_s), checkpoint.background_s), work_s) / step_s
    legs = [replace(saves_once, interval_s=max(whole, 1) * step_s) for whole in (floor(steps), ceil(steps))]
    return min([*legs, saves_once], key=lambda leg: leg.running_s)
