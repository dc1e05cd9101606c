import json
from dataclasses import replace

import numpy as np
import pytest
import yaml

import moesim
from moesim.base.errors import InputError
from moesim.placement.evidence import split
from moesim.routing.placement import contiguous
from moesim.routing.trace import Trace

LAYERS, EXPERTS, TOP_K = 3, 64, 6
DOCUMENT = {
    "model": {"base": "deepseek-v2-lite", "layers": LAYERS + 1},
    "topology": {"base": "h100", "nic_gbps": 100},
    "gpus": 16,
    "plan": {"global_batch": 512, "seq_len": 2048, "ep": 16, "dispatcher": "deepep", "cuda_graphs": "full_iteration"},
}


def token_trace(seed=0, tokens=3000):
    """Skewed, with four topics that each favour a scattered quarter of the experts."""
    random = np.random.default_rng(seed)
    favoured = random.permuted(np.tile(np.arange(EXPERTS) % 4, (LAYERS, 1)), axis=1)
    logits = random.normal(0, 0.7, (LAYERS, EXPERTS)) + 4 * (favoured == random.integers(4, size=(tokens, 1, 1)))
    ids = np.argsort(-logits - random.gumbel(size=logits.shape))[..., :TOP_K].astype(np.uint8)
    counts = np.array([[np.bincount(ids[:, layer].ravel(), minlength=EXPERTS) for layer in range(LAYERS)]], float)
    return Trace("topics", counts, (1, 2, 3), TOP_K, ids)


def count_trace(drift=0.0):
    random = np.random.default_rng(0)
    logits = random.normal(0, 0.8, (1, LAYERS, EXPERTS)) + random.normal(0, drift, (1, LAYERS, EXPERTS))
    return Trace("loads", np.round(1e5 * np.exp(logits)), (1, 2, 3), TOP_K)


def scenario(routing, **changes):
    loaded = moesim.load(DOCUMENT, {key.replace("__", "."): value for key, value in changes.items()})
    return replace(loaded, routing=loaded.routing.replace(trace=routing))


@pytest.fixture
def run(tmp_path):
    moesim.write_trace(token_trace(), tmp_path / "trace.npz")
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(DOCUMENT | {"routing": "trace.npz"}))
    return tmp_path / "run.yaml"


def test_unseen_tokens_cross_fewer_nodes_and_run_faster_than_with_the_baseline():
    calls = []
    result = moesim.place(scenario(token_trace()), effort=0.5, progress=lambda *call: calls.append(call))
    ours, baseline = result.score(), result.score("EPLB-style")
    assert result.unseen and result.scored_on == "the last 30% of topics"
    assert ours.cross_node_bytes < 0.85 * baseline.cross_node_bytes
    assert ours.layer_time_s < baseline.layer_time_s and ours.step_time_s < baseline.step_time_s
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1]
    assert list(result.table().placement) == ["contiguous", "EPLB-style", "optimised", "perfect balance"]


@pytest.mark.parametrize(("format", "name"), [("moesim", "p.json"), ("sglang", "p.json"), ("trtllm", "p.yaml")])
def test_simulate_reproduces_both_step_times(cli, run, format, name):
    output = run.with_name(name)
    placed = cli("place", run, "-o", output, "--format", format, "--redundant", 16, "--effort", 0.1, "--json").json
    assert placed["redundant"] == 16 and placed["step_time_s"] < placed["contiguous_step_time_s"]
    assert cli("simulate", run, "--json").json["step_time_s"] == placed["contiguous_step_time_s"]
    assert cli("simulate", run, "--set", f"placement={output}", "--json").json["step_time_s"] == placed["step_time_s"]


def test_scores_on_a_test_trace_are_those_of_simulate_and_layer():
    other = count_trace(drift=0.3)
    result = moesim.place(scenario(count_trace()), test=other)
    elsewhere = replace(scenario(other), placement=result.placement)
    assert result.score().step_time_s == moesim.simulate(elsewhere).step_time_s
    assert result.score().layer_time_s == moesim.layer(elsewhere).total_s


def test_a_placement_that_loses_on_other_traffic_says_so():
    flat = replace(count_trace(), counts=np.full((1, LAYERS, EXPERTS), 1e5))
    result = moesim.place(scenario(count_trace()), redundant=16, test=flat)
    assert result.verdict.startswith("Keep the contiguous") and result.break_even_steps is None


@pytest.mark.parametrize("changes", [{}, {"routing": "balanced"}, {"routing": "capacity-1.0-padded"}, {"plan.ep": 1}])
def test_nothing_to_gain(small, changes):
    result = moesim.place(small(**changes))
    assert "nothing to gain" in result.verdict and result.moves == 0
    assert result.step_time_s == result.contiguous_step_time_s == moesim.simulate(small(**changes)).step_time_s


def test_redundant_experts_that_do_not_pay_are_left_out(small):
    result = moesim.place(small(), redundant=16)
    assert result.redundant == 0 and "left out" in result.notes[0]


def test_a_policy_with_lasting_skew_is_placed(small):
    result = moesim.place(small(routing="zipf"), redundant=16)
    assert result.step_time_s == moesim.simulate(result.scenario).step_time_s < result.contiguous_step_time_s


def test_redundant_experts_cost_memory_and_gradient_traffic(small):
    plain = small(routing="balanced", plan__dp_overlap=False)
    before = moesim.simulate(plain)
    after = moesim.simulate(replace(plain, placement=contiguous(EXPERTS, 16, 80)))
    one_expert_in_each_layer_gib = 7 * 3 * 2048 * 1408 * 2 / 2**30
    assert after.memory_gib["weights"] - before.memory_gib["weights"] == pytest.approx(one_expert_in_each_layer_gib)
    assert after.breakdown_s["dp"] > before.breakdown_s["dp"]


@pytest.mark.parametrize("objective", ["time", "balance"])
def test_a_small_budget_follows_drift(objective):
    running = moesim.place(scenario(count_trace()), redundant=16).placement
    drifted = replace(scenario(count_trace(drift=0.3)), placement=running)
    fresh, budgeted = moesim.place(drifted), moesim.place(drifted, max_moved=0.2, objective=objective)
    assert 0 < budgeted.moved_share <= 0.2 < fresh.moved_share
    assert budgeted.score().layer_time_s < min(1.05 * fresh.score().layer_time_s, fresh.score("current").layer_time_s)
    # With one copy of each expert slot, a move carries BF16 weights, FP32 weights and two FP32 moments.
    assert budgeted.moved_bytes == pytest.approx(budgeted.moves * 3 * 2048 * 1408 * 14)
    assert moesim.place(drifted, max_moved=0, objective=objective).moves == 0


def test_a_budget_also_buys_locality():
    result = moesim.place(scenario(token_trace()), max_moved=0.4, effort=0.5)
    assert result.moved_share <= 0.4
    assert result.score().cross_node_bytes < 0.9 * result.score("contiguous").cross_node_bytes


def test_ep_need_only_divide_the_slots(tmp_path):
    wide = scenario(count_trace(), gpus=24, plan__ep=24, plan__global_batch=480)
    with pytest.raises(InputError, match="Set redundant to 8, 32"):
        moesim.place(wide)
    result = moesim.place(wide, redundant=8)
    result.write(tmp_path / "p.yaml")
    assert result.score("perfect balance").rank_imbalance == pytest.approx(1)
    assert moesim.simulate(replace(wide, placement=str(tmp_path / "p.yaml"))).step_time_s == result.step_time_s


def test_balance_by_node_keeps_groups_whole():
    grouped = scenario(count_trace(), model__groups=4, model__top_groups=2)
    for one, other in moesim.place(grouped, objective="balance-by-node").placement.slots.reshape(LAYERS, 2, -1) // 16:
        assert not set(one) & set(other)


def test_a_trace_is_cut_between_sequences_and_loses_nothing():
    trace = replace(token_trace(), seq_lens=np.array([1000, 1000, 1000]))
    earlier, later = split(trace, 0.3)
    assert (len(earlier.ids), len(later.ids)) == (2000, 1000)
    assert (earlier.counts + later.counts == trace.counts).all()


def test_totals_alone_are_said_to_flatter():
    result = moesim.place(scenario(count_trace()))
    assert not result.unseen and "flatter" in result.notes[0]
    with pytest.raises(InputError, match="holds only totals"):
        moesim.place(scenario(count_trace()), holdout=0.2)


def test_the_report_fits_a_terminal(cli, run):
    output = cli("place", run, "--objective", "balance", "-o", run.with_name("p.json"))
    assert "perfect balance" in output.out and "won back" in output.out
    assert max(map(len, output.out.splitlines())) <= 80
    assert json.loads(run.with_name("p.json").read_text())["ep"] == 16


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--redundant 5", "Set redundant to 0, 16"),
        ("--redundant 1600", "over the limit"),
        ("--max-moved 20", "max_moved"),
        ("--objective speed", "Choose from"),
        ("--objective balance-by-node", "group-limited"),
        ("--test trace.npz --holdout 0.2", "exclude each other"),
        ("--test none.npz", "no such file|there is no file"),
        ("--set routing=natural --holdout 0.2", "need a trace"),
        ("--set model=llama3-8b", "no experts"),
        ("-o trace.npz", "is an input"),
        ("-o run.yaml", "is an input"),
        ("-o p.yaml --format sglang", ".json"),
        ("--format sglang", "-o FILE"),
    ],
)
def test_bad_options_exit_with_their_cause(cli, run, monkeypatch, options, cause):
    monkeypatch.chdir(run.parent)
    output = cli("place", run, *options.split())
    assert output.code == 2 and any(words in output.err for words in cause.split("|"))


def test_a_placement_that_loses_on_unseen_routing_is_not_the_one_written(cli, tmp_path):
    loads = count_trace().counts
    fitted = moesim.place(scenario(count_trace())).placement.slots
    hostile = np.ones_like(loads)  # the experts that share the first GPU are the busy ones
    np.put_along_axis(hostile[0], fitted[:, :4], 3, axis=1)
    for name, counts in {"fit.npz": loads, "test.npz": 1e5 * hostile}.items():
        moesim.write_trace(Trace(name, counts, (1, 2, 3), TOP_K), tmp_path / name)
    (run := tmp_path / "run.yaml").write_text(yaml.safe_dump(DOCUMENT | {"routing": "fit.npz"}))
    found = cli("place", run, "--test", tmp_path / "test.npz", "-o", tmp_path / "out.yaml", "--json").json
    assert found["verdict"].startswith("Keep the contiguous")
    assert (found["recommended"], found["moves"], found["step_time_s"]) == (
        "contiguous",
        0,
        found["contiguous_step_time_s"],
    )
    assert (
        list(yaml.safe_load((tmp_path / "out.yaml").read_text())["layers"].values()) == [list(range(EXPERTS))] * LAYERS
    )
