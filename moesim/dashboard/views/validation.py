"""Validation: predicted against measured, and calibration on the visitor's own measurements."""

import streamlit as st

from moesim.accuracy.rows import shipped_tables
from moesim.accuracy.validate import Validation
from moesim.dashboard import outcomes
from moesim.dashboard.controls import setting
from moesim.dashboard.tasks.measurements import ValidateShipped
from moesim.dashboard.views import measurements
from moesim.dashboard.views.scores import report, title_of
from moesim.dashboard.visit import Visit
from moesim.results.result import Result

_VALIDATED: dict[str, Validation] = {}
"""By shipped table, for all visitors."""


def show(visit: Visit, result: Result) -> None:
    shipped, own = st.tabs(["Shipped measurements", "Your measurements"], key="validation-tab", on_change="rerun")
    if shipped.open:
        with shipped:
            _shipped(visit)
    if own.open:
        with own:
            measurements.show(visit)


def _shipped(visit: Visit) -> None:
    tables = sorted((path.stem for path in reversed(shipped_tables())), key=lambda table: table != "runs")
    picker, note = st.columns([1, 3], vertical_alignment="bottom")
    table = picker.selectbox("Table", format_func=title_of, **setting(visit, "shipped-table", "runs", tables))
    note.caption(
        "These errors are in-sample: the constants were fitted to these tables, which flatters them. "
        "docs/accuracy.md gives the cross-validated errors."
    )
    if table in _VALIDATED:
        report(_VALIDATED[table], "shipped")
        return
    task = ValidateShipped(table=table)
    outcomes.keep_current(visit, task, None, outcomes.PATIENCE_S)
    if job := outcomes.current(visit, task, None):
        report(_VALIDATED.setdefault(table, job.value), "shipped")
    else:
        outcomes.failure(visit, task, None)
