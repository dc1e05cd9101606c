"""Every page on scenarios unlike the first, without a browser."""

import sys

import pytest
from streamlit.testing.v1 import AppTest

from moesim.dashboard.visit import Visit

SMALL = {"base": "deepseek-v2-lite", "layers": 6}
SCENARIOS = {
    "dense": ("llama3-8b", "a100", 16, {"tp": 2, "cp": 2, "pp": 2, "zero": 2}, "natural"),
    "one GPU": ("granite-3.1-1b-a400m", "h20", 1, {}, "balanced"),
    "mesh": (SMALL, "mi300x", 16, {"ep": 16, "framework": "torchtitan"}, "zipf"),
    "rack": (
        SMALL,
        "gb200-nvl72",
        128,
        {"ep": 16, "etp": 2, "tp": 2, "pp": 2, "schedule": "zbv"},
        "capacity-1.0-padded",
    ),
    "slow NIC": (
        *(
            SMALL,
            {
                "base": "h100",
                "fabric": "fat-tree",
                "nodes_per_leaf": 1,
                "slow": {"part": "nic", "rank": 20, "speed": 0.5},
            },
        ),
        *(32, {"ep": 16, "pp": 2, "vp": 2}, {"policy": "switch", "capacity_factor": 1.1}),
    ),
}


def every_view():
    from importlib import import_module

    import streamlit as st

    from moesim.dashboard import sidebar

    visit = st.session_state.visit
    for fold in (*sidebar.FOLDED, "files"):
        st.session_state[fold] = True
    sidebar.show(visit)
    for name in ("plan", "timeline", "network", "routing", "search", "compare", "sweep", "launch"):
        import_module(f"moesim.dashboard.views.{name}").show(visit, visit.result)


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_view_draws(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # Streamlit leaves its script there
    model, topology, gpus, plan, routing = SCENARIOS[name]
    plan = {"global_batch": 128, "seq_len": 1024, **plan}
    visit = Visit(tmp_path, {"model": model, "topology": topology, "gpus": gpus, "plan": plan, "routing": routing})
    visit.refresh()
    visit.pin(visit.result)
    page = AppTest.from_function(every_view, default_timeout=120)
    page.session_state.visit = visit
    page.run()
    assert not page.exception
    assert len(page.get("plotly_chart")) == {"dense": 5, "one GPU": 7}.get(name, 10)
    assert all(error.value.startswith("Memory limits") for error in page.error)
