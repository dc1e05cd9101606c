import pytest

import moesim
from moesim.base.files import shipped
from moesim.search.advice import advise

SHARDED = {"model": "gpt-oss-120b", "topology": "h200", "gpus": 16}
SHARDED["plan"] = {"global_batch": 32, "ep": 8, "zero": 3, "recompute": "full", "framework": "automodel"}
SCATTERED = {"base": "h100", "nodes_per_leaf": 8, "oversubscription": 8, "allocation": "scattered"}
QWEN = {"model": "qwen3-30b-a3b", "topology": "h100", "gpus": 32}
SCENARIOS = {
    "sharded": SHARDED,
    "pipeline": shipped("examples") / "mixtral.yaml",
    "all-to-all": QWEN | {"plan": {"global_batch": 128}},
    "uplinks": QWEN | {"topology": SCATTERED, "plan": {"global_batch": 128}},
    "chosen degrees": QWEN | {"gpus": 16, "plan": {"global_batch": 64, "seq_len": 16384}},
    "too large": QWEN | {"plan": {"global_batch": 128, "ep": 32, "micro_batch": 4}},
    "LoRA": QWEN | {"plan": {"global_batch": 128, "framework": "transformers", "lora_rank": 8, "recompute": "full"}},
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_advice_gives_the_gain_that_it_promises_when_it_is_typed(name):
    before = moesim.simulate(SCENARIOS[name])
    offers = advise(before)
    assert offers
    for advice in offers:
        typed = str(advice).split(":")[0].split()
        after = moesim.simulate(moesim.load(SCENARIOS[name], typed))
        assert after.fits
        assert not any("cannot run" in caveat for caveat in after.caveats)
        assert after.tokens_per_s / before.tokens_per_s == pytest.approx(advice.speedup)
        assert advice.speedup >= 1.02 or not before.fits


def test_traffic_in_every_micro_batch_is_not_met_with_overlap_that_is_on_or_a_larger_batch():
    result = moesim.simulate(SHARDED)
    said = " ".join([result.limit, *map(str, advise(result))])
    assert "micro_batch=2" in said
    assert "dp_overlap" not in said
    assert "global_batch" not in said


def test_a_trainer_without_expert_parallelism_is_not_told_to_use_it():
    assert not any("plan.ep" in advice.changes for advice in advise(SCENARIOS["LoRA"]))
