"""Predicted against measured: the errors of a validation, its plot and its largest misses."""

from dataclasses import asdict

import pandas as pd
import streamlit as st

from moesim.accuracy.validate import Validation
from moesim.dashboard.charts.parity import parity
from moesim.dashboard.controls import table
from moesim.dashboard.tasks.measurements import naming_controls
from moesim.dashboard.text import bullets, chart, heading

WORST_ROWS = 5
MAX_NOTES = 50
TITLES = {
    "runs": "Training runs",
    "gemm": "GEMMs",
    "grouped_gemm": "Grouped GEMMs",
    "moe_layer": "MoE layers",
    "dualpipe_profile": "DualPipe profile",
    "memory_ops": "Memory-bound kernels",
    "contention": "SM contention",
}
_QUANTITIES = {"tokens_per_s_per_gpu": "throughput", "ttft_ms": "TTFT", "tpot_ms": "TPOT", "e2e_ms": "end to end"}
_QUANTITIES |= {"ttft_median_ms": "median TTFT"}


def title_of(table: str) -> str:
    return TITLES.get(table, table.replace("_", " ").capitalize())


def name_of(table: str, column: str, section: str = "") -> str:
    quantity = _QUANTITIES.get(column) or column.rpartition("_")[0].replace("_", " ")  # the last word is its unit
    return f"{title_of(table)}{f' ({section})' if section else ''}: {quantity or column}"


def report(validation: Validation, key: str) -> None:
    cells = validation.table().dropna(subset=["error"])
    plot, figures = st.columns(2, gap="medium")
    groups = {
        name_of(str(kind), str(column)): own for (kind, column), own in cells.groupby(["table", "column"], sort=False)
    }
    with figures:
        heading("Errors", "The size of predicted over measured, less one. Bias keeps the sign.")
        rows = [
            (
                name_of(each.table, each.column, each.section),
                each.rows,
                f"{each.mean_error:.1%}",
                f"{each.p90_error:.1%}",
                f"{each.bias:+.1%}",
            )
            for each in validation.scores
        ]
        scores = pd.DataFrame(map(asdict, validation.scores))
        table("errors", ("Measured", "Rows", "Mean", "90th pct.", "Bias"), rows, data=scores)
    if groups:
        with plot:
            heading("Predicted against measured", "Dotted lines are 10% either way.")
            own = next(iter(groups.values()))
            if len(groups) > 1:
                own = groups[
                    st.selectbox("Quantity", list(groups), label_visibility="collapsed", key=f"{key}-quantity")
                ]
            chart(parity(own), f"{key}-parity")
        with figures:
            heading("Largest misses", "The download holds every row.")
            worst = own.loc[own["error"].abs().nlargest(WORST_ROWS).index]
            misses = [
                (row.id, f"{row.measured:,.4g}", f"{row.predicted:,.4g}", f"{row.error:+.1%}")
                for row in worst.itertuples()
            ]
            table("predictions", ("Row", "Measured", "Predicted", "Error"), misses, data=validation.table())
    unpredicted = [f"{row['id']}: {row['reason']}" for row in validation.unpredicted]
    if notes := [*validation.caveat_lines(), *validation.notes, *unpredicted]:
        with st.expander(f"Notes, and {len(validation.unpredicted)} rows not predicted", not groups):
            bullets(map(naming_controls, notes[:MAX_NOTES]))
