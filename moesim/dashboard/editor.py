"""One browser tab's scenario of either kind, and every way in which it changes. It always loads, but may not run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from moesim.base import units
from moesim.base.errors import InputError
from moesim.dashboard.jobs import Job
from moesim.dashboard.limits import check_size, guarded
from moesim.dashboard.link import KEPT, from_link
from moesim.dashboard.portable import portable_document
from moesim.dashboard.store import Store, store_of
from moesim.dashboard.tasks.task import Task
from moesim.routing.placement import count_slots
from moesim.scenario.overrides import apply_changes
from moesim.scenario.scenario import Scenario
from moesim.scenario.serving import ServingScenario
from moesim.serve.experts import BALANCER
from moesim.train.plan.legality import IllegalPlan

MAX_UNDO = 50
LINK = "link"
T = TypeVar("T")
ScenarioT = TypeVar("ScenarioT", Scenario, ServingScenario)


class Message(NamedTuple):
    control: str
    """It is shown beside this one."""
    text: str
    is_error: bool = True


@dataclass
class Editor(Generic[ScenarioT]):
    UPLOADED: ClassVar[tuple[str, ...]] = ("routing.trace", "routing.adapt", "placement")
    """The fields that may name an upload."""

    folder: Path
    start: dict[str, Any]
    scenario: ScenarioT = field(init=False)
    error: Message | None = None
    """Why the scenario cannot run."""
    message: Message | None = None
    """About the last change."""
    earlier: list[ScenarioT] = field(default_factory=list)
    asked: dict[type[Task], Job] = field(default_factory=dict)
    """The jobs that its pages started by themselves."""
    awaited: list[Job] = field(default_factory=list)
    """Those that had not ended when the page that is being drawn looked for their results."""
    _tried: ScenarioT | None = None
    _derived: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        with self.work():
            self.scenario = self.read(self.start)

    def read(self, document: Mapping[str, Any]) -> ScenarioT:
        raise NotImplementedError

    def resolve(self, scenario: ScenarioT) -> None:
        """Work out what the page shows of the scenario, or raise why it cannot run."""
        raise NotImplementedError

    def change_and_repair(self, control: str, changes: Mapping[str, Any]) -> None:
        """Call it inside `attempt`. The plan gives way to a new model or cluster, and the message says how."""
        raise NotImplementedError

    def can_be_repaired(self) -> bool:
        raise NotImplementedError

    def repair(self) -> None:
        with self.attempt(LINK):
            self.change_and_repair(LINK, {})

    def refresh(self) -> None:
        if self._tried is self.scenario:
            return
        try:
            with self.work():
                self.resolve(self.scenario)
            self.error, self._derived = None, {}
        except InputError as error:
            self.error = Message(f"plan.{error.fields[0]}" if isinstance(error, IllegalPlan) else "", str(error))
            if self._tried is None:
                self._resolve_earlier()
        self._tried = self.scenario

    def _resolve_earlier(self) -> None:
        """After a reload, the last scenario that could run is shown again."""
        for scenario in reversed(self.earlier):
            with suppress(InputError), self.work():
                return self.resolve(scenario)
        return None

    def derived(self, name: str, compute: Callable[[], T]) -> T:
        """Something that follows from the last scenario that ran, computed once for it."""
        if name not in self._derived:
            try:
                with self.work():
                    self._derived[name] = compute()
            except InputError as error:  # kept, or every click would wait for it again
                self._derived[name] = error
        if isinstance(found := self._derived[name], InputError):
            raise found
        return found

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

    def checked(self, document: Mapping[str, Any]) -> ScenarioT:
        scenario = self.read(portable_document(self.read(document)))
        check_size(scenario)
        if scenario.placement != BALANCER:
            count_slots(scenario.placement, scenario.model)
        return scenario

    def adopt(self, document: Mapping[str, Any]) -> None:
        """Call it inside `attempt`."""
        scenario = self.checked(document)
        if scenario.document != self.scenario.document:
            self.earlier = self.earlier[1 - MAX_UNDO :]
            self.earlier.append(self.scenario)
            self.scenario = scenario

    def open(self, document: Mapping[str, Any]) -> None:
        with self.attempt(LINK):
            self.adopt(document)

    def change(self, control: str, changes: Mapping[str, Any]) -> None:
        with self.attempt(control):
            self.adopt(apply_changes(self.scenario.document, changes))

    def remark(self, control: str, text: str) -> None:
        """Add to what is said of a change, unless it failed."""
        if not (self.message and self.message.is_error):
            self.message = Message(control, f"{self.message.text} {text}" if self.message else text, is_error=False)

    def remark_on_repair(self, control: str, asked: Mapping[str, Any], legal: Mapping[str, Any]) -> None:
        if moved := [name for name in asked if asked[name] != legal.get(name)]:
            words = (f"{n} {units.setting(asked[n])} → {units.setting(legal.get(n, 'default'))}" for n in moved)
            self.remark(control, f"Changed to stay legal: {', '.join(words)}.")

    def undo(self) -> None:
        if self.earlier:
            self.scenario, self.message = self.earlier.pop(), None

    def resume(self, parameters: Mapping[str, str] | None) -> None:
        """After a reload. `parameters` are the link's, if the link is to a scenario of this kind."""
        last = self.store.histories.get(type(self.scenario), [])
        if parameters is not None:
            self.follow(parameters)
        elif last:
            self.scenario = last[-1]
        self.earlier = last[:-1] if last and last[-1].document == self.scenario.document else last[-MAX_UNDO:]

    def keep_history(self) -> None:
        self.store.histories[type(self.scenario)] = [*self.earlier, self.scenario]

    def step_through_history(self, parameters: Mapping[str, str]) -> None:
        """The browser's Back is an Undo, and its Forward a change like any other."""
        earlier = self.earlier
        self.follow(parameters)
        if self.earlier is earlier:
            self.message = None  # between two pages, Streamlit leaves an entry with the other's scenario
        else:
            found = [at for at, each in enumerate(earlier) if each.document == self.scenario.document]
            self.earlier = earlier[: found[-1]] if found else self.earlier

    def follow(self, parameters: Mapping[str, str]) -> None:
        """Open a link. Uploads do not travel with one."""
        with self.attempt(LINK):
            if KEPT in parameters:
                if parameters[KEPT] not in self.store.long_links:
                    raise InputError("its scenario is too long for a link. Ask the sender for the Scenario file.")
                document = self.store.long_links[parameters[KEPT]]
            else:
                document = from_link(parameters, self.start)
            try:
                self.adopt(document)
            except InputError as error:
                try:
                    self.adopt(apply_changes(document, dict.fromkeys(self.UPLOADED)))
                except InputError:
                    raise error from None
                self.message = Message(
                    LINK,
                    "This link names a trace or a placement that was not uploaded in this browser, so both are left "
                    "out and the numbers differ from the sender's. Upload them, or ask the sender for a work file.",
                )
                return
        if self.message:
            self.message = Message(LINK, f"The link was not opened: {self.message.text}")


AnyEditor = Editor[Any]
