"""Many plans at once: a search's front, and a sweep."""

from html import escape

import pandas as pd
import plotly.graph_objects as go

from moesim.dashboard.charts.style import COLOURS, DOES_NOT_FIT, figure, heat_map
from moesim.results.result import Result
from moesim.search.ranking import RankedPlan, Search

FIGURES = {
    "step_time_s": "Step time (s)",
    "tokens_per_s_per_gpu": "Tokens/s per GPU",
    "mfu": "MFU (share of BF16 peak)",
    "peak_reserved_gib": "Reserved memory (GiB)",
    "peak_memory_gib": "Allocated memory (GiB)",
    "all_to_all_s": "All-to-all (s)",
    "days": "Training time (days)",
    "cost_usd": "Cost (USD)",
}


def pareto(found: Search, current: Result) -> go.Figure:
    """A point's custom data is its place in `found.plans + found.pareto`."""
    drawn = figure(FIGURES["peak_reserved_gib"], FIGURES["step_time_s"], 300)

    def add(name: str, plans: list[RankedPlan], first: int, **look: object) -> None:
        drawn.add_scatter(
            x=[each.result.peak_reserved_gib for each in plans],
            y=[each.step_time_s for each in plans],
            name=name,
            customdata=[[first + at] for at in range(len(plans))],
            hovertext=["<br>".join(map(escape, [each.summary, *each.result.caveats])) for each in plans],
            hovertemplate="%{hovertext}<br>%{y:.4g} s, %{x:.1f} GiB<extra></extra>",
            unselected={"marker": {"opacity": 1}},
            **look,
        )

    colour = COLOURS["step"]
    add("ranked plans", found.plans, 0, mode="markers", marker={"color": colour, "size": 9, "symbol": "circle-open"})
    line = {"color": colour, "shape": "vh", "width": 1.5}
    add(
        f"Pareto front of {found.pareto_covers}",
        found.pareto,
        len(found.plans),
        mode="lines+markers",
        line=line,
        marker_size=10,
    )
    star = {"symbol": "star", "size": 14, "color": COLOURS["reference"]}
    drawn.add_scatter(
        x=[current.peak_reserved_gib], y=[current.step_time_s], name="the open plan", mode="markers", marker=star
    )
    label = {"text": "limit", "font_color": COLOURS["limit"]}
    return drawn.add_vline(current.memory_limit_gib, line={"color": COLOURS["limit"], "dash": "dash"}, annotation=label)


def _labels(values: pd.Series) -> pd.Series:
    return values.map(lambda value: escape(str(value)))


def curve(points: pd.DataFrame, field: str, name: str) -> go.Figure:
    drawn, x = figure(escape(field), FIGURES[name], 360), _labels(points[field])
    line = {"color": COLOURS["step"]}
    drawn.add_scatter(x=x, y=points[name], mode="lines+markers", line=line, marker_size=9, showlegend=False, name="")
    too_large = ~points["fits"].fillna(True)
    drawn.add_scatter(
        x=x[too_large],
        y=points[name][too_large],
        mode="markers",
        marker=DOES_NOT_FIT,
        name="does not fit",
        showlegend=True,
    )
    return drawn.update_xaxes(type="category").update_yaxes(rangemode="tozero")


def grid(points: pd.DataFrame, across: str, down: str, name: str) -> go.Figure:
    marks = points["fits"].fillna(True).map({True: "", False: " ✕"})
    text = points[name].map(
        lambda value: "" if pd.isna(value) else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    )
    cells = {"x": _labels(points[across]), "y": _labels(points[down]), "text": text + marks, "texttemplate": "%{text}"}
    drawn = heat_map(points[name], escape(across), escape(down), FIGURES[name], 360, xgap=2, ygap=2, **cells)
    return drawn.update_xaxes(type="category").update_yaxes(type="category")
