"""Diagnose: a real job's log and profiles, beside its prediction."""

from dataclasses import asdict
from functools import partial
from typing import get_args

import pandas as pd
import streamlit as st

from moesim.base import units
from moesim.dashboard import outcomes
from moesim.dashboard.charts.style import figure
from moesim.dashboard.controls import download_table, table
from moesim.dashboard.file_list import FileList
from moesim.dashboard.jobs import Job
from moesim.dashboard.portable import portable_document
from moesim.dashboard.tasks import diagnosing as asked
from moesim.dashboard.tasks.diagnosing import Diagnose
from moesim.dashboard.text import bullets, caveats, chart, heading, headline, message, messages, plain
from moesim.dashboard.views.scores import MAX_NOTES
from moesim.dashboard.visit import Visit
from moesim.dashboard.wording import LACKS
from moesim.diagnosis.plot import add_parts
from moesim.diagnosis.result import Diagnosis
from moesim.diagnosis.wording import UNSORTED_SHOWN, describe_finding, describe_gains, describe_profile, switch_table
from moesim.results.result import Result
from moesim.search.wording import describe_plan

KEY = "diagnosis"
ROW_PIXELS = 34
_SOURCES: dict[str | None, str] = {"step": "as typed", "log": "from the log", "profile": "from the profile"}


def show(visit: Visit, result: Result) -> None:
    listed = FileList(visit, Diagnose, KEY)
    box, settings = st.columns(2, gap="medium")
    with box:
        about = "One job's training log, its PyTorch profiles (plain or gzipped), and its launch script or scenario."
        listed.show("evidence", "Drop a log or profiles", about)
    with settings:
        _options(listed)
    task = listed.task
    if not task.files and not (task.takes == "the whole job" and task.step_time_s):
        st.caption(
            "Drop a log of Megatron-LM, NeMo, Megatron-Bridge, Primus or torchtitan to see why its steps take as long "
            "as they do. Profiles of every rank tell the causes apart. With only a step time, take the whole job from "
            "the sidebar."
        )
        return
    outcomes.keep_current(visit, task, visit.scenario, outcomes.PATIENCE_S)
    with outcomes.outcome(visit, task, visit.scenario) as job:
        if job:
            _report(visit, job)


def _options(listed: FileList[Diagnose]) -> None:
    takes, step = st.columns([3, 2], gap="xsmall")
    about = "The whole job replaces the configuration that a log prints."
    choices = get_args(Diagnose.model_fields["takes"].annotation)
    takes.selectbox(asked.FROM_SIDEBAR, help=about, **listed.option("takes", choices))
    about = "It replaces the time that a log reports."
    step.text_input(asked.STEP, placeholder="from the files", help=about, **listed.typed("step_time_s"))
    about = "Fields of the job's scenario, with spaces between them."
    st.text_input(LACKS, placeholder="such as topology=h100 gpus=64", help=about, **listed.typed("changes"))
    messages(listed.visit, KEY)


def _report(visit: Visit, job: Job) -> None:
    found: Diagnosis = job.value
    st.divider()
    if result := found.result:
        scenario = result.scenario
        with st.container(horizontal=True, vertical_alignment="center"):
            job_words = f"{scenario.model.name} on {scenario.gpus:,} x {scenario.topology.name}"
            with st.container():
                heading(plain(f"The diagnosed job: {job_words}, {describe_plan(result.plan)}"))
            opened = partial(
                outcomes.use, visit, job, "opened", lambda: visit.adopt(portable_document(scenario, visit.folder))
            )
            st.button("Open this job", on_click=opened, help="In the sidebar, and so on every page.")
        messages(visit, "opened")
    else:
        heading("The job in the files")
    st.info(message(found.verdict))
    for line in found.missing:
        st.warning(message(line))
    caveats(found.predicted.caveats if found.predicted else ())
    _totals(found)
    parts, findings = st.columns(2, gap="medium")
    with parts:
        _parts(found)
    with findings:
        _findings(found)
    _switches(found)
    _profile(found)
    if found.notes:
        with st.expander(f"Notes: {len(found.notes)}"):
            bullets(found.notes[:MAX_NOTES])


def _totals(found: Diagnosis) -> None:
    measured, predicted, columns = found.measured, found.predicted, iter(st.columns(4))
    if measured.step_time_s:
        spread_s = measured.step_time_spread_s
        note = f"spread {units.seconds(spread_s)}" if spread_s else _SOURCES[measured.step_time_from]
        with next(columns):
            headline("Measured step", units.seconds(measured.step_time_s), note, "A log's steady steps, if it has any.")
    if predicted:
        note = f"90%: {' to '.join(map(units.seconds, predicted.step_time_interval_s))}"
        with next(columns):
            headline("Predicted step", units.seconds(predicted.step_time_s), note, "Of the same job, without faults.")
    for kind in ("allocated", "reserved"):
        if measured_gib := getattr(measured, f"peak_{kind}_gib"):
            note = f"predicted {getattr(predicted, f'peak_{kind}_gib'):.1f} GiB" if predicted else _SOURCES["log"]
            with next(columns):
                headline(f"Measured {kind}", f"{measured_gib:.1f} GiB", note, "The peak that the log reports.")


def _parts(found: Diagnosis) -> None:
    if len(bars := found.bars()) < 2:
        return
    heading("Measured beside predicted", "Without a profile, only the whole step is measured.")
    chart(add_parts(figure("Time (s)", "", 80 + ROW_PIXELS * len(bars)), bars), "parts")
    download_table("parts", pd.DataFrame(map(asdict, bars)))


def _findings(found: Diagnosis) -> None:
    if found.findings:
        heading("Why", "What was found has evidence. Of what could be, the inputs cannot tell which it is.")
    for finding in found.findings:
        title, *lines = describe_finding(finding, found.profile is not None)
        body = "".join(f"  \n:gray[{label}:] {message(text)}" for label, text in lines)
        st.markdown(f"**{plain(': '.join(title))}**{body}")
    if found.findings:
        download_table("findings", pd.DataFrame(map(asdict, found.findings)))
    if found.ruled_out:
        with st.expander("Not the whole reason"):
            bullets(f"{cause}: {reason}" for cause, reason in found.ruled_out.items())


def _switches(found: Diagnosis) -> None:
    if found.switches:
        headers, *rows = switch_table(found)
        table("switches", headers, rows, data=pd.json_normalize(list(map(asdict, found.switches))))
        st.caption(plain(describe_gains(found)))


def _profile(found: Diagnosis) -> None:
    if not found.profile:
        return
    st.caption(plain(describe_profile(found.profile)))
    if unsorted := found.profile.unsorted():
        with st.expander(f"Unsorted kernels: {sum(each['share'] for each in unsorted):.2%} of all kernels' time"):
            rows = [(each["name"], f"{each['share']:.2%}") for each in unsorted[:UNSORTED_SHOWN]]
            table("unsorted", ("Kernel", "Share"), rows, data=pd.DataFrame(unsorted))
