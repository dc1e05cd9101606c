"""Validation: predicted against measured, and calibration on the visitor's own measurements."""

from pathlib import Path

import streamlit as st

from moesim.accuracy.calibrate import Calibration, calibrate
from moesim.accuracy.nccl_log import OPS
from moesim.accuracy.rows import LogHints, shipped_tables
from moesim.accuracy.validate import Validation, validate
from moesim.dashboard.charts.parity import parity
from moesim.dashboard.controls import uploader
from moesim.dashboard.limits import check_tables
from moesim.dashboard.portable import topology_entry
from moesim.dashboard.text import bullets, chart, heading, messages, running, table
from moesim.dashboard.visit import Visit
from moesim.results.result import Result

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


def _title(table: str) -> str:
    return TITLES.get(table, table.replace("_", " ").capitalize())


def _name(table: str, column: str, section: str = "") -> str:
    quantity = column.rpartition("_")[0].replace("_", " ")  # the last word is its unit
    return f"{_title(table)}{f' ({section})' * bool(section)}: {quantity or column}"


def show(visit: Visit, result: Result) -> None:
    shipped, own = st.tabs(["Shipped measurements", "Your measurements"], key="validation-tab", on_change="rerun")
    if shipped.open:
        with shipped:
            _shipped()
    if own.open:
        with own:
            _own(visit)


@st.cache_resource(show_spinner="Predicting every row")
def _validated(path: Path) -> Validation:
    """Of a shipped table, so all visitors may share it."""
    return validate(path)


def _shipped() -> None:
    tables = {_title(path.stem): path for path in reversed(shipped_tables())}
    picker, note = st.columns([1, 3], vertical_alignment="bottom")
    title = picker.selectbox("Table", sorted(tables, key=lambda title: title != TITLES["runs"]))
    note.caption(
        "These errors are in-sample: the constants were fitted to these tables, which flatters them. "
        "docs/accuracy.md gives the cross-validated errors."
    )
    _report(_validated(tables[title]), "shipped")


def _report(validation: Validation, key: str) -> None:
    cells = validation.table().dropna(subset=["error"])
    plot, figures = st.columns(2, gap="medium")
    groups = {
        _name(str(kind), str(column)): own for (kind, column), own in cells.groupby(["table", "column"], sort=False)
    }
    with figures:
        heading("Errors", "The size of predicted over measured, less one. Bias keeps the sign.")
        rows = [
            (
                _name(each.table, each.column, each.section),
                each.rows,
                f"{each.mean_error:.1%}",
                f"{each.p90_error:.1%}",
                f"{each.bias:+.1%}",
            )
            for each in validation.scores
        ]
        table(("Measured", "Rows", "Mean", "90th pct.", "Bias"), rows)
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
            heading("Largest misses")
            worst = own.loc[own["error"].abs().nlargest(WORST_ROWS).index]
            misses = [
                (row.id, f"{row.measured:,.4g}", f"{row.predicted:,.4g}", f"{row.error:+.1%}")
                for row in worst.itertuples()
            ]
            table(("Row", "Measured", "Predicted", "Error"), misses)
    unpredicted = [f"{row['id']}: {row['reason']}" for row in validation.unpredicted]
    if notes := [*validation.caveat_lines(), *validation.notes, *unpredicted]:
        with st.expander(f"Notes, and {len(validation.unpredicted)} rows not predicted", not groups):
            bullets(notes[:MAX_NOTES])


def _log_hints() -> LogHints:
    """Labelled with the command line's options, which is how a log's messages ask for them."""
    about, (op, gpus, per_node) = "Only for an nccl-tests log that does not tell.", st.columns(3, gap="xsmall")
    return LogHints(
        op.selectbox("`--op`", OPS, None, placeholder="from log", help=about),
        gpus.number_input("`--gpus`", 1, value=None, placeholder="from log", help=about),
        per_node.number_input("`--gpus-per-node`", 1, value=None, placeholder="from log", help=about),
    )


def _own(visit: Visit) -> None:
    box, settings = st.columns(2, gap="medium")
    with settings:
        hints = _log_hints()
        about = "Otherwise each row's own topology or GPU column, or the log, says what it ran on."
        topology = visit.scenario.topology if st.toggle("They ran on the cluster in the sidebar", help=about) else None

    def use(name: str) -> None:
        saved = visit.folder / name
        paths = sorted(saved.iterdir()) if saved.is_dir() else [saved]
        check_tables(paths, topology, hints)
        visit.kept |= {"tables": paths, "validation": None, "calibration": None}

    with box:
        about = "Tables that `moesim measure` writes, tables of your own training runs, or nccl-tests logs."
        uploader(visit, "tables", "Measured tables or nccl-tests logs", about, use, several=True)
    if not (paths := visit.kept.get("tables")):
        st.caption("Upload measurements to see how well they are predicted, and to calibrate the cluster on them.")
        return
    with st.container(horizontal=True, vertical_alignment="center"):
        asked = st.button("Calibrate", type="primary", help="Fit the cluster's constants to these measurements.")
        st.text(f"on {', '.join(path.name for path in paths)}"[:200])
    if asked:
        with running(visit, "Calibrating") as progress:
            check_tables(paths, topology, hints)
            visit.kept["calibration"] = calibrate(paths, topology=topology, hints=hints, progress=progress)
    if visit.kept["calibration"]:
        _calibration(visit, visit.kept["calibration"])
    if not visit.kept["validation"] or visit.kept["validation"][0] != (topology, hints):
        visit.kept["validation"] = None
        with running(visit, "Predicting every row") as progress:
            check_tables(paths, topology, hints)
            visit.kept["validation"] = ((topology, hints), validate(paths, topology, hints, progress))
    if visit.kept["validation"]:
        _report(visit.kept["validation"][1], "own")


def _calibration(visit: Visit, found: Calibration) -> None:
    calibrated = found.topology.replace(name=f"{found.topology.name.removesuffix(' (calibrated)')} (calibrated)")

    def use() -> None:
        with visit.attempt("calibration"):
            visit.change_and_repair("calibration", {"topology": topology_entry(calibrated)})

    with st.container(border=True):
        errors, constants = st.columns([1.1, 1], gap="medium")
        with errors:
            heading("Mean error, calibrated", "On the rows that were fitted, which flatters it.")
            pairs = zip(found.before, found.after, strict=True)
            table(
                ("Measured", "Before", "After"),
                [
                    (_name(old.table, old.column, old.section), f"{old.mean_error:.1%}", f"{new.mean_error:.1%}")
                    for old, new in pairs
                ],
            )
            with st.container(horizontal=True):
                st.button("Use this cluster", on_click=use, disabled=visit.scenario.topology == calibrated)
                st.download_button(
                    "Topology file", found.to_yaml(), "calibrated.yaml", icon=":material/download:", on_click="ignore"
                )
            messages(visit, "calibration")
        with constants:
            heading("Constants that moved")
            table(
                ("Constant", "Before", "After"),
                [(key, f"{old:.4g}", f"{new:.4g}") for key, (old, new) in found.changes.items()],
            )
        if (unexplained := found.topology.unexplained) and unexplained.candidates:
            heading("Possible causes", "Each alone would give the measured steps. Predictions allow for all of them.")
            bullets([each.words for each in unexplained.candidates])
        bullets(found.notes[:MAX_NOTES])
