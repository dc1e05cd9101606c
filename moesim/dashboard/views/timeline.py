"""Timeline: the pipeline, and the inside of one of its actions."""

from functools import partial

import pandas as pd
import streamlit as st

from moesim.base import units
from moesim.dashboard.charts import schedule
from moesim.dashboard.controls import bound
from moesim.dashboard.limits import long_job
from moesim.dashboard.portable import written
from moesim.dashboard.text import chart, heading
from moesim.dashboard.visit import Visit
from moesim.results.exposed import exposed_spans
from moesim.results.result import Result

MAX_DRAWN = 5000


def show(visit: Visit, result: Result) -> None:
    actions = visit.derived("actions", result.actions)
    ranks = result.plan["pp"]
    view = visit.derived("timeline", lambda: _first_view(actions, ranks))
    chosen = _action(actions, view["rank"], view["action"])

    def clicked() -> None:
        for point in st.session_state["pipeline"].selection.points:
            if "customdata" in point:
                view["rank"], view["action"] = point["customdata"][0], point["customdata"][1]

    def perfetto() -> bytes:
        with long_job(visit.folder):
            return written(result.write_timeline, "timeline.json")

    with st.container(horizontal=True, vertical_alignment="center", gap="medium"):
        with st.container():
            heading(
                f"Pipeline: {result.breakdown_s['bubble'] / result.step_time_s:.1%} bubble",
                "A bubble is time in which a rank has nothing to run. Narrow the window to see micro-batch numbers.",
            )
        window = bound("window", view["window"], partial(view.__setitem__, "window"))
        st.caption("Zoom", width="content")
        st.slider("Zoom", 0, 100, format="%d%%", label_visibility="collapsed", width=300, **window)
        about = "Every kernel of the step, as a trace that ui.perfetto.dev opens."
        st.download_button(
            "For Perfetto", perfetto, "timeline.json", help=about, icon=":material/download:", on_click="ignore"
        )
    first, last = view["window"]
    start_s, end_s = (percent / 100 * result.step_time_s for percent in (min(first, 99), max(last, first + 1)))
    visible = actions[(actions["end_s"] > start_s) & (actions["start_s"] < end_s)]
    if len(visible) > MAX_DRAWN:
        visible = visible.nsmallest(MAX_DRAWN, "start_s")
        end_s = visible["start_s"].max()
        st.caption(f"The first {MAX_DRAWN:,} actions of the window are drawn. Move its start to see later ones.")
    chart(schedule.pipeline(visible, ranks, (start_s, end_s), chosen), "pipeline", clicked)

    with visit.work():
        tasks = result.tasks(int(chosen["pipeline_rank"]), int(chosen["action"]))
    exposed = exposed_spans(tasks)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        with st.container(gap=None):
            heading(
                f"Inside {chosen['label']}: {units.seconds(chosen['end_s'] - chosen['start_s'])}, "
                f"{units.seconds(exposed['duration_s'].sum())} exposed",
                "F is a forward, B an input gradient and W a weight gradient, each with its micro-batch. Exposed is "
                "where compute stands still for communication.",
            )
        most = {"rank": ranks - 1, "action": int((actions["pipeline_rank"] == view["rank"]).sum()) - 1}
        for name, label in (("rank", "Pipeline rank"), ("action", "Action")):
            shown = bound(f"timeline-{name}", min(view[name], most[name]), partial(view.__setitem__, name))
            st.number_input(label, 0, most[name], width=130, help="Or click an action above.", **shown)
    chart(schedule.inside(tasks, exposed), "inside")


def _first_view(actions: pd.DataFrame, ranks: int) -> dict:
    """The whole step, and a pair from the middle of it if there is one."""
    own = actions[actions["pipeline_rank"] == ranks // 2]
    own = own[own["kind"] == "F&B"] if (own["kind"] == "F&B").any() else own
    return {"rank": ranks // 2, "action": int(own["action"].iloc[len(own) // 2]), "window": (0, 100)}


def _action(actions: pd.DataFrame, rank: int, action: int) -> pd.Series:
    own = actions[actions["pipeline_rank"] == rank]
    return own.iloc[min(action, len(own) - 1)]
