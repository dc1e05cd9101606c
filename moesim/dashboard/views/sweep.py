"""One or two fields swept, and the usual changes ranked by what they gain."""

from collections.abc import Iterator
from typing import get_args

import streamlit as st

from moesim.base import units
from moesim.base.schema import Record
from moesim.dashboard import outcomes
from moesim.dashboard.charts import plans
from moesim.dashboard.controls import download_table, setting, table
from moesim.dashboard.offers import plan_values
from moesim.dashboard.tasks.plans import RunSweep, TryChanges
from moesim.dashboard.text import bullets, caveats, chart, plain
from moesim.dashboard.visit import Visit
from moesim.hardware.topology import Topology, topology_presets
from moesim.model.architecture import Model
from moesim.results.result import Result
from moesim.routing.spec import Routing
from moesim.search.sweeps import Sweep
from moesim.search.what_if import Change, WhatIf
from moesim.search.wording import SWITCH_LEGEND, describe_skew_limit, footnotes
from moesim.train.plan.fields import Plan

_SECTIONS: dict[str, type[Record]] = {"plan": Plan, "topology": Topology, "model": Model, "routing": Routing}
_NO_AXIS = (
    *("name", "version", "preset", "assumptions", "notes", "constants", "slow", "trace"),
    *("dense_layer_ids", "pattern", "mtp_pattern", "parts", "document_lens"),
)
FIELDS = (
    *("gpus", "topology", "model"),
    *(f"{key}.{name}" for key, kind in _SECTIONS.items() for name in kind.model_fields if name not in _NO_AXIS),
)
SUGGESTED = 8


def _suggested(visit: Visit, result: Result, field: str) -> str:
    section, _, name = field.rpartition(".")
    value = getattr(getattr(result.step.job, section) if section else result.scenario, name)
    if section == "plan" and (legal := plan_values(visit, name)):
        values = legal[-SUGGESTED:]
    elif field == "topology":
        values = list(topology_presets())
    elif field == "topology.power_limit_w":
        values = [round(share * result.scenario.topology.rated_power_w) for share in (0.6, 0.7, 0.8, 0.9, 1)]
    elif section == "topology" and isinstance(value, str):
        values = list(get_args(Topology.model_fields[name].annotation))
    elif field == "plan.lora_rank":
        values = [0, 8, 16, 64, 256]
    elif field.endswith("offload_share"):
        values = [0.25, 0.5, 0.75, 1]
    elif type(value) in (int, float):
        values = list(dict.fromkeys(f"{type(value)(value * factor):.10g}" for factor in (0.25, 0.5, 1, 2, 4)))
    else:
        values = []
    return ", ".join(map(units.setting, values))


def _axes(visit: Visit, result: Result) -> Iterator[str]:
    """Until they are touched, the controls show the last sweep."""
    last = visit.store.jobs.get(RunSweep)
    varied = last.task.vary if last and isinstance(last.task, RunSweep) else ()
    swept = {field: values for field, _, values in (each.partition("=") for each in varied) if field in FIELDS}
    defaults = [*(swept or ["plan.ep"]), None]
    for column, label, default in zip(st.columns(2), ("Vary", "And"), defaults, strict=False):
        with column.container(horizontal=True):
            picked = setting(visit, f"sweep-{label}", default, FIELDS if label == "Vary" else (None, *FIELDS))
            field = st.selectbox(label, format_func=lambda field: field or "nothing else", **picked)
            values = (swept.get(field) or _suggested(visit, result, field)) if field else ""
            entered = setting(visit, f"sweep-{label}-{field}", values)
            typed = st.text_input("Values", help="With commas between them.", disabled=not field, **entered)
        if field:
            yield f"{field}={typed}"
        if field in ("model", "topology") and isinstance(visit.scenario.document[field], dict):
            column.caption(f"Each value replaces the open {field} and its changes. To keep one, vary that field too.")


def show(visit: Visit, result: Result) -> None:
    task = RunSweep(vary=tuple(_axes(visit, result)))
    with st.container(horizontal=True, vertical_alignment="bottom"):
        shown = setting(visit, "sweep-figure", next(iter(plans.FIGURES)), list(plans.FIGURES))
        name = st.selectbox("Show", format_func=plans.FIGURES.__getitem__, width=260, **shown)
        if st.button("Run sweep", type="primary"):
            outcomes.start(visit, task, visit.scenario)
    with outcomes.outcome(visit, task, visit.scenario) as job:
        if job:
            _swept(job.value, name)


def _swept(swept: Sweep, name: str) -> None:
    points = swept.table()
    if len(swept.fields) == 1:
        chart(plans.curve(points, swept.fields[0], name), "swept")
    else:
        chart(plans.grid(points, swept.fields[0], swept.fields[1], name), "swept")
        st.caption("✕ does not fit in memory. An empty cell cannot run.")
    download_table("sweep", points, "Every point, as CSV")
    simulated = [row for row in swept.rows if not row["error"]]
    marks, lines = footnotes(row["caveats"] for row in simulated)
    if any(marks):
        cells = [[*(units.setting(row[field]) for field in swept.fields), f"{row[name]:,.2f}"] for row in simulated]
        marked = [(*row, mark) for row, mark in zip(cells, marks, strict=True) if mark]
        table("sweep-caveats", (*swept.fields, plans.FIGURES[name], "Caveats"), marked, left=len(swept.fields))
    caveats(lines)
    if failed := [row for row in swept.rows if row["error"]]:
        with st.expander(f"{len(failed)} of {len(swept.rows)} points cannot run", len(failed) == len(swept.rows)):
            bullets(f"{', '.join(str(row[field]) for field in swept.fields)}: {row['error']}" for row in failed)


def _memory(of: Change | Result) -> tuple[str, str]:
    return f"{of.peak_reserved_gib:,.1f} GiB", f"{of.peak_memory_gib:,.1f} GiB"


def what_would_help(visit: Visit, result: Result) -> None:
    outcomes.keep_current(visit, TryChanges(), result.scenario)
    with outcomes.outcome(visit, TryChanges(), result.scenario) as job:
        if job:
            _changes(job.value)


def _changes(found: WhatIf) -> None:
    result = found.base
    (own_mark, *marks), lines = footnotes([result.caveats, *(each.caveats for each in found.changes)])
    rows = [
        (
            f"{each.name} {mark}".strip(),
            units.seconds(each.step_time_s),
            f"{each.speedup - 1:+z.1%}",
            *_memory(each),
            f"{each.days:,.1f}",
            f"${units.count(each.cost_usd)}",
        )
        for each, mark in zip(found.changes, marks, strict=True)
    ]
    now = (
        f"as it stands {own_mark}".strip(),
        units.seconds(result.step_time_s),
        "",
        *_memory(result),
        f"{result.days:,.1f}",
        f"${units.count(result.cost_usd)}",
    )
    table(
        "what-if",
        ("The same plan with", "Step", "Throughput", "Reserved", "Allocated", "Days", "Cost"),
        [*rows, now],
        bold=now[:1],
        data=found.table(),
    )
    caveats(lines)
    st.caption(plain(f"The memory limit is {result.memory_limit_gib:.1f} GiB. {SWITCH_LEGEND}"))
    if found.skew_limit:
        st.caption(plain(describe_skew_limit(found.skew_limit)))
