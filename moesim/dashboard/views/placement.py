"""The placement: choose one, optimise one, and see before and after."""

from functools import partial
from typing import NamedTuple

import streamlit as st

from moesim.base import units
from moesim.dashboard.charts.style import heat_map
from moesim.dashboard.controls import bound, uploader
from moesim.dashboard.portable import named_files, written
from moesim.dashboard.text import caveats, chart, heading, messages, plain, running, table
from moesim.dashboard.uploads import save
from moesim.dashboard.visit import Visit
from moesim.placement.place import place
from moesim.placement.result import PlacementResult
from moesim.results.loads import Loads, loads_of
from moesim.results.result import Result
from moesim.routing.placement import NAMED_PLACEMENTS, resolve_placement
from moesim.scenario.overrides import apply_changes
from moesim.scenario.scenario import Scenario, from_document
from moesim.train.step import prepare

FILES = {"moesim": "placement.yaml", "sglang": "placement.json", "trtllm": "placement-trtllm.yaml"}


class Optimised(NamedTuple):
    start: Scenario
    found: PlacementResult
    before: Loads
    after: Loads


def show(visit: Visit, result: Result) -> None:
    job = result.step.job
    controls, outcome = st.columns([1, 2.6], gap="medium")
    with controls:
        file = named_files(visit.scenario).get("placement")
        current = f"file {file.name}" if file else str(visit.scenario.placement)
        picked = bound("placement", current, lambda name: visit.change("placement", {"placement": name}))
        st.selectbox(
            "Placement",
            list(dict.fromkeys([*NAMED_PLACEMENTS, current])),
            help="Which GPU holds which expert.",
            **picked,
        )
        messages(visit, "placement")
        about = "A file of moesim, SGLang or TensorRT-LLM."
        uploader(visit, "placement", "Or upload a placement", about, partial(_use_file, visit, job.plan.ep))
        about = "Extra copies of busy experts in each layer. They even out load, and take memory."
        redundant = st.selectbox("Redundant experts", [n * job.plan.ep for n in range(3)], help=about)
        asked = st.button("Optimise placement", type="primary", width="stretch", disabled=job.plan.ep == 1)
    with outcome:
        heading(
            "Before and after",
            "The placement is fitted on one part of the routing and, where possible, scored on another.",
        )
        if asked:
            with running(visit, "Placing experts") as progress:
                found = place(result.scenario, redundant=redundant, progress=progress)
                visit.kept["placed"] = Optimised(
                    result.scenario, found, loads_of(job), loads_of(prepare(found.scenario).job)
                )
        placed: Optimised | None = visit.kept.get("placed")
        if placed and {**placed.start.document, "placement": 0} == {**result.scenario.document, "placement": 0}:
            _outcome(visit, placed)
        else:
            st.caption("Optimise the placement to see what moving experts between GPUs would gain on this routing.")


def _use_file(visit: Visit, ep: int, name: str) -> None:
    document = apply_changes(visit.scenario.document, {"placement": name, "plan.ep": ep})
    scenario = from_document(document, visit.folder)
    resolve_placement(scenario.placement, scenario.model, ep)
    visit.adopt(document)


def _outcome(visit: Visit, placed: Optimised) -> None:
    found = placed.found
    st.info(plain(found.verdict))
    rows = [
        (
            *(score.placement, units.seconds(score.step_time_s), units.seconds(score.layer_time_s)),
            *(
                f"{score.rank_imbalance:.2f}x",
                units.size(score.cross_node_bytes),
            ),
            f"{score.peak_reserved_gib:,.1f} GiB{'' if score.fits else ' (does not fit)'}",
            f"{score.peak_memory_gib:,.1f} GiB",
        )
        for score in found.scores
    ]
    table(
        ("Placement", "Step", "MoE layer", "Most loaded rank", "Cross-node", "Reserved", "Allocated"),
        rows,
        bold=[found.recommended],
    )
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

    def use() -> None:
        with visit.attempt("placement"):
            files = {FILES["moesim"]: written(found.write, FILES["moesim"])}
            _use_file(visit, found.ep, save(visit.folder, "placement", files))

    with st.container(horizontal=True):
        st.button("Use this placement", on_click=use)
        for format, name in FILES.items():
            content = partial(written, partial(found.write, format=format), name)
            st.download_button(f"For {format}", content, name, icon=":material/download:", on_click="ignore")
