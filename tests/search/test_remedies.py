"""What a search offers a fine-tuning team, and what it says when nothing fits."""

import json

import pytest

import moesim
from moesim.search.space import Space

MODEL = {"base": "deepseek-v2-lite", "layers": 6, "experts": 16, "top_k": 4}


def scenario(memory_gib=80, framework="deepspeed", **changes):
    plan = {"global_batch": 8, "framework": framework, "release": "2024"}  # whose loss kernel is the plain one
    document = {"model": MODEL, "topology": "h100", "gpus": 2, "plan": plan, "routing": "balanced"}
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return moesim.load(document, changes | {"topology.memory_gib": memory_gib})


def saved(tmp_path, given):
    (tmp_path / "run.yaml").write_text(given.to_yaml())
    return tmp_path / "run.yaml"


def words(output):
    return " ".join(output.out.split())


def least_memory_gib(**changes):
    """The smallest GPU on which the scenario has a plan as written, from simulating them all."""
    space = Space(scenario(**changes))
    results = [
        moesim.simulate(space.scenario.override({"plan.zero": zero, "plan.recompute": "full"}))
        for zero in ([3] if "parameters" in space.scenario.plan.offload else [1, 2, 3])
    ]
    return min(each.peak_reserved_gib / 0.97 + 80 - each.memory_limit_gib for each in results)


@pytest.mark.parametrize(("framework", "stages"), [("transformers", {0, 2, 3}), ("deepspeed", {1, 2, 3})])
def test_a_trainer_is_offered_only_what_it_can_launch(framework, stages):
    space = Space(scenario(framework=framework, gpus=4))
    plans = [space.first_plan(group) for group in space.groups]
    assert {(plan.tp, plan.cp, plan.pp, plan.ep) for plan in plans} == {(1, 1, 1, 1)}
    assert {plan.zero for plan in plans} == stages and {plan.micro_batch for plan in plans} == {1, 2}
    assert all(bool(plan.fsdp) == (framework == "transformers") for plan in plans if plan.zero == 2)
    assert space.held == ["tp", "cp", "ep"]


def test_held_degrees_are_named_and_can_be_opened(cli, tmp_path):
    def searched(*options, **changes):
        return cli("search", saved(tmp_path, scenario(**changes)), "--top", 1, "--json", *options).json

    assert "TP, CP and EP were held at 1" in words(cli("search", saved(tmp_path, scenario()), "--top", 1))
    held, opened = searched("--open", "all"), searched("--open", "ep")
    assert (held["held_degrees"], opened["held_degrees"]) == (["tp", "cp", "ep"], ["tp", "cp"])
    assert opened["plans_considered"] > held["plans_considered"]
    assert searched("--open", "all", plan__ep=2)["plans_considered"] == opened["plans_considered"]
    assert searched(plan__ep=2)["plans"][0]["plan"]["ep"] == 2
    swept = cli("sweep", saved(tmp_path, scenario()), "--vary", "gpus=2", "--open", "ep", "--json").json
    assert swept["rows"][0]["step_time_s"] == opened["plans"][0]["step_time_s"]


@pytest.mark.parametrize(
    "needed",
    [
        {"loss_kernel": "fused"},
        {"loss_kernel": "chunked", "offload": ["optimizer"]},
    ],
    ids=str,
)
def test_the_least_changes_that_fit_are_made_and_named(needed, cli, tmp_path):
    memory_gib = 1.001 * least_memory_gib(**{f"plan__{name}": value for name, value in needed.items()})
    given = scenario(memory_gib)
    found = moesim.search_plans(given)
    assert all(each.changes == needed and each.result.fits for each in found.plans)
    by_hand = moesim.search_plans(given.with_plan(given.plan.replace(**needed)))
    assert [each.plan for each in found.plans] == [each.plan for each in by_hand.plans] != []
    assert not (by_hand.closest or by_hand.with_lora or by_hand.best.changes)
    output = cli("search", saved(tmp_path, given), "-o", tmp_path / "best.yaml")
    assert output.code == 0 and f"The plans listed need loss_kernel={needed['loss_kernel']}" in words(output)
    assert moesim.simulate(tmp_path / "best.yaml").step_time_s == found.best.step_time_s
    assert "fits only with loss_kernel" in moesim.sweep(given, {"gpus": [2]}, search=True).rows[0]["caveats"][0]


def test_a_field_that_the_user_set_stays_and_is_named():
    memory_gib = 1.001 * least_memory_gib(plan__loss_kernel="chunked", plan__offload="optimizer")
    found = moesim.search_plans(scenario(memory_gib, plan__offload="none", plan__micro_batch=1))
    assert not found.plans
    assert found.with_other_settings.changes == {"loss_kernel": "chunked", "offload": ["optimizer"]}
    assert found.with_other_settings.result.fits


def test_a_setting_that_would_spare_the_offload_is_named():
    found = moesim.search_plans(scenario(1.001 * least_memory_gib(), plan__micro_batch=2, plan__loss_kernel="plain"))
    assert found.best.changes["offload"] and found.best.plan["micro_batch"] == 2
    assert found.with_other_settings.changes.keys() in ({"micro_batch"}, {"loss_kernel"})
    assert not found.with_other_settings.result.plan["offload"]


def test_offload_must_fit_on_the_host():
    found = moesim.search_plans(scenario(plan__offload="optimizer", topology__host_memory_gib=4))
    assert not found.plans and "on a node with 4" in found.why_nothing_fits()
    assert found.with_other_settings.changes == {"offload": []}


@pytest.mark.parametrize(
    ("memory_gib", "gpus", "base"), [(40, 1, "bf16"), (24, 1, "fp8"), (16, 1, "int4"), (11, 2, "int4")]
)
def test_lora_is_offered_with_the_widest_weights_on_the_fewest_gpus(memory_gib, gpus, base):
    given = scenario(memory_gib, gpus=1, model="deepseek-v2-lite", plan__seq_len=512, topology__host_memory_gib=1)
    found = moesim.search_plans(given)
    lora = found.with_lora
    assert not found.plans and (lora.scenario.gpus, lora.changes["base_weights"]) == (gpus, base)
    again = moesim.simulate(given.override({"gpus": gpus, "plan": lora.plan}))
    assert again.fits and again.step_time_s == lora.step_time_s
    assert json.loads(json.dumps(found.to_dict()))["with_lora"]["trainable_parameters"] == again.trainable_parameters
    assert "another kind of training" in found.alternatives()[-1][0]


def test_more_gpus_get_a_batch_that_they_can_share():
    found = moesim.search_plans(scenario(40, model="deepseek-v2-lite", plan__global_batch=2, plan__offload="none"))
    assert found.with_more_gpus.changes == {"global_batch": found.with_more_gpus.scenario.gpus}


def test_a_lora_plan_is_not_offered_lora():
    found = moesim.search_plans(scenario(4, plan__lora_rank=8))
    assert not (found.plans or found.with_lora or found.alternatives())


def test_what_if_offers_only_attention_kernels_that_take_sinks():
    given = scenario(model={"base": "gpt-oss-20b", "layers": 2}, plan__lora_rank=8, plan__offload="activations")
    names = {change.name for change in moesim.what_if(given).changes}
    assert {name for name in names if "attention" in name} == {"attention_kernel=flash3", "attention_kernel=flex"}
    assert "2x host link rate" in names


def test_reports_show_the_host_the_adapters_and_the_documents(cli, tmp_path):
    plan = {"plan__lora_rank": 8, "plan__offload": "parameters+activations", "plan__document_lens": {100: 3, 900: 1}}
    path = saved(tmp_path, scenario(**plan, topology__host_memory_gib=1))
    shown = words(cli("simulate", path, "--timeline", tmp_path / "trace.json"))
    assert "GiB reserved: fits" in shown and "of 1 GiB per node: DOES NOT FIT" in shown and "Trainable" in shown
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    threads = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = {(threads[event["tid"]], event["cat"], event["name"][:15]) for event in events if event["ph"] == "X"}
    assert {thread for thread, part, _ in spans if part == "offload"} >= {"offload", "reload"}
    assert ("compute", "waiting", "wait for longer") in spans
    (tmp_path / "plain.yaml").write_text(scenario().to_yaml())
    compared = words(cli("compare", path, tmp_path / "plain.yaml"))
    assert "4 of 100 to 900" in compared and "host memory" in compared
    rows = cli("sweep", path, "--vary", "plan.offload=none,optimizer+parameters", "--json").json["rows"]
    assert [(row["host_memory_gib"] > 0, row["fits"]) for row in rows] == [(False, True), (True, False)]
