"""Where a step's time and memory go."""

from collections.abc import Mapping

import plotly.graph_objects as go

from moesim.base import units
from moesim.dashboard.charts.style import COLOURS, figure
from moesim.results.result import SHOWN_PARTS, Result

SMALLEST_SHARE_SHOWN = 0.001
_MEANINGS = {
    "compute": ("attention", "dense_gemm", "expert_gemm", "elementwise"),
    "all-to-all": ("all_to_all",),
    "other traffic": ("tp", "cp", "dp", "pp"),
    "offload": ("offload",),
    "idle": ("waiting", "bubble"),
    "unexplained": ("unexplained",),
}
MEANING = {part: next((name for name, own in _MEANINGS.items() if part in own), "overhead") for part in SHOWN_PARTS}


def _key(drawn: go.Figure) -> None:
    """A legend on one line, where Plotly's own takes two at half the page's width."""
    swatch = '<span style="color:{};fill-opacity:1;font-size:11px">█</span> {}'
    entries = (swatch.format(bars.marker.color, bars.name) for bars in drawn.data)
    corner = {"x": 1, "y": 1, "xref": "paper", "yref": "paper", "xanchor": "right", "yanchor": "bottom"}
    drawn.update_layout(showlegend=False).add_annotation(text="   ".join(entries), showarrow=False, yshift=4, **corner)


def breakdown(result: Result, height: int) -> go.Figure:
    drawn, total_s = figure("Time of the average GPU (s)", "", height), result.step_time_s
    shown = {part: s for part, s in result.breakdown_s.items() if abs(s) >= SMALLEST_SHARE_SHOWN * total_s}
    for meaning in dict.fromkeys(MEANING[part] for part in shown):
        own = {SHOWN_PARTS[part]: s for part, s in shown.items() if MEANING[part] == meaning}
        drawn.add_bar(
            x=list(own.values()),
            y=list(own),
            name=meaning,
            orientation="h",
            marker_color=COLOURS[meaning],
            marker_pattern_shape="/" if meaning == "unexplained" else "",
            text=[f"{units.seconds(s)} · {s / total_s:.1%}" for s in own.values()],
            textposition="outside",
            cliponaxis=False,
            hovertemplate="%{y}: %{text}<extra></extra>",
        )
    drawn.update_layout(barmode="overlay", bargap=0.25)
    _key(drawn)
    least_s, most_s = min(shown.values()), max(shown.values())
    room_s = 0.5 * (most_s - min(least_s, 0))  # for a label
    ends_s = [least_s - room_s if least_s < 0 else 0, most_s + room_s]
    return drawn.update_yaxes(autorange="reversed").update_xaxes(range=ends_s, showgrid=True)


def memory(result: Result, height: int) -> go.Figure:
    drawn, ranks = (
        figure("Pipeline rank", "Memory of its most loaded GPU (GiB)", height, barmode="stack"),
        result.memory(),
    )
    for part in (*result.memory_gib, "slack"):
        hover = f"rank %{{x}}: %{{y:.1f}} GiB of {part}, of %{{customdata:.1f}} reserved<extra></extra>"
        drawn.add_bar(
            x=ranks["pipeline_rank"],
            y=ranks[f"{part}_gib"],
            name=part,
            marker_color=COLOURS[part],
            customdata=ranks["reserved_gib"],
            hovertemplate=hover,
        )
    label = {"text": f"limit {result.memory_limit_gib:.1f} GiB", "font_color": COLOURS["limit"]}
    drawn.add_hline(result.memory_limit_gib, line={"color": COLOURS["limit"], "dash": "dash"}, annotation=label)
    _key(drawn)
    drawn.update_layout(bargap=0.15 if len(ranks) > 2 else 0.6)
    drawn.update_xaxes(dtick=-(-len(ranks) // 16), tickangle=0)
    return drawn.update_yaxes(range=[0, 1.1 * max(result.memory_limit_gib, result.peak_reserved_gib)])


def side_by_side(results: Mapping[str, Result]) -> go.Figure:
    """The labels must be the dashboard's own."""
    drawn = figure("Step time (s)", "", 90 + 30 * len(results), barmode="relative")
    for meaning in dict.fromkeys(MEANING.values()):
        times_s = [
            sum(s for part, s in each.breakdown_s.items() if MEANING[part] == meaning) for each in results.values()
        ]
        if not any(times_s):
            continue
        hover = f"%{{y}}: %{{x:.3g}} s {meaning}<extra></extra>"
        drawn.add_bar(
            x=times_s,
            y=list(results),
            name=meaning,
            orientation="h",
            marker_color=COLOURS[meaning],
            hovertemplate=hover,
        )
    return drawn.update_yaxes(autorange="reversed", type="category")
