"""The pipeline in time, and the inside of one action."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from moesim.dashboard.charts.style import COLOURS, figure

MAX_LABELLED = 700
_ACTIONS = {"F": "forward", "B": "backward", "BW": "backward", "W": "weight gradients", "F&B": "forward and backward"}
_TASKS = _ACTIONS | {"R": "overhead", "all_to_all": "all-to-all", "offload": "offload", "waiting": "idle"}
_LEGEND = {"overhead": "recomputation", "offload": "to or from the host", "idle": "waiting for the slowest rank"}
_EDGE = {"width": 0.5, "color": "rgba(0,0,0,0.3)"}


def merged(actions: pd.DataFrame, window_s: tuple[float, float], most: int) -> pd.DataFrame:
    """About `most` bars for the whole window: in each slice of time, a rank's actions of one kind become one.

    Every kind keeps its time, and so do the bubbles. A bar has the names of its first action.
    """
    slices = max(most // (actions["pipeline_rank"].nunique() * actions["kind"].nunique()), 1)
    timed = actions.assign(
        slice=(actions["start_s"] - window_s[0]).clip(lower=0) // ((window_s[1] - window_s[0]) / slices),
        duration_s=actions["end_s"] - actions["start_s"],
    )
    alike = timed.groupby(["pipeline_rank", "slice", "kind"], sort=False)
    bars = alike.first().assign(duration_s=alike["duration_s"].sum()).reset_index()
    in_slice = bars.groupby(["pipeline_rank", "slice"])
    end_s = in_slice["start_s"].transform("min") + in_slice["duration_s"].cumsum()
    return bars.assign(start_s=end_s - bars["duration_s"], end_s=end_s)


def pipeline(actions: pd.DataFrame, ranks: int, window_s: tuple[float, float], chosen: pd.Series) -> go.Figure:
    drawn = figure("Time (s)", "Pipeline rank", min(max(80 + 15 * ranks, 190), 700), barmode="overlay")
    start_s, end_s = window_s
    drawn.add_bar(
        x=[end_s - start_s] * ranks,
        base=start_s,
        y=list(range(ranks)),
        orientation="h",
        name="bubble, then the optimizer",
        marker={"color": COLOURS["idle"], "opacity": 0.25},
        hoverinfo="skip",
        legendrank=2000,
    )
    for meaning, own in actions.groupby(actions["kind"].map(_ACTIONS), sort=False):
        labels = {"text": own["micro_batch"].astype(str)} if len(actions) <= MAX_LABELLED else {}
        drawn.add_bar(
            x=own["end_s"] - own["start_s"],
            base=own["start_s"],
            y=own["pipeline_rank"],
            orientation="h",
            name=meaning,
            legendrank=list(COLOURS).index(str(meaning)),
            marker={"color": COLOURS[str(meaning)], "line": _EDGE},
            unselected={"marker": {"opacity": 1}},
            customdata=own[["pipeline_rank", "action", "label", "stage"]].to_numpy().tolist(),
            hovertemplate="%{customdata[2]}, stage %{customdata[3]}<br>"
            "action %{customdata[1]} of rank %{y}<extra></extra>",
            textposition="inside",
            insidetextanchor="middle",
            textangle=0,
            **labels,
        )
    rank, outline = chosen["pipeline_rank"], {"color": COLOURS["limit"], "width": 2.5}
    drawn.add_shape(type="rect", x0=chosen["start_s"], x1=chosen["end_s"], y0=rank - 0.5, y1=rank + 0.5, line=outline)
    drawn.update_layout(bargap=0.12, uniformtext={"minsize": 8, "mode": "hide"}, dragmode="zoom")
    drawn.update_xaxes(range=window_s)
    return drawn.update_yaxes(range=[ranks - 0.4, -0.6], dtick=-(-ranks // 16), showgrid=False, zeroline=False)


def inside(tasks: pd.DataFrame, exposed: pd.DataFrame) -> go.Figure:
    streams = list(dict.fromkeys(["compute", *tasks["stream"]]))
    drawn = figure("Time from the action's start (ms)", "", 120 + 40 * len(streams), barmode="overlay", bargap=0.15)
    for meaning, own in tasks.groupby(tasks["part"].map(_TASKS).fillna("other traffic"), sort=False):
        drawn.add_bar(
            x=own["duration_s"] * 1e3,
            base=own["start_s"] * 1e3,
            y=own["stream"],
            orientation="h",
            name=_LEGEND.get(str(meaning), meaning),
            legendrank=list(COLOURS).index(str(meaning)),
            marker={"color": COLOURS[str(meaning)], "line": _EDGE},
            text=own["name"].str.split().str[0] if meaning != "idle" else None,
            textposition="inside",
            insidetextanchor="middle",
            customdata=np.c_[own["name"], own["duration_s"] * 1e3].tolist(),
            hovertemplate="%{customdata[0]}: %{customdata[1]:.3g} ms<extra></extra>",
        )
    drawn.add_bar(
        x=exposed["duration_s"] * 1e3,
        base=exposed["start_s"] * 1e3,
        y=["compute"] * len(exposed),
        orientation="h",
        name="exposed",
        marker={
            "color": "rgba(0,0,0,0)",
            "pattern": {"shape": "/", "fgcolor": COLOURS["limit"], "size": 5, "solidity": 0.5},
        },
        customdata=exposed["duration_s"] * 1e3,
        hovertemplate="compute waits %{customdata:.3g} ms<extra></extra>",
    )
    drawn.update_layout(uniformtext={"minsize": 9, "mode": "hide"})
    drawn.update_xaxes(range=[0, 1e3 * (tasks["start_s"] + tasks["duration_s"]).max()])
    return drawn.update_yaxes(autorange="reversed", categoryorder="array", categoryarray=streams)
