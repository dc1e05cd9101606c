"""The open deployment under other loads, and after the usual changes."""

import pandas as pd
import streamlit as st

from moesim.dashboard.charts.serving import front
from moesim.dashboard.controls import table
from moesim.dashboard.serving_visit import ServingVisit
from moesim.dashboard.tasks.serving import TryServingChanges, VaryLoad
from moesim.dashboard.text import bullets, caveats, chart, heading
from moesim.dashboard.views.serve.figures import HEADERS, cells, kept_current, of_open_scenario
from moesim.search.wording import footnotes


def load(visit: ServingVisit) -> None:
    with kept_current(visit, VaryLoad()) as job:
        if not job:
            return
        rows = [row for row in job.value.rows if not row["error"]]
        users = [f"{row['workload.concurrency']:,}" for row in rows]
        heading("Latency against throughput", "This deployment in a closed loop, from one user to a full server.")
        labels = [f"concurrency {each}" for each in users]
        chart(front(rows, labels, "this deployment", of_open_scenario(visit)), "load")
        marks, lines = footnotes(row["caveats"] for row in rows)
        shown = [(f"{each} {mark}".strip(), *cells(row)) for each, mark, row in zip(users, marks, rows, strict=True)]
        table("load", ("Users", *HEADERS), shown, data=job.value.table())
        caveats(lines)
        bullets(row["error"] for row in job.value.rows if row["error"])


def what_would_help(visit: ServingVisit) -> None:
    with kept_current(visit, TryServingChanges()) as job:
        if not job:
            return
        base, changes = job.value["base"], job.value["changes"]
        (own_mark, *marks), lines = footnotes(each["caveats"] for each in (base, *changes))
        rows = [
            (f"{each['name']} {mark}".strip(), f"{each['speedup'] - 1:+z.1%}" if each["speedup"] else "", *cells(each))
            for each, mark in zip(changes, marks, strict=True)
        ]
        now = (f"as it stands {own_mark}".strip(), "", *cells(base))
        headers = ("The same deployment with", "Gain", *HEADERS)
        table("what-if", headers, [*rows, now], bold=now[:1], data=pd.DataFrame(changes))
        caveats(lines)
        if job.value["speedup_of"] == "e2e_ms":
            st.caption("The gain is in end-to-end speed, as the arrivals fix the throughput.")
