"""What `place` returns for a service."""

from dataclasses import dataclass

from moesim.placement.recommendation import Recommendation
from moesim.placement.serving.pause import Pause
from moesim.placement.serving.scoring import ServingScore
from moesim.scenario.serving import ServingScenario


@dataclass(frozen=True)
class ServingPlacementResult(Recommendation[ServingScore, ServingScenario]):
    phase: str
    step_tokens: int
    """Of the whole expert-parallel group, in the step that was shortened."""
    field: str
    """Of the scenario, that takes the file: `placement` or `prefill_placement`."""
    settings: dict[str, str | int]
    """Other fields to set with it, as `scenario` has them."""
    before: ServingScore
    after: ServingScore
    """Both on the scenario's whole routing, as `simulate` gives them with its own placement and with this one."""
    speedup: float
    """Of the service in `scores`: in throughput, or in a request's time where arrivals set the throughput."""
    pause: Pause | None
    break_even_s: float | None
    """Of serving, until the gain has made up for the estimated pause."""
    break_even_range_s: tuple[float, float] | None
    """The same for the wire time and for the high figure."""
