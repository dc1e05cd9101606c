import json

import pytest

import moesim
from moesim import InputError, load_model, model_sizes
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
TINY = {
    "num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2,
    "intermediate_size": 384, "vocab_size": 1000,
}  # fmt: skip
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {**MOE, "num_experts": 6, "shared_expert_intermediate_size": 320, "decoder_sparse_step": 2},
    "qwen3_moe": {**MOE, "num_experts": 8, "head_dim": 64, "mlp_only_layers": [1]},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 64},
    "granitemoe": {"num_local_experts": 4},
    "glm4_moe": {**MOE, "n_routed_experts": 8, "first_k_dense_replace": 1, "head_dim": 32},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 512, "interleave_moe_layer_step": 2},
    "deepseek_v3": {
        **MOE, "num_key_value_heads": 8, "n_routed_experts": 8, "n_group": 4, "topk_group": 2, "q_lora_rank": 96,
        "first_k_dense_replace": 1, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    },
}  # fmt: skip


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", PUBLISHED)
def test_presets_have_their_published_size(name):
    assert model_sizes(name).parameters / 1e9 == pytest.approx(PUBLISHED[name], rel=0.01)


@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_match_pytorch(family, tmp_path):
    torch = pytest.importorskip("torch")
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **TINY | FAMILIES[family], pad_token_id=0, eos_token_id=1, bos_token_id=2)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        real = AutoModelForCausalLM.from_config(config)
    counted = sum(weight.numel() for name, weight in real.named_parameters() if "bias" not in name)
    assert model_sizes(tmp_path).parameters == pytest.approx(counted, rel=1e-3)


def test_flops_match_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model("mixtral", **TINY, num_local_experts=4)
    config.save_pretrained(tmp_path)
    real = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        real(torch.arange(64)[None]).logits.sum().backward()
    masked_half = 3 * 4 * (64 / 2) * 2 * 2 * 256  # eager attention computes it, and a causal count does not
    assert model_sizes(tmp_path, seq_len=64).flops_per_token + masked_half == pytest.approx(
        counter.get_total_flops() / 64, rel=1e-3
    )


def test_deepseek_v3_flops_match_its_paper():
    # 385 TFLOPS on 2,048 GPUs, at 15,360 x 4,096 tokens in 19.926 s.
    assert model_sizes("deepseek-v3").flops_per_token == pytest.approx(385e12 * 2048 * 19.926 / 15360 / 4096, rel=0.005)


def test_nested_keys_of_other_names(tmp_path):
    config = {
        "model_type": "dbrx", "d_model": 512, "n_heads": 8, "n_layers": 3, "vocab_size": 100,
        "attn_config": {"kv_n_heads": 2}, "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
    }  # fmt: skip
    model = load_model(write_config(tmp_path, config))
    assert (model.layers, model.kv_heads, model.experts, model.top_k, model.expert_width) == (3, 2, 4, 2, 96)


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"model_type": "qwen3_next", "linear_key_head_dim": 128}, "linear attention"),
        ({"model_type": "jamba", "mamba_d_state": 16}, "Mamba"),
        ({"model_type": "llama", "layer_types": ["full_attention", "linear_attention"]}, "linear attention"),
        ({"model_type": "deepseek_v32", "index_topk": 2048}, "sparse attention"),
        ({"model_type": "novel", "expert_rank_schedule": 3}, "expert_rank_schedule"),
    ],
)
def test_what_cannot_be_costed_is_refused_by_name(extra, named, tmp_path):
    with pytest.raises(InputError, match=named):
        load_model(write_config(tmp_path, TINY | extra))


def test_an_unknown_family_with_familiar_keys_is_read_with_assumptions(tmp_path):
    known = model_sizes(write_config(tmp_path, TINY | {"model_type": "llama"}))
    unknown = model_sizes(write_config(tmp_path, TINY | {"model_type": "novel", "rope_theta": 1e4}))
    assert unknown.parameters == known.parameters
    assert "novel" in unknown.assumptions[0]
    assert not known.assumptions


def test_a_hub_id_fetches_only_the_config(monkeypatch, tmp_path):
    asked = []
    path = write_config(tmp_path, TINY | {"model_type": "llama"}) / "config.json"
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *names: asked.append(names) or path)
    assert load_model("some-lab/some-model").hidden == 256
    assert asked == [("some-lab/some-model", "config.json")]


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


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_experts": None}, "num_experts"),
        ({"num_experts": -1}, "num_experts"),
        ({"moe_intermediate_size": None}, "moe_inter"),
    ],
)
def test_a_damaged_moe_config_is_not_read_as_another_model(changes, named, tmp_path):
    with pytest.raises(InputError, match=named):
        load_model(write_config(tmp_path, TINY | FAMILIES["qwen3_moe"] | {"model_type": "qwen3_moe"} | changes))


def test_sizes_saved_as_text_are_read(tmp_path):
    config = TINY | MOE | {"model_type": "qwen3_moe", "num_experts": 8, "decoder_sparse_step": 2}
    clean = load_model(write_config(tmp_path, config))
    assert load_model(write_config(tmp_path, {key: str(value) for key, value in config.items()})) == clean
