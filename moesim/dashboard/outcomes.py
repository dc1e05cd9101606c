"""Jobs on the page: their progress, and their results beside the scenario that produced them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import streamlit as st

from moesim.base import units
from moesim.base.schema import Record
from moesim.dashboard.controls import setting
from moesim.dashboard.editor import AnyEditor
from moesim.dashboard.jobs import CANCELLED, Job
from moesim.dashboard.store import store_of
from moesim.dashboard.tasks.plans import with_choices
from moesim.dashboard.tasks.task import Task
from moesim.dashboard.text import message, plain
from moesim.dashboard.visit import Visit
from moesim.search.ranking import RankedPlan

POLL_S = 0.4
PATIENCE_S = 1.0
"""How long a page waits for a result that is usually quick, before it draws the last one as out of date."""
IDLE_POLL_S = 600
MAX_NAMED_DIFFERENCES = 5
MAX_VALUE_CHARACTERS = 40
_SHORT_FORMS = {"model": "base", "topology": "base", "routing": "policy"}


def start(visit: AnyEditor, task: Task, scenario: Any, patience_s: float = 0) -> Job:
    job = visit.store.start(task, scenario)
    if not job.ended.wait(patience_s):
        visit.awaited.append(job)
    return job


def watch(visit: AnyEditor) -> None:
    """Progress bars. The page is drawn again when a job that it awaits has ended, even while it was being drawn."""
    store = visit.store
    watched = list({type(job.task): job for job in (*visit.awaited, *store.active())}.values())

    # A page with a timer also runs as soon as a dropped connection is back, and so is ready for the next change.
    @st.fragment(run_every=POLL_S if watched else IDLE_POLL_S)
    def bars() -> None:
        store_of(store.folder)
        if any(job.ended.is_set() for job in watched):
            st.rerun()
        for job in watched:
            name = type(job.task).__name__
            with st.container(horizontal=True, vertical_alignment="center", key=f"job-{name}"):
                state = "waits for its turn" if job.is_waiting else "is running"
                st.progress(job.share, plain(f"The {job.task.title} {state}. {job.line}"))
                st.button("Cancel", key=f"cancel-{name}", on_click=job.cancel)

    bars()


def _by_field(document: Mapping[str, Any]) -> dict[str, Any]:
    fields = {}
    for key, value in document.items():
        section = value if isinstance(value, Mapping) else {_SHORT_FORMS.get(key): value}
        for name, each in section.items():
            fields[key if name == _SHORT_FORMS.get(key) else f"{key}.{name}"] = each
    return fields


def _changed(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for name in {**before, **now}:
        if before.get(name) != now.get(name):
            was, stands = (units.setting(each.get(name, "default")) or "empty" for each in (before, now))
            is_short = max(len(was), len(stands)) <= MAX_VALUE_CHARACTERS and "/" not in was + stands  # nor an upload
            yield f"{name} was {was} and is now {stands}" if is_short else f"{name} changed"


def _options(task: Record) -> dict[str, Any]:
    options = task.model_dump(mode="json")
    return {name.replace("_", " "): value for name, value in options.items() if value is not None}


def differences(job: Job, scenario: Any, task: Task | None = None) -> list[str]:
    """Why its result is not that of `scenario` and `task`, in words. Empty if it is."""
    now, *held = (
        _by_field(job.task.depends_on(document))
        for document in (*(each.document if each else {} for each in (scenario, job.scenario)), *job.led_to)
    )
    of_scenario = min((list(_changed(each, now)) for each in held), key=len)
    return [*of_scenario, *_changed(_options(job.task), _options(task or job.task))]


def current(visit: AnyEditor, task: Task, scenario: Any) -> Job | None:
    """A job with the result for these: the visitor's last, or this tab's own, which another tab may have replaced."""
    jobs = (visit.store.finished(type(task)), visit.asked.get(type(task)))
    return next((job for job in jobs if job and job.has_result and not differences(job, scenario, task)), None)


def failure(visit: AnyEditor, task: Task, scenario: Any) -> None:
    """Says why, if the last job was for these and gave no result."""
    last = visit.store.jobs.get(type(task))
    if last and last.error and not differences(last, scenario, task):
        say = st.info if last.error == CANCELLED else st.error
        say(f"**The {task.title} gave no result:** {message(last.error)}")


@contextmanager
def outcome(visit: AnyEditor, task: Task, scenario: Any) -> Iterator[Job | None]:
    """Gives the last finished job of this kind, if any. `task` and `scenario` are those now on screen.

    What the block draws is dimmed, under a notice, if the job had others.
    """
    kind = type(task)
    job = current(visit, task, scenario) or visit.store.finished(kind)
    changed = differences(job, scenario, task) if job else []
    with st.container():
        failure(visit, task, scenario)
        if job and changed:
            _out_of_date(visit, job, changed, scenario)
    with st.container(key=f"{'stale' if changed else 'current'}-{kind.__name__}"):
        yield job


def _out_of_date(visit: AnyEditor, job: Job, changed: list[str], scenario: Any) -> None:
    more = len(changed) - MAX_NAMED_DIFFERENCES
    words = "; ".join([*changed[:MAX_NAMED_DIFFERENCES], *([f"{more} more"] if more > 0 else [])])
    name = type(job.task).__name__
    with st.container(horizontal=True, vertical_alignment="center", key=f"outdated-{name}"):
        st.warning(f"**This {job.task.title} is out of date:** {plain(words)}.", icon=":material/history:")
        if job.scenario and differences(job, scenario):
            reopen = partial(visit.open, job.scenario.document)
            st.button("Open its scenario", key=f"reopen-{name}", on_click=reopen)


def use(visit: AnyEditor, job: Job, control: str, change: Callable[[], None]) -> None:
    """Change the scenario by a job's result. One that was up to date stays so."""
    with visit.attempt(control):
        was_current = not differences(job, visit.scenario)
        change()
        if was_current and visit.scenario.document not in job.led_to:
            job.led_to.append(visit.scenario.document)


def open_plan(visit: Visit, job: Job, found: RankedPlan) -> None:
    """What has changed since the search stays. Otherwise its own scenario is the base, and not the last plan opened."""

    def change() -> None:
        base = visit.scenario if differences(job, visit.scenario) else job.scenario
        visit.adopt(with_choices(base.document, job.scenario, found.scenario))

    use(visit, job, "search", change)


def keep_current(visit: AnyEditor, task: Task, scenario: Any, patience_s: float = 0) -> None:
    """For a result that needs no button: start its job, unless the last one was the same.

    A tab asks only once by itself, or two tabs with different scenarios would replace each other's job for ever.
    """
    kind = type(task)
    jobs = (current(visit, task, scenario), visit.store.jobs.get(kind), visit.asked.get(kind))
    job = next((each for each in jobs if each and not differences(each, scenario, task)), None)
    if not job or (job.error and st.button(f"Run the {task.title} again", key=f"again-{kind.__name__}")):
        job = start(visit, task, scenario, patience_s)
    visit.asked[kind] = job


def last_option(visit: AnyEditor, default: Task, name: str) -> Any:
    """Of the last job of that kind, if there was one."""
    last = visit.store.jobs.get(type(default))
    value = getattr(last.task if last else default, name)
    return list(value) if isinstance(value, tuple) else value


def option(visit: AnyEditor, default: Task, name: str, options: Sequence[Any] | None = None) -> dict[str, Any]:
    """Arguments for the control of one of a task's fields. Until it is touched, it shows that of the last job."""
    return setting(visit, f"{type(default).__name__}-{name}", last_option(visit, default, name), options)
