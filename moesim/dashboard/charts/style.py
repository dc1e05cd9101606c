"""One colour for each meaning, on every chart, in light and dark.

Hues are Okabe and Ito's and Paul Tol's, which colour-blind readers can tell apart. Blues are the model's arithmetic,
oranges are the all-to-all, greens are memory, and grey is idle.
"""

from typing import Any

import plotly.graph_objects as go

COLOURS = {
    "compute": "#3B8BC4",
    "forward": "#8CCBF0",
    "backward": "#0B62A4",
    "weight gradients": "#44AA99",
    "forward and backward": "#6F7FD0",
    "overhead": "#A8A04A",
    "all-to-all": "#E69F00",
    "NVLink": "#F2C75C",
    "NIC": "#A8650B",
    "other traffic": "#CC79A7",
    "offload": "#993366",
    "idle": "#9AA0A6",
    "unexplained": "#B58B6B",
    "limit": "#D55E00",
    "weights": "#0E6B45",
    "gradients": "#3C9D6B",
    "optimizer": "#C5E3A5",
    "activations": "#7CC499",
    "workspace": "#5C7068",
    "slack": "#B9C4BE",
    "step": "#8E6BBF",
    "reference": "#888888",
}
MORE = "Viridis"
"""For any amount on a map: brighter is more."""
CLUSTERS = (
    "#882255",
    "#4477AA",
    "#999933",
    "#117733",
    "#AA4499",
    "#EE6677",
    "#66CCEE",
    "#997700",
    "#5B4BC4",
    "#888888",
)
"""For the presets in order, and last for any other cluster."""
DOES_NOT_FIT = {"symbol": "x", "size": 13, "color": COLOURS["limit"]}
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x")
DASHES = ("solid", "dash", "dot", "dashdot", "longdash")


def figure(x_title: str, y_title: str, height: int = 340, **layout: Any) -> go.Figure:
    return go.Figure(
        layout={
            "height": height,
            "margin": {"l": 0, "r": 10, "t": 30, "b": 0},
            "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
            "xaxis": {"title": {"text": x_title, "standoff": 8}, "automargin": True},
            "yaxis": {"title": {"text": y_title, "standoff": 8}, "automargin": True},
            **layout,
        }
    )


def colour_bar(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": title, "side": "right"}, "thickness": 12, "outlinewidth": 0, **more}


def heat_map(values: Any, x_title: str, y_title: str, unit: str, height: int = 340, **trace: Any) -> go.Figure:
    hover = f"{y_title} %{{y}}<br>{x_title} %{{x}}<br>%{{z:.3g}} {unit}<extra></extra>"
    drawn = figure(x_title, y_title, height).update_layout(margin_t=10)
    drawn.add_heatmap(
        z=values, colorscale=MORE, colorbar=colour_bar(unit), hovertemplate=hover, hoverongaps=False, **trace
    )
    return drawn.update_yaxes(autorange="reversed", showgrid=False, zeroline=False)
