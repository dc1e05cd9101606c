"""Every MoE family of the installed transformers, against the model that transformers builds from the same config."""

import json
import re
from copy import deepcopy
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest

from moesim import InputError, model_sizes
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
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 16, "moe_topk": 2},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "qwen4_exp": {"text_config": {
        "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048,
        "indexer_compress_ratio": 4, "ple_layer_ids": [2], "eos_token_id": 0,
    }},
}  # fmt: skip


def moe_families():
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

    sources = (Path(transformers.__file__).parent / "models").glob("*/configuration_*.py")
    modules = {source.parent.name for source in sources if re.search(r"_experts\b", source.read_text("utf-8"))}
    names = sorted(CONFIG_MAPPING_NAMES, key=len, reverse=True)  # the shortest is the whole model's
    return sorted({module: name for name in names if (module := model_type_to_module_name(name)) in modules}.values())


@cache
def config_of(family):
    return transformers.AutoConfig.for_model(family, **deepcopy(SIZES.get(family, {})))


def read(family):
    return model_from_config(json.loads(config_of(family).to_json_string(use_diff=False)), family)


def text_decoder(config):
    """On the meta device, without the output head."""
    text = config.get_text_config()
    with torch.device("meta"):
        if type(text) in transformers.MODEL_MAPPING:
            return transformers.AutoModel.from_config(text)
        module = import_module(type(text).__module__.replace(".configuration_", ".modeling_"))
        classes = [each for name, each in vars(module).items() if re.search(r"(?<!PreTrained)(?<!Auto)Model$", name)]
        return next(each for each in classes if each.config_class is type(text))(text)


@pytest.mark.parametrize("family", moe_families())
def test_a_family_has_its_parameters_or_is_unsupported_by_mechanism(family):
    try:
        model = read(family)
    except InputError as error:
        assert "which moesim cannot cost" in str(error)
        return
    config = config_of(family)
    tied = getattr(config, "tie_word_embeddings", False) or getattr(
        config.get_text_config(), "tie_word_embeddings", False
    )
    counted = sum(weight.numel() for name, weight in text_decoder(config).named_parameters() if "vision" not in name)
    counted += 0 if tied else model.vocab * model.hidden
    assert model_sizes(model).parameters == pytest.approx(counted, rel=0.01)
