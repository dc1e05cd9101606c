"""The frame of every page: the visitor, the URL, the navigation and the header."""

import re
import secrets
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import streamlit as st

from moesim.base.files import confined_to, shipped
from moesim.dashboard import header, outcomes, sidebar
from moesim.dashboard.editor import LINK, AnyEditor
from moesim.dashboard.link import to_url
from moesim.dashboard.portable import served_document
from moesim.dashboard.serving_visit import ServingVisit
from moesim.dashboard.sidebar import serving as serving_sidebar
from moesim.dashboard.text import caveats, errors_shown, messages, sentence
from moesim.dashboard.uploads import folder_of
from moesim.dashboard.visit import Visit
from moesim.dashboard.work_file import Work
from moesim.scenario.either import AnyScenario, load
from moesim.scenario.scenario import Scenario
from moesim.scenario.serving import ServingScenario

HERE = Path(__file__).parent
COOKIE = "moesim_visitor"
COOKIE_DAYS = 30
FROM_HISTORY = "from_history"
# A quick second click still carries the last URL, just as Back does, so Back marks its own.
_SCRIPT = f"""<script>
document.cookie = "{COOKIE}=%s; path=/; max-age={COOKIE_DAYS * 24 * 3600}; SameSite=Strict";
window.onpopstate = event => {{
    if (!event.isTrusted) return;
    history.replaceState(history.state, "", (location.search || "?") + "&{FROM_HISTORY}=1");
    dispatchEvent(new PopStateEvent("popstate"));
}};
</script>"""
SERVE = "serve"
OF_FILES = ("diagnose", "validation")
"""Their figures are of other jobs, so the open scenario's caveats would mislead."""
PAGES = {
    "plan": "Plan",
    "timeline": "Timeline",
    "network": "Network",
    "routing": "Routing",
    "search": "Search",
    SERVE: "Serve",
    "diagnose": "Diagnose",
    "validation": "Validation",
}


def main() -> None:
    st.set_page_config("moesim", HERE / "icon.svg", layout="wide", initial_sidebar_state=330)
    st.logo(str(HERE / "logo.svg"))
    pages = {path: st.Page(partial(_page, path), title=title, url_path=path) for path, title in PAGES.items()}
    page = st.navigation(list(pages.values()), position="top")
    is_served = page.title == PAGES[SERVE]
    if "work-in-hand" not in st.session_state:
        if isinstance(_opening(), ServingScenario) and page.title == PAGES["plan"] and not st.query_params:
            st.switch_page(pages[SERVE])
        st.session_state["work-in-hand"] = _resumed(is_served)
    training, serving = _work()
    shown = serving if is_served else training
    st.html(HERE / "page.css")
    _keep_in_url(shown)
    for each in (training, serving):
        each.keep_history()
    shown.refresh()
    with confined_to(shown.folder):
        with st.sidebar:
            serving_sidebar.show(serving, training) if is_served else sidebar.show(training)
            st.html(_SCRIPT % st.session_state.secret, unsafe_allow_javascript=True)
        page.run()


@st.cache_resource(show_spinner=False)
def _example(name: str) -> AnyScenario:
    return load(shipped("examples") / name)


@st.cache_resource(show_spinner=False)
def _opening() -> AnyScenario | None:
    return load(sys.argv[1]) if len(sys.argv) > 1 else None


def _work() -> Work:
    return st.session_state["work-in-hand"]


def _resumed(is_served: bool) -> Work:
    """The link is to the scenario of this page. The other is as the visitor left it."""
    sent = str(st.context.cookies.get(COOKIE))
    st.session_state.secret = sent if re.fullmatch("[0-9a-f]{32}", sent) else secrets.token_hex(16)
    folder, opening, link = folder_of(st.session_state.secret), _opening(), st.query_params.to_dict()

    def start(kind: type, example: str) -> dict[str, Any]:
        return served_document(opening if opening and isinstance(opening, kind) else _example(example), folder)

    training = Visit(folder, start(Scenario, "deepseek-v3.yaml"))
    serving = ServingVisit(folder, start(ServingScenario, "serve-deepseek-v3.yaml"))
    training.resume(None if is_served else link)
    serving.resume(link if is_served else None)
    return Work(training, serving)


def _keep_in_url(visit: AnyEditor) -> None:
    """The URL leads after Back, and otherwise follows. A change of page empties it."""
    found = st.query_params.to_dict()
    if FROM_HISTORY in found:
        visit.step_through_history(found)
    if found != (link := to_url(visit.scenario.document, visit.store.long_links)):
        st.query_params.from_dict(link)


def _page(path: str) -> None:
    training, serving = _work()
    shown = serving if path == SERVE else training
    shown.awaited = shown.store.active()
    view = import_module(f"moesim.dashboard.views.{path}")
    with (top := st.container()):
        if path == SERVE and serving.service:
            header.serving(serving, serving.service, training)
        if path != SERVE and training.result:
            header.training(training, training.result, serving)
            if path not in OF_FILES:
                caveats(training.result.caveats)
        messages(shown, LINK)
        if shown.error:
            _cannot_run(shown, shown.error.text, has_figures=path != SERVE and bool(training.result))
    if path == SERVE:
        with st.container(key="page-serve"), errors_shown():
            view.show(serving)
    elif training.result:
        with st.container(key=f"{'stale' if training.error else 'page'}-{path}"), errors_shown():
            view.show(training, training.result)
    with top:  # last, since the page may have started a job
        outcomes.watch(shown)


def _cannot_run(visit: AnyEditor, reason: str, has_figures: bool) -> None:
    shown = " The figures below are of the last plan that could." if has_figures else ""
    with st.container(horizontal=True, vertical_alignment="center"):
        st.warning(f"**This plan cannot run.**{shown}  \n{sentence(reason)}")
        if visit.can_be_repaired():
            st.button("Make it legal", type="primary", on_click=visit.repair)


if __name__ == "__main__":
    main()
