"""One browser tab's scenario, and every way in which it changes. It always loads, though its plan may be illegal."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from moesim.base import units
from moesim.base.errors import InputError
from moesim.dashboard.limits import check_size, guarded
from moesim.dashboard.link import KEPT, from_link
from moesim.dashboard.portable import portable_document
from moesim.dashboard.store import Store, store_of
from moesim.results.result import Result
from moesim.results.simulate import simulate
from moesim.routing.placement import count_slots
from moesim.scenario.overrides import apply_changes
from moesim.scenario.scenario import Scenario, from_document
from moesim.train.plan.choices import Choices
from moesim.train.plan.fields import Plan
from moesim.train.plan.legality import IllegalPlan

MAX_UNDO = 50
LINK = "link"
T = TypeVar("T")


class Message(NamedTuple):
    control: str
    """It is shown beside this one."""
    text: str
    is_error: bool = True


@dataclass
class Visit:
    folder: Path
    start: dict[str, Any]
    scenario: Scenario = field(init=False)
    result: Result | None = None
    """Of the last scenario that could be simulated."""
    error: Message | None = None
    """Why the present one cannot."""
    message: Message | None = None
    """About the last change."""
    earlier: list[Scenario] = field(default_factory=list)
    _tried: Scenario | None = None
    _derived: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        with self.work():
            self.scenario = from_document(self.start, self.folder)

    @property
    def store(self) -> Store:
        return store_of(self.folder)

    @property
    def kept(self) -> dict[str, Any]:
        return self.store.kept

    def work(self) -> AbstractContextManager[None]:
        return guarded(self.folder)

    @contextmanager
    def attempt(self, control: str) -> Iterator[None]:
        """A change that fails leaves a message beside `control`, and everything else as it was."""
        self.message = None
        try:
            with self.work():
                yield
        except InputError as error:
            self.message = Message(control, str(error))

    def checked(self, document: Mapping[str, Any]) -> Scenario:
        scenario = from_document(portable_document(from_document(document, self.folder)), self.folder)
        check_size(scenario)
        count_slots(scenario.placement, scenario.model)
        return scenario

    def adopt(self, document: Mapping[str, Any]) -> None:
        """Call it inside `attempt`."""
        scenario = self.checked(document)
        if scenario.document != self.scenario.document:
            self.earlier, self.scenario = [*self.earlier[1 - MAX_UNDO :], self.scenario], scenario

    def open(self, document: Mapping[str, Any]) -> None:
        with self.attempt(LINK):
            self.adopt(document)

    def change(self, control: str, changes: Mapping[str, Any]) -> None:
        with self.attempt(control):
            self.adopt(apply_changes(self.scenario.document, changes))

    def change_and_repair(self, control: str, changes: Mapping[str, Any]) -> None:
        """Call it inside `attempt`. The plan gives way to a new model or cluster, and the message says how."""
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
        if moved := [name for name in before if before[name] != after.get(name)]:
            words = (f"{n} {units.setting(before[n])} → {units.setting(after.get(n, 'default'))}" for n in moved)
            self.remark(control, f"Changed to stay legal: {', '.join(words)}.")

    def remark(self, control: str, text: str) -> None:
        """Add to what is said of a change, unless it failed."""
        if not (self.message and self.message.is_error):
            self.message = Message(control, f"{self.message.text} {text}" if self.message else text, is_error=False)

    def repair(self) -> None:
        with self.attempt(LINK):
            self.change_and_repair(LINK, {})

    def undo(self) -> None:
        if self.earlier:
            self.scenario, self.message = self.earlier.pop(), None

    def step_through_history(self, parameters: Mapping[str, str]) -> None:
        """The browser's Back is an Undo, and its Forward a change like any other."""
        earlier = self.earlier
        self.follow(parameters)
        if self.earlier is not earlier:
            found = [at for at, each in enumerate(earlier) if each.document == self.scenario.document]
            self.earlier = earlier[: found[-1]] if found else self.earlier

    def follow(self, parameters: Mapping[str, str]) -> None:
        """Open a link. Uploads do not travel with one."""
        with self.attempt(LINK):
            if KEPT in parameters:
                if parameters[KEPT] not in self.store.long_links:
                    raise InputError("Its scenario is too long for a link. Ask the sender for the Scenario file.")
                document = self.store.long_links[parameters[KEPT]]
            else:
                document = from_link(parameters, self.start)
            try:
                self.adopt(document)
            except InputError:
                trace = {"routing.trace": None, "routing.adapt": None}
                self.adopt(apply_changes(document, trace | {"placement": None}))
                self.message = Message(
                    LINK,
                    "This link names a trace or a placement that was not uploaded in this browser, so both are left "
                    "out and the numbers differ from the sender's. Upload them under Routing and placement.",
                )
                return
        if self.message:
            self.message = Message(LINK, f"The link was not opened. {self.message.text}")

    def pin(self, result: Result) -> None:
        self.store.pin(result)

    @property
    def plan(self) -> Plan:
        """With the degrees that were left open held where they were resolved, so that a control changes one thing."""
        plan = self.scenario.plan
        if self.result and not self.error and not plan.names_a_degree:
            return plan.replace(tp=self.result.plan["tp"], pp=self.result.plan["pp"])
        return plan

    def refresh(self) -> None:
        if self._tried is self.scenario:
            return
        try:
            with self.work():
                self.result, self.error, self._derived = simulate(self.scenario), None, {}
        except InputError as error:
            self.error = Message(f"plan.{error.fields[0]}" if isinstance(error, IllegalPlan) else "", str(error))
        self._tried = self.scenario

    def derived(self, name: str, compute: Callable[[], T]) -> T:
        """Something that follows from the result, computed once for it."""
        if name not in self._derived:
            try:
                with self.work():
                    self._derived[name] = compute()
            except InputError as error:  # kept, or every click would wait for it again
                self._derived[name] = error
        if isinstance(found := self._derived[name], InputError):
            raise found
        return found


def choices_of(scenario: Scenario) -> Choices:
    return Choices(scenario.model, scenario.topology, scenario.gpus, count_slots(scenario.placement, scenario.model))
