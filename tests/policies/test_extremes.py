"""Long sequences and the ends of each option's range."""

import numpy as np
import pytest

import moesim
from moesim.routing.capacity import count_routed
from moesim.routing.demand import Batch
from moesim.routing.policies import pooling
from moesim.routing.policies.router import Router
from moesim.routing.spec import APPLIES_TO, POLICIES, Routing, routed_model

pytestmark = pytest.mark.filterwarnings("error")
STRENGTHS = ("skew", "lasting_skew", "noise", "temperature", "exponent")


def loads(routing, model, tokens):
    model = routed_model(routing, moesim.load_model(model))
    router = Router(routing, model)
    return count_routed(next(router.route(router.random(), tokens, tokens)).ids, model.experts) / (tokens * model.top_k)


@pytest.mark.parametrize("tokens", [8192, 262144])
def test_sinkhorn_balances_long_sequences(tokens):
    assert loads(Routing(policy="sinkhorn"), "mixtral-8x7b", tokens).max() * 8 < 1.1


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("strength", [0, 10])
@pytest.mark.parametrize(("model", "tokens"), [("mixtral-8x7b", 32768), ("olmoe-1b-7b", 1024), ("olmoe-1b-7b", 1)])
def test_no_policy_overflows(policy, strength, model, tokens):
    options = {name: strength for name in STRENGTHS if policy in APPLIES_TO[name]}
    assert loads(Routing(policy=policy, **options), model, tokens).sum() >= 0.5


def test_a_million_tokens_are_scaled_up_from_a_sample():
    routing = Routing(policy="switch")
    demand = pooling.policy_demand(
        routing, routed_model(routing, moesim.load_model("olmoe-1b-7b")), Batch(8, 2**20, 2**20), False
    )
    assert np.allclose(demand.counts.sum(-1), 2**20)
    assert "scaled up" in demand.notes[-1]


def test_a_sample_gives_nearly_the_same_step(small, monkeypatch):
    scenario = small(routing="softmax", model__layers=2, plan__seq_len=16384)
    whole = moesim.simulate(scenario)
    monkeypatch.setattr(pooling, "MAX_WORK", 0)
    monkeypatch.setattr(pooling, "POOL_LOGITS", 0)
    assert moesim.simulate(scenario).step_time_s == pytest.approx(whole.step_time_s, rel=0.02)
