"""What `place` returns for training."""

from dataclasses import dataclass

from moesim.placement.recommendation import Recommendation
from moesim.placement.scoring import Score
from moesim.scenario.scenario import Scenario


@dataclass(frozen=True)
class PlacementResult(Recommendation[Score, Scenario]):
    step_time_s: float
    """On the scenario's whole routing, as `simulate` gives it with this placement."""
    contiguous_step_time_s: float
    moved_bytes: float
    move_time_s: float
    break_even_steps: int | None
