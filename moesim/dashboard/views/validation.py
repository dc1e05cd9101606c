"""Validation: predicted against measured, and calibration on the visitor's own measurements."""

from pathlib import Path

import streamlit as st

from moesim.accuracy.rows import shipped_tables
from moesim.accuracy.validate import Validation, validate
from moesim.dashboard.views import measurements
from moesim.dashboard.views.scores import TITLES, report, title_of
from moesim.dashboard.visit import Visit
from moesim.results.result import Result


def show(visit: Visit, result: Result) -> None:
    shipped, own = st.tabs(["Shipped measurements", "Your measurements"], key="validation-tab", on_change="rerun")
    if shipped.open:
        with shipped:
            _shipped()
    if own.open:
        with own:
            measurements.show(visit)


@st.cache_resource(show_spinner="Predicting every row")
def _validated(path: Path) -> Validation:
    """Of a shipped table, so all visitors may share it."""
    return validate(path)


def _shipped() -> None:
    tables = {title_of(path.stem): path for path in reversed(shipped_tables())}
    picker, note = st.columns([1, 3], vertical_alignment="bottom")
    title = picker.selectbox("Table", sorted(tables, key=lambda title: title != TITLES["runs"]))
    note.caption(
        "These errors are in-sample: the constants were fitted to these tables, which flatters them. "
        "docs/accuracy.md gives the cross-validated errors."
    )
    report(_validated(tables[title]), "shipped")
