"""One browser tab's serving scenario. Its deployment is resolved here, and simulated in a worker."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from moesim.base.errors import InputError
from moesim.base.schema import parse
from moesim.dashboard.editor import Editor
from moesim.routing.placement import resolve_placement
from moesim.scenario.overrides import apply_changes
from moesim.scenario.serving import ServingScenario, serving_from_document
from moesim.scenario.written import is_serving
from moesim.serve.experts import SERVED_PLACEMENTS
from moesim.serve.fields import PREFILL_FIELDS, Deployment, Workload
from moesim.serve.service import Service

Fields = dict[str, Any]
LAYOUT = (
    *("prefill_gpus", "pp", "tp", "dp", "ep", "etp", "replicas", *PREFILL_FIELDS),
    *("dispatcher", "two_batch_overlap", "redundant_experts", "accepted_tokens"),
)
"""The fields that give way to a change. The last go first."""
_ONE_REQUEST = Workload(requests=1)
_REPLICAS_OF = dict.fromkeys(("tp", "dp", "ep", "etp"), "replicas") | dict.fromkeys(
    ("prefill_tp", "prefill_dp", "prefill_ep"), "prefill_replicas"
)


@dataclass
class ServingVisit(Editor[ServingScenario]):
    UPLOADED = (*Editor.UPLOADED, "prefill_placement", "workload.trace")

    service: Service | None = None
    """Of the last scenario that was legal."""

    def read(self, document: Mapping[str, Any]) -> ServingScenario:
        if not is_serving(document):
            raise InputError("this is no serving scenario, which has `serve` or `workload`. Open it on the Plan page.")
        return serving_from_document(document, self.folder)

    def resolve(self, scenario: ServingScenario) -> None:
        self.service = _service(scenario)

    def change_and_repair(self, control: str, changes: Mapping[str, Any]) -> None:
        changed = self.read(apply_changes(self.scenario.document, changes))
        self._adopt_fields(control, changed, changed.serve.given(), _repaired(changed, changed.serve.given(), LAYOUT))

    def with_value(self, name: str, value: Any) -> Fields | None:
        """The legal deployment with that value that changes least. A new degree keeps the size of a replica."""
        fields, order = self.scenario.serve.given() | {name: value}, [each for each in LAYOUT if each != name]
        if (replicas := _REPLICAS_OF.get(name)) and self.service and not self.error:
            fields[replicas] = getattr(self.service.serve, replicas)
            order.insert(2, order.pop(order.index(replicas)))
        return _repaired(self.scenario, fields, order)

    def choose(self, name: str, value: Any) -> None:
        with self.attempt(control := f"serve.{name}"):
            asked = self.scenario.serve.given() | {name: value}
            self._adopt_fields(control, self.scenario, asked, self.with_value(name, value))

    def takes(self, changes: Mapping[str, Any]) -> bool:
        """Whether some deployment is legal after these."""
        try:
            changed = self.read(apply_changes(self.scenario.document, changes))
        except InputError:
            return False
        return _repaired(changed, changed.serve.given(), LAYOUT) is not None

    def can_be_repaired(self) -> bool:
        return self.takes({})

    def _adopt_fields(self, control: str, scenario: ServingScenario, asked: Fields, legal: Fields | None) -> None:
        self.adopt({**scenario.document, "serve": asked if legal is None else legal})
        if legal is not None:
            opened = {name: each for name, each in asked.items() if each is not None and name not in legal}
            resolved = _service(self.scenario).serve.model_dump(mode="json", exclude_none=True)
            self.remark_on_repair(control, opened, resolved)


def _service(scenario: ServingScenario) -> Service:
    service = Service(scenario)
    for pool in service.pools:
        if (placement := service.placement_of(pool)) not in SERVED_PLACEMENTS:
            resolve_placement(placement, scenario.model, pool.ep)
    return service


def _repaired(scenario: ServingScenario, fields: Fields, order: Sequence[str]) -> Fields | None:
    """Leaves open as few of `order` as it must, from its end. None if no deployment is legal."""
    brief = replace(scenario, workload=_ONE_REQUEST)

    def without(opened: Sequence[str]) -> Fields | None:
        kept = {name: value for name, value in fields.items() if name not in opened and value is not None}
        with suppress(InputError):
            _service(replace(brief, serve=parse(Deployment, kept)))
            return kept
        return None

    given = [name for name in order if fields.get(name) is not None]
    for first in range(len(given), -1, -1):
        if without(opened := given[first:]) is not None:
            for name in given[first + 1 :]:
                if without(fewer := [each for each in opened if each != name]) is not None:
                    opened = fewer
            return without(opened)
    return None
