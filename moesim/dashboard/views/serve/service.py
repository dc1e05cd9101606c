"""One deployment under its workload: how fast, how much, and why."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import streamlit as st

from moesim.base import units
from moesim.dashboard import outcomes
from moesim.dashboard.charts import serving as charts
from moesim.dashboard.controls import download_table, table
from moesim.dashboard.serving_visit import ServingVisit
from moesim.dashboard.tasks.serving import Served, SimulateService
from moesim.dashboard.text import bullets, caveats, chart, heading, headline, message, plain
from moesim.dashboard.views.serve.figures import kept_current

_TITLES = {"ttft": "Time to the first token", "tpot": "Time per output token"}


def show(visit: ServingVisit) -> None:
    with kept_current(visit, SimulateService(), outcomes.PATIENCE_S) as job:
        if job:
            _served(job.value)


def _served(served: Served) -> None:
    figures = served.figures
    _headlines(figures)
    (st.info if figures["fits"] and not figures["overloaded"] else st.error)(message(figures["limit"]))
    caveats([*figures["caveats"], *(f"uncalibrated: {each}" for each in figures["uncalibrated"])])
    _distributions(served)
    _over_time(served)
    _steps(served)
    _memory(figures["pools"])
    with st.expander(f"{len(figures['assumptions'])} assumptions"):
        bullets(figures["assumptions"])


def _headlines(figures: Mapping[str, Any]) -> None:
    throughput, *latencies, cost = st.columns(4)
    holds = "The interval holds the real figure in nine cases of ten."
    counted = "prompt" if figures["serve"]["phase"] == "prefill" else "output"
    with throughput:
        between = f"90%: {' to '.join(map(units.rounded, figures['intervals']['tokens_per_s_per_gpu']))}"
        about = f"Of {counted} tokens, over all GPUs. {holds}"
        headline("Tokens/s per GPU", units.rounded(figures["tokens_per_s_per_gpu"]), between, about)
    for column, (name, title) in zip(latencies, _TITLES.items(), strict=True):
        interval = figures["intervals"].get(f"{name}_ms")
        absent = "the queue grows without end" if figures["overloaded"] else "none in this scenario"
        note = f"90%: {' to '.join(map(units.milliseconds, interval))}" if interval else absent
        with column:
            headline(name.upper(), units.milliseconds(figures[f"{name}_ms"]), note, f"{title}: the mean. {holds}")
    with cost:
        usd = plain(f"${units.rounded(figures['usd_per_million_tokens'])}")
        rate = f"{units.rounded(figures['requests_per_s'])} requests/s"
        headline("Per million tokens", usd, rate, f"Of {counted} tokens, at the cluster's price for a GPU-hour.")


def _distributions(served: Served) -> None:
    figures = served.figures
    timed = [name for name in _TITLES if figures[f"{name}_ms"] is not None]
    for column, name in zip(st.columns(2, gap="medium"), timed, strict=False):
        mean_ms, median_ms, p99_ms = (figures[f"{name}{each}_ms"] for each in ("", "_median", "_p99"))
        with column:
            quantiles = f"median {units.milliseconds(median_ms)}, p99 {units.milliseconds(p99_ms)}"
            heading(f"{name.upper()}: {quantiles}", f"{_TITLES[name]}, of each request.")
            chart(charts.distribution(served.latencies[f"{name}_ms"], name.upper(), mean_ms, p99_ms), name)
    with st.container(horizontal=True, vertical_alignment="center"):
        lasts = f", which take {units.seconds(figures['duration_s'])} in all" if figures["duration_s"] else ""
        whole = f" End to end, one takes {units.milliseconds(figures['e2e_ms'])}." if figures["e2e_ms"] else ""
        st.caption(f"{len(served.latencies):,} requests{lasts}.{whole}")
        download_table("requests", served.latencies, "Every request, as CSV")


def _over_time(served: Served) -> None:
    cache, batch = st.columns(2, gap="medium")
    with cache:
        heading("KV cache over time", "Of the fullest rank in each pool.")
        chart(charts.over_time(served.over_time, "kv_share"), "kv-share")
    with batch:
        heading("Requests in the batch", "Of all replicas. Those that wait in a queue are not counted.")
        chart(charts.over_time(served.over_time, "running"), "running")
    download_table("over-time", served.over_time)


def _steps(served: Served) -> None:
    if served.breakdown.empty:
        return
    steps = list(served.breakdown.groupby(["pool", "step"], sort=False))
    for column, ((pool, kind), parts) in zip(st.columns(max(len(steps), 2), gap="medium"), steps, strict=False):
        with column:
            of_pool = "" if pool in (kind, "both") else f" of the {pool} pool"
            heading(f"The mean {kind} step{of_pool}: {units.milliseconds(parts['time_ms'].sum())}")
            chart(charts.step_parts(parts), f"{pool}-{kind}")
    download_table("steps", served.breakdown)


def _memory(pools: list[dict[str, Any]]) -> None:
    heading("Memory of one GPU", "The KV cache is what weights and activations leave of the engine's share.")
    rows = [
        (
            "prefill and decode" if pool["role"] == "both" else pool["role"],
            f"{pool['gpus']:,}",
            *(f"{gib:,.1f} GiB" for gib in pool["memory_gib"].values()),
            units.count(pool["kv_capacity_tokens"]) if pool["fits"] else "does not fit",
            f"{pool['peak_kv_share']:.0%}",
        )
        for pool in pools
    ]
    headers = ("Pool", "GPUs", "Weights", "Activations", "KV cache", "Tokens per DP rank", "Peak use")
    sizes = ("role", "gpus", "fits", "kv_capacity_tokens", "peak_kv_share")
    data = pd.DataFrame(
        {name: pool[name] for name in sizes} | {f"{part}_gib": gib for part, gib in pool["memory_gib"].items()}
        for pool in pools
    )
    table("pools", headers, rows, data=data)
