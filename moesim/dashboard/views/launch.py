"""The open plan as a framework's launch."""

from collections.abc import Sequence
from functools import partial

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from moesim.base.errors import InputError
from moesim.dashboard import outcomes
from moesim.dashboard.controls import setting
from moesim.dashboard.editor import AnyEditor
from moesim.dashboard.tasks.plans import BestToLaunch
from moesim.dashboard.text import bullets, caveats, message, messages, plain
from moesim.dashboard.visit import Visit
from moesim.interop.export import EXPORT_FRAMEWORKS, ExportedLaunch, UnsupportedModel, export_launch
from moesim.results.result import Result
from moesim.search.ranking import RankedPlan
from moesim.search.wording import describe_changes


def show(visit: Visit, result: Result) -> None:
    framework, allow_oom, row = choose_launcher(visit, result.plan["framework"], EXPORT_FRAMEWORKS)
    try:
        export = partial(export_launch, result.scenario, framework, allow_oom)
        show_launch(visit.derived(f"launch {framework} {allow_oom}", export), row, result.caveats)
    except InputError as error:
        show_refusal(error)
        plan = result.scenario.plan
        outlasts_search = plan.lora_rank if framework == "megatron" else plan.optimizer == "muon"
        if not isinstance(error, UnsupportedModel) and not outlasts_search:
            _best(visit, framework)


def choose_launcher(visit: AnyEditor, own: str, launchers: Sequence[str]) -> tuple[str, bool, DeltaGenerator]:
    """Which, whether it may run out of memory, and the row of these controls."""
    row, default = st.container(horizontal=True, vertical_alignment="bottom"), own if own in launchers else launchers[0]
    chosen = row.selectbox("Launch with", width=160, **setting(visit, f"launch-{own}", default, launchers))
    return chosen, row.toggle("Even if it does not fit", **setting(visit, "allow-oom", False)), row


def show_refusal(error: InputError) -> None:
    cause, *rest = str(error).splitlines()
    reasons = "".join(f"\n- {message(line.removeprefix('  - '))}" for line in rest[:-1])
    st.warning(f"{message(cause)}\n{reasons}")


def show_launch(launch: ExportedLaunch, row: DeltaGenerator, caveats_shown: Sequence[str]) -> None:
    name, language = ("recipe.py", "python") if launch.framework == "torchtitan" else ("launch.sh", "bash")
    row.download_button(name, launch.text, name, icon=":material/download:", on_click="ignore")
    caveats(caveat for caveat in launch.caveats if caveat not in caveats_shown)
    bullets(launch.notes)
    st.code(launch.text, language, height=460)


def _best(visit: Visit, framework: str) -> None:
    task = BestToLaunch(framework=framework)
    if st.button(f"Find the best plan that {framework} can run", type="primary"):
        outcomes.start(visit, task, visit.scenario)
    with outcomes.outcome(visit, task, visit.scenario) as job:
        messages(visit, "search")
        if job:
            best: RankedPlan = job.value
            needs = f" To fit, it needs {describe_changes(best.changes)}." if best.changes else ""
            st.markdown(plain(f"{best.describe()}.{needs}"))
            st.button("Open", on_click=partial(outcomes.open_plan, visit, job, best))
