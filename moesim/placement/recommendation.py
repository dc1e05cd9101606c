"""What the results of `place` share, in training and in serving."""

from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from moesim.routing.placement import Placement
from moesim.routing.placement_files import write_placement_file

if TYPE_CHECKING:
    import pandas as pd

    from moesim.scenario.either import AnyScenario

ScoreT = TypeVar("ScoreT")
ScenarioT = TypeVar("ScenarioT", bound="AnyScenario")


@dataclass(frozen=True)
class Recommendation(Generic[ScoreT, ScenarioT]):
    ep: int
    redundant: int
    fitted_on: str
    scored_on: str
    unseen: bool
    """Whether `scores` come from routing that the optimiser did not fit."""
    scores: list[ScoreT]
    gain: float
    """The share of the step saved in `scores`, against the scenario's placement."""
    moves: int
    moved_share: float
    verdict: str
    recommended: str
    """The name in `scores` of the placement to run: the optimised one, or the scenario's own if that is better."""
    caveats: list[str]
    notes: list[str]
    placement: Placement = field(repr=False)
    """The recommended one, which `redundant`, the moves and the figures outside `scores` describe."""
    scenario: ScenarioT = field(repr=False)
    """With this placement, ready for `simulate`."""
    inputs: list[Path] = field(repr=False)

    def score(self, placement: str = "optimised") -> ScoreT:
        return {score.placement: score for score in self.scores}[placement]  # type: ignore[attr-defined]

    def to_dict(self) -> dict[str, Any]:
        return {each.name: _plain(getattr(self, each.name)) for each in fields(self) if each.repr}

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.to_dict()["scores"])

    def write(self, path: str | Path, format: str = "moesim") -> None:
        """Write the recommended placement. `format` is moesim, sglang or trtllm."""
        slots, model = self.placement.slots, self.scenario.model
        write_placement_file(Path(path), slots, model, self.ep, format, self.inputs, self.caveats)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
