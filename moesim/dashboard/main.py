"""The frame of every page: the visitor, the URL, the navigation and the header."""

import re
import secrets
import sys
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path

import streamlit as st

from moesim.base import units
from moesim.base.files import confined_to, shipped
from moesim.dashboard import sidebar
from moesim.dashboard.link import to_link
from moesim.dashboard.portable import bundle, named_files, served_document
from moesim.dashboard.text import caveats, errors_shown, messages, plain, sentence
from moesim.dashboard.uploads import folder_of, mark_visit
from moesim.dashboard.visit import LINK, MAX_PINS, Visit, choices_of
from moesim.results.result import Result
from moesim.scenario.scenario import Scenario, load
from moesim.search.wording import describe_fine_tuning, describe_plan

HERE = Path(__file__).parent
COOKIE = "moesim_visitor"
FROM_HISTORY = "from_history"
# A quick second click still carries the last URL, just as Back does, so Back marks its own.
_SCRIPT = f"""<script>
document.cookie = "{COOKIE}=%s; path=/; SameSite=Strict";
window.onpopstate = event => {{
    if (!event.isTrusted) return;
    history.replaceState(history.state, "", (location.search || "?") + "&{FROM_HISTORY}=1");
    dispatchEvent(new PopStateEvent("popstate"));
}};
</script>"""
PAGES = {
    "plan": "Plan",
    "timeline": "Timeline",
    "network": "Network",
    "routing": "Routing and placement",
    "search": "Search and compare",
    "validation": "Validation",
}


def main() -> None:
    st.set_page_config("moesim", HERE / "icon.svg", layout="wide", initial_sidebar_state=330)
    st.logo(str(HERE / "logo.svg"))
    visit = _visit()
    pages = [st.Page(partial(_page, visit, path), title=title, url_path=path) for path, title in PAGES.items()]
    page = st.navigation(pages, position="top")
    st.html(HERE / "page.css")
    _keep_in_url(visit)
    visit.refresh()
    with confined_to(visit.folder):
        with st.sidebar:
            sidebar.show(visit)
            st.html(_SCRIPT % st.session_state.secret, unsafe_allow_javascript=True)
        page.run()


@st.cache_resource(show_spinner=False)
def _served() -> Scenario:
    return load(sys.argv[1] if len(sys.argv) > 1 else shipped("examples") / "deepseek-v3.yaml")


def _visit() -> Visit:
    if "visit" not in st.session_state:
        sent = str(st.context.cookies.get(COOKIE))
        st.session_state.secret = sent if re.fullmatch("[0-9a-f]{32}", sent) else secrets.token_hex(16)
        folder = folder_of(st.session_state.secret)
        visit = Visit(folder, served_document(_served(), folder))
        visit.follow(st.query_params.to_dict())
        visit.earlier.clear()
        st.session_state.visit = visit
    mark_visit(st.session_state.visit.folder)
    return st.session_state.visit


def _keep_in_url(visit: Visit) -> None:
    """The URL leads after Back, and otherwise follows. A change of page empties it."""
    found = st.query_params.to_dict()
    if FROM_HISTORY in found:
        visit.follow(found)
    if found != (link := to_link(visit.scenario.document)):
        st.query_params.from_dict(link)


def _page(visit: Visit, path: str) -> None:
    with st.container():
        if visit.result:
            _header(visit, visit.result)
            caveats(visit.result.caveats)
        messages(visit, LINK)
        if visit.error:
            _plan_error(visit, visit.error.text)
    if visit.result:
        with st.container(key=f"{'stale' if visit.error else 'page'}-{path}"), errors_shown():
            import_module(f"moesim.dashboard.views.{path}").show(visit, visit.result)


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
                if name not in ("base", "name", "assumptions", "notes"):
                    yield (
                        f"{name} changed"
                        if isinstance(value, list | dict)
                        else f"{name} {units.setting(value)}".removesuffix(".0")
                    )


def _header(visit: Visit, result: Result) -> None:
    scenario = result.scenario
    files = named_files(scenario)
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        with st.container(gap=None, key="title"):
            title = plain(f"{scenario.model.name} on {scenario.gpus:,} x {scenario.topology.name}")
            st.subheader(title if result.fits else f"{title} :red-badge[✕ does not fit]", anchor=False)
            st.caption(plain(" · ".join(_details(result))))
        st.button("Undo", icon=":material/undo:", on_click=visit.undo, disabled=not visit.earlier)
        pinned = visit.is_pinned(result)
        st.button(
            "Pinned" if pinned else "Pin",
            icon=":material/push_pin:",
            help=f"Keep up to {MAX_PINS} plans side by side, under Search and compare.",
            on_click=partial(visit.pin, result),
            disabled=pinned or len(visit.pins) >= MAX_PINS,
        )
        st.download_button(
            "Scenario",
            partial(bundle, scenario) if files else scenario.to_yaml(),
            "scenario.zip" if files else "scenario.yaml",
            icon=":material/download:",
            help=f"{'Unzip it, and ' if files else ''}`moesim simulate scenario.yaml` gives these numbers.",
            on_click="ignore",
        )


def _plan_error(visit: Visit, reason: str) -> None:
    shown = " The figures below are of the last plan that could." if visit.result else ""
    with st.container(horizontal=True, vertical_alignment="center"):
        st.warning(f"**This plan cannot run.**{shown}  \n{sentence(reason)}")
        choices = choices_of(visit.scenario)
        if choices.error(visit.scenario.plan) and choices.repaired(visit.scenario.plan):
            st.button("Make it legal", type="primary", on_click=visit.repair)


if __name__ == "__main__":
    main()
