"""The frame of every page: the visitor, the URL, the navigation and the header."""

import re
import secrets
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import streamlit as st

from moesim.base.files import confined_to, shipped
from moesim.dashboard import header, outcomes, sidebar
from moesim.dashboard.link import to_url
from moesim.dashboard.portable import served_document
from moesim.dashboard.text import caveats, errors_shown, messages, sentence
from moesim.dashboard.uploads import folder_of
from moesim.dashboard.visit import LINK, Visit, choices_of
from moesim.scenario.scenario import Scenario, load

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
        last = visit.store.history
        visit.earlier = last[:-1] if last and last[-1].document == visit.scenario.document else []
        st.session_state.visit = visit
    return st.session_state.visit


def _keep_in_url(visit: Visit) -> None:
    """The URL leads after Back, and otherwise follows. A change of page empties it."""
    found = st.query_params.to_dict()
    if FROM_HISTORY in found:
        visit.step_through_history(found)
    visit.store.history = [*visit.earlier, visit.scenario]
    if found != (link := to_url(visit.scenario.document, visit.store.long_links)):
        st.query_params.from_dict(link)


def _page(visit: Visit, path: str) -> None:
    active = visit.store.active()
    with (top := st.container()):
        if visit.result:
            header.show(visit, visit.result)
            caveats(visit.result.caveats)
        messages(visit, LINK)
        if visit.error:
            _plan_error(visit, visit.error.text)
    if visit.result:
        with st.container(key=f"{'stale' if visit.error else 'page'}-{path}"), errors_shown():
            import_module(f"moesim.dashboard.views.{path}").show(visit, visit.result)
    with top:  # last, since the page may have started a job
        outcomes.watch(visit.store, active)


def _plan_error(visit: Visit, reason: str) -> None:
    shown = " The figures below are of the last plan that could." if visit.result else ""
    with st.container(horizontal=True, vertical_alignment="center"):
        st.warning(f"**This plan cannot run.**{shown}  \n{sentence(reason)}")
        choices = choices_of(visit.scenario)
        if choices.error(visit.scenario.plan) and choices.repaired(visit.scenario.plan):
            st.button("Make it legal", type="primary", on_click=visit.repair)


if __name__ == "__main__":
    main()
