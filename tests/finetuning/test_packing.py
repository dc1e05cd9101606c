import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moesim
from moesim.model.tasks import causal_scores
from moesim.train.packing import Documents, Packing, mean_and_slowest, score_shares
from moesim.train.plan.documents import histogram_of, read_lengths

LONG = {"model": {"base": "llama3-8b", "layers": 4}, "topology": "h100", "gpus": 8}
LONG["plan"] = {"global_batch": 8, "seq_len": 32768, "tp": 1}


def simulate(**plan):
    return moesim.simulate(moesim.load(LONG, {f"plan.{name}": value for name, value in plan.items()}))


@pytest.mark.parametrize(("window", "chunked"), [(1000, False), (100, False), (128, True)])
def test_scores_are_the_cells_of_the_mask(window, chunked):
    query, key = np.indices((1000, 1000))
    near = query // window == key // window if chunked else query - key < window
    assert causal_scores(1000, window, chunked) == pytest.approx(((key <= query) & near).sum(), rel=0.01)


def test_equal_documents_cost_as_much_attention_as_short_sequences_and_nobody_waits():
    packed = simulate(document_lens=[4096])
    short = simulate(seq_len=4096, micro_batch=8, global_batch=64)
    assert packed.breakdown_s["attention"] == pytest.approx(short.breakdown_s["attention"], rel=0.04)
    assert packed.breakdown_s["waiting"] == pytest.approx(short.breakdown_s["waiting"], rel=0.04)
    assert packed.tflops_per_gpu * packed.step_time_s == pytest.approx(short.tflops_per_gpu * short.step_time_s)


def test_documents_that_fill_their_sequences_change_nothing():
    assert simulate(document_lens=[32768]).step_time_s == pytest.approx(simulate().step_time_s)


def test_log_normal_documents_have_their_second_moment():
    # A token's document is e^(sigma^2) times as long as the mean document, and it sees half of that.
    share = score_shares(Documents(2**20, 500, ())).mean()
    assert share * 2**20 / 2 == pytest.approx(500 * np.e / 2, rel=0.03)


@pytest.mark.parametrize(
    ("micro_batch", "micro_batches", "coupled", "groups"), [(1, 1, 8, 1), (2, 4, 4, 4), (1, 16, 1, 64)]
)
def test_the_wait_is_that_of_ranks_that_draw_their_own_documents(micro_batch, micro_batches, coupled, groups):
    random, shape = np.random.default_rng(1), (300, groups, micro_batches, coupled, micro_batch)
    ends = np.cumsum(random.lognormal(np.log(4000) - 0.5, 1, 10 * np.prod(shape)))
    cuts = np.union1d(ends[ends < np.prod(shape) * 32768], np.arange(np.prod(shape) + 1) * 32768)
    shares = np.bincount((cuts[:-1] // 32768).astype(int), (np.diff(cuts) / 32768) ** 2)
    shares = random.permutation(shares).reshape(shape)
    expected = shares.mean(), shares.mean(4).max(3).mean(2).max(1).mean()
    packing = Packing(Documents(32768, 4000, ()), micro_batch, micro_batches, coupled, groups)
    assert mean_and_slowest(packing, 0) == pytest.approx(expected, rel=0.04)


def test_ranks_that_meet_in_every_layer_wait_longer_than_those_that_meet_once():
    once, always = (simulate(mean_document_len=8000, global_batch=128, zero=zero) for zero in (1, 3))
    alone = simulate(global_batch=128)
    assert always.breakdown_s["waiting"] > 2 * once.breakdown_s["waiting"] > 2 * alone.breakdown_s["waiting"]
    assert once.step_time_s < always.step_time_s < alone.step_time_s


def test_sdpa_computes_the_whole_square_under_a_mask():
    packed, causal = (simulate(packed=each, attention_kernel="sdpa") for each in (True, False))
    assert packed.breakdown_s["attention"] == pytest.approx(2 * causal.breakdown_s["attention"], rel=0.03)
    masks_gib = 4 * 32768**2 * 2 / 2**30
    assert packed.memory_gib["activations"] - causal.memory_gib["activations"] == pytest.approx(masks_gib)
    assert any("sdpa computes the masked scores too" in note for note in packed.assumptions)


@given(st.integers(1, 2**20), st.floats(1, 2**22), st.integers(0, 5000), st.integers(1, 512))
def test_shares_stay_between_nothing_and_a_whole_sequence(seq_len, mean_len, window, coupled):
    mean, slowest = mean_and_slowest(Packing(Documents(seq_len, mean_len, ()), 1, 2, coupled, 3), window)
    assert 0 < mean <= slowest + 1e-9 <= 1 + 2e-9


def test_a_histogram_keeps_the_tokens_and_the_rare_long_documents():
    lengths = np.random.default_rng(0).lognormal(6, 1.5, 100_000).astype(int) + 1
    binned, counts = np.array(histogram_of(lengths.tolist()), float).T
    assert len(binned) < 100
    for power in (0, 1, 2):
        assert binned**power @ counts == pytest.approx((lengths.astype(float) ** power).sum(), rel=0.005)


@pytest.mark.parametrize(
    "text",
    [
        "100\n2000\n100\n",
        "\ufeff100\r\n\r\n2000\r\n100",
        "# tokens in each\n100\n2000.0\n100\n",
        "My data set\nid;Length\na;100\nb;2000\n;\nc;100\n",
        "num_tokens\n100\n2000\n100\n0\n",
        json.dumps([100, 2000, 100], indent=1),
        json.dumps({100: 2, 2000: 1}),
        "100: 2\n2000: 1\n",
        "length,count\n100,2\n2000,1\n",
        "1.0e+02\n2.0e+03\n1.0e+02\n",
        "100, 2000, 100\n",
    ],
)
def test_files_of_lengths_as_people_save_them(tmp_path, text):
    (tmp_path / "lengths").write_bytes(text.encode())
    assert read_lengths(tmp_path / "lengths") == {100: 2, 2000: 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no lengths"),
        ("100\n-5\n", "from 0 to"),
        ("100\nabc\n", "'abc' is not a length"),
        ("1,100\n2,2000\n", "column named length"),
        ("length,tokens\n1,2\n", "Keep one"),
        ("0\n0\n", "empty"),
        ("9" * 30, "from 0 to"),
    ],
)
def test_a_bad_file_of_lengths_names_its_cause(tmp_path, text, cause):
    (tmp_path / "lengths").write_text(text)
    with pytest.raises(moesim.InputError, match=cause):
        read_lengths(tmp_path / "lengths")


def test_a_file_is_found_beside_its_scenario_and_never_replaced(tmp_path, cli):
    (tmp_path / "lengths.txt").write_text("100\n9000\n")
    (scenario := tmp_path / "job.yaml").write_text(
        json.dumps(LONG | {"plan": LONG["plan"] | {"document_lens": "lengths.txt"}})
    )
    result = cli("simulate", scenario, "--json").json
    assert result["step_time_s"] == simulate(document_lens=[9000, 100]).step_time_s
    assert simulate(document_lens=result["plan"]["document_lens"]).step_time_s == result["step_time_s"]
    assert cli("simulate", scenario, "--timeline", tmp_path / "lengths.txt", "--overwrite").code == 2
