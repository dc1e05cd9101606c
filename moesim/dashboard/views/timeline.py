"""Timeline: the pipeline, and the inside of one of its actions."""

from functools import partial
from math import inf

import pandas as pd
import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from moesim.base import units
from moesim.dashboard.charts import schedule
from moesim.dashboard.controls import bound, download_table
from moesim.dashboard.portable import written
from moesim.dashboard.text import caveats, chart, heading
from moesim.dashboard.visit import Visit
from moesim.results.exposed import exposed_spans
from moesim.results.result import Result
from moesim.results.timeline import describe_kernels_kept, kernels_until_s, write_timeline

MAX_DRAWN = 5000


def show(visit: Visit, result: Result) -> None:
    actions = visit.derived("actions", result.actions)
    ranks = result.plan["pp"]
    view = visit.derived("timeline", lambda: _first_view(actions, ranks))
    chosen = _action(actions, view["rank"], view["action"])

    def clicked(point: list[int]) -> None:
        view["rank"], view["action"] = point[0], point[1]

    first, last = view["window"]
    whole_s = result.step.simulated_s
    start_s, end_s = (percent / 100 * whole_s for percent in (min(first, 99), max(last, first + 1)))
    with (top := st.container(horizontal=True, vertical_alignment="center", gap="medium")):
        with st.container():
            heading(
                f"Pipeline: {result.breakdown_s['bubble'] / result.step_time_s:.1%} bubble",
                "A bubble is time in which a rank has nothing to run. Narrow the window to see micro-batch numbers.",
            )
        window = bound("window", view["window"], partial(view.__setitem__, "window"))
        st.caption("Zoom", width="content")
        st.slider("Zoom", 0, 100, format="%d%%", label_visibility="collapsed", width=300, **window)
    notice = st.container()
    visible = actions[(actions["end_s"] > start_s) & (actions["start_s"] < end_s)]
    if len(visible) > MAX_DRAWN:
        st.caption(f"Alike neighbours among these {len(visible):,} actions are drawn as one. Zoom in to see each.")
        visible = schedule.merged(visible, (start_s, end_s), MAX_DRAWN)
    chart(schedule.pipeline(visible, ranks, (start_s, end_s), chosen), "pipeline", clicked)
    if result.step.estimate:
        st.caption(
            f"This is the simulated {units.seconds(whole_s)}. The step of {units.seconds(result.step_time_s)} has an "
            "unexplained part, whose place in time is not known."
        )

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
    with st.container(horizontal=True):
        download_table("actions", actions, "All actions")
        download_table("tasks", tasks, "This action's tasks")
    _perfetto(visit, result, start_s, top, notice)


def _perfetto(visit: Visit, result: Result, zoom_s: float, beside: DeltaGenerator, notice: DeltaGenerator) -> None:
    """Where one file cannot hold every kernel, they begin where the zoom does."""
    step = result.step
    is_whole = visit.derived("kernels", lambda: kernels_until_s(step)) == inf
    from_s = 0.0 if is_whole else zoom_s

    def trace() -> bytes:
        with visit.work():
            write = partial(write_timeline, step, caveats=result.caveats, inputs=[], from_s=from_s)
            return written(write, "timeline.json")

    about = f"{'Every kernel' if is_whole else 'Every action'} of the step, as a trace that ui.perfetto.dev opens."
    beside.download_button(
        "For Perfetto", trace, "timeline.json", help=about, icon=":material/download:", on_click="ignore"
    )
    if not is_whole:
        until_s = visit.derived(f"kernels from {from_s}", lambda: kernels_until_s(step, from_s))
        kept = describe_kernels_kept(step, from_s, until_s)
        with notice:
            caveats([f"For Perfetto, {kept}. Move the start of Zoom for another part."])


def _first_view(actions: pd.DataFrame, ranks: int) -> dict:
    """The whole step, and a pair from the middle of it if there is one."""
    own = actions[actions["pipeline_rank"] == ranks // 2]
    own = own[own["kind"] == "F&B"] if (own["kind"] == "F&B").any() else own
    return {"rank": ranks // 2, "action": int(own["action"].iloc[len(own) // 2]), "window": (0, 100)}


def _action(actions: pd.DataFrame, rank: int, action: int) -> pd.Series:
    own = actions[actions["pipeline_rank"] == rank]
    return own.iloc[min(action, len(own) - 1)]
