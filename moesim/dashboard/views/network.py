"""Network: which links an all-to-all uses, and how it scales."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import streamlit as st

from moesim.base import units
from moesim.dashboard.charts import network
from moesim.dashboard.charts.style import heat_map
from moesim.dashboard.controls import download_table, table
from moesim.dashboard.limits import MAX_EP
from moesim.dashboard.text import chart, errors_shown, heading, plain
from moesim.dashboard.visit import Visit, choices_of
from moesim.results.explain import describe_link
from moesim.results.layer import layer_of
from moesim.results.loads import link_loads_of, savings_by_doubling
from moesim.results.result import Result
from moesim.search.ep_scaling import all_to_all_by_ep
from moesim.train.step import prepare

LEAST_SAVING = 0.1
"""Of the all-to-all, from doubling a resource, for that resource to count as its limit."""


def show(visit: Visit, result: Result) -> None:
    job, traffic = result.step.job, result.all_to_all
    link = result.bottleneck_link
    busiest = f"**Busiest link:** {plain(describe_link(link))}." if link else "Nothing is sent between GPUs."
    if not job.model.experts:
        st.info(f"{busiest}  \nThis model has no experts, so it has no all-to-all.")
        return
    if job.plan.ep == 1:
        st.info(f"{busiest}  \nWith EP 1 there is no all-to-all. Raise EP to see its traffic.")
        _scaling(visit, result)
        return
    savings = visit.derived("savings", lambda: savings_by_doubling(job))
    st.info(f"{busiest}  \n{_verdict(savings)}")
    loads = visit.derived("links", lambda: link_loads_of(result.step))
    heading(
        f"One EP group of pipeline rank {loads.pipeline_rank}, while its all-to-alls run",
        "Over the step, on the rank that has the most. Use is a link's traffic over what it could carry in that time; "
        "the busiest is marked, and grey links are unused or never the limit.",
    )
    chart(network.topology(loads.graph, loads.links), "topology-graph")
    download_table("links", pd.DataFrame(loads.links))
    left, right = st.columns(2, gap="medium")
    with left:
        _rank_to_rank(visit, result)
    heading(
        f"{job.topology.scale_up_name} against NIC: {units.seconds(result.all_to_all_s)} of all-to-all, "
        f"{units.seconds(traffic.exposed_s)} exposed",
        "Both kinds of link work at once, so the longer bar is the least that the all-to-all can take. The rest is "
        "latency, overhead on the wire and the dispatcher's own copying.",
    )
    chart(network.nvlink_against_nic(traffic, job.topology.scale_up_name), "links")
    rows = [(_resource(name), f"{saving:.0%}") for name, saving in savings.items()]
    data = pd.DataFrame(savings.items(), columns=["doubled", "share_saved"])
    table("doubling", ("Doubling", "shortens a layer's all-to-all by"), rows, data=data)
    with right:
        _scaling(visit, result)


def _resource(name: str) -> str:
    return "the dispatcher's SMs" if name == "SMs" else f"the {name} rate"


def _verdict(savings: Mapping[str, float]) -> str:
    best = max(savings, key=savings.__getitem__)
    if savings[best] < LEAST_SAVING:
        return f"**No link limits the all-to-all:** doubling the rate of any shortens it by under {LEAST_SAVING:.0%}."
    limit = f"**The all-to-all is limited by {_resource(best)}{', not by a link' if best == 'SMs' else ''}:**"
    return f"{limit} doubling that would shorten it by {savings[best]:.0%}."


def _rank_to_rank(visit: Visit, result: Result) -> None:
    layer = visit.derived("layer", lambda: layer_of(result.step.job))
    heading(
        f"Rank-to-rank traffic in a dispatch of {units.seconds(layer.dispatch_s)}",
        "The average MoE layer, hop by hop. What a rank keeps for itself is left out.",
    )
    sent_mb = (layer.traffic_bytes / 1e6).astype(np.float32)
    np.fill_diagonal(sent_mb, 0)
    cells = np.where(sent_mb > 0, sent_mb, np.nan)
    chart(heat_map(cells, "To EP rank", "From EP rank", "MB", 380, zmin=0, zmax=sent_mb.max()), "traffic")


def _scaling(visit: Visit, result: Result) -> None:
    job = result.step.job
    heading(
        "All-to-all against EP size",
        "Forward, with nothing overlapped and experts in order. Orange is this plan's dispatcher, with a cross where "
        "the plan would not fit in memory.",
    )
    with errors_shown(), st.spinner("Timing each dispatcher"):
        times = visit.derived("by_ep", lambda: all_to_all_by_ep(job, MAX_EP))
        sizes = times["ep"][times["dispatcher"] == job.plan.dispatcher].tolist()
        too_large = visit.derived("too large", lambda: [ep for ep in sizes if not _fits(result, ep)])
        chart(network.by_ep(times, job.plan.dispatcher, job.plan.ep, too_large), "by-ep")
        fits = (~times["ep"].isin(too_large)).where(times["dispatcher"] == job.plan.dispatcher)
        download_table("all-to-all-by-ep", times.assign(fits=fits))


def _fits(result: Result, ep: int) -> bool:
    job = result.step.job
    if ep == job.plan.ep:
        return result.fits
    in_order = replace(result.scenario, placement="contiguous")
    plan = choices_of(in_order).with_value(job.plan.replace(tp=job.plan.tp, pp=job.plan.pp), "ep", ep)
    return plan is not None and prepare(replace(in_order, plan=plan), job.shared).fits
