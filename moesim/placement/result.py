"""What `place` returns."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moesim.placement.scoring import Score
from moesim.routing.placement import Placement
from moesim.routing.placement_files import write_placement_file
from moesim.scenario.scenario import Scenario

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class PlacementResult:
    step_time_s: float
    """On the scenario's whole routing, as `simulate` gives it with this placement."""
    contiguous_step_time_s: float
    ep: int
    redundant: int
    fitted_on: str
    scored_on: str
    unseen: bool
    """Whether `scores` come from routing that the optimiser did not fit."""
    scores: list[Score]
    gain: float
    """The share of the step saved in `scores`, against the scenario's placement."""
    moves: int
    moved_share: float
    moved_bytes: float
    move_time_s: float
    break_even_steps: int | None
    verdict: str
    recommended: str
    """The name in `scores` of the placement to run: the optimised one, or the scenario's own if that is better."""
    caveats: list[str]
    notes: list[str]
    placement: Placement = field(repr=False)
    """The recommended one, which `step_time_s`, `redundant` and the moves describe."""
    scenario: Scenario = field(repr=False)
    """With this placement, ready for `simulate`."""
    inputs: list[Path] = field(repr=False)

    def score(self, placement: str = "optimised") -> Score:
        return {score.placement: score for score in self.scores}[placement]

    def to_dict(self) -> dict[str, Any]:
        plain = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        return plain | {"scores": [asdict(score) for score in self.scores]}

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.to_dict()["scores"])

    def write(self, path: str | Path, format: str = "moesim") -> None:
        """Write the recommended placement. `format` is moesim, sglang or trtllm."""
        slots, model = self.placement.slots, self.scenario.model
        write_placement_file(Path(path), slots, model, self.ep, format, self.inputs, self.caveats)
