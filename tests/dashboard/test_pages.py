"""Every page on scenarios unlike the first, without a browser."""

import sys

import numpy as np
import pytest
import yaml
from streamlit.testing.v1 import AppTest

from moesim.dashboard.charts.step import memory
from moesim.dashboard.link import from_link, to_link
from moesim.dashboard.portable import model_entry, portable_document, served_document
from moesim.dashboard.tasks.plans import RunSweep
from moesim.dashboard.visit import Visit
from moesim.model.families.read import model_from_config
from moesim.results.simulate import simulate
from moesim.scenario.scenario import load
from moesim.train.plan.fields import SWITCHES

SMALL = {"base": "deepseek-v2-lite", "layers": 6}
SCENARIOS = {
    "dense": ("llama3-8b", "a100", 16, {"tp": 2, "cp": 2, "pp": 2, "zero": 2}, "natural"),
    "Mamba": ("nemotron-3-nano", "h100", 16, {"ep": 16}, "natural"),
    "compressed": ({"base": "deepseek-v4-flash", "layers": 4}, "h100", 16, {"ep": 16}, "natural"),
    "one GPU": ("granite-3.1-1b-a400m", "h20", 1, {}, "balanced"),
    "mesh": (SMALL, "mi300x", 16, {"ep": 16, "framework": "torchtitan"}, "zipf"),
    "rack": (
        SMALL,
        "gb200-nvl72",
        128,
        {"ep": 16, "etp": 2, "tp": 2, "pp": 2, "schedule": "zbv"},
        "capacity-1.0-padded",
    ),
    "young on EFA": (SMALL, "aws-p5", 16, {"ep": 16, "dispatcher": "deepep", "unfused": "norm"}, "young"),
    "fine-tuning": (
        *(SMALL, "h100", 8),
        {"framework": "deepspeed", "lora_rank": 8, "offload": "parameters+activations", "document_lens": [90, 700]},
        "natural",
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


def control(page, name):
    return next(each for each in (*page.toggle, *page.selectbox, *page.multiselect) if each.key.startswith(f"{name}__"))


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
    scenario = load({"model": model, "topology": topology, "gpus": gpus, "plan": plan, "routing": routing})
    visit = Visit(tmp_path, served_document(scenario, tmp_path))
    visit.refresh()
    visit.store.pin(visit.result)
    page = AppTest.from_function(every_view, default_timeout=120)
    page.session_state.visit = visit
    page.run()
    assert not page.exception
    assert len(page.get("plotly_chart")) == {"dense": 5, "one GPU": 7, "fine-tuning": 7}.get(name, 10)
    assert any("KV cache" in each.value for each in page.markdown)
    assert all(error.value.startswith("Memory limits") for error in page.error)
    assert any("tokens are dropped" in caption.value for caption in page.caption) == (name in ("rack", "slow NIC"))


@pytest.mark.parametrize(
    "model",
    [
        {"base": "qwen3.5-35b-a3b", "parts": {"gdn": {"heads": 64}}},
        {"base": "qwen3.5-35b-a3b", "pattern": "ssm, attention+moe", "parts": {"ssm": {"kind": "mamba2", "heads": 8}}},
        {"base": "qwen3.5-35b-a3b", "pattern": "attention+moe"},
        {"base": "qwen3.5-35b-a3b", "notes": ["without the vision tower"]},
        {"base": "nemotron-3-super", "name": "mine"},
    ],
)
def test_a_link_and_a_download_keep_the_pattern_and_the_parts(model):
    scenario = load({"model": model, "topology": "h100", "gpus": 16, "plan": {"global_batch": 16}})
    document = portable_document(scenario)
    for copy in (from_link(to_link(document), {}), yaml.safe_load(load(document).to_yaml())):
        assert load(copy).model == scenario.model


def software_view():
    import streamlit as st

    from moesim.dashboard import sidebar

    st.session_state[sidebar.SOFTWARE] = True
    st.session_state.visit.refresh()
    sidebar.show(st.session_state.visit)


def test_the_software_controls_offer_what_the_framework_and_the_gpu_run(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    visit = Visit(tmp_path, {"model": SMALL, "topology": "a100", "gpus": 8, "plan": {"global_batch": 8, "ep": 8}})
    page = AppTest.from_function(software_view, default_timeout=120)
    page.session_state.visit = visit
    page.run()
    before = visit.result
    assert all(control(page, f"plan.{name}") for name in SWITCHES)
    assert control(page, "plan.attention_kernel").options == ["cudnn", "flash2", "eager"]
    assert "fused" not in control(page, "plan.expert_kernel").options  # it needs MXFP8
    assert control(page, "plan.compile").disabled
    control(page, "plan.loss_kernel").select("plain").run()
    assert visit.result.step_time_s > before.step_time_s
    assert "loss_kernel: fused" in page.caption[0].value.replace("\\", "")
    control(page, "plan.unfused").set_value([]).run()
    assert visit.result.plan["unfused"] == []
    next(button for button in page.button if button.label == "Use the defaults").click().run()
    assert visit.result.plan == before.plan


def test_the_memory_chart_stacks_up_to_what_decides_the_fit():
    result = simulate({"model": SMALL, "topology": "h100", "gpus": 16, "plan": {"global_batch": 32, "pp": 2}})
    heights = sum(np.array(bars.y) for bars in memory(result, 300).data)
    assert heights.max() == pytest.approx(result.peak_reserved_gib)
    assert result.peak_reserved_gib > result.peak_memory_gib


def sweep_view():
    import streamlit as st

    from moesim.dashboard.views import sweep

    sweep.show(st.session_state.visit, st.session_state.visit.result)


def test_a_sweep_keeps_a_field_named_before_its_section_and_shows_caveats(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    plan = {"global_batch": 32, "seq_len": 1024, "ep": 16}
    visit = Visit(tmp_path, {"model": SMALL, "topology": "h100", "gpus": 16, "plan": plan, "routing": "capacity-0.5"})
    visit.refresh()
    page = AppTest.from_function(sweep_view, default_timeout=120)
    page.session_state.visit = visit
    control(page.run(), "sweep-Vary").select("topology.nic_gbps")
    control(page, "sweep-And").select("topology").run()
    page.text_input[0].input("50")
    page.text_input[1].input("h100, h200")
    page.button[0].click().run()
    (job := visit.store.jobs[RunSweep]).ended.wait()
    swept = job.value
    page.run()
    assert swept.rows[0]["step_time_s"] == simulate(visit.scenario.override({"topology.nic_gbps": 50})).step_time_s
    assert any("tokens are dropped" in caption.value for caption in page.caption)


def test_a_guessed_architecture_stays_a_caveat_in_the_page_and_its_link(tmp_path):
    config = {"num_hidden_layers": 2, "hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 512}
    model = model_from_config(config | {"vocab_size": 1024, "model_type": "unheard_of"}, "mine")
    document = {"model": model_entry(model), "topology": "h100", "gpus": 8, "plan": {"global_batch": 8}}
    visit = Visit(tmp_path, document | {"model": "llama3-8b"})
    visit.follow(to_link(document))
    visit.refresh()
    assert any("unheard_of is not known" in caveat for caveat in visit.result.caveats)
