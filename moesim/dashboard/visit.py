"""One browser tab's training scenario, with its result."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from moesim.base.errors import InputError
from moesim.dashboard.editor import Editor
from moesim.results.result import Result
from moesim.results.simulate import simulate
from moesim.routing.placement import count_slots
from moesim.scenario.overrides import apply_changes
from moesim.scenario.scenario import Scenario, from_document
from moesim.scenario.written import is_serving
from moesim.train.plan.choices import Choices
from moesim.train.plan.fields import Plan


@dataclass
class Visit(Editor[Scenario]):
    result: Result | None = None
    """Of the last scenario that could be simulated."""

    def read(self, document: Mapping[str, Any]) -> Scenario:
        if is_serving(document):
            raise InputError("this is a serving scenario. Open it on the Serve page.")
        return from_document(document, self.folder)

    def resolve(self, scenario: Scenario) -> None:
        self.result = simulate(scenario)

    def change_and_repair(self, control: str, changes: Mapping[str, Any]) -> None:
        document = apply_changes(self.scenario.document, changes)
        changed = from_document(document, self.folder)
        self._adopt_plan(control, document, changed.plan, choices_of(changed).repaired(changed.plan))

    def choose(self, name: str, value: Any) -> None:
        """One of the legal values of a plan field."""
        with self.attempt(f"plan.{name}"):
            asked = self.plan.replace(**{name: value})
            legal = choices_of(self.scenario).with_value(asked, name, value)
            self._adopt_plan(f"plan.{name}", self.scenario.document, asked, legal)

    def _adopt_plan(self, control: str, document: Mapping[str, Any], asked: Plan, legal: Plan | None) -> None:
        before, after = asked.given(), (legal or asked).given()
        self.adopt({**document, "plan": after})
        self.remark_on_repair(control, before, after)

    @property
    def plan(self) -> Plan:
        """With the degrees that were left open held where they were resolved, so that a control changes one thing."""
        plan = self.scenario.plan
        if self.result and not self.error and not plan.names_a_degree:
            return plan.replace(tp=self.result.plan["tp"], pp=self.result.plan["pp"])
        return plan

    def can_be_repaired(self) -> bool:
        choices = choices_of(self.scenario)
        return bool(choices.error(self.scenario.plan) and choices.repaired(self.scenario.plan))


def choices_of(scenario: Scenario) -> Choices:
    return Choices(scenario.model, scenario.topology, scenario.gpus, count_slots(scenario.placement, scenario.model))
