"""Tells a config that the common keys describe from one that holds another mechanism.

A key of an unknown family is an error if its name and value could shape a layer, is passed over if its name says that
it changes no cost, and is otherwise listed among the assumptions.
"""

import re
from collections.abc import Mapping

from moesim.model.families.family import Family, Keys, UnsupportedMechanism
from moesim.model.families.keys import KEYS, MOE_KEYS, PATTERN_KEYS, pick

_MECHANISMS = {
    r"is_encoder_decoder|num_decoder_layers|^decoder_layers|cross_attention": "an encoder or cross-attention",
    r"^linear_(attn|conv|key|value|num)|full_attention_interval|attn_type_list": "linear attention",
    r"mamba|^ssm_|^state_size|hybrid_override_pattern": "state-space (Mamba) layers",
    r"^index(er)?_(topk|n_heads|head_dim)": "sparse attention with an indexer",
    r"^conv_(l_cache|kernel)": "convolution layers",
    r"zero_expert": "zero-computation experts",
    r"num_kv_shared_layers|use_cla$": "keys shared between layers",
    r"hidden_size_per_layer_input": "an embedding for each layer",
    r"parallel_attn_mlp_res|enable_moe_block": "a dense MLP in parallel with the experts",
}
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_COMMON = {*PATTERN_KEYS, *(key for names in (KEYS | MOE_KEYS).values() for key in names)}
_GATED_MLP = r"gated_(mlp|act|ffn|linear_unit)|(mlp|ffn)_gated|glu$"
_HARMLESS = re.compile(
    r"dropout|pdrop|drop_?path|bias|(^|_)eps|coef|loss|jitter|noise|(^|_)init|_std$|seed|aux|balanc"  # of training
    r"|(^|_)rope|rotary|theta|yarn|position|max_seq|seq_len|context_len"  # of positions
    r"|multiplier|scal(e|ing|ar)|clip|clamp|limit|cap(ping)?$|temperature|normaliz|norm_(topk|min|type)|mup"
    r"|_act(_fn)?$|activation(_function)?$|dtype|fp32|float|precision|quantiz|compression_config"  # of the arithmetic
    r"|implementation|backend|kernels$|fused?_|flash|use_cache|checkpoint|^(ep|tp)_size|_tp$|_plan$|chunk_size_feed"
    r"|^_|model_type|architectures|auto_map|version|^output_(att|hid|rou|sco)|^return_|label|torchscript|problem_type"
    r"|token(_ids?|_index)?$|tokenizer|_ids?_to|ignore_index|unpadded|logits_to_keep|tie_encoder|is_decoder"
    r"|^top_[kp]$|typical_p|penalty|beam|^m(ax|in)_length|no_repeat|return_sequences|generation"  # of generation
    r"|vision|visual|image|video|audio|^media_|^mm_|projector|^vq_"  # of towers
)
_SHAPE = re.compile(
    r"expert|moe|attn|attention|layer|block|head|dim$|size$|width|rank|window|ffn|mlp|conv|kv|ngram|(^|_)hc_|loop"
    r"|ratio$|gat(e|ing)|spars|latent|compress|stream|recur|shared?_|pattern|memory|state"
)
_MECHANISM_SWITCH = re.compile(
    r"gat(e|ing)|spars|linear|shar(e|ing)|bidirect|recur|conv(_|$)|latent|_eq_|cross|hybrid|(attn|attention)_type"
    r"|multi_query"
)


def require_plain(keys: Keys, model_type: str) -> None:
    """For a family that has no function to read other mechanisms."""
    for pattern, mechanism in _MECHANISMS.items():
        if found := [key for key in _further_keys(keys) if re.search(pattern, key)]:
            raise UnsupportedMechanism(f"{mechanism} ({found[0]})")
    if isinstance(kinds := keys.get("layer_types"), list) and (other := set(map(str, kinds)) - _PLAIN_LAYERS):
        raise UnsupportedMechanism(f"{min(other).replace('_', ' ')} (layer_types)")
    if re.search(r"bert|^vit|^clip", model_type) or keys.get("is_causal") is False:
        raise UnsupportedMechanism("an encoder")


def require_familiar_keys(keys: Keys) -> None:
    if found := [key for key in _further_keys(keys) if _could_shape_a_layer(key, keys[key])]:
        raise UnsupportedMechanism(f"a structure that is not recognised ({', '.join(found)[:300]})")


def guessed_family(keys: Keys, model_type: str) -> Family:
    activation = str(keys.get("hidden_act") or keys.get("hidden_activation") or keys.get("activation_function", "silu"))
    gated = bool(re.search("silu|swi|glu", activation)) or "hidden_activation" in keys
    reason = f"the activation {activation}"
    if switches := [key for key in keys if re.search(_GATED_MLP, key) and isinstance(keys[key], bool)]:
        gated, reason = keys[switches[0]], switches[0]
    assumptions = [
        f"model_type {model_type or '(none)'} is not known: read as a pre-norm causal decoder from its keys",
        f"MLPs are {'gated' if gated else 'plain'}, going by {reason}",
        f"embeddings are {'tied' if keys.get('tie_word_embeddings') else 'not tied'}",
    ]
    if pick(keys, KEYS).get("experts") and not pick(keys, MOE_KEYS).keys() & {"shared_experts", "shared_width"}:
        assumptions.append("there is no shared expert, since no key gives one")
    if further := _further_keys(keys):
        assumptions.append(f"these keys change no cost: {', '.join(further)[:300]}")
    return Family({"gated": gated, "assumptions": tuple(assumptions)})


def _further_keys(keys: Keys) -> list[str]:
    """That are switched on, and neither read nor known to be harmless."""
    further = [key for key, value in keys.items() if value and key not in _COMMON]
    return [key for key in further if not _HARMLESS.search(key) and not re.search(_GATED_MLP, key)]


def _could_shape_a_layer(key: str, value: object) -> bool:
    if isinstance(value, bool | str):
        return bool(_MECHANISM_SWITCH.search(key))
    if isinstance(value, float):  # sizes are whole, except as a share of another
        return bool(re.search(r"ratio$|share$|fraction$|expan", key))
    return bool(_SHAPE.search(key)) or (isinstance(value, Mapping) and key.endswith("_config"))
