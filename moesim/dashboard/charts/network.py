"""Links, and what crosses them."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import sample_colorscale

from moesim.base import units
from moesim.cost.dispatch import DISPATCHERS
from moesim.dashboard.charts.style import COLOURS, DASHES, DOES_NOT_FIT, MORE, SYMBOLS, colour_bar, figure
from moesim.results.result import AllToAll

_TIERS = {"nvswitch": "NVSwitches", "gpu": "GPUs", "nic": "NICs", "leaf": "Leaves", "spines": "Spines"}
_SHADES = 20


def _tier(node: str) -> str:
    return "nvswitch" if node.startswith("pcie") else node.split()[0]


def _positions(graph: nx.DiGraph) -> dict[str, tuple[float, int]]:
    """GPUs and leaves spread evenly in order; everything else stands over what it joins."""
    tiers = {tier: sorted((n for n in graph if _tier(n) == tier), key=lambda n: (len(n), n)) for tier in _TIERS}
    across = {name: (at + 0.5) / len(tiers[tier]) for tier in ("gpu", "leaf") for at, name in enumerate(tiers[tier])}
    for tier, below in (("nvswitch", "gpu"), ("nic", "gpu"), ("spines", "leaf")):
        across |= {
            name: float(np.mean([across[n] for n in graph[name] if n.startswith(below)])) for name in tiers[tier]
        }
    return {name: (across[name], height) for height, tier in enumerate(_TIERS) for name in tiers[tier]}


def _middle(one: tuple[float, int], other: tuple[float, int]) -> tuple[float, float]:
    (x0, y0), (x1, y1) = one, other
    sag = min(8 * abs(x1 - x0), 0.9) if y0 == y1 else 0  # mesh links hang below
    return (x0 + x1) / 2, (y0 + y1) / 2 - sag


def topology(graph: nx.DiGraph, links: list[dict[str, Any]]) -> go.Figure:
    """A link takes the colour of its busier direction. The first of `links` is marked as the busiest."""
    at, drawn = _positions(graph), figure("", "", 290, showlegend=False)
    use: dict[frozenset[str], dict[str, Any]] = {
        frozenset((e["from"], e["to"])): e for e in sorted(links, key=lambda e: e["use"])
    }
    lines: dict[int, list[tuple[Any, Any]]] = defaultdict(list)
    middles = []
    for one, other in graph.to_undirected(as_view=True).edges:
        link = use.get(frozenset((one, other)))
        middle = _middle(at[one], at[other])
        lines[round(min(link["use"], 1) * _SHADES) if link and link["bytes"] else -1] += [
            at[one],
            middle,
            at[other],
            (None, None),
        ]
        if link:
            words = f"{link['from']} to {link['to']}: {units.size(link['bytes'])}, {link['use']:.0%} of its rate"
            middles.append((*middle, link["use"] * 100, words))
    for shade, points in sorted(lines.items()):
        colour = "rgba(150,150,150,0.35)" if shade < 0 else sample_colorscale(MORE, shade / _SHADES)[0]
        x, y = zip(*points, strict=True)
        drawn.add_scatter(
            x=x, y=y, mode="lines", line={"color": colour, "width": 1 if shade < 0 else 1.6}, hoverinfo="skip"
        )
    if middles:
        x, y, percent, texts = zip(*middles, strict=True)
        scale = {"colorscale": MORE, "cmin": 0, "cmax": 100, "colorbar": colour_bar("Link use (%)")}
        drawn.add_scatter(
            x=x, y=y, mode="markers", marker={"color": percent, "size": 1, **scale}, hovertext=texts, hoverinfo="text"
        )
    x_middle, y_middle = _middle(at[links[0]["from"]], at[links[0]["to"]])
    mark = {"font_color": COLOURS["limit"], "arrowcolor": COLOURS["limit"], "arrowhead": 2, "ay": 0}
    side = {"ax": 25, "xanchor": "left"} if x_middle < 0.5 else {"ax": -25, "xanchor": "right"}
    words = f"<b>{links[0]['from']} to {links[0]['to']}: {links[0]['use']:.0%}</b>"
    drawn.add_annotation(x=x_middle, y=y_middle, text=words, bgcolor="rgba(255,255,255,0.9)", **mark, **side)
    x, y = zip(*at.values(), strict=True)
    sizes = [min(9, 600 / len(graph) + 2) if name.startswith(("gpu", "nic")) else 12 for name in at]
    marker = {"color": COLOURS["reference"], "symbol": "square", "size": sizes, "opacity": 1, "line_width": 0}
    drawn.add_scatter(x=x, y=y, mode="markers", marker=marker, hovertext=list(at), hoverinfo="text")
    drawn.update_xaxes(visible=False, range=[-0.01, 1.01]).update_layout(margin_t=5)
    kinds = {name.split()[0] for name in graph}
    tiers = _TIERS if "nvswitch" in kinds else _TIERS | {"nvswitch": "PCIe" if "pcie" in kinds else "Direct links"}
    drawn.update_yaxes(tickvals=list(range(len(tiers))), ticktext=list(tiers.values()), range=[-0.2, len(tiers) - 0.8])
    return drawn.update_yaxes(showgrid=False, zeroline=False)


def nvlink_against_nic(traffic: AllToAll, scale_up_name: str) -> go.Figure:
    drawn = figure("Time in a step at the busiest link's full rate (s)", "", 150, showlegend=False)
    times_s, sent = (traffic.nvlink_s, traffic.nic_s), (traffic.nvlink_bytes, traffic.nic_bytes)
    drawn.add_bar(
        x=times_s,
        y=[scale_up_name, "NIC"],
        orientation="h",
        marker_color=[COLOURS["NVLink"], COLOURS["NIC"]],
        text=[f"{units.seconds(s)} for {units.size(size)} a GPU" for s, size in zip(times_s, sent, strict=True)],
        textposition="outside",
        hoverinfo="skip",
    )
    drawn.update_xaxes(range=[0, 1.35 * max(times_s)], showgrid=True).update_layout(margin_t=5)
    return drawn.update_yaxes(autorange="reversed")


def by_ep(times: pd.DataFrame, dispatcher: str, ep: int, too_large: Collection[int] = ()) -> go.Figure:
    """Marks and dashes tell the dispatchers apart. The plan's own is in colour, and crossed at `too_large`."""
    drawn = figure("EP size (ranks)", "Dispatch + combine, one layer (ms)", 380)
    for name, own in times.groupby("dispatcher", sort=False):
        at, is_own = list(DISPATCHERS).index(str(name)), name == dispatcher
        drawn.add_scatter(
            x=own["ep"],
            y=own["all_to_all_s"] * 1e3,
            name=name,
            mode="lines+markers",
            line={
                "color": COLOURS["all-to-all" if is_own else "reference"],
                "dash": DASHES[at],
                "width": 3 if is_own else 1.3,
            },
            marker={"symbol": SYMBOLS[at], "size": 8},
            hovertemplate="%{y:.3g} ms",
        )
    if len(crossed := times[(times["dispatcher"] == dispatcher) & times["ep"].isin(too_large)]):
        drawn.add_scatter(
            x=crossed["ep"],
            y=crossed["all_to_all_s"] * 1e3,
            name="does not fit",
            mode="markers",
            marker=DOES_NOT_FIT,
            hovertemplate="does not fit in memory<extra></extra>",
        )
    drawn.add_vline(ep, line={"color": COLOURS["reference"], "width": 1})
    drawn.update_layout(hovermode="x unified").update_xaxes(type="log", tickvals=sorted(set(times["ep"])))
    return drawn.update_yaxes(type="log", dtick="D2", tickformat=".3~g", minorloglabels="complete")
