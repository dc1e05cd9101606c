"""What Megatron's timers show. It prints them with --timing-log-level 1 or 2, each for its slowest rank."""

from collections.abc import Iterator

from moesim.base import units
from moesim.diagnosis.evidence import LEAST_SHARE
from moesim.diagnosis.findings import Finding, shown
from moesim.diagnosis.measured import Measured
from moesim.results.result import Result
from moesim.results.timeline import transfers_s

_DATA_PARALLEL = ("all-grads-sync", "params-all-gather")


def from_timers(result: Result | None, measured: Measured) -> list[Finding]:
    """The largest first."""
    if not (measured.timers_s and measured.step_time_s):
        return []
    notable = (each for each in _findings(result, measured) if each.seconds >= LEAST_SHARE * measured.step_time_s)
    return sorted(notable, key=lambda finding: -finding.seconds)


def _findings(result: Result | None, measured: Measured) -> Iterator[Finding]:
    if seconds := measured.timers_s.get("batch-generator"):
        yield shown("data_loader", seconds, f"Megatron's timer batch-generator takes {units.seconds(seconds)} a step")
    if result and (names := [name for name in _DATA_PARALLEL if name in measured.timers_s]):
        # By default these timers start after a barrier, so they hold no wait for a slow rank.
        seconds = sum(measured.timers_s[name] for name in names)
        usual_s = max(transfers_s(result.step, stage)["dp"] for stage in range(result.plan["pp"]))
        evidence = (
            f"Megatron's timer {' + '.join(names)} takes {units.seconds(seconds)} a step, against "
            f"{units.seconds(usual_s)} predicted for all data-parallel traffic"
        )
        yield shown("fabric", seconds - usual_s, evidence)
