"""Policies in scenarios and at the command line."""

import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import moesim
from moesim.routing import pool
from moesim.routing.capacity import count_routed
from moesim.routing.demand import POOL_CELLS, Batch, natural_demand
from moesim.routing.policies.pooling import policy_demand
from moesim.routing.policies.router import Router
from moesim.routing.spec import FIXED_TOP_K, POLICIES, Routing, load_routing

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = {"model__layers": 3, "plan__seq_len": 256}


@pytest.mark.parametrize("name", ["small", "deepseek-v3"])
def test_naturals_pool_is_within_half_a_percent_of_a_much_larger_one(small, monkeypatch, name):
    scenario = small() if name == "small" else moesim.load(EXAMPLES / "deepseek-v3.yaml")
    pooled = [moesim.simulate(scenario.override({"routing.seed": seed})).step_time_s for seed in range(3)]
    monkeypatch.setattr(pool, "natural_demand", partial(natural_demand, pool_cells=16 * POOL_CELLS))
    assert pooled == pytest.approx([moesim.simulate(scenario).step_time_s] * 3, rel=0.005)


@pytest.mark.parametrize("policy", ["softmax", "deepseek-v3", "sinkhorn", "random", "hash"])
def test_a_policys_pool_is_as_skewed_as_fresh_samples(small, policy):
    model, routing = small().model, Routing(policy=policy)
    demand, router = policy_demand(routing, model, Batch(32, 1024, 1024), by_layer=False), Router(routing, model)
    random = np.random.default_rng(1)
    fresh = [sum(count_routed(next(router.route(random, 1024, 1024)).ids, 64) for _ in range(32)) for _ in range(12)]
    pooled = [count_routed(demand.ids(sample), 64) for sample in range(24)]
    assert np.std(pooled) == pytest.approx(np.std(fresh), rel=0.12)


@pytest.mark.parametrize("policy", [name for name in POLICIES if name not in ("natural", "balanced")])
def test_a_bare_word_simulates_and_is_named_in_the_assumptions(small, policy):
    result = moesim.simulate(small(routing=policy.upper(), model__top_k=FIXED_TOP_K.get(policy, 6), **TINY))
    assert any(f"the {policy} policy" in note for note in result.assumptions)
    assert (result.imbalance.expert_imbalance == 1) == (policy in ("base", "expert-choice"))


def test_a_node_limit_saves_cross_node_bytes(small):
    limited = {"policy": "deepseek-v3", "groups": 2, "top_groups": 1}
    free, one_node = (
        moesim.simulate(small(routing=routing, plan__dispatcher="deepep", **TINY)).all_to_all.nic_bytes
        for routing in ("random", limited)
    )
    assert one_node / free == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("policy", ["softmax", "sinkhorn"])
def test_samples_belong_to_one_layer_on_request_and_ranks_can_share_a_sequence(small, policy):
    demand = policy_demand(Routing(policy=policy), small().model, Batch(6, 512, 2048), by_layer=True)
    assert len(np.unique(demand.sample_of)) == demand.sample_of.size
    if policy == "softmax":
        likeness = np.corrcoef([count_routed(ids, 64) for ids in demand.ids(0)])[0]
        assert len(likeness) == 6 and likeness[1:4].min() > 0.8 > likeness[4:].max()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"policy": "softmax", "noise": 1}, "noise does not apply to softmax"),
        ({"policy": "random", "skew": 2}, "skew does not apply to random"),
        ({"lasting_skew": 0}, "lasting_skew does not apply to natural"),
        ({"adapt": True}, "adapt does not apply"),
        ({"policy": "base", "capacity_factor": 1}, "capacity_factor does not apply"),
        ({"policy": "hash", "capacity_factor": 1, "overflow": "spill"}, "overflow does not apply"),
        ({"overflow": "spill"}, "needs a capacity"),
        ({"policy": "sinkhorm"}, "Did you mean sinkhorn"),
        ({"trace": 3}, "path of a trace"),
        ({"policy": "deepseek-v3", "groups": 7}, "does not divide"),
        ({"policy": "collapsed", "hot_experts": 1}, "Change hot_share"),
    ],
)
def test_what_cannot_apply_is_an_error(small, fields, message):
    with pytest.raises(moesim.InputError, match=message):
        moesim.simulate(small(routing=fields))


def test_switch_never_runs_with_another_top_k(small):
    with pytest.raises(moesim.InputError, match=r"model\.top_k=1"):
        pool.sample_demand(Routing(policy="switch"), small().model, Batch(2, 64, 64))


def test_a_generated_file_replays_like_the_trace_in_memory(cli, small, tmp_path):
    path = tmp_path / "zipf.trace"
    written = cli(
        *("trace", "generate", "deepseek-v2-lite", "--policy", "zipf", "--tokens", 4096, "-o", path, "--json"),
        *("--set", "exponent=0.5", "--set", "model.layers=3"),
    ).json
    assert (written["tokens"], written["layers"]) == (4096, 2)
    trace = moesim.generate_trace(small(**TINY).model, {"policy": "zipf", "exponent": 0.5}, 4096)
    assert load_routing(trace) in {load_routing(trace)}
    from_file, in_memory, direct = (
        moesim.simulate(small(routing=routing, **TINY))
        for routing in (path, trace, {"policy": "zipf", "exponent": 0.5})
    )
    assert from_file.step_time_s == in_memory.step_time_s
    assert from_file.imbalance.rank_imbalance == pytest.approx(direct.imbalance.rank_imbalance, rel=0.05)

    with pytest.raises(moesim.InputError):
        moesim.simulate(small(routing=path, model__experts=32, **TINY))
    adapted = moesim.simulate(small(routing={"trace": path, "adapt": True}, model__experts=32, **TINY))
    assert adapted.imbalance.expert_imbalance > 2

    moesim.write_trace(moesim.generate_trace(small(**TINY).model, "balanced", 4096), path)
    assert moesim.simulate(small(routing=path, **TINY)).imbalance.expert_imbalance == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["llama3-8b"], "no experts"),
        (["olmoe-1b-7b", "--policy", "swich"], "Did you mean switch"),
        (["olmoe-1b-7b", "--tokens", 0], "tokens is 0"),
        (["olmoe-1b-7b", "--tokens", 10**9], "too many"),
        (["olmoe-1b-7b", "--policy", "capacity-1.0-padded"], "no padding"),
    ],
)
def test_generate_rejects_bad_input_and_writes_nothing(cli, tmp_path, arguments, message):
    output = cli("trace", "generate", *arguments, "-o", tmp_path / "out.trace")
    assert output.code == 2 and message in output.err and not list(tmp_path.iterdir())


def test_help_and_the_manual_name_every_policy(cli):
    shown, manual = cli("trace", "generate", "--help").out, (EXAMPLES.parent / "docs/routing.md").read_text()
    assert all(policy in shown and f"`{policy}`" in manual for policy in POLICIES)


def test_the_example_compares_every_policy(small, tmp_path, monkeypatch, capsys):
    (tmp_path / "tiny.yaml").write_text(small(model__experts=16, **TINY).to_yaml())
    monkeypatch.setattr(sys, "argv", ["compare_policies.py", str(tmp_path / "tiny.yaml")])
    runpy.run_path(str(EXAMPLES / "compare_policies.py"), run_name="__main__")
    assert set(POLICIES) <= set(capsys.readouterr().out.replace(",", " ").split())
