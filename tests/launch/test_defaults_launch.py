import pytest

import moesim
from moesim.interop.launch.importing import parse_launch


@pytest.mark.parametrize(
    ("model", "plan"), [("llama3-8b", {"tp": 2, "precision": "fp8-blockwise"}), ("gpt-oss-20b", {"ep": 8, "cp": 2})]
)
def test_open_fields_take_values_that_megatron_can_launch(model, plan):
    scenario = {"model": model, "topology": "h200", "gpus": 16, "plan": {"global_batch": 32, **plan}}
    assert moesim.export_launch(scenario).arguments


def test_a_budget_survives_export_and_import(small):
    scenario = small(routing="balanced", budget__ramp={"start_batch": 32, "tokens": 1e9}, budget__seed=3)
    assert parse_launch(moesim.export_launch(scenario).text).scenario.budget == scenario.budget


@pytest.mark.parametrize(
    ("change", "meant"), [({"plan.micro_batch_size": 2}, "micro_batch"), ({"model": "qwen3-235b"}, "qwen3-235b-a22b")]
)
def test_a_name_with_a_word_too_many_or_too_few_gets_its_hint(small, change, meant):
    with pytest.raises(moesim.InputError, match=f"Did you mean {meant}"):
        small().override(change)
