"""The model of a torchtitan log: from its printed sizes, or the preset of its family and count of parameters."""

import re
from contextlib import suppress
from typing import Any

from moesim.base.errors import InputError
from moesim.base.schema import parse
from moesim.interop.launch.model_flags import matching_preset
from moesim.interop.logs.values import Settings, count, renamed
from moesim.model.architecture import Model
from moesim.model.load import load_model, model_presets
from moesim.model.sizes import model_sizes

SAME_PARAMETERS = 0.002
_SIZES = {
    "dim": "hidden",
    "n_layers": "layers",
    "n_heads": "heads",
    "n_kv_heads": "kv_heads",
    "vocab_size": "vocab",
    "head_dim": "head_dim",
    "hidden_dim": "dense_width",
    "inter_dim": "dense_width",
    "qk_norm": "qk_norm",
    "enable_weight_tying": "tied_embeddings",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_rope_head_dim": "rope_dim",
    "v_head_dim": "v_head_dim",
}
_EXPERT_SIZES = {
    "num_experts": "experts",
    "n_routed_experts": "experts",
    "top_k": "top_k",
    "n_activated_experts": "top_k",
    "num_shared_experts": "shared_experts",
    "n_shared_experts": "shared_experts",
    "moe_inter_dim": "expert_width",
    "n_dense_layers": "dense_layers",
    "score_func": "score",
}


def printed_sizes(arguments: Settings) -> dict[str, Any]:
    sizes = renamed(arguments, _SIZES)
    if arguments.get("moe_enabled", True):
        sizes |= renamed(arguments, _EXPERT_SIZES)
    if width := count(arguments, "qk_nope_head_dim"):
        sizes["head_dim"] = width + count(arguments, "qk_rope_head_dim")
    if multiple := count(arguments, "multiple_of"):  # Llama's rule
        scale = arguments.get("ffn_dim_multiplier")
        width = int(8 * count(arguments, "dim") // 3 * (scale if isinstance(scale, float) else 1))
        sizes["dense_width"] = -(-width // multiple) * multiple
    return sizes


def logged_model(facts: Settings, notes: list[str]) -> Any:
    """As a scenario would write it. None unless it has as many parameters as the log says."""
    parameters = count(facts, "parameters")
    with suppress(InputError):
        model = parse(Model, printed_sizes(facts.get("model_arguments", {})), "model")
        if not parameters or _mismatch(model, parameters) < SAME_PARAMETERS:
            return matching_preset(model, any_vocab=False) or model.given()
    named = str(facts.get("model_name")).lower()
    presets = [name for name in model_presets() if parameters and re.split("[^a-z]", name)[0] in named]
    mismatches = {name: _mismatch(load_model(name), parameters) for name in presets}
    preset = min(mismatches, key=mismatches.__getitem__, default=None)
    if preset is None or mismatches[preset] >= SAME_PARAMETERS:
        return None
    notes.append(f"the model is the preset {preset}, whose name and count of parameters match")
    return {"base": preset, "mtp_layers": 0} if load_model(preset).mtp_layers else preset


def _mismatch(model: Model, parameters: int) -> float:
    return abs(model_sizes(model).parameters / parameters - 1)
