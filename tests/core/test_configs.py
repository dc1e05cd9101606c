import itertools
import json

import pytest

import moesim
from moesim import InputError, load_model, model_sizes
from moesim.model.families.read import model_from_config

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


def test_nested_keys_of_other_names(tmp_path):
    config = {
        "model_type": "dbrx", "d_model": 512, "n_heads": 8, "n_layers": 3, "vocab_size": 100,
        "attn_config": {"kv_n_heads": 2}, "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
    }  # fmt: skip
    model = load_model(write_config(tmp_path, config))
    assert (model.layers, model.kv_heads, model.experts, model.top_k, model.expert_width) == (3, 2, 4, 2, 96)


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


UNSUPPORTED = [
    ({"model_type": "novel", "linear_key_head_dim": 128}, "linear attention"),
    ({"model_type": "novel", "mamba_d_state": 16}, "Mamba"),
    ({"model_type": "llama", "layer_types": ["full_attention", "linear_attention"]}, "linear attention"),
    ({"model_type": "novel", "index_topk": 2048}, "sparse attention"),
    ({"model_type": "novel", "expert_rank_schedule": 3}, "expert_rank_schedule"),
    ({"model_type": "novel", "use_sparse_mixer": True}, "use_sparse_mixer"),
    ({"model_type": "novel", "attention_type": "retention"}, "attention_type"),
    ({"model_type": "novel", "mixer_config": {"order": 2}}, "mixer_config"),
    ({"model_type": "novel", "key_ratio": 0.25}, "key_ratio"),
    ({"model_type": "hunyuan_v1_moe", "use_cla": True, "num_experts": 4, "moe_topk": 2}, "keys shared"),
    ({"model_type": "doge", "num_experts": 4, **MOE, "mlp_only_layers": [1], "sliding_window": 8}, "product keys"),
    ({"model_type": "gemma4_text", "hidden_size_per_layer_input": 8}, "an embedding for each layer"),
]


@pytest.mark.parametrize(("extra", "named"), UNSUPPORTED)
def test_an_unsupported_mechanism_is_named_with_a_section_that_simulates(extra, named, tmp_path):
    with pytest.raises(InputError, match=named) as error:
        load_model(write_config(tmp_path, TINY | extra))
    scenario = tmp_path / "scenario.yaml"
    scenario.write_text(f"{str(error.value).splitlines()[-1]}\ntopology: h200\ngpus: 8\nplan: {{global_batch: 8}}\n")
    model = moesim.load(scenario).model
    assert (model.layers, model.hidden, model.kv_heads, model.experts) == (4, 256, 2, extra.get("num_experts", 0))
    assert moesim.simulate(scenario).fits


def test_experts_that_differ_by_layer_are_unsupported_and_equal_ones_are_read():
    config = TINY | {"model_type": "hunyuan_v1_moe", "num_experts": 8}
    assert model_from_config(config | {"moe_topk": [2] * 4}, "m") == model_from_config(config | {"moe_topk": 2}, "m")
    with pytest.raises(InputError, match="differs from layer to layer"):
        model_from_config(config | {"moe_topk": [2, 2, 4, 4]}, "m")


HARMLESS = {
    "moe_router_enable_expert_bias": True, "router_z_loss_coef": 1e-3, "moe_norm_min": 1e-12, "qk_norm_type": "layer",
    "moe_router_dtype": "fp32", "attention_value_scale": 0.7, "layer_rope_theta": [1e4] * 4, "expert_dropout": 0.1,
    "quantization_config": {"bits": 4}, "mamba_ssm_cache_dtype": "float32", "num_kv_shared_layers": 0, "ep_size": 8,
    "attention_logit_softcap": 30, "head_warmup": 0.5, "moe_router_use_sigmoid": True, "lucky_number": 7,
}  # fmt: skip


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "qwen3_moe"])
def test_keys_that_change_no_cost_never_stop_a_config(family):
    config = TINY | MOE | FAMILIES[family] | {"model_type": family, "n_shared_experts": 1}
    known = model_from_config(config, "m")
    assert model_from_config(config | HARMLESS, "m") == known
    renamed = model_sizes(model_from_config(config | HARMLESS | {"model_type": "novel"}, "m"))
    assert renamed.parameters == pytest.approx(model_sizes(known).parameters, rel=1e-3)
    assert "lucky_number" in renamed.assumptions[-1]
    assert "expert_dropout" not in renamed.assumptions[-1]


def test_an_unknown_family_can_switch_its_gate_off():
    assert not model_from_config(TINY | {"model_type": "novel", "gated_mlp": False}, "m").gated


def test_a_tower_is_a_caveat_but_no_assumed_architecture(tmp_path):
    text = TINY | {"model_type": "llama"}
    config = {"model_type": "seeing", "text_config": text, "vision_config": {"hidden_size": 64}, "audio_config": None}
    folder = write_config(tmp_path, config)
    assert model_sizes(folder).parameters == model_sizes(model_from_config(text, "m")).parameters
    caveats = moesim.simulate(
        {"model": str(folder), "topology": "h200", "gpus": 8, "plan": {"global_batch": 8}}
    ).caveats
    assert "only the text decoder is counted, without the vision tower" in caveats
    assert not [caveat for caveat in caveats if "assumed" in caveat]


def test_a_null_key_takes_no_default():
    config = TINY | FAMILIES["glm4_moe"] | {"model_type": "glm4_moe"}
    assert model_from_config(config, "m").shared_experts == 1
    assert model_from_config(config | {"n_shared_experts": None}, "m").shared_experts == 0


LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
# In the publishers' own keys, which transformers does not write.
ORIGINALS = {
    "mistral-large-3": {
        **LATENT, "dim": 7168, "n_layers": 61, "n_heads": 128, "n_kv_heads": 128, "hidden_dim": 16384,
        "vocab_size": 131072, "moe": {
            "num_experts": 128, "num_experts_per_tok": 4, "expert_hidden_dim": 4096, "num_shared_experts": 1,
            "first_k_dense_replace": 3, "route_every_n": 1,
        },
    },
    "longcat-flash": {
        **LATENT, "num_layers": 28, "hidden_size": 6144, "num_attention_heads": 64, "vocab_size": 131072,
        "ffn_hidden_size": 12288, "expert_ffn_hidden_size": 2048, "n_routed_experts": 512, "zero_expert_num": 256,
        "moe_topk": 12,
    },
    "mimo-v2-flash": {
        "model_type": "mimo_v2_flash", "num_hidden_layers": 48, "hidden_size": 4096, "num_attention_heads": 64,
        "vocab_size": 152576, "intermediate_size": 16384, "attention_chunk_size": 128, "swa_num_key_value_heads": 8,
        "hybrid_layer_pattern": [0, 1, 1, 1, 1, 0] + [1, 1, 1, 1, 1, 0] * 7, "moe_layer_freq": [0] + [1] * 47,
        "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
    },
    "gemma-4-26b-a4b": {
        "model_type": "gemma4_text", "num_hidden_layers": 30, "hidden_size": 2816, "num_attention_heads": 16,
        "vocab_size": 262144, "num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True,
        "sliding_window": 1024, "hidden_size_per_layer_input": 0, "intermediate_size": 2112, "enable_moe_block": True,
        "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704,
    },
}  # fmt: skip


@pytest.mark.parametrize("preset", ORIGINALS)
def test_a_publishers_own_keys_give_the_preset(preset):
    as_text = json.loads(json.dumps(ORIGINALS[preset]).replace("true", '"True"'), parse_int=str)
    for config in (ORIGINALS[preset], as_text):
        assert model_from_config(config, preset).given() == load_model(preset).given()


def test_n_gram_tables_are_parameters_that_are_not_active():
    plain, tables = (
        model_sizes(model_from_config(ORIGINALS["longcat-flash"] | {"ngram_vocab_size_ratio": ratio}, "m"))
        for ratio in (0, 78)
    )
    assert tables.parameters - plain.parameters == 78 * 131072 * 6144
    assert tables.active_parameters == plain.active_parameters


@pytest.mark.parametrize("preset", ORIGINALS)
def test_a_damaged_value_is_read_or_an_input_error(preset):
    outcomes = set()
    for key, value in itertools.product(ORIGINALS[preset], (None, -1, 0, "many", [], [1, 2], {"a": 1}, 0.5, 1e999)):
        try:
            outcomes.add(type(model_from_config(ORIGINALS[preset] | {key: value}, "m")).__name__)
        except InputError:
            outcomes.add("error")
    assert outcomes == {"Model", "error"}
