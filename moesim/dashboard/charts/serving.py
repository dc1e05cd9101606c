"""A service's latencies, its KV cache, its steps, and a user's speed against a GPU's."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from moesim.dashboard.charts.step import MEANING
from moesim.dashboard.charts.style import COLOURS, DOES_NOT_FIT, figure
from moesim.results.serving.explain import PARTS

BINS = 40
HALF_FULL = 0.5  # below it, the limit would flatten the curve
NARROWEST_SPREAD = 0.05  # of the mean; a histogram of nearly equal times would show rounding
Figures = Mapping[str, Any]


def distribution(times_ms: pd.Series, title: str, mean_ms: float, p99_ms: float) -> go.Figure:
    times_ms = times_ms.dropna()
    margin_ms = max(NARROWEST_SPREAD * mean_ms - (times_ms.max() - times_ms.min()), 0) / 2
    counts, edges_ms = np.histogram(times_ms, BINS, (times_ms.min() - margin_ms, times_ms.max() + margin_ms))
    drawn = figure(f"{title} (ms)", "Requests", 250, bargap=0.05, showlegend=False)
    hover = "%{y:,} requests near %{x:,.4~r} ms<extra></extra>"
    drawn.add_bar(x=(edges_ms[:-1] + edges_ms[1:]) / 2, y=counts, marker_color=COLOURS["step"], hovertemplate=hover)
    for name, at_ms, side in (("mean", mean_ms, "top left"), ("p99", p99_ms, "top right")):
        line = {"color": COLOURS["reference"], "dash": "dash", "width": 1}
        drawn.add_vline(at_ms, line=line, annotation_text=name, annotation_position=side)
    return drawn.update_yaxes(range=[0, 1.15 * counts.max()])


def over_time(table: pd.DataFrame, column: str) -> go.Figure:
    is_cache = column == "kv_share"
    drawn = figure("Time (s)", "KV cache in use" if is_cache else "Running requests", 250)
    for role, pool in table.groupby("pool", sort=False):
        if role == "prefill" and not pool[column].any():  # a request leaves that pool as soon as it would run
            continue
        colour = COLOURS["reference" if role == "prefill" else "gradients" if is_cache else "step"]
        line = {"color": colour, "width": 1.5}
        drawn.add_scatter(x=pool["time_s"], y=pool[column], name=f"{role} pool", mode="lines", line=line)
    if is_cache and table[column].max() > HALF_FULL:
        drawn.add_hline(1, line={"color": COLOURS["limit"], "dash": "dash"})
    return drawn.update_yaxes(rangemode="tozero", tickformat="~%" if is_cache else ",")


def step_parts(parts: pd.DataFrame) -> go.Figure:
    """`parts` are the rows of one mean step."""
    total_ms = parts["time_ms"].sum()
    parts = parts[parts["time_ms"] >= total_ms / 200]
    drawn = figure("Time (ms)", "", 250, showlegend=False).update_layout(margin_t=0)
    drawn.add_bar(
        x=parts["time_ms"],
        y=["waiting for experts" if part == "waiting" else PARTS[part].removeprefix("the ") for part in parts["part"]],
        orientation="h",
        marker_color=[COLOURS[MEANING.get(part, "overhead")] for part in parts["part"]],
        text=[f"{time_ms / total_ms:.0%}" for time_ms in parts["time_ms"]],
        textposition="outside",
        cliponaxis=False,
        hovertemplate="%{y}: %{x:.3g} ms<extra></extra>",
    )
    return drawn.update_yaxes(autorange="reversed").update_xaxes(range=[0, 1.2 * parts["time_ms"].max()])


def front(points: Sequence[Figures], labels: Sequence[str], name: str, current: Figures | None) -> go.Figure:
    """A point's custom data is its place in `points`."""
    drawn = figure("Tokens/s per user", "Tokens/s per GPU", 320, showlegend=True)

    def add(shown: Mapping[int, Figures], name: str, **look: Any) -> None:
        drawn.add_scatter(
            x=[1000 / each["tpot_ms"] for each in shown.values()],
            y=[each["tokens_per_s_per_gpu"] for each in shown.values()],
            name=name,
            unselected={"marker": {"opacity": 1}},
            **look,
        )

    timed = {at: each for at, each in enumerate(points) if (each["tpot_ms"] or 0) > 0}
    hover = "%{hovertext}<br>%{y:,.0f} per GPU, %{x:,.1f} per user<extra></extra>"
    about = {"customdata": [[at] for at in timed], "hovertext": [escape(labels[at]) for at in timed]}
    add(timed, name, mode="lines+markers", marker={"color": COLOURS["step"], "size": 10}, hovertemplate=hover, **about)
    if too_large := {at: each for at, each in timed.items() if not each["fits"]}:
        add(too_large, "does not fit", mode="markers", marker=DOES_NOT_FIT, hoverinfo="skip")
    if current and current["tpot_ms"]:
        star = {"symbol": "star", "size": 14, "color": COLOURS["reference"]}
        add({0: current}, "the open scenario", mode="markers", marker=star)
    return drawn.update_yaxes(rangemode="tozero")
