"""Search and compare: a tab for each way of looking at many plans."""

from functools import partial

import streamlit as st

from moesim.base import units
from moesim.dashboard.charts import plans
from moesim.dashboard.text import caveats, chart, messages, plain, running
from moesim.dashboard.views import compare, launch, sweep
from moesim.dashboard.visit import MAX_PINS, Visit
from moesim.results.result import Result
from moesim.search.plans import HEADROOM, reopened, search_plans
from moesim.search.ranking import RankedPlan, Search
from moesim.search.space import SEARCHED, held_degrees
from moesim.search.wording import describe_held, describe_switches, footnotes

_WIDTHS = (0.35, 4.6, 1.1, 0.9, 1.1, 1.1, 1.7)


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


def _search(visit: Visit, result: Result) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        about = "These stay as in the open plan, as do the batch, the precision, the framework and the fine-tuning."
        held = st.multiselect(
            "Hold fixed",
            SEARCHED,
            placeholder="nothing",
            help=about,
            key="held",
            persist_state="session",
        )
        also: list[str] = []
        if optional := held_degrees(reopened(result.scenario, "all")):
            about = "This framework uses them only when asked, so they stay at 1 unless the open plan uses them."
            also = st.multiselect("Also search", optional, placeholder="none", help=about, key="also")
        about = "The share of memory that a plan must leave unreserved."
        headroom = st.number_input("Headroom", 0.0, 0.9, HEADROOM, 0.01, help=about, width=140)
        about = "Also try schedules and dispatchers that the plan's framework lacks."
        any_framework = st.toggle("Any framework", help=about)
        whole_front = st.toggle("Whole front", help="Also find slower plans that need less memory. It takes longer.")
        exhaustive = st.toggle("Exhaustive", help="Go on until no plan left out can be faster. It takes longer.")
        keep_switches = st.toggle("Keep switches", help="Leave the kernels and fusions as in the open plan.")
        asked = st.button("Search", type="primary", icon=":material/search:")
    if asked:
        with running(visit, "Searching plans") as progress:
            so_far = st.empty()
            start = result.scenario.with_plan(
                result.scenario.plan.replace(**{name: result.plan[name] for name in held})
            )
            # By name, a degree is searched under any framework.
            unasked = {name for name in optional if name not in also and result.plan[name] == 1}
            reopen = [name for name in SEARCHED if name not in {*held, *unasked}] + ([] if held else ["all"])
            if held:
                start = reopened(start, unasked - set(held))
            found = search_plans(
                start,
                reopen=reopen,
                any_framework=any_framework,
                full_front=whole_front,
                headroom=headroom,
                exhaustive=exhaustive,
                keep_switches=keep_switches,
                progress=progress,
                best_so_far=so_far.text,
            )
            so_far.empty()
            visit.kept["search"] = (start, found)
    if "search" not in visit.kept:
        st.caption("Search ranks every legal way to run this model and batch on this cluster.")
        return
    start, found = visit.kept["search"]
    if why := found.why_nothing_fits():
        st.warning(plain(why))
    messages(visit, "search")
    for at, (words, plan) in enumerate(found.alternatives()):
        with st.container(horizontal=True, vertical_alignment="center", border=True):
            with st.container(gap="xsmall"):
                st.markdown(plain(words))
                caveats(plan.result.caveats if plan else ())
            if plan:
                st.button("Open", key=f"open-other-{at}", on_click=partial(_open, visit, plan))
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
    for words in filter(None, (found.best.switches and describe_switches(found.best.switches), found.why_first())):
        st.markdown(plain(words))

    def clicked() -> None:
        for point in st.session_state["pareto"].selection.points:
            if "customdata" in point:
                _open(visit, [*found.plans, *found.pareto][point["customdata"][0]])

    chart(plans.pareto(found, result), "pareto", clicked)
    _ranking(visit, found, result)


def _open(visit: Visit, plan: RankedPlan) -> None:
    with visit.attempt("search"):
        visit.adopt(plan.scenario.document)


def _ranking(visit: Visit, found: Search, current: Result) -> None:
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
                st.button("Open", key=f"open-{at}", on_click=partial(_open, visit, each), disabled=is_open)
                full = visit.is_pinned(each.result) or len(visit.pins) >= MAX_PINS
                st.button("Pin", key=f"pin-{at}", on_click=partial(visit.pin, each.result), disabled=full)
    caveats(lines)
