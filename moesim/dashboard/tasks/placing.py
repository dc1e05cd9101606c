"""An optimised placement of a training scenario."""

from dataclasses import dataclass

from moesim.base.schema import CountOrZero
from moesim.dashboard.tasks.task import Context, Task
from moesim.placement.place import place
from moesim.placement.result import PlacementResult
from moesim.results.loads import Loads, loads_of
from moesim.routing.placement import count_slots
from moesim.scenario.scenario import Scenario
from moesim.train.step import prepare


@dataclass(frozen=True)
class Optimised:
    found: PlacementResult
    before_s: float
    """The step with the scenario's own placement, on its whole routing."""
    before: Loads
    after: Loads
    starts_anew: bool
    """From the contiguous placement, since the scenario's has more redundant experts than were asked for."""


class Place(Task):
    title = "placement"
    redundant: CountOrZero = 0

    def run(self, scenario: Scenario, context: Context) -> Optimised:
        step = prepare(scenario)
        # `place` keeps the scenario's placement where that is faster, as one with more copies tends to be.
        starts_anew = count_slots(scenario.placement, scenario.model) > scenario.model.experts + self.redundant
        start = scenario.override({"placement": "contiguous"}) if starts_anew else scenario
        found = place(start, redundant=self.redundant, progress=context.progress)
        return Optimised(found, step.seconds, loads_of(step.job), loads_of(prepare(found.scenario).job), starts_anew)
