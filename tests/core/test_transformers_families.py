"""Every MoE family of the installed transformers, against the model that transformers builds from the same config."""

import json
import re
from copy import deepcopy
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

from moesim import InputError, model_sizes
from moesim.model.families.keys import KEYS, MOE_KEYS
from moesim.model.families.read import model_from_config

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

# Sizes for the families whose default config has no experts, or leaves sizes open.
SIZES = {
    "dbrx": {"attn_config": {"rope_theta": 1e4}, "ffn_config": {"hidden_size": 2048}},
    "deepseek_ocr2": {"text_config": {"num_experts_per_tok": 6, "mlp_layer_types": ["dense"] + ["sparse"] * 31}},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 16, "num_experts_per_tok": 2, "n_shared_experts": 2},
    "gemma4": {"text_config": {
        "enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 256,
        "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 2,
    }},
    "laguna": {"num_attention_heads_per_layer": [48, 64] * 20},
    "qwen3_omni_moe": {"thinker_config": {"text_config": {"num_attention_heads": 32}}},
    "step3p7": {"text_config": {
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"] * 15, "sliding_window": 512,
        "num_sliding_attention_heads": 96,
    }},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe": {"text_config": {"head_dim": 128}},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 16, "moe_topk": 2},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "qwen4_exp": {"text_config": {
        "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048,
        "indexer_compress_ratio": 4, "ple_layer_ids": [2], "eos_token_id": 0,
    }},
}  # fmt: skip
TOKENS = 128  # a whole chunk of a scan, and few enough that attention's masked half is small
EXPERTS_RUN = {"llama4": 16, "longcat_flash": 12}  # transformers also runs experts whose outputs it drops
# The first two leave out what their `assumptions` say. For the third, transformers pads the tokens to a chunk of 256.
LOOSER = {"axk2": 0.04, "qwen4_exp": 0.08, "granitemoehybrid": 0.04}
REQUIRED = {
    "model_type",
    *(key for field in ("layers", "hidden", "heads", "vocab", "dense_width", "experts") for key in KEYS[field]),
    *(key for field in ("top_k", "expert_width") for key in MOE_KEYS[field]),
}
# No key tells of their plain MLPs, shared experts, mixture of heads or encoder, so only the assumptions can warn.
ONLY_IN_CODE = ("ergo", "hunyuan_v1_moe", "jetmoe", "llama4", "openai_privacy_filter")


def moe_families():
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

    sources = (Path(transformers.__file__).parent / "models").glob("*/configuration_*.py")
    modules = {source.parent.name for source in sources if re.search(r"_experts\b", source.read_text("utf-8"))}
    names = sorted(CONFIG_MAPPING_NAMES, key=len, reverse=True)  # the shortest is the whole model's
    return sorted({module: name for name in names if (module := model_type_to_module_name(name)) in modules}.values())


@cache
def config_of(family):
    return transformers.AutoConfig.for_model(family, **deepcopy(SIZES.get(family, {})))


def saved(config):
    return json.loads(config.to_json_string(use_diff=False))


def read(keys):
    """None for an unsupported mechanism."""
    try:
        return model_from_config(keys, "model")
    except InputError as error:
        assert "which moesim cannot cost" in str(error)
        return None


def text_decoder(config):
    """On the meta device, without the output head."""
    text = deepcopy(config.get_text_config())
    with torch.device("meta"):
        if type(text) in transformers.MODEL_MAPPING:
            return transformers.AutoModel.from_config(text)
        module = import_module(type(text).__module__.replace(".configuration_", ".modeling_"))
        classes = [each for name, each in vars(module).items() if re.search(r"(?<!PreTrained)(?<!Auto)Model$", name)]
        return next(each for each in classes if each.config_class is type(text))(text)


def forward_flops(decoder, layers):
    """Of a token in the first layers, by PyTorch's counter."""
    from torch.utils.flop_counter import FlopCounterMode

    stack = "blocks" if hasattr(decoder, "blocks") else "layers"
    setattr(decoder, stack, getattr(decoder, stack)[:layers])
    if decoder.config.model_type == "ergo":  # it pairs each layer with its type
        del decoder.config.layer_types[layers:]
    decoder.set_experts_implementation("batched_mm")
    decoder.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        decoder.requires_grad_(False)(input_ids=torch.zeros(1, TOKENS, dtype=torch.long, device="meta"))
    return counter.get_total_flops() / TOKENS


def test_most_families_are_read():
    models = [read(saved(config_of(family))) for family in moe_families()]
    assert sum(model is not None for model in models) >= 0.85 * len(models) > 50


@pytest.mark.parametrize("family", moe_families())
def test_a_family_has_its_parameters_and_flops_or_is_unsupported_by_mechanism(family):
    if not (model := read(saved(config_of(family)))):
        return
    decoder, sizes = text_decoder(config_of(family)), model_sizes(model)
    weights = {name: weight for name, weight in decoder.named_parameters() if "vision" not in name}
    tied = getattr(decoder.config, "tie_word_embeddings", False)
    table = decoder.config.vocab_size * decoder.config.hidden_size
    counted = sum(weight.numel() for weight in weights.values()) + (0 if tied else table)
    assert sizes.parameters == pytest.approx(counted, rel=0.01)

    routed = sum(weight.numel() for name, weight in weights.items() if re.search(r"\.experts\.", name))
    idle = routed * (1 - model.top_k / model.experts) + model.extra_embedding_parameters
    assert sizes.active_parameters == pytest.approx(counted - idle, rel=LOOSER.get(family, 0.01))

    if family != "dbrx":  # its loop over experts needs their tokens' values
        layers = model.decoder_layers()
        first = max(map(layers.index, layers)) + 1
        short = model.replace(layers=first, top_k=EXPERTS_RUN.get(family, model.top_k))
        ours = model_sizes(short, TOKENS).flops_per_token / 3 - 2 * table
        assert ours == pytest.approx(forward_flops(decoder, first), rel=LOOSER.get(family, 0.02))


@pytest.mark.parametrize("family", [family for family in moe_families() if family not in SIZES])
def test_omitted_keys_take_the_defaults_of_transformers(family):
    keys = saved(config_of(family).get_text_config())
    whole = read(keys)
    if whole and all(part.kind in ("attention", "mla", "mlp", "moe") for part in whole.used_parts):
        trimmed = read({key: value for key, value in keys.items() if key in REQUIRED})
        assert model_sizes(trimmed).parameters == model_sizes(whole).parameters
        assert [bool(each) for each in trimmed.layer_windows] == [bool(each) for each in whole.layer_windows]


@pytest.mark.parametrize("family", moe_families())
def test_a_family_under_a_new_name_is_unsupported_or_keeps_its_size(family):
    keys = saved(config_of(family).get_text_config())
    known, renamed = read(keys), read(keys | {"model_type": "novel"})
    if family in ONLY_IN_CODE:
        assert "novel is not known" in renamed.assumptions[0]
    elif renamed:
        assert model_sizes(renamed).parameters == pytest.approx(model_sizes(known).parameters, rel=0.02)
