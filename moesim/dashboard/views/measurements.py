"""The visitor's own measurements: their list, their options, and the calibration on them."""

from functools import partial

import pandas as pd
import streamlit as st

from moesim.accuracy.calibrate import Calibration
from moesim.accuracy.nccl_log import OPS
from moesim.base import units
from moesim.dashboard import outcomes
from moesim.dashboard.controls import table
from moesim.dashboard.file_list import FileList
from moesim.dashboard.jobs import Job
from moesim.dashboard.portable import topology_entry
from moesim.dashboard.tasks import measurements as asked
from moesim.dashboard.tasks.measurements import Calibrate, Validate, naming_controls
from moesim.dashboard.text import bullets, heading, messages, plain
from moesim.dashboard.views.scores import MAX_NOTES, name_of, report
from moesim.dashboard.visit import Visit
from moesim.dashboard.wording import LACKS
from moesim.hardware.topology import Topology

MAX_STEPS = 8
KEY = "measurements"
CALIBRATED = " (calibrated)"


def _options(listed: FileList[Validate]) -> None:
    about, (op, gpus, per_node) = "Only for a log that does not tell.", st.columns(3, gap="xsmall")
    ops = listed.option("op", list(dict.fromkeys((None, *OPS, listed.task.op))))
    op.selectbox(asked.OP, format_func=lambda name: name or "from log", help=about, **ops)
    gpus.text_input(asked.GPUS, placeholder="from log", help=about, **listed.typed("gpus"))
    per_node.text_input(asked.PER_NODE, placeholder="from log", help=about, **listed.typed("gpus_per_node"))
    about = "Fields of the scenario of a training log or a serving benchmark, with spaces between them."
    st.text_input(LACKS, placeholder="such as topology=h100 plan.tp=2", help=about, **listed.typed("changes"))
    about = "Otherwise each row's own topology or GPU column, or the log, says what it ran on."
    st.toggle(asked.ON_OPEN_CLUSTER, help=about, **listed.option("on_open_cluster"))
    messages(listed.visit, KEY)


def show(visit: Visit) -> None:
    listed = FileList(visit, Validate, KEY)
    box, settings = st.columns(2, gap="medium")
    with box:
        about = (
            "Tables that `moesim measure` writes, tables of your own runs, training logs, nccl-tests logs, or the "
            "results of serving benchmarks with their scenario."
        )
        listed.show("tables", "Add measured tables or logs", about)
    with settings:
        _options(listed)
    task = listed.task
    calibrating = Calibrate(**task.given())
    if not task.files:
        st.caption("Upload measurements to see how well they are predicted, and to calibrate the cluster on them.")
    elif st.button("Calibrate", type="primary", help="Fit the cluster's constants to these measurements."):
        outcomes.start(visit, calibrating, visit.scenario)
    with outcomes.outcome(visit, calibrating, visit.scenario) as job:
        if job:
            _calibration(visit, job)
    if task.files:
        outcomes.keep_current(visit, task, visit.scenario)
        with outcomes.outcome(visit, task, visit.scenario) as job:
            if job:
                report(job.value, "own")


def calibrated(on_screen: Topology, found: Topology) -> Topology:
    """Of the same preset, the cluster on screen keeps its edits and gains only what was fitted."""
    if found.preset and found.preset == on_screen.preset:
        found = on_screen.replace(constants=found.constants, unexplained=found.unexplained)
    return found.replace(name=found.name.removesuffix(CALIBRATED) + CALIBRATED)


def _calibration(visit: Visit, job: Job) -> None:
    found: Calibration = job.value

    def use() -> None:
        before = visit.scenario.topology
        visit.change_and_repair("calibration", {"topology": topology_entry(calibrated(before, found.topology))})
        if before.preset != found.topology.preset:
            visit.remark("calibration", f"The measurements are of {found.topology.name}, which replaces {before.name}.")
        if any(each.table == "serving_runs" for each in found.after):
            visit.remark("calibration", f"On the Serve page, choose {visit.scenario.topology.name} as the cluster.")

    with st.container(border=True):
        errors, constants = st.columns([1.1, 1], gap="medium")
        with errors:
            heading("Mean error, calibrated", "On the rows that were fitted, which flatters it.")
            rows = [
                (name_of(old.table, old.column, old.section), f"{old.mean_error:.1%}", f"{new.mean_error:.1%}")
                for old, new in zip(found.before, found.after, strict=True)
            ]
            table("calibrated-errors", ("Measured", "Before", "After"), rows)
            with st.container(horizontal=True):
                in_use = visit.scenario.topology == calibrated(visit.scenario.topology, found.topology)
                used = partial(outcomes.use, visit, job, "calibration", use)
                st.button("Use this cluster", on_click=used, disabled=in_use)
                st.download_button(
                    "Topology file", found.to_yaml(), "calibrated.yaml", icon=":material/download:", on_click="ignore"
                )
            messages(visit, "calibration")
        with constants:
            _what_was_fitted(found)
        bullets(map(naming_controls, found.notes[:MAX_NOTES]))


def _what_was_fitted(found: Calibration) -> None:
    unexplained = found.topology.unexplained
    if found.changes:
        heading("Constants that moved")
        rows = [(key, f"{old:.4g}", f"{new:.4g}") for key, (old, new) in found.changes.items()]
        table("constants", ("Constant", "Before", "After"), rows)
    else:
        st.caption(plain(f"No constant moved{': a step time alone cannot tell which is off' if unexplained else ''}."))
    if unexplained:
        heading("Left unexplained", "The cluster keeps these steps, and carries their gap over to plans like them.")
        runs = pd.DataFrame(run.model_dump(include={"name", "step_time_s", "predicted_s"}) for run in unexplained.runs)
        steps = [
            (run.name, units.seconds(run.step_time_s), units.seconds(run.predicted_s), f"{ratio - 1:+.1%}")
            for run, ratio in zip(unexplained.runs, unexplained.ratios, strict=True)
        ]
        table("unexplained-steps", ("Run", "Measured", "Simulated", "Gap"), steps[:MAX_STEPS], data=runs)
        if len(steps) > MAX_STEPS:
            st.caption(f"The download holds all {len(steps)}.")
    if unexplained and unexplained.candidates:
        heading("Possible causes", "Each alone would give the measured steps. Predictions allow for all of them.")
        bullets([each.words for each in unexplained.candidates])
