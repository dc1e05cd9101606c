import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moesim
from moesim.base.files import shipped
from moesim.routing.demand import Batch, Demand
from moesim.routing.placement import Placement
from moesim.routing.replay import replay_demand
from moesim.routing.trace import Trace
from moesim.routing.traffic import route


def test_a_long_trace_is_replayed_whole_and_a_short_one_in_runs(ids, counts, model):
    trace = Trace("t", counts[None], ids=ids)
    demand = replay_demand(trace, model, Batch(4, 32, 32))
    assert sorted(demand.ids(sample).tolist() for sample in demand.sample_of[3]) == sorted(
        ids[:, 3].reshape(2, 4, 32, 2).tolist()
    )
    demand = replay_demand(trace, model, Batch(4, 300, 300))
    runs, looped = demand.ids(demand.sample_of[3, 0]), np.tile(ids[:, 3], (3, 1))
    assert all(any(np.array_equal(run, looped[at : at + 300]) for at in range(256)) for run in runs)
    assert len({run.tobytes() for run in runs}) == 4
    assert "stretched 4.7 times" in demand.notes[0]


def test_counts_keep_their_shares_and_fill_missing_layers(counts, model):
    demand = replay_demand(Trace("t", counts[None, [0, 6]] * 1.0, (1, 7)), model, Batch(2, 512, 512))
    assert demand.counts[demand.sample_of[:, 0], 1] == pytest.approx(2 * counts[[0, 0, 0, 0, 6, 6, 6]], abs=1e-3)


def test_another_model_is_an_error_unless_adapted(counts):
    trace, other, batch = Trace("t", counts[None] * 1.0, top_k=2), moesim.load_model("switch"), Batch(2, 64, 64)
    with pytest.raises(
        moesim.InputError, match=r"16 experts against 128.*top-2 against top-1.*7 MoE layers against 12"
    ):
        replay_demand(trace, other, batch)
    first = replay_demand(trace, other, batch, adapt=True).counts[0, 0]
    assert first.max() / first.mean() == pytest.approx(counts[0].max() / counts[0].mean(), rel=1e-4)


@given(st.integers(0, 99), st.sampled_from([1, 2, 8, 12, 72]), st.integers(1, 8))
def test_copies_match_a_count_token_by_token(seed, ranks, per_domain):
    random, model = np.random.default_rng(seed), moesim.load_model({"base": "switch", "experts": 2 * ranks})
    ids, slots = random.integers(-1, 2 * ranks + 1, (ranks, 9, 3)), random.permutation(2 * ranks)
    demand = Demand(np.zeros((1, 1), int), ids=lambda _: ids)
    copies = route(demand, Placement(slots[None]), model, np.arange(ranks) // per_domain, 9).copies
    rank_of = {expert: slot // 2 for slot, expert in enumerate(slots)}
    tokens = [[rank_of[expert] for expert in token if expert in rank_of] for token in ids[-1]]
    assert copies.assignments[0, -1].tolist() == [sum(each.count(rank) for each in tokens) for rank in range(ranks)]
    assert copies.ranks[0, -1].tolist() == [sum(rank in each for each in tokens) for rank in range(ranks)]
    assert copies.domains[0, -1].sum() == sum(len({rank // per_domain for rank in each}) for each in tokens)


def test_info_agrees_with_figures_worked_by_hand(tmp_path, cli):
    np.savez(tmp_path / "t.npz", topk_ids=[[[0, 1]], [[0, 1]], [[0, 2]], [[0, 4]]], num_experts=8)
    info = cli("trace", "info", tmp_path / "t.npz", "--ep", 4, "--gpus-per-node", 2, "--json").json
    expected = {"expert_imbalance": 4, "rank_imbalance": 3, "dead_experts": 4, "aux_loss": 8 * 22 / 64}
    assert info.items() >= (expected | {"nodes_per_token": 1.25, "ranks_per_token": 1.5}).items()
    assert cli("trace", "info", tmp_path / "t.npz", "--ep", 3, "--json").json["rank_imbalance"] == 7 / (8 / 3)
    assert "Choose 1 to 8" in cli("trace", "info", tmp_path / "t.npz", "--ep", 9).err
    assert moesim.trace_info(Trace("t", np.array([[[3.0, 1]], [[1, 3]]]))).drift == 0.5


def test_warm_up_rows_are_left_out_unless_kept(tmp_path, cli, small, ids):
    np.save(clean := tmp_path / "clean.npy", ids)
    np.save(warm := tmp_path / "warm.npy", np.concatenate([ids[[9] * 500], ids, np.zeros_like(ids[:3])]))
    dropped, kept = (cli("trace", "info", warm, *more, "--json").json for more in ((), ("--keep-repeats",)))
    assert (dropped["tokens"], dropped["suspect"], kept["tokens"]) == (256, [], 756)
    assert dropped["notes"][0].startswith("500 of the 756 tokens")
    assert dropped["notes"][1].startswith("3 padding")
    assert kept["suspect"][0].startswith("500 of the 756 tokens")

    cli("trace", "convert", warm, "--keep-repeats", "-o", stored := tmp_path / "stored.npz")
    assert moesim.read_trace(stored).tokens == 756

    def step_time_s(**routing):
        return moesim.simulate(small(model__experts=16, model__top_k=2, routing=routing)).step_time_s

    assert step_time_s(trace=str(clean)) == step_time_s(trace=str(warm))
    assert step_time_s(trace=str(warm)) < step_time_s(trace=str(warm), drop_repeats=False)


def test_warm_up_alone_is_an_error_and_a_collapsed_router_is_not_warm_up(tmp_path, ids):
    np.save(tmp_path / "t.npy", ids[[9] * 500])
    with pytest.raises(moesim.InputError, match=r"500 of the 500 tokens.*--keep-repeats"):
        moesim.read_trace(tmp_path / "t.npy")
    np.savez(tmp_path / "t.npz", topk_ids=np.random.default_rng(0).choice([3, 5], (4096, 1, 1), p=[0.98, 0.02]))
    assert moesim.read_trace(tmp_path / "t.npz").tokens == 4096


@pytest.mark.parametrize("tokens", [4, 256])
def test_ids_of_a_model_with_fewer_experts_are_an_error_unless_adapted(tmp_path, small, ids, tokens):
    np.save(path := tmp_path / "t.npy", ids[:tokens])
    scenario = small(model__experts=32, model__top_k=2, routing=str(path))
    with pytest.raises(moesim.InputError, match=r"ids up to 15 against 32 experts.*adapt.*--experts 32"):
        moesim.simulate(scenario)
    assert "was adapted" in str(moesim.simulate(scenario.override({"routing.adapt": True})).to_dict()["assumptions"])
    assert moesim.read_trace(path, scenario.model, experts=32).experts == 32


def test_a_few_tokens_need_not_reach_the_last_expert(tmp_path, ids, model):
    np.savez(tmp_path / "t.npz", topk_ids=ids[(ids < 15).all((1, 2))][:2])
    assert moesim.read_trace(tmp_path / "t.npz", model).experts == 16


@pytest.mark.parametrize("converted", [None, "t.npz", "t.json"])
@pytest.mark.parametrize("per_token", [False, True])
def test_zeroed_moe_layers_are_an_error_unless_adapted(tmp_path, small, ids, counts, per_token, converted):
    first_stage = ((0, 0), (1, 4), (0, 0))
    np.save(path := tmp_path / "t.npy", np.pad(ids[:, :3] if per_token else counts[None, :3], first_stage))
    if converted:
        moesim.write_trace(moesim.read_trace(path), path := tmp_path / converted)
    scenario = small(model__experts=16, model__top_k=2, routing=str(path))
    with pytest.raises(moesim.InputError, match=r"no routing in 4 of the 7 MoE layers.*from layer 4.*adapt"):
        moesim.simulate(scenario)
    assert "was adapted" in str(moesim.simulate(scenario.override({"routing.adapt": True})).to_dict()["assumptions"])


def test_a_trace_that_names_some_layers_stays_readable_when_converted(tmp_path, counts, model):
    np.savez(tmp_path / "t.npz", logical_count=counts[[0, 6]], layer_ids=[1, 7])
    moesim.write_trace(moesim.read_trace(tmp_path / "t.npz", model), tmp_path / "t.json")
    assert moesim.read_trace(tmp_path / "t.json", model).layer_ids == (1, 7)


def test_the_example_trace_costs_time(cli):
    scenario = shipped("examples") / "granite-trace.yaml"
    real, even = (cli("simulate", scenario, *extra, "--json").json for extra in ((), ("--set", "routing=balanced")))
    assert real["step_time_s"] > even["step_time_s"]
    assert "24 MoE layers of 32 experts" in cli("trace", "info", scenario.with_suffix(".npz")).out


def test_a_trace_with_more_experts_than_top_k_for_some_tokens_is_replayed(tmp_path, model):
    made = moesim.generate_trace(model, "expert-choice", 256, 256)
    moesim.write_trace(made, tmp_path / "t.npz")
    demand = replay_demand(moesim.read_trace(tmp_path / "t.npz", model), model, Batch(1, 256, 256))
    chosen = demand.ids(0)
    assert np.bincount(chosen[chosen >= 0]).tolist() == [32] * 16
