"""Plan: how long, how much, whether it fits, and why."""

import pandas as pd
import streamlit as st

from moesim.base import units
from moesim.dashboard.charts import step
from moesim.dashboard.controls import download_table, table
from moesim.dashboard.text import bullets, chart, errors_shown, heading, headline, message, plain
from moesim.dashboard.views import budget
from moesim.dashboard.visit import Visit
from moesim.hardware.unexplained import FAULT_TITLES
from moesim.model.sizes import model_sizes
from moesim.model.wording import describe_layers
from moesim.results.explain import describe_link
from moesim.results.result import Result
from moesim.search.advice import advise

CHART_HEIGHT = 385


def _fit(result: Result) -> str:
    spare_gib = result.memory_limit_gib - result.peak_reserved_gib
    if spare_gib >= 0 and not result.step.fits_host:
        return ":red[**✕ does not fit**] on the host"
    if not result.fits:
        return f":red[**✕ does not fit**], {max(-spare_gib, 0.1):,.1f} GiB over"
    if result.step.is_near_limit:
        return ":orange[**✓ fits**], close to the limit"
    return f":green[**✓ fits**], {spare_gib:.1f} GiB spare"


def _show_causes(result: Result) -> None:
    heading(
        "The step under each possible cause",
        "Each cause would explain the measured steps by itself. They differ more for plans unlike those measured.",
    )
    rows = [(FAULT_TITLES[cause], units.seconds(s)) for cause, s in result.step_time_by_cause_s.items()]
    data = pd.DataFrame(result.step_time_by_cause_s.items(), columns=["cause", "step_time_s"])
    table("causes", ("If the unexplained time is", "step time"), rows, data=data)


def show(visit: Visit, result: Result) -> None:
    low_s, high_s = result.step_time_interval_s
    headlines = {
        "Step time": (
            units.seconds(result.step_time_s),
            f"90%: {units.seconds(low_s)} to {units.seconds(high_s)}",
            "One optimizer step. The interval holds the real time in nine cases of ten.",
        ),
        "MFU": (
            f"{result.mfu:.1%}",
            f"{result.tokens_per_s_per_gpu:,.0f} tokens/s per GPU",
            "Model FLOPs (causal attention, no recomputation) over the data sheet's dense BF16 rate.",
        ),
        f"Cost of {units.count(result.train_tokens)} tokens": (
            plain(f"${units.count(result.cost_usd)}"),
            f"{units.days(result.days)}, {units.count(result.gpu_hours)} GPU-hours",
            "At the cluster's price for a GPU-hour, with no failures or checkpoints.",
        ),
        "Reserved memory": (
            f"{result.peak_reserved_gib:,.1f} GiB",
            _fit(result),
            "At the peak of the most loaded GPU. The limit is its memory less the CUDA context and NCCL's buffers.",
        ),
    }
    for column, (label, rest) in zip(st.columns(len(headlines)), headlines.items(), strict=True):
        with column:
            headline(label, *rest)
    (st.info if result.fits else st.error)(message(result.limit))
    with errors_shown():
        bullets(f"Try {advice}" for advice in visit.derived("advice", lambda: advise(result)))
    if result.bottleneck_link and (busiest := describe_link(result.bottleneck_link)) not in result.limit:
        st.caption(plain(f"Busiest link: {busiest}."))

    time, memory = st.columns(2, gap="medium")
    with time:
        heading("Where the time goes", "The parts sum to the step. Traffic is exposed when no compute runs beside it.")
        chart(step.breakdown(result, CHART_HEIGHT), "breakdown")
        if result.step.estimate:
            st.caption(
                f"The simulated parts sum to {units.seconds(result.step.simulated_s)}. A measured step gives only a "
                "total, so none of them was checked, and the difference is left unexplained."
            )
        download_table("breakdown", result.breakdown())
    with memory:
        heading("Memory by pipeline rank", "At each rank's own peak during the step.")
        chart(step.memory(result, CHART_HEIGHT), "memory")
        st.caption(
            f"At most {result.peak_memory_gib:,.1f} GiB are allocated. Slack is the allocator's cache and gaps, and "
            "the dispatcher's buffers."
        )
        if result.plan["offload"]:
            host_gib = result.scenario.topology.host_memory_gib
            st.caption(f"Each node offloads {result.host_memory_gib:,.0f} GiB to its host, which has {host_gib:,.0f}.")
        download_table("memory", result.memory())
    if result.step_time_by_cause_s:
        _show_causes(result)
    budget.show(visit, result)
    sizes = model_sizes(result.step.job.model, result.plan["seq_len"])
    totals = f"{units.count(sizes.parameters)} parameters, {units.count(sizes.active_parameters)} active"
    if result.plan["lora_rank"]:
        totals += f", {units.count(result.trainable_parameters)} trainable"
    with st.expander(f"The model: {totals}"):
        bullets([f"{label}: {text}" for label, text in describe_layers(sizes).items()])
    with st.expander(f"{len(result.assumptions)} assumptions"):
        bullets(result.assumptions)
