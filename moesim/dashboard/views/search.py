"""Search: a tab for each way of looking at many plans."""

from functools import partial

import streamlit as st

from moesim.base import units
from moesim.dashboard import outcomes
from moesim.dashboard.charts import plans
from moesim.dashboard.controls import download_table
from moesim.dashboard.jobs import Job
from moesim.dashboard.store import MAX_PINS
from moesim.dashboard.tasks.plans import MAX_HEADROOM, SearchPlans
from moesim.dashboard.text import caveats, chart, messages, plain, sentence
from moesim.dashboard.views import compare, launch, sweep
from moesim.dashboard.visit import Visit
from moesim.results.result import Result
from moesim.scenario.scenario import Scenario
from moesim.search.plans import reopened
from moesim.search.ranking import Search
from moesim.search.space import SEARCHED, held_degrees
from moesim.search.wording import describe_held, describe_switches, footnotes

_WIDTHS = (0.35, 4.6, 1.1, 0.9, 1.1, 1.1, 1.7)
_SWITCHES = {
    "any_framework": ("Any framework", "Also try schedules and dispatchers that the plan's framework lacks."),
    "full_front": ("Whole front", "Also find slower plans that need less memory. It takes longer."),
    "exhaustive": ("Exhaustive", "Go on until no plan left out can be faster. It takes longer."),
    "keep_switches": ("Keep switches", "Leave the kernels and fusions as in the open plan."),
}


def show(visit: Visit, result: Result) -> None:
    views = {
        "Search": _search,
        "Pinned plans": compare.show,
        "Sweep": sweep.show,
        "What would help": sweep.what_would_help,
        "Launch": launch.show,
    }
    for tab, view in zip(st.tabs(list(views), key="search-tab", on_change="rerun"), views.values(), strict=True):
        if tab.open:
            with tab:
                view(visit, result)


def _asked(visit: Visit) -> SearchPlans:
    option = partial(outcomes.option, visit, SearchPlans())
    about = "These stay as in the open plan, as do the batch, the precision, the framework and the fine-tuning."
    held = st.multiselect("Hold fixed", placeholder="nothing", help=about, **option("held", SEARCHED))
    also: list[str] = []
    if optional := held_degrees(reopened(visit.scenario, "all")):
        about = "This framework uses them only when asked, so they stay at 1 unless the open plan uses them."
        also = st.multiselect("Also search", placeholder="none", help=about, **option("also", optional))
    about = "The share of memory that a plan must leave unreserved."
    headroom = st.number_input("Headroom", 0.0, MAX_HEADROOM, step=0.01, help=about, width=140, **option("headroom"))
    switches = {name: st.toggle(label, help=about, **option(name)) for name, (label, about) in _SWITCHES.items()}
    return SearchPlans(held=tuple(held), also=tuple(also), headroom=headroom, **switches)


def _search(visit: Visit, result: Result) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        task = _asked(visit)
        if st.button("Search", type="primary", icon=":material/search:"):
            outcomes.start(visit, task, visit.scenario)
    with outcomes.outcome(visit, task, visit.scenario) as job:
        messages(visit, "search")
        if job:
            _found(visit, job, result)
        else:
            st.caption("Search ranks every legal way to run this model and batch on this cluster.")


def _found(visit: Visit, job: Job, result: Result) -> None:
    start: Scenario = job.scenario
    found: Search = job.value
    if why := found.why_nothing_fits():
        st.warning(sentence(why))
    for at, (words, plan) in enumerate(found.alternatives()):
        with st.container(horizontal=True, vertical_alignment="center", border=True):
            with st.container(gap="xsmall"):
                st.markdown(plain(words))
                caveats(plan.result.caveats if plan else ())
            if plan:
                st.button("Open", key=f"open-other-{at}", on_click=partial(outcomes.open_plan, visit, job, plan))
    if found.held_degrees:
        st.caption(plain(describe_held(found.held_degrees, "use Also search")))
    if not found.plans:
        return
    st.caption(
        plain(
            f"{start.model.name} on {start.gpus:,} x {start.topology.name}: {found.plans_considered:,} legal plans, "
            f"{found.plans_simulated:,} simulated, with {found.headroom:.0%} headroom. "
            f"Click a point to open it. ≈ is too close to the first to call. {found.how_far_from_best()}"
        )
    )
    switches = found.best.switches
    for words in filter(None, (describe_switches(switches) if switches else "", found.why_first())):
        st.markdown(plain(words))

    def clicked(point: list[int]) -> None:
        outcomes.open_plan(visit, job, [*found.plans, *found.pareto][point[0]])

    chart(plans.pareto(found, result), "pareto", clicked)
    _ranking(visit, job, found, result)
    download_table("ranking", found.table())


def _ranking(visit: Visit, job: Job, found: Search, current: Result) -> None:
    marks, lines = footnotes(each.result.caveats for each in found.plans)
    with st.container(gap="xsmall", key="ranking"):
        for column, title in zip(
            st.columns(_WIDTHS), ("", "Plan", "Step", "MFU", "Reserved", "Allocated", ""), strict=True
        ):
            column.markdown(title and f"**{title}**")
        for at, each in enumerate(found.plans, 1):
            *cells, buttons = st.columns(_WIDTHS, vertical_alignment="center")
            step = f"{'≈ ' if each.too_close_to_call else ''}{units.seconds(each.step_time_s)}"
            summary = f"{each.summary} {marks[at - 1]}".strip()
            memory = (f"{gib:.1f} GiB" for gib in (each.result.peak_reserved_gib, each.result.peak_memory_gib))
            texts = (str(at), summary, step, f"{each.result.mfu:.1%}", *memory)
            for cell, text in zip(cells, texts, strict=True):
                cell.text(text)
            with buttons.container(horizontal=True, gap="xsmall", wrap=False):
                is_open = each.scenario == current.scenario
                st.button(
                    "Open", key=f"open-{at}", on_click=partial(outcomes.open_plan, visit, job, each), disabled=is_open
                )
                full = visit.store.is_pinned(each.result) or len(visit.store.pins) >= MAX_PINS
                st.button("Pin", key=f"pin-{at}", on_click=partial(visit.store.pin, each.result), disabled=full)
    caveats(lines)
