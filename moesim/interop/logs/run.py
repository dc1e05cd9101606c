"""What a log tells of one run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moesim.scenario.overrides import Overrides
from moesim.scenario.scenario import Scenario, load


@dataclass(frozen=True)
class LoggedRun:
    path: Path
    document: dict[str, Any]
    """The scenario as a file would hold it, as far as the log tells."""
    missing: tuple[str, ...] = ()
    """What a scenario still needs, each as a sentence that says how to give it."""
    step_time_s: float | None = None
    """The median after warm-up."""
    step_time_spread_s: float | None = None
    """The interquartile range of the same entries."""
    steps_used: int = 0
    warmup_steps: int = 0
    step_times_s: tuple[float, ...] = ()
    """Every entry, those of the warm-up first."""
    peak_allocated_gib: float | None = None
    peak_reserved_gib: float | None = None
    allocator_retries: int = 0
    timers_s: dict[str, float] = field(default_factory=dict)
    """Megatron's timers by name: the slowest rank's seconds in a steady step."""
    notes: tuple[str, ...] = ()

    def scenario(self, overrides: Overrides | None = None) -> Scenario:
        return load(self.document, overrides or ())
