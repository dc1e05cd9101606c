"""What the sidebar's controls offer, and what they keep."""

from pathlib import Path

import pytest

import moesim
from moesim.base.errors import InputError
from moesim.dashboard import offers
from moesim.dashboard.portable import served_document
from moesim.dashboard.sidebar import FOLDED
from moesim.dashboard.sidebar.routing import rerouted
from moesim.dashboard.sidebar.training import change_scenario
from moesim.dashboard.text import message
from moesim.dashboard.visit import Visit
from moesim.dashboard.wording import in_page_words
from moesim.interop.export import export_launch
from moesim.routing.spec import POLICIES, load_routing
from moesim.train.step import prepare

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def opened(tmp_path):
    def open_example(name="deepseek-v3", **changes):
        scenario = moesim.load(EXAMPLES / f"{name}.yaml", {k.replace("__", "."): v for k, v in changes.items()})
        return Visit(tmp_path, served_document(scenario, tmp_path))

    return open_example


def is_accepted(visit):
    return not (visit.message and visit.message.is_error)


@pytest.mark.parametrize("model", ["qwen3-30b-a3b", "llama3-70b"])
def test_a_new_model_gets_a_plan_that_fits_and_launches_as_shown(opened, model):
    visit = opened()
    opening = visit.scenario
    change_scenario(visit, "model", model, "model")
    assert "framework is now megatron" in visit.message.text
    change_scenario(visit, "gpus", "32", "gpus")
    launch = export_launch(visit.scenario, "megatron")  # it refuses a plan that does not fit or cannot run
    assert visit.scenario.gpus == 32
    assert not any("plan.framework" in note for note in launch.notes)
    change_scenario(visit, "gpus", "2048", "gpus")
    change_scenario(visit, "model", "deepseek-v3", "model")
    assert visit.scenario == opening


def test_a_new_model_keeps_a_fine_tuning_job(opened):
    visit = opened("gpt-oss-120b-fine-tune")
    before = visit.scenario.plan
    change_scenario(visit, "model", "qwen3-30b-a3b", "model")
    assert visit.scenario.model.name == "qwen3-30b-a3b"
    for name in ("framework", "lora_rank", "global_batch", "seq_len"):
        assert getattr(visit.scenario.plan, name) == getattr(before, name)


def test_far_fewer_gpus_keep_their_share_of_the_batch(opened):
    change_scenario(visit := opened(), "gpus", "32", "gpus")
    assert (visit.scenario.gpus, visit.scenario.plan.global_batch) == (32, 15360 // 64)
    assert "15,360 to 240" in visit.message.text


def test_a_new_model_drops_the_trace_and_keeps_the_capacity(opened):
    change_scenario(visit := opened("granite-trace", routing__capacity_factor=1.25), "model", "olmoe-1b-7b", "model")
    assert visit.scenario.routing.given() == {"capacity_factor": 1.25}
    assert "routing was reset" in visit.message.text


@pytest.mark.parametrize("policy", POLICIES)
def test_a_new_policy_keeps_the_capacity_where_it_has_one(policy):
    before = load_routing({"policy": "zipf", "exponent": 2, "capacity_factor": 1.5, "overflow": "spill"})
    after = load_routing(rerouted(before, {"policy": policy}))
    assert after.capacity_factor == (None if policy in ("base", "expert-choice") else 1.5)


def test_every_listed_value_is_accepted(opened):
    visit = opened(topology__fabric="rail-only", plan__dispatcher="hybridep")
    start = visit.scenario
    assert offers.record_values(visit, "topology", "pxn") == [True]
    assert 64 not in offers.plan_values(visit, "tp")  # legal, but with too many micro-batches for the dashboard
    for name in ("tp", "pp", "vp", "ep", "etp", "schedule", "recompute"):
        for value in offers.plan_values(visit, name):
            offers.choose(visit, name, [*start.plan.recompute, value] if name == "recompute" else value)
            assert is_accepted(visit), (name, value)
            visit.scenario = start
    for name in " ".join(FOLDED["Fabric"].rows).split():
        for value in offers.record_values(visit, "topology", name) or ():
            offers.set_field(visit, f"topology.{name}", value)
            assert getattr(prepare(visit.scenario).job.topology, name) == value
            visit.scenario = start


def test_messages_give_the_remedies_of_the_page(small):
    too_large = small(topology__memory_gib=5)
    said = [moesim.simulate(too_large).limit]
    for scenario in (too_large, small(plan__schedule="dualpipe", plan__pp=2, plan__ep=8)):
        with pytest.raises(InputError) as refused:
            export_launch(scenario, "megatron")
        said.append(str(refused.value))
    for text in said:
        assert "`moesim " in text
        assert not any(mark in in_page_words(text) for mark in ("--", "`"))


def test_names_show_as_code_and_nothing_else_is_markup():
    assert message("needs `key` lines") == "needs `key` lines"
    assert message("`![x](y)` **b**") == r"\`\!\[x\]\(y\)\` \*\*b\*\*"
