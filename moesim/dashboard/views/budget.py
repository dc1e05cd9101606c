"""The whole run on the Plan page: its calendar and its money, with failures, spares, a ramp and phases."""

import streamlit as st

from moesim.base import units
from moesim.dashboard.controls import table
from moesim.dashboard.limits import check_size
from moesim.dashboard.text import caveats, errors_shown, heading, headline, plain
from moesim.dashboard.visit import Visit
from moesim.results.budget import RunBudget, budget
from moesim.results.budget_wording import BUDGET_HEADERS, budget_rows, describe_checkpoints, describe_ranges
from moesim.results.result import Result
from moesim.scenario.phases import phases_of
from moesim.search.wording import footnotes


def show(visit: Visit, result: Result) -> None:
    if result.leg.is_hopeless:  # which a caveat says
        return
    heading("The whole run", "With checkpoints, failures and repairs. Set them under Budget, beside the page.")
    given = result.scenario.budget
    if not (given.ramp or given.phases or given.spare_nodes):
        _totals(result)
        st.caption(plain(f"{describe_ranges(result.ranges, result.failures)} {describe_checkpoints(result)}"))
        return
    with errors_shown():
        run = visit.derived("budget", lambda: _checked_budget(result))
        _totals(run)
        marks, lines = footnotes(part.caveats for part in run.parts)
        table("budget", BUDGET_HEADERS, budget_rows(run, marks), bold=["total"], data=run.table())
        st.caption(plain(describe_ranges(run.ranges, run.failures)))
        caveats(lines)


def _checked_budget(result: Result) -> RunBudget:
    for phase in phases_of(result.scenario).values():
        check_size(phase)
    return budget(result.scenario)


def _totals(run: Result | RunBudget) -> None:
    calendar, cost, goodput, failures = st.columns(4)
    with calendar:
        about = "Expected, from the first step until the last checkpoint is stored."
        headline("Calendar", units.days(run.calendar_days), f"{units.days(run.days)} of training", about)
    with cost:
        usd, training_usd = (plain(f"${units.count(each)}") for each in (run.calendar_cost_usd, run.cost_usd))
        headline("Whole cost", usd, f"{training_usd} for training", "Of the job and its spares, for all that time.")
    with goodput:
        lost = units.days(run.calendar_days - run.days)
        headline("Goodput", f"{run.goodput:.1%}", f"{lost} lost", "Training time over calendar time.")
    with failures:
        counts = run.ranges.failures_interval
        between = f"90%: {counts[0]:,} to {counts[1]:,}" if counts else ""
        headline("Failures", f"{run.failures:,.0f}", between, "Expected. Each stops the whole job.")
