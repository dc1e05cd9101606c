"""Pinned plans side by side."""

from collections.abc import Callable
from functools import partial
from string import ascii_uppercase

import streamlit as st

from moesim.base import units
from moesim.dashboard.charts import step
from moesim.dashboard.text import caveats, chart, messages, table
from moesim.dashboard.visit import Visit
from moesim.results.budget_wording import calendar_cost_of, calendar_of
from moesim.results.either import compare
from moesim.results.result import Result
from moesim.search.wording import describe_setting, footnotes


def show(visit: Visit, result: Result) -> None:
    if not visit.pins:
        st.caption("Press Pin, above or in the ranking, to keep a plan here. The open plan is shown beside the pinned.")
        return
    pinned = dict(zip(ascii_uppercase, visit.pins, strict=False))
    shown = pinned | ({} if visit.is_pinned(result) else {"Open plan": result})
    first = visit.pins[0]
    figures: dict[str, Callable[[Result], str]] = {
        "Step time": lambda each: units.seconds(each.step_time_s),
        "Tokens/s per GPU": lambda each: f"{each.tokens_per_s_per_gpu:,.0f}",
        "Against A": lambda each: f"{each.tokens_per_s_per_gpu / first.tokens_per_s_per_gpu - 1:+.1%}",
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
    rows += [(name, *(describe_setting(name, value) for value in values)) for name, values in differences.items()]
    marks, lines = footnotes(each.caveats for each in shown.values())
    names = [f"{name} {mark}".strip() for name, mark in zip(shown, marks, strict=True)]
    table(("Results, and the settings that differ", *names), rows, bold=["Step time"])
    caveats(lines)

    def reopen(pin: Result) -> None:
        with visit.attempt("pins"):
            visit.adopt(pin.scenario.document)

    with st.container(horizontal=True, gap="xsmall"):
        for at, (name, pin) in enumerate(pinned.items()):
            st.button(f"Open {name}", on_click=partial(reopen, pin))
            st.button(f"Unpin {name}", type="tertiary", on_click=partial(visit.pins.pop, at))  # type: ignore[arg-type]
    messages(visit, "pins")
