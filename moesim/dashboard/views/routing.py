"""Routing and placement: how uneven the experts' load is, what that costs, and what a placement wins back."""

import pandas as pd
import streamlit as st

from moesim.base import units
from moesim.dashboard.charts.style import heat_map
from moesim.dashboard.controls import control_rows, download_table
from moesim.dashboard.portable import named_files
from moesim.dashboard.sidebar.routing import sources
from moesim.dashboard.text import bullets, chart, heading, headline, sentence
from moesim.dashboard.views import placement
from moesim.dashboard.visit import Visit
from moesim.results.loads import loads_of
from moesim.results.result import Result
from moesim.routing.info import trace_info
from moesim.routing.pool import trace_of
from moesim.routing.spec import APPLIES_TO, Routing

SPANS = ("One micro-batch", "Whole step")


def show(visit: Visit, result: Result) -> None:
    if not result.step.job.model.experts:
        st.info("This model has no experts, so there is nothing to route.")
        return
    controls, outcome = st.columns([1, 2.6], gap="medium")
    with controls:
        _controls(visit)
    with outcome:
        _cost(result)
        _loads(visit, result)
    st.divider()
    placement.show(visit, result)


def _controls(visit: Visit) -> None:
    routing = visit.scenario.routing
    trace = named_files(visit.scenario).get("routing")
    sources(visit)
    with st.expander("Options"):
        source = "a trace" if trace else routing.policy
        names = [name for name in Routing.model_fields if name not in ("policy", "trace", "adapt")]
        control_rows(visit, "routing", [name for name in names if source in APPLIES_TO.get(name, [source])])


def _cost(result: Result) -> None:
    skew = result.imbalance
    dropped = f"; {skew.dropped_share:.1%} dropped" if skew.dropped_share else ""
    balanced, routed, most_loaded = st.columns(3)
    with balanced:
        headline(
            "Balanced step",
            units.seconds(skew.balanced_step_time_s),
            "every expert alike",
            "The same plan with perfectly even routing.",
        )
    with routed:
        change = f"{skew.cost_s / skew.balanced_step_time_s:+z.1%} against balanced{dropped}"
        headline(
            "With this routing",
            units.seconds(result.step_time_s),
            change,
            "Every rank waits for the most loaded, in each layer.",
        )
    with most_loaded:
        about = "The most load over the mean load, in each layer and micro-batch, averaged over them."
        headline(
            "Most loaded rank", f"{skew.rank_imbalance:.2f}x", f"busiest expert {skew.expert_imbalance:.2f}x", about
        )


def _loads(visit: Visit, result: Result) -> None:
    job = result.step.job
    with st.container(horizontal=True, vertical_alignment="center"):
        with st.container():
            heading(
                "Load by layer and expert",
                "Tokens over the layer's mean, as simulated. A placement can even out only what lasts the whole step.",
            )
        span = st.segmented_control(
            "Span", SPANS, default=SPANS[job.has_hot_experts], required=True, label_visibility="collapsed"
        )
    loads = visit.derived(f"loads {span}", lambda: loads_of(job, None if span == SPANS[1] else 0))
    scale = {"zmin": 0, "zmax": max(loads.by_expert.max(), 2)}
    chart(
        heat_map(loads.by_expert.astype("float32"), "Expert", "Layer", "x mean load", 300, y=loads.layer_ids, **scale),
        "loads",
    )
    by_layer = pd.DataFrame(loads.by_expert, pd.Index(loads.layer_ids, name="layer"))
    download_table("loads", by_layer.add_prefix("expert_").reset_index())
    if job.routing.trace:
        info = visit.derived("trace", lambda: trace_info(trace_of(job.routing, job.model)))
        for doubt in info.suspect:
            st.warning(sentence(doubt))
        tokens = f", {info.tokens:,} tokens" if info.tokens else ""
        with st.expander(f"The trace: {info.layers} layers of {info.experts} experts{tokens}"):
            bullets(job.demand.notes)
