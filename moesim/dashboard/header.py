"""The title of the open scenario, and the buttons that act on all of it."""

import secrets
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import streamlit as st

from moesim.base import units
from moesim.dashboard import work_file
from moesim.dashboard.controls import file_box
from moesim.dashboard.portable import bundle, named_files
from moesim.dashboard.store import MAX_PINS
from moesim.dashboard.text import errors_shown, plain
from moesim.dashboard.visit import LINK, Visit
from moesim.results.result import Result
from moesim.search.wording import describe_fine_tuning, describe_plan

_FITTED = {"constants": "own constants", "unexplained": "calibrated on steps"}
# The comment makes each script new, and so run. The button may be drawn a moment after it.
_CLICK = """<script>(function press(tries) { // %s
    const box = document.querySelector(".st-key-hidden-%s"), button = box?.querySelector("button");
    if (box) box.parentElement.style.display = "none";
    if (button) button.click(); else if (tries) setTimeout(press, 50, tries - 1);
})(200)</script>"""


def _details(result: Result) -> Iterator[str]:
    """Whatever the title leaves unsaid, so that a screen shared in a meeting tells what it shows."""
    scenario = result.scenario
    files = named_files(scenario)
    yield from (describe_plan(result.plan), result.plan["precision"], *describe_fine_tuning(result.plan))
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


def show(visit: Visit, result: Result) -> None:
    """A click may come with a value that was typed and not confirmed. So Pin and the downloads act here, after that
    value has, and not in callbacks or on what was drawn before."""
    scenario, store = result.scenario, visit.store
    if st.session_state.get("pin"):
        _pin(visit, result)
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        with st.container(gap=None, key="title"):
            title = plain(f"{scenario.model.name} on {scenario.gpus:,} x {scenario.topology.name}")
            st.subheader(title if result.fits else f"{title} :red-badge[✕ does not fit]", anchor=False)
            st.caption(plain(" · ".join(_details(result))))
        st.button("Undo", icon=":material/undo:", on_click=visit.undo, disabled=not visit.earlier)
        about = f"Keep up to {MAX_PINS} plans side by side, under Search and compare."
        st.button("Pinned" if store.is_pinned(result) else "Pin", "pin", about, icon=":material/push_pin:")
        is_zip = bool(named_files(visit.scenario))
        about = f"{'Unzip it, and ' if is_zip else ''}`moesim simulate scenario.yaml` gives these numbers."
        asked = st.button("Scenario", "save-scenario", about, icon=":material/download:")
        with st.popover("Work", key="work"):
            _work(visit)
        if asked:
            content = partial(bundle, visit.scenario) if is_zip else visit.scenario.to_yaml
            _download("scenario.zip" if is_zip else "scenario.yaml", content)


def _pin(visit: Visit, result: Result) -> None:
    if visit.error:
        visit.remark(LINK, "Nothing was pinned, since this plan cannot run.")
    elif len(visit.store.pins) >= MAX_PINS and not visit.store.is_pinned(result):
        visit.remark(LINK, f"Nothing was pinned: {MAX_PINS} plans are. Unpin one under Search and compare.")
    else:
        visit.pin(result)


def _work(visit: Visit) -> None:
    st.caption("The scenario, pins, measurements, uploads and results, as one file.")
    if st.button("Save work", icon=":material/download:"):
        with errors_shown():
            work_file.check_saving(visit)
            _download(work_file.NAME, partial(work_file.saved, visit))
    about = f"A {work_file.NAME} of up to {work_file.MAX_BYTES // 10**6} MB. Its results are computed again."
    file_box(visit, "work", "Open work", about, lambda files: work_file.restore(visit, *files.values()))


def _download(name: str, content: Callable[[], bytes | str]) -> None:
    """Starts it now, through a button that is not shown."""
    key = name.replace(".", "-")
    with st.container(key=f"hidden-{key}"):
        st.download_button(name, content, name, on_click="ignore")
        st.html(_CLICK % (secrets.token_hex(4), key), unsafe_allow_javascript=True)
