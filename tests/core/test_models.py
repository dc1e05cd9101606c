import pytest

import moesim
from moesim import model_sizes
from moesim.model.load import model_presets

# Billions, as the publishers state them.
PUBLISHED = {
    "dbrx": 132, "deepseek-moe-16b": 16.4, "deepseek-v2": 236, "deepseek-v2-lite": 15.7, "deepseek-v3": 671,
    "glm-4.5-air": 106, "gpt-oss-120b": 117, "gpt-oss-20b": 21, "llama3-405b": 405, "llama3-70b": 70, "llama3-8b": 8,
    "llama4-maverick": 400, "mixtral-8x22b": 141, "mixtral-8x7b": 46.7, "olmoe-1b-7b": 6.9, "qwen1.5-moe-a2.7b": 14.3,
    "qwen2-57b-a14b": 57, "qwen3-235b-a22b": 235, "qwen3-30b-a3b": 30.5,
    "ernie-4.5-21b-a3b": 21.8, "gemma-4-26b-a4b": 25.2, "glm-4.7": 355, "longcat-flash": 560, "mimo-v2-flash": 309,
    "minimax-m2.5": 229, "mistral-large-3": 673, "qwen3-coder-480b": 480,
}  # fmt: skip


@pytest.mark.parametrize("name", PUBLISHED)
def test_presets_have_their_published_size(name):
    assert model_sizes(name).parameters / 1e9 == pytest.approx(PUBLISHED[name], rel=0.01)


def test_deepseek_v3_flops_match_its_paper():
    # 385 TFLOPS on 2,048 GPUs, at 15,360 x 4,096 tokens in 19.926 s.
    assert model_sizes("deepseek-v3").flops_per_token == pytest.approx(385e12 * 2048 * 19.926 / 15360 / 4096, rel=0.005)


def test_splitting_experts_keeps_the_expert_parameters():
    whole, split = model_sizes("mixtral-8x7b"), model_sizes({"base": "mixtral-8x7b", "split_experts": 4})
    assert (split.architecture["experts"], split.architecture["top_k"]) == (32, 8)
    assert split.parameters_by_part["routed_experts"] == whole.parameters_by_part["routed_experts"]
    assert split.active_parameters == pytest.approx(whole.active_parameters, rel=1e-3)


def test_upcycling_copies_the_dense_mlp():
    dense, moe = model_sizes("llama3-8b"), model_sizes({"base": "llama3-8b", "upcycle": {"experts": 8, "top_k": 2}})
    assert moe.parameters_by_part["routed_experts"] == 8 * dense.parameters_by_part["dense_mlps"]


def test_a_window_cuts_the_flops_of_long_sequences_only():
    windowed = {"base": "llama3-8b", "window": 4096}
    assert model_sizes(windowed, 4096).flops_per_token == model_sizes("llama3-8b", 4096).flops_per_token
    assert model_sizes(windowed, 65536).flops_per_token < 0.6 * model_sizes("llama3-8b", 65536).flops_per_token


@pytest.mark.parametrize("name", model_presets())
def test_every_preset_simulates_from_the_four_required_fields(name):
    result = moesim.simulate({"model": name, "topology": "h200", "gpus": 1024, "plan": {"global_batch": 2048}})
    assert result.fits
    assert 0.01 < result.mfu < 0.7
