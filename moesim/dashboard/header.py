"""The title of the open scenario, and the buttons that act on all of it."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import streamlit as st

from moesim.base import units
from moesim.dashboard import archives, work_file
from moesim.dashboard.controls import file_box
from moesim.dashboard.editor import LINK, AnyEditor
from moesim.dashboard.portable import SCENARIO_FILE, bundle, named_files
from moesim.dashboard.serving_visit import ServingVisit
from moesim.dashboard.store import MAX_PINS
from moesim.dashboard.text import errors_shown, plain
from moesim.dashboard.visit import Visit
from moesim.results.result import Result
from moesim.results.serving.explain import describe_deployment
from moesim.scenario.either import AnyScenario
from moesim.scenario.serving import ServingScenario
from moesim.search.wording import describe_fine_tuning, describe_plan
from moesim.serve.service import Service

_FITTED = {"constants": "own constants", "unexplained": "calibrated on steps"}
# The comment makes each script new, and so run. The button may be drawn a moment after it.
_CLICK = """<script>(function press(tries) { // %s
    const box = document.querySelector(".st-key-hidden-%s"), button = box?.querySelector("button");
    if (box) box.parentElement.style.display = "none";
    if (button) button.click(); else if (tries) setTimeout(press, 50, tries - 1);
})(200)</script>"""


def _details(scenario: AnyScenario) -> Iterator[str]:
    """Whatever the title leaves unsaid, so that a screen shared in a meeting tells what it shows."""
    files = named_files(scenario)
    if scenario.model.experts:
        yield f"trace {files['routing'].name}" if "routing" in files else f"{scenario.routing.policy} routing"
    if scenario.placement != "contiguous":
        yield f"placement {Path(str(scenario.placement)).name}"
    for entry in (scenario.document["model"], scenario.document["topology"]):
        if isinstance(entry, dict) and "base" in entry:
            for name, value in entry.items():
                if name in _FITTED:
                    yield _FITTED[name]
                elif name not in ("base", "name", "assumptions", "notes"):
                    yield (
                        f"{name} changed"
                        if isinstance(value, list | dict)
                        else f"{name} {units.setting(value)}".removesuffix(".0")
                    )


def training(visit: Visit, result: Result, serving: ServingVisit) -> None:
    """A click may come with a value that was typed and not confirmed. So Pin and the downloads act here, after that
    value has, and not in callbacks or on what was drawn before."""
    if st.session_state.get("pin"):
        _pin(visit, result)
    plan = (describe_plan(result.plan), result.plan["precision"], *describe_fine_tuning(result.plan))
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        _title(result.scenario, plan, result.fits)
        about = f"Keep up to {MAX_PINS} plans side by side, under Search."
        st.button("Pinned" if visit.store.is_pinned(result) else "Pin", "pin", about, icon=":material/push_pin:")
        _buttons(visit, visit, serving)


def serving(visit: ServingVisit, service: Service, training: Visit) -> None:
    assert isinstance(service.setup, ServingScenario)
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        _title(service.setup, (describe_deployment(service), _workload(service)), service.fits)
        _buttons(visit, training, visit)


def _workload(service: Service) -> str:
    workload, requests = service.setup.workload, service.requests
    words = [f"{requests.input_lens.mean():,.0f} in, {requests.output_lens.mean():,.0f} out"]
    if workload.trace:
        words.insert(0, workload.trace.name)
    if workload.concurrency:
        words.append(f"{workload.concurrency:,} users")
    if workload.rate_per_s:
        words.append(f"{workload.rate_per_s:g} requests/s")
    return ", ".join(words)


def _title(scenario: AnyScenario, job: Iterable[str], fits: bool) -> None:
    with st.container(gap=None, key="title"):
        title = plain(f"{scenario.model.name} on {scenario.gpus:,} x {scenario.topology.name}")
        st.subheader(title if fits else f"{title} :red-badge[✕ does not fit]", anchor=False)
        st.caption(plain(" · ".join([*job, *_details(scenario)])))


def _buttons(shown: AnyEditor, training: Visit, serving: ServingVisit) -> None:
    st.button("Undo", icon=":material/undo:", on_click=shown.undo, disabled=not shown.earlier)
    is_zip = bool(named_files(shown.scenario))
    about = f"{'Unzip it, and ' if is_zip else ''}`moesim simulate scenario.yaml` gives these numbers."
    asked = st.button("Scenario", "save-scenario", about, icon=":material/download:")
    with st.popover("Work", key="work"):
        _work(shown, work_file.Work(training, serving))
    if asked:
        content = partial(bundle, shown.scenario) if is_zip else shown.scenario.to_yaml
        _download("scenario.zip" if is_zip else SCENARIO_FILE, content)


def _pin(visit: Visit, result: Result) -> None:
    if visit.error:
        visit.remark(LINK, "Nothing was pinned, since this plan cannot run.")
    elif len(visit.store.pins) >= MAX_PINS and not visit.store.is_pinned(result):
        visit.remark(LINK, f"Nothing was pinned: {MAX_PINS} plans are. Unpin one under Search.")
    else:
        visit.store.pin(result)


def _work(shown: AnyEditor, work: work_file.Work) -> None:
    st.caption("Both scenarios, pins, measurements, uploads and results, as one file.")
    if st.button("Save work", icon=":material/download:"):
        with errors_shown():
            work_file.check_saving(work)
            _download(work_file.NAME, partial(work_file.saved, work))
    about = f"A {work_file.NAME} of up to {archives.MAX_BYTES // 10**6} MB. Its results are computed again."
    file_box(shown, "work", "Open work", about, lambda files: work_file.restore(work, *files.values()))


def _download(name: str, content: Callable[[], bytes | str]) -> None:
    """Starts it now, through a button that is not shown."""
    key = name.replace(".", "-")
    with st.container(key=f"hidden-{key}"):
        st.download_button(name, content, name, on_click="ignore")
        st.html(_CLICK % (secrets.token_hex(4), key), unsafe_allow_javascript=True)
