"""The placement: choose one, optimise one, and see before and after."""

from functools import partial

import streamlit as st

from moesim.base import units
from moesim.base.errors import InputError
from moesim.base.files import locate
from moesim.dashboard import outcomes
from moesim.dashboard.charts.style import heat_map
from moesim.dashboard.controls import bound, table, uploader
from moesim.dashboard.jobs import Job
from moesim.dashboard.portable import named_files, written
from moesim.dashboard.sidebar.pickers import own_entries, own_file
from moesim.dashboard.tasks.placing import Optimised, Place
from moesim.dashboard.text import caveats, chart, heading, headline, messages, plain, sentence
from moesim.dashboard.uploads import save
from moesim.dashboard.visit import Visit
from moesim.results.result import Result
from moesim.routing.placement import NAMED_PLACEMENTS, resolve_placement
from moesim.scenario.overrides import apply_changes
from moesim.scenario.scenario import Scenario, from_document
from moesim.train.plan.fields import Plan

FILES = {"moesim": "placement.yaml", "sglang": "placement.json", "trtllm": "placement-trtllm.yaml"}


def show(visit: Visit, result: Result) -> None:
    plan = result.step.job.plan
    controls, outcome = st.columns([1, 2.6], gap="medium")
    with controls:
        _picker(visit, plan)
        about = "A file of moesim, SGLang or TensorRT-LLM."
        uploader(visit, "placement", "Or upload a placement", about, partial(_use_file, visit, plan))
        about = "Extra copies of busy experts in each layer. They even out load, and take memory."
        counts = [-result.scenario.model.experts % plan.ep + n * plan.ep for n in range(3)]
        picked = outcomes.option(visit, Place(), "redundant", counts)
        task = Place(redundant=st.selectbox("Redundant experts", help=about, **picked))
        if st.button("Optimise placement", type="primary", width="stretch", disabled=plan.ep == 1):
            outcomes.start(visit, task, visit.scenario)
    with outcome:
        heading(
            "Before and after",
            "The placement is fitted on one part of the routing and, where possible, scored on another.",
        )
        with outcomes.outcome(visit, task, visit.scenario) as job:
            if job:
                _outcome(job.value)
                _buttons(visit, job, plan)
            else:
                st.caption("Optimise the placement to see what moving experts between GPUs would gain on this routing.")


def _picker(visit: Visit, plan: Plan) -> None:
    files, current = own_entries(visit, "placement"), visit.scenario.document["placement"]
    if "placement" in named_files(visit.scenario):
        current = own_file(visit, "placement", current)

    def pick(label: str) -> None:
        if label in files:
            with visit.attempt("placement"):
                _use_file(visit, plan, files[label])
        else:
            visit.change("placement", {"placement": label})

    usable = [label for label, name in files.items() if label == current or _suits(visit.scenario, plan, name)]
    picked = bound("placement", current, pick, [*NAMED_PLACEMENTS, *usable])
    st.selectbox("Placement", help="Which GPU holds which expert.", **picked)
    messages(visit, "placement")


def _suits(scenario: Scenario, plan: Plan, name: str) -> bool:
    try:
        resolve_placement(str(locate(str(name), scenario.folder)), scenario.model, plan.ep)
    except InputError:
        return False
    return True


def _use_file(visit: Visit, plan: Plan, name: str) -> None:
    """A placement needs EP named, and once it is, TP and PP are no longer chosen to fit. So all three are held."""
    degrees = {f"plan.{degree}": getattr(plan, degree) for degree in ("tp", "pp", "ep")}
    document = apply_changes(visit.scenario.document, {"placement": name, **degrees})
    scenario = from_document(document, visit.folder)
    resolve_placement(scenario.placement, scenario.model, plan.ep)
    visit.adopt(document)


def _outcome(placed: Optimised) -> None:
    found = placed.found
    about = "On the whole routing, as the other pages and `moesim simulate` give it."
    before, after = st.columns(2)
    with before:
        headline("Step before", units.seconds(placed.before_s), "with the placement that was open", about)
    with after:
        note = f"{found.step_time_s / placed.before_s - 1:+z.1%}, with {found.redundant} redundant experts"
        headline("Step with this placement", units.seconds(found.step_time_s), note, about)
    part = f"Scored on {found.scored_on} alone, which was not fitted. " if found.unseen else ""
    anew = "The open placement has more redundant experts than were asked for, so this one starts from contiguous. "
    st.info(sentence(f"{anew if placed.starts_anew else ''}{part}{found.verdict}"))
    rows = [
        (
            *(score.placement, units.seconds(score.step_time_s), units.seconds(score.layer_time_s)),
            *(
                f"{score.rank_imbalance:.2f}x",
                units.size(score.cross_node_bytes),
            ),
            f"{score.peak_reserved_gib:,.1f} GiB{'' if score.fits else ' ✕'}",
            f"{score.peak_memory_gib:,.1f} GiB",
        )
        for score in found.scores
    ]
    table(
        "placements",
        (
            "Placement",
            "Step, as scored" if found.unseen else "Step",
            "MoE layer",
            "Busiest rank",
            "Cross-node",
            "Reserved",
            "Allocated",
        ),
        rows,
        bold=[found.recommended],
        data=found.table(),
    )
    if not all(score.fits for score in found.scores):
        st.caption("✕ does not fit in memory.")
    caveats(found.caveats)
    scored = f"scored on {found.scored_on}" if found.unseen else "scored on the same"
    st.caption(plain(" ".join([f"Fitted on {found.fitted_on}; {scored}.", *found.notes])))
    most = max(placed.before.by_rank.max(), placed.after.by_rank.max(), 1.1)
    for column, name, loads in zip(st.columns(2), ("before", "after"), (placed.before, placed.after), strict=True):
        with column:
            drawn = heat_map(
                loads.by_rank, f"EP rank, {name}", "Layer", "x mean load", 240, y=loads.layer_ids, zmin=0, zmax=most
            )
            chart(drawn, f"ranks-{name}")


def _buttons(visit: Visit, job: Job, plan: Plan) -> None:
    found = job.value.found

    def use() -> None:
        if outcomes.differences(job, visit.scenario):  # by a value that was typed just now
            raise InputError("the scenario has changed since this placement was made. Optimise it again.")
        files = {FILES["moesim"]: written(found.write, FILES["moesim"])}
        _use_file(visit, plan, save(visit.folder, "placement", files))

    with st.container(horizontal=True):
        is_outdated = bool(outcomes.differences(job, visit.scenario))
        used = partial(outcomes.use, visit, job, "placement", use)
        st.button("Use this placement", on_click=used, disabled=is_outdated)
        for format, name in FILES.items():
            content = partial(written, partial(found.write, format=format), name)
            st.download_button(f"For {format}", content, name, icon=":material/download:", on_click="ignore")
