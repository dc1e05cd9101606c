"""Serve: a tab for each question about a deployment."""

import streamlit as st

from moesim.dashboard.serving_visit import ServingVisit
from moesim.dashboard.views.serve import changes, launch, search, service


def show(visit: ServingVisit) -> None:
    views = {
        "Service": service.show,
        "Load": changes.load,
        "Search": search.show,
        "What would help": changes.what_would_help,
        "Launch": launch.show,
    }
    for tab, view in zip(st.tabs(list(views), key="serve-tab", on_change="rerun"), views.values(), strict=True):
        if tab.open:
            with tab:
                view(visit)
