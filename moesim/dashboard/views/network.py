"""Network: which links an all-to-all uses, and how it scales."""

import numpy as np
import streamlit as st

from moesim.base import units
from moesim.dashboard.charts import network
from moesim.dashboard.charts.style import heat_map
from moesim.dashboard.limits import MAX_EP
from moesim.dashboard.text import chart, errors_shown, heading
from moesim.dashboard.visit import Visit
from moesim.results.layer import layer_of
from moesim.results.loads import graph_of
from moesim.results.result import Result
from moesim.search.ep_scaling import all_to_all_by_ep


def show(visit: Visit, result: Result) -> None:
    job, traffic = result.step.job, result.all_to_all
    if not job.model.experts:
        st.info("This model has no experts, so it has no all-to-all. Its other traffic is in the breakdown under Plan.")
        return
    if job.plan.ep == 1:
        st.info("With EP 1 every GPU holds every expert, so there is no all-to-all. Raise EP to see its traffic.")
        _scaling(visit, result)
        return
    layer = visit.derived("layer", lambda: layer_of(job))
    heading(
        f"One EP group during a dispatch of {units.seconds(layer.dispatch_s)}",
        "The average MoE layer, in the slowest group. Use is a link's traffic over what it could carry in that time; "
        "grey links are unused or never the limit.",
    )
    chart(network.topology(graph_of(job, layer), layer.links), "topology-graph")
    left, right = st.columns(2, gap="medium")
    with left:
        heading("Rank-to-rank traffic", "Of one dispatch, hop by hop. What a rank keeps for itself is left out.")
        sent_mb = (layer.traffic_bytes / 1e6).astype(np.float32)
        np.fill_diagonal(sent_mb, 0)
        chart(
            heat_map(
                np.where(sent_mb > 0, sent_mb, np.nan),
                "To EP rank",
                "From EP rank",
                "MB",
                380,
                zmin=0,
                zmax=sent_mb.max(),
            ),
            "traffic",
        )
    heading(
        f"{job.topology.scale_up_name} against NIC: {units.seconds(result.all_to_all_s)} of all-to-all, "
        f"{units.seconds(traffic.exposed_s)} exposed",
        "On the pipeline rank that has the most. Both kinds of link work at once, so the longer bar sets the pace.",
    )
    chart(network.nvlink_against_nic(traffic, job.topology.scale_up_name), "links")
    with right:
        _scaling(visit, result)


def _scaling(visit: Visit, result: Result) -> None:
    job = result.step.job
    heading(
        "All-to-all against EP size", "Forward, with nothing overlapped and experts in order. Orange is this plan's."
    )
    with errors_shown(), st.spinner("Timing each dispatcher"):
        times = visit.derived("by_ep", lambda: all_to_all_by_ep(job, MAX_EP))
        chart(network.by_ep(times, job.plan.dispatcher, job.plan.ep), "by-ep")
