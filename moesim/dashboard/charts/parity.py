"""Predicted against measured, with each cluster in the same colour in every table."""

import pandas as pd
import plotly.graph_objects as go

from moesim.accuracy.report import parity_figure
from moesim.dashboard.charts.style import CLUSTERS, SYMBOLS
from moesim.hardware.topology import topology_presets


def parity(cells: pd.DataFrame) -> go.Figure:
    drawn, presets = parity_figure(cells), topology_presets()
    for trace in drawn.select_traces({"mode": "markers"}):
        at = presets.index(trace.name) if trace.name in presets else -1
        trace.update(
            marker={"color": CLUSTERS[at % len(CLUSTERS)], "symbol": SYMBOLS[at % len(SYMBOLS)]},
            showlegend=bool(trace.name),
        )
    drawn.update_layout(height=400, margin={"l": 0, "r": 0, "t": 10, "b": 0})
    ticks = {"minorloglabels": "complete", "exponentformat": "none"}
    return drawn.update_xaxes(**ticks).update_yaxes(**ticks)
