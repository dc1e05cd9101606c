"""Selection rules against transformers' routers, SciPy and closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from moesim.routing.capacity import count_routed
from moesim.routing.policies.balance import balanced_assignment, expert_choice, sinkhorn_scores
from moesim.routing.policies.select import second_by_chance, softmax, top_k_experts


def skewed_logits(tokens, experts, seed=0):
    random = np.random.default_rng(seed)
    return (random.normal(size=(tokens, experts)) + 0.5 * random.normal(size=experts)).astype(np.float32)


def real_choice(version, bias=None, **fields):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    module = pytest.importorskip(f"transformers.models.deepseek_v{version}.modeling_deepseek_v{version}")
    config = getattr(transformers, f"DeepseekV{version}Config")(hidden_size=128, num_attention_heads=4, **fields)
    router = getattr(module, f"DeepseekV{version}TopkRouter")(config)
    torch.manual_seed(0)
    with torch.no_grad():
        router.weight.normal_(std=128**-0.5)
        if bias is not None:
            router.e_score_correction_bias.copy_(torch.from_numpy(bias))
        logits, _, ids = router(torch.randn(4000, 128))
    return logits.numpy(), ids.numpy()


def agreement(ids, others):
    return (np.sort(ids) == np.sort(others)).all(1).mean()


def test_deepseek_v2_selects_as_transformers_does():
    logits, ids = real_choice(
        2, n_routed_experts=160, num_experts_per_tok=6, n_group=8, topk_group=3, topk_method="group_limited_greedy"
    )
    assert agreement(top_k_experts(logits, 6, groups=8, top_groups=3, group_score="max"), ids) > 0.999
    assert agreement(top_k_experts(logits, 6), ids) < 0.2


@pytest.mark.parametrize("bias_std", [0, 0.05, 2])
def test_deepseek_v3_selects_as_transformers_does(bias_std):
    bias = np.random.default_rng(0).normal(0, bias_std, 256).astype(np.float32)
    logits, ids = real_choice(3, bias, n_routed_experts=256, num_experts_per_tok=8, n_group=8, topk_group=4)
    assert agreement(top_k_experts(logits, 8, "sigmoid", bias, 8, 4), ids) > 0.999
    assert agreement(top_k_experts(logits, 8), ids) < 0.2


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("top_k", [1, 8, 20])
def test_plain_top_k_is_the_highest_logits_in_order(score, top_k):
    logits = skewed_logits(200, 32)
    assert (top_k_experts(logits, top_k, score) == np.argsort(-logits)[:, :top_k]).all()


def test_gshard_uses_the_second_expert_at_twice_its_gate():
    logits = np.tile(np.log([0.6, 0.2, 0.1, 0.1]), (20000, 1))
    ids = second_by_chance(top_k_experts(logits, 2), logits, np.random.default_rng(0).random(20000))
    assert (ids[:, 0] == 0).all()
    assert (ids[:, 1] == 1).mean() == pytest.approx(2 * 0.2 / 0.8, abs=0.01)


def test_each_expert_chooses_its_best_tokens():
    logits = skewed_logits(256, 16)
    ids = expert_choice(logits, 2)
    for expert, scores in enumerate(softmax(logits).T):
        assert set(np.nonzero(ids == expert)[0]) == set(np.argsort(-scores)[:32])


def test_sinkhorn_only_rescales_and_is_doubly_stochastic():
    logits = skewed_logits(512, 16)
    scores = sinkhorn_scores(logits)
    assert scores.sum(1) == pytest.approx(1, rel=1e-4)
    assert scores.sum(0) == pytest.approx(512 / 16, rel=1e-3)
    assert np.linalg.matrix_rank(scores / np.exp(logits), tol=1e-4) == 1


@pytest.mark.parametrize("seed", range(3))
def test_base_is_within_a_percent_of_the_optimal_assignment(seed):
    logits = skewed_logits(512, 32, seed)
    ids, seats = balanced_assignment(logits, 1), np.repeat(logits, 16, axis=1)
    assert (count_routed(ids, 32) == 16).all()
    assert np.take_along_axis(logits, ids, 1).sum() > 0.99 * seats[linear_sum_assignment(seats, maximize=True)].sum()


@given(st.integers(1, 70), st.integers(1, 12), st.integers(1, 12), st.integers(0, 99))
def test_base_gives_every_token_distinct_experts_and_overfills_none(tokens, experts, top_k, seed):
    top_k = min(top_k, experts)
    ids = balanced_assignment(skewed_logits(tokens, experts, seed), top_k)
    assert (np.diff(np.sort(ids), prepend=-1) > 0).all()
    assert count_routed(ids, experts).max() == -(-tokens * top_k // experts)
