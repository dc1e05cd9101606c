"""The open plan as a framework's launch."""

from functools import partial

import streamlit as st

from moesim.base.errors import InputError
from moesim.dashboard import outcomes
from moesim.dashboard.controls import setting
from moesim.dashboard.tasks.plans import BestToLaunch
from moesim.dashboard.text import bullets, caveats, message, messages, plain
from moesim.dashboard.visit import Visit
from moesim.interop.export import EXPORT_FRAMEWORKS, UnsupportedModel, export_launch
from moesim.results.result import Result
from moesim.search.ranking import RankedPlan
from moesim.search.wording import describe_changes

_FILES = {"megatron": ("launch.sh", "bash"), "torchtitan": ("recipe.py", "python")}


def show(visit: Visit, result: Result) -> None:
    own = result.plan["framework"]
    default = own if own in EXPORT_FRAMEWORKS else EXPORT_FRAMEWORKS[0]
    row = st.container(horizontal=True, vertical_alignment="bottom")
    framework = row.segmented_control(
        "Launch with", EXPORT_FRAMEWORKS, required=True, **setting(visit, f"launch-{own}", default)
    )
    allow_oom = row.toggle("Even if it does not fit", **setting(visit, "allow-oom", False))
    try:
        export = partial(export_launch, result.scenario, framework, allow_oom)
        launch = visit.derived(f"launch {framework} {allow_oom}", export)
    except InputError as error:
        cause, *rest = str(error).splitlines()
        reasons = "".join(f"\n- {message(line.removeprefix('  - '))}" for line in rest[:-1])
        st.warning(f"{message(cause)}\n{reasons}")
        plan = result.scenario.plan
        outlasts_search = plan.lora_rank if framework == "megatron" else plan.optimizer == "muon"
        if isinstance(error, UnsupportedModel) or outlasts_search:
            return
        _best(visit, framework)
        return
    name, language = _FILES[framework]
    row.download_button(name, launch.text, name, icon=":material/download:", on_click="ignore")
    caveats(caveat for caveat in launch.caveats if caveat not in result.caveats)
    bullets(launch.notes)
    st.code(launch.text, language, height=460)


def _best(visit: Visit, framework: str) -> None:
    task = BestToLaunch(framework=framework)
    if st.button(f"Find the best plan that {framework} can run", type="primary"):
        visit.store.start(task, visit.scenario)
    with outcomes.outcome(visit, task, visit.scenario) as job:
        messages(visit, "search")
        if job:
            best: RankedPlan = job.value
            needs = f" To fit, it needs {describe_changes(best.changes)}." if best.changes else ""
            st.markdown(plain(f"{best.describe()}.{needs}"))
            st.button("Open", on_click=partial(outcomes.open_plan, visit, job, best))
