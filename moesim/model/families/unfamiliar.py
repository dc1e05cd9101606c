"""Tells a config that the common keys describe from one that holds another mechanism."""

import re
from typing import Any

from moesim.model.families.family import Keys, UnsupportedMechanism
from moesim.model.families.keys import KEYS, MOE_KEYS, PATTERN_KEYS

# Keys that betray a mechanism with no cost model here.
_REFUSED = {
    r"^linear_(attn|conv|key|value|num)|full_attention_interval|attn_type_list": "linear attention",
    r"mamba|^ssm_|^state_size|hybrid_override_pattern": "state-space (Mamba) layers",
    r"^index_(topk|n_heads|head_dim)": "sparse attention with an indexer",
    r"is_encoder_decoder|num_decoder_layers|cross_attention": "an encoder or cross-attention",
    r"^conv_(l_cache|kernel)": "convolution layers",
    r"zero_expert": "zero-computation experts",
    r"moe_latent_size": "latent experts",
    r"num_kv_shared_layers|use_cla$": "keys shared between layers",
    r"parallel_attn_mlp_res": "a dense MLP in parallel with the experts",
}
_STRUCTURAL = re.compile(r"expert|moe|attn|attention|layer|head|_dim$|_size$|rank|window|ffn|mlp|conv|kv")
_HARMLESS = re.compile(
    r"dropout|pdrop|bias|eps|coef|loss|rope|rotary|multiplier|scal|jitter|clip|act_fn|implementation|normaliz"
    r"|^ep_size$|_config$|softcap|temperature"
)


def require_plain(flat: Keys, family: str, is_known: bool) -> None:
    found = [(what, key) for pattern, what in _REFUSED.items() for key in flat if flat[key] and re.search(pattern, key)]
    if isinstance(kinds := flat.get("layer_types"), list):
        plain = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
        found += [(kind.replace("_", " "), "layer_types") for kind in sorted(set(map(str, kinds)) - plain)]
    if re.search(r"bert|^vit|^clip", family):
        found.append(("an encoder", "model_type"))
    if not is_known:
        known = {*PATTERN_KEYS, *(key for names in (KEYS | MOE_KEYS).values() for key in names)}
        strange = [k for k in flat if flat[k] and k not in known and _STRUCTURAL.search(k) and not _HARMLESS.search(k)]
        found += [("a structure that is not recognised", ", ".join(strange))] if strange else []
    if found:
        raise UnsupportedMechanism(f"{found[0][0]} ({found[0][1]})")


def guesses(flat: Keys, family: str) -> dict[str, Any]:
    activation = str(flat.get("hidden_act") or flat.get("hidden_activation") or flat.get("activation_function", "silu"))
    gated = bool(re.search("silu|swi|glu", activation)) or "hidden_activation" in flat
    return {
        "gated": gated,
        "assumptions": (
            f"model_type {family or '(none)'} is not known: read as a pre-norm causal decoder from its keys",
            f"MLPs are {'gated' if gated else 'plain'}, going by the activation {activation}",
            f"embeddings are {'tied' if flat.get('tie_word_embeddings') else 'not tied'}",
        ),
    }
