"""The open plan as a framework's launch."""

from functools import partial

import streamlit as st

from moesim.base.errors import InputError
from moesim.dashboard.text import bullets, caveats, plain, running
from moesim.dashboard.visit import Visit
from moesim.interop.export import EXPORT_FRAMEWORKS, UnsupportedModel, export_launch
from moesim.results.result import Result
from moesim.search.plans import search_plans

_FILES = {"megatron": ("launch.sh", "bash"), "torchtitan": ("recipe.py", "python")}


def show(visit: Visit, result: Result) -> None:
    own = result.plan["framework"]
    default = own if own in EXPORT_FRAMEWORKS else EXPORT_FRAMEWORKS[0]
    row = st.container(horizontal=True, vertical_alignment="bottom")
    framework = row.segmented_control("Launch with", EXPORT_FRAMEWORKS, default=default, required=True)
    allow_oom = row.toggle("Even if it does not fit")
    try:
        export = partial(export_launch, result.scenario, framework, allow_oom)
        launch = visit.derived(f"launch {framework} {allow_oom}", export)
    except InputError as error:
        cause, *rest = str(error).splitlines()
        reasons = "".join(f"\n- {plain(line.removeprefix('  - '))}" for line in rest[:-1])
        st.warning(f"{plain(cause)}\n{reasons}")
        plan = result.scenario.plan
        outlasts_search = plan.lora_rank if framework == "megatron" else plan.optimizer == "muon"
        if isinstance(error, UnsupportedModel) or outlasts_search:
            return
        if st.button(f"Open the best plan that {framework} can run", type="primary"):
            _open_best(visit, result, framework)
        return
    name, language = _FILES[framework]
    row.download_button(name, launch.text, name, icon=":material/download:", on_click="ignore")
    caveats(caveat for caveat in launch.caveats if caveat not in result.caveats)
    bullets(launch.notes)
    st.code(launch.text, language, height=460)


def _open_best(visit: Visit, result: Result, framework: str) -> None:
    with running(visit, "Searching plans") as progress:
        scenario = result.scenario.override({"plan.framework": framework, "placement": "contiguous"})
        best = search_plans(scenario, top=1, reopen="all", progress=progress).best
        if best.result.plan["offload"] and not result.plan["offload"]:
            st.toast(f"Nothing fits without offload, so this plan offloads {', '.join(best.result.plan['offload'])}.")
        visit.adopt(best.scenario.document)
        st.rerun()
