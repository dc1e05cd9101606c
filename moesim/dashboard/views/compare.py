"""Pinned plans side by side."""

from collections.abc import Callable
from functools import partial
from typing import Any

import streamlit as st

from moesim.base import units
from moesim.dashboard.charts import step
from moesim.dashboard.controls import table
from moesim.dashboard.store import PIN_NAMES
from moesim.dashboard.text import caveats, chart
from moesim.dashboard.visit import Visit
from moesim.results.budget_wording import calendar_cost_of, calendar_of
from moesim.results.either import compare
from moesim.results.result import Result
from moesim.search.wording import describe_setting, footnotes


def show(visit: Visit, result: Result) -> None:
    if not (pinned := visit.store.pins):
        st.caption("Press Pin, above or in the ranking, to keep a plan here. The open plan is shown beside the pinned.")
        return
    _buttons(visit)
    shown = pinned | ({} if visit.store.is_pinned(result) else {"Open plan": result})
    first_name, first = next(iter(pinned.items()))
    figures: dict[str, Callable[[Result], str]] = {
        "Step time": lambda each: units.seconds(each.step_time_s),
        "Tokens/s per GPU": lambda each: f"{each.tokens_per_s_per_gpu:,.0f}",
        f"Against {first_name}": lambda each: f"{each.tokens_per_s_per_gpu / first.tokens_per_s_per_gpu - 1:+.1%}",
        "MFU": lambda each: f"{each.mfu:.1%}",
        "Reserved memory": lambda each: f"{each.peak_reserved_gib:,.1f} of {each.memory_limit_gib:.1f} GiB",
        "Allocated memory": lambda each: f"{each.peak_memory_gib:,.1f} GiB",
        "Days": lambda each: f"{each.days:,.1f}",
        "Cost": lambda each: f"${units.count(each.cost_usd)}",
        "Goodput": lambda each: f"{each.goodput:.1%}",
        "Calendar": calendar_of,
        "Calendar cost": calendar_cost_of,
    }
    if any(each.plan["offload"] for each in shown.values()):
        figures["Host memory per node"] = lambda each: f"{each.host_memory_gib:,.0f} GiB"
    if any(each.plan["lora_rank"] for each in shown.values()):
        figures["Trainable parameters"] = lambda each: units.count(each.trainable_parameters)
    chart(step.side_by_side(shown), "side-by-side")
    differences = compare(shown.values()).differences()
    rows = [(name, *map(cell, shown.values())) for name, cell in figures.items()]
    rows += [(name, *(_setting(name, value) for value in values)) for name, values in differences.items()]
    marks, lines = footnotes(each.caveats for each in shown.values())
    names = [f"{name} {mark}".strip() for name, mark in zip(shown, marks, strict=True)]
    with st.container(key="pinned"):
        table("pinned-plans", ("Results, and the settings that differ", *names), rows, bold=["Step time"])
    caveats(lines)


def _setting(name: str, value: Any) -> str:
    """What a calibration holds would fill the screen, so it is counted."""
    if name == "topology.constants" and value:
        return f"{len(value)} fitted"
    if name == "topology.unexplained" and value:
        return f"measured steps: {len(value['runs'])}"
    return describe_setting(name, value)


def _buttons(visit: Visit) -> None:
    """Each letter has a place of its own above the rest, so that a second click cannot land on another pin."""
    for name, column in zip(PIN_NAMES, st.columns(len(PIN_NAMES), gap="xsmall"), strict=True):
        if pin := visit.store.pins.get(name):
            with column.container(horizontal=True, gap="xsmall"):
                st.button(f"Open {name}", on_click=partial(visit.open, pin.scenario.document))
                st.button(f"Unpin {name}", type="tertiary", on_click=partial(visit.store.unpin, name))
