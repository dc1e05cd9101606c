import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moesim.base.errors import InputError
from moesim.measure.router import Router, RouterOptions
from moesim.model.architecture import Model
from moesim.routing.capacity import drop_overflow
from moesim.routing.policies.select import top_k_experts

EXPERTS = 16
LOSSES = ("expert_loss", "device_loss", "communication_loss", "sequence_loss", "z_loss")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def router_of(options=None, **fields):
    """Its weight is the identity, so its inputs are its logits."""
    model = Model(layers=1, vocab=1, heads=1, hidden=EXPERTS, experts=EXPERTS, expert_width=8, **fields)
    return Router(model, RouterOptions(**options or {}), torch.eye(EXPERTS, device=DEVICE))


def logits_of(seed, tokens=48):
    return torch.randn(tokens, EXPERTS, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


@given(
    st.integers(0, 1000),
    st.sampled_from(["softmax", "sigmoid"]),
    st.sampled_from([(1, 1, 1), (6, 1, 1), (4, 4, 2), (3, 8, 2), (2, 16, 3), (4, 2, 1)]),
    st.sampled_from(["top2", "max"]),
    st.sampled_from([0, 0.1]),
    st.sampled_from([None, 0.5, 1.0]),
)
def test_it_picks_what_the_simulators_policy_picks(seed, score, limits, group_score, bias, factor):
    (top_k, groups, top_groups), logits = limits, logits_of(seed)
    options = {"group_score": group_score, "capacity_factor": factor}
    router = router_of(options, score=score, top_k=top_k, groups=groups, top_groups=top_groups)
    router.bias += bias * logits_of(seed + 1)[0]
    rule = (score, router.bias.cpu().numpy(), groups, top_groups, group_score)
    wanted = top_k_experts(logits.cpu().numpy(), top_k, *rule)
    if factor:
        wanted = drop_overflow(wanted, EXPERTS, int(np.ceil(len(logits) * top_k / EXPERTS * factor)))
    assert router(logits).ids.tolist() == wanted.tolist()


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_losses_follow_the_published_formulas(score):
    router = router_of(dict.fromkeys(LOSSES, 0.5), score=score, top_k=3, groups=4, top_groups=2)
    choice = router(logits_of(0), sequences=3)
    logits, ids = logits_of(0).double().cpu().numpy(), choice.ids.cpu().numpy()
    scores = np.exp(logits) if score == "softmax" else 1 / (1 + np.exp(-logits))
    scores /= scores.sum(1, keepdims=True)

    def load_and_share(rows):
        return np.bincount(ids[rows].ravel(), minlength=EXPERTS) * EXPERTS / ids[rows].size, scores[rows].mean(0)

    load, share = load_and_share(slice(None))
    devices = [slice(4 * device, 4 * device + 4) for device in range(4)]
    reaching = [(ids // 4 == device).any(1).sum() * 4 / (2 * 48) for device in range(4)]
    wanted = {
        "expert_loss": load @ share,
        "device_loss": sum(load[own].mean() * share[own].sum() for own in devices),
        "communication_loss": sum(each * share[own].sum() for each, own in zip(reaching, devices, strict=True)),
        "sequence_loss": np.mean([np.dot(*load_and_share(slice(at, at + 16))) for at in (0, 16, 32)]),
        "z_loss": np.mean(np.log(np.exp(logits).sum(1)) ** 2),
    }
    assert {name: loss.item() * 2 for name, loss in choice.losses.items()} == pytest.approx(wanted, rel=1e-5)
    for loss in choice.losses.values():
        assert torch.autograd.grad(loss, router.weight, retain_graph=True)[0].any()


def test_the_bias_evens_out_the_load_and_leaves_the_gates_alone():
    router = router_of({"bias_rate": 0.01, "normalise_gates": False}, score="sigmoid", top_k=2)
    logits = logits_of(0, 512) + torch.linspace(-1.5, 1.5, EXPERTS, device=DEVICE)
    busiest = []
    for _ in range(80):
        choice = router(logits)
        busiest.append(int(choice.ids.flatten().bincount().max()))
        router.update_bias()
    assert busiest[0] > 3 * 64 and busiest[-1] < 1.5 * 64
    torch.testing.assert_close(choice.gates, logits.sigmoid().gather(1, choice.ids))


def test_group_losses_need_groups():
    with pytest.raises(InputError, match="groups"):
        router_of({"device_loss": 1}, top_k=2)
