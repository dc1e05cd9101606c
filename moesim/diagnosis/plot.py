"""Measured beside predicted, as a figure."""

from collections.abc import Sequence
from html import escape
from textwrap import wrap

import plotly.graph_objects as go

from moesim.diagnosis.parts import Part

MEASURED_COLOUR, PREDICTED_COLOUR = "#D55E00", "#3B8BC4"
ROW_PIXELS = 44
TITLE_COLUMNS = 95


def parts_figure(parts: Sequence[Part], title: str) -> go.Figure:
    figure = go.Figure(
        layout={
            "title": {"text": "<br>".join(map(escape, wrap(title, TITLE_COLUMNS))), "font": {"size": 15}},
            "height": 170 + ROW_PIXELS * len(parts),
            "template": "plotly_white",
            "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
            "xaxis": {"title": {"text": "seconds"}},
        }
    )
    return add_parts(figure, parts)


def add_parts(figure: go.Figure, parts: Sequence[Part]) -> go.Figure:
    figure.update_layout(barmode="group", showlegend=True)
    figure.update_yaxes(autorange="reversed", automargin=True, ticklabelstandoff=6)
    sides = (
        ("measured", MEASURED_COLOUR, [part.measured_s for part in parts]),
        ("predicted", PREDICTED_COLOUR, [part.predicted_s for part in parts]),
    )
    for name, colour, seconds in sides:
        if any(seconds):
            titles, hover = [part.title for part in parts], "%{y}: %{x:.3g} s"
            figure.add_bar(name=name, x=seconds, y=titles, orientation="h", marker_color=colour, hovertemplate=hover)
    return figure
