"""The cheapest deployments within limits on latency, and the front of a user's speed against a GPU's."""

from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

from moesim.base.schema import parse
from moesim.dashboard import outcomes
from moesim.dashboard.charts.serving import front
from moesim.dashboard.controls import bound_text, download_table
from moesim.dashboard.jobs import Job
from moesim.dashboard.serving_visit import ServingVisit
from moesim.dashboard.tasks.serving import HELD, Deployments, Found, SearchDeployments
from moesim.dashboard.text import caveats, chart, heading, messages, plain, sentence
from moesim.dashboard.views.serve.figures import HEADERS, cells, of_open_scenario
from moesim.scenario.overrides import apply_changes
from moesim.search.wording import footnotes

_WIDTHS = (4.4, 0.8, 1.3, 1.2, 1.2, 1.1, 1)


def _limit_ms(visit: ServingVisit, name: str) -> float | None:
    """It is typed, so that it can be left empty. One that cannot be read changes nothing."""
    key, settings = f"limit-{name}", visit.store.settings

    def change(text: str | None) -> None:
        with visit.attempt("search"):
            settings[key] = text and getattr(parse(SearchDeployments, {name: text}), name)

    limit_ms = settings.get(key, outcomes.last_option(visit, SearchDeployments(), name))
    st.text_input(f"{name[:4].upper()} limit (ms)", placeholder="none", width=112, **bound_text(key, limit_ms, change))
    return limit_ms


def _asked(visit: ServingVisit) -> SearchDeployments:
    option, scenario = partial(outcomes.option, visit, SearchDeployments()), visit.scenario
    limits_ms: dict[str, Any] = {}
    for name, phase_without in (("ttft_ms", "decode"), ("tpot_ms", "prefill")):
        is_limited = scenario.serve.phase != phase_without
        limits_ms[name] = _limit_ms(visit, name) if is_limited else None
    about = "These stay as in the open deployment, as do the engine, the precisions and PP."
    held = st.multiselect("Hold fixed", placeholder="nothing", help=about, **option("held", HELD))
    about = "The limits hold for the 99th percentile, and not for the mean."
    p99 = any(limits_ms.values()) and st.toggle("p99", help=about, **option("p99"))
    about = "Also search the number of users, for the most that these GPUs can serve within the limits."
    users = bool(scenario.workload.concurrency) and st.toggle("Choose users", help=about, **option("choose_users"))
    exhaustive = st.toggle("Exhaustive", help="Ten times the effort.", **option("exhaustive"))
    return SearchDeployments(**limits_ms, held=tuple(held), p99=p99, choose_users=users, exhaustive=exhaustive)


def show(visit: ServingVisit) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom"):
        task = _asked(visit)
        if st.button("Search", type="primary", icon=":material/search:"):
            outcomes.start(visit, task, visit.scenario)
    messages(visit, "search")
    with outcomes.outcome(visit, task, visit.scenario) as job:
        if job:
            _found(visit, job)
        else:
            st.caption(
                "At a rate or on a trace, it finds the fewest GPUs. Otherwise, the most tokens/s on all of them."
            )


def _open(visit: ServingVisit, job: Job, plan: Found) -> None:
    """What else has changed since the search stays."""
    outcomes.use(visit, job, "search", lambda: visit.adopt(apply_changes(visit.scenario.document, plan.changes)))


def _label(plan: Found) -> str:
    users = plan.figures["workload"].get("concurrency")
    return plan.figures["summary"] + (f"; {users:,} users" if users else "")


def _table(plans: list[Found]) -> pd.DataFrame:
    return pd.json_normalize([plan.figures for plan in plans])


def _found(visit: ServingVisit, job: Job) -> None:
    found: Deployments = job.value
    if found.why_none:
        st.warning("  \n".join(map(sentence, found.why_none)))
    if plans := found.plans or found.offers:
        _ranking(visit, job, plans)
    effort = " It met its limit on effort, so a cheaper plan may be left." if found.is_cut_short else ""
    counts = f"{found.plans_considered:,} designs, {found.plans_simulated:,} simulated."
    st.caption(plain(f"{counts}{effort} {found.why_first}"))
    if sum(bool(plan.figures["tpot_ms"]) for plan in found.front) < 2:
        if found.plans and job.scenario.workload.concurrency and job.task == job.task.replace(choose_users=False):
            st.caption("At this load, one plan is best for users and GPUs alike. Choose users gives the whole front.")
        return

    def clicked(point: list[int]) -> None:
        _open(visit, job, found.front[point[0]])

    heading("The front", "No simulated plan is better in both. Only the limit on TTFT holds. Click a point to open it.")
    points, labels = [plan.figures for plan in found.front], list(map(_label, found.front))
    chart(front(points, labels, "deployments", of_open_scenario(visit)), "front", clicked)
    download_table("front", _table(found.front))


def _ranking(visit: ServingVisit, job: Job, plans: list[Found]) -> None:
    assert isinstance(job.task, SearchDeployments)
    p99 = job.task.p99
    marks, lines = footnotes(
        [*plan.figures["caveats"], *(f"uncalibrated: {each}" for each in plan.figures["uncalibrated"])]
        for plan in plans
    )
    titles = [f"p99 {title}" if p99 and title in ("TTFT", "TPOT") else title for title in HEADERS]
    with st.container(gap="xsmall", key="ranking"):
        header = st.columns(_WIDTHS, vertical_alignment="bottom")
        for column, title in zip(header, ("Deployment", "GPUs", *titles), strict=False):
            column.markdown(f"**{plain(title)}**")
        for at, (plan, mark) in enumerate(zip(plans, marks, strict=True), 1):
            *columns, button = st.columns(_WIDTHS, vertical_alignment="center")
            texts = (f"{_label(plan)} {mark}".strip(), f"{plan.figures['gpus']:,}", *cells(plan.figures, p99))
            for column, text in zip(columns, texts, strict=True):
                column.text(text)
            button.button("Open", key=f"open-{at}", on_click=partial(_open, visit, job, plan))
    caveats(lines)
    download_table("deployments", _table(plans))
