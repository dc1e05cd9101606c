"""Predicted against measured, as a figure and as an HTML page that needs no network."""

from html import escape

import pandas as pd
import plotly.graph_objects as go

from moesim.accuracy.validate import Validation

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "cross")
WORST_ROWS = 10
_STYLE = (
    "body{font:15px system-ui;max-width:60rem;margin:2rem auto;padding:0 1rem}table{border-collapse:collapse}"
    "td,th{padding:.25rem .8rem;text-align:right;border:0;border-bottom:1px solid #ddd}"
    "td:first-child,th:first-child{text-align:left}"
)


def unit_of(column: str) -> str:
    if column == "tokens_per_s_per_gpu":
        return "tokens/s per GPU"
    return column.rpartition("_")[2].replace("gib", "GiB")


def parity_figure(cells: pd.DataFrame) -> go.Figure:
    """Of one measured column of `Validation.table()`, coloured by hardware, with lines at 10% either way."""
    cells = cells.dropna(subset=["measured", "predicted"])
    figure = go.Figure()
    ends = [cells[["measured", "predicted"]].min().min() / 1.2, cells[["measured", "predicted"]].max().max() * 1.2]
    for ratio, dash in ((1, "solid"), (1.1, "dot"), (0.9, "dot")):
        line = {"color": "#888", "width": 1, "dash": dash}
        figure.add_scatter(
            x=ends, y=[end * ratio for end in ends], mode="lines", line=line, showlegend=False, hoverinfo="skip"
        )
    for at, (hardware, own) in enumerate(cells.groupby("topology")):
        figure.add_scatter(
            x=own["measured"],
            y=own["predicted"],
            name=escape(str(hardware)),
            mode="markers",
            marker={
                "color": COLOURS[at % len(COLOURS)],
                "symbol": SYMBOLS[at % len(SYMBOLS)],
                "size": 7,
                "opacity": 0.85,
            },
            text=[f"{escape(name)}: {error:+.1%}" for name, error in zip(own["id"], own["error"], strict=True)],
            hovertemplate="%{text}<br>measured %{x:.4g}, predicted %{y:.4g}<extra></extra>",
        )
    unit = unit_of(cells["column"].iloc[0]) if len(cells) else ""
    figure.update_xaxes(type="log", title=f"Measured ({unit})")
    figure.update_yaxes(type="log", title=f"Predicted ({unit})")
    return figure.update_layout(height=440, margin={"t": 20, "b": 50})


def _html_table(frame: pd.DataFrame) -> str:
    percent = {name: "{:.1%}".format for name in frame.columns if "error" in name or name == "bias"}
    return frame.to_html(index=False, border=0, formatters=percent, float_format="{:,.4g}".format)


def html_report(validation: Validation) -> str:
    scores = pd.DataFrame(
        {
            "table": s.name,
            "rows": s.rows,
            "mean error": s.mean_error,
            "90th percentile error": s.p90_error,
            "bias": s.bias,
        }
        for s in validation.scores
    )
    parts = ["<h1>Predicted against measured</h1>", _html_table(scores)]
    lines = (*validation.serving_lines(), *validation.caveat_lines(), *validation.notes)
    parts += [f"<p>{escape(line)}</p>" for line in lines]
    if validation.unpredicted:
        parts += ["<h2>Not predicted</h2>", _html_table(pd.DataFrame(validation.unpredicted)[["id", "reason"]])]
    scored = validation.table().dropna(subset=["error"])
    for at, ((table, column), cells) in enumerate(scored.groupby(["table", "column"], sort=False)):
        figure = parity_figure(cells).update_layout(template="plotly_white")
        worst = cells.loc[cells["error"].abs().nlargest(WORST_ROWS).index, ["id", "measured", "predicted", "error"]]
        parts += [f"<h2>{table}: {column}</h2>", figure.to_html(full_html=False, include_plotlyjs=at == 0)]
        parts += ["<p>Dotted lines are 10% either way. The worst rows:</p>", _html_table(worst)]
    return f'<!doctype html><meta charset="utf-8"><title>moesim validation</title><style>{_STYLE}</style>' + "\n".join(
        parts
    )
