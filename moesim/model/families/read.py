"""From a config to a model."""

import re
from collections.abc import Mapping
from typing import Any

from moesim.base.errors import InputError
from moesim.base.schema import parse
from moesim.model.architecture import Model
from moesim.model.families.family import Family, Fields, Keys, UnsupportedMechanism
from moesim.model.families.keys import KEYS, MOE_KEYS, OWN_WIDTH_KEYS, common_fields, flatten, pick, with_defaults
from moesim.model.families.registry import FAMILIES
from moesim.model.families.unfamiliar import guessed_family, require_familiar_keys, require_plain

_OWN_EXPERT_WIDTH = ("deepseek", "deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe", "qwen2_moe", "qwen3_moe")
_MOE_FAMILIES = ("mixtral", "dbrx", "gpt_oss", "olmoe", "phimoe", "granitemoe", "granitemoeshared", "llama4_text")
_TOWERS = {"vision": r"(vision|visual|vit)_(config|encoder)", "audio": r"(audio|speech|sound|talker)_(config|encoder)"}
_UNUSABLE = (TypeError, ValueError, ZeroDivisionError, OverflowError, IndexError, AttributeError)


def model_from_config(config: Mapping[str, Any], name: str) -> Model:
    given = flatten(config, name)
    model_type = _model_type(given)
    known = FAMILIES.get(model_type) or FAMILIES.get(model_type.removesuffix("_text"))
    keys = with_defaults(given, known.defaults if known else {})
    family = known or guessed_family(keys, model_type)
    try:
        if not family.read:
            require_plain(keys, model_type)
        if not known:
            require_familiar_keys(keys)
        _require_expert_sizes(keys, model_type, name)
        fields = common_fields(keys, family, name)
        if family.read:
            fields |= family.read(keys, fields)
        if any(isinstance(fields.get(field), list) for field in ("experts", "top_k", "expert_width")):
            raise UnsupportedMechanism("experts whose number or width differs from layer to layer")
    except InputError:
        raise
    except UnsupportedMechanism as mechanism:
        limit = "cannot cost" if family.read else "cannot cost from this config"
        uses = f"{name} ({model_type or 'no model_type'}) uses {mechanism}, which moesim {limit}."
        raise InputError(f"{uses} {_remedy(keys, family, name)}") from None
    except KeyError as key:
        raise InputError(f"{name} has no {key.args[0]}. Compare it with the original.") from None
    except _UNUSABLE as error:
        raise InputError(f"{name} holds a size that cannot be used ({error}). Compare it with the original.") from None
    if towers := [tower for tower, key in _TOWERS.items() if any(re.fullmatch(key, each) for each in keys)]:
        note = f"only the text decoder is counted, without the {' or the '.join(towers)} tower"
        fields["notes"] = (note, *fields.get("notes", ()))
    return _model(fields, name)


def _model(fields: Fields, name: str) -> Model:
    return parse(Model, {field: value for field, value in fields.items() if value is not None}, name)


def _model_type(keys: Keys) -> str:
    """Two publishers give none."""
    if model_type := str(keys.get("model_type") or "").strip().lower():
        return model_type
    if keys.keys() >= {"zero_expert_num", "expert_ffn_hidden_size", "kv_lora_rank"}:
        return "longcat_flash"
    return "mistral" if keys.keys() >= {"dim", "hidden_dim", "n_kv_heads"} else ""


def _require_expert_sizes(keys: Keys, model_type: str, name: str) -> None:
    """A missing or mistyped key must not turn an MoE into a dense model, or give its experts the dense MLP's width."""
    found = pick(keys, MOE_KEYS | {"experts": KEYS["experts"]})
    own_width = model_type in _OWN_EXPERT_WIDTH
    if not (own_width or model_type in _MOE_FAMILIES or found.get("top_k", 1) not in (0, 1)):
        return
    if not isinstance(experts := found.get("experts"), list) and (not isinstance(experts, int) or experts < 1):
        if experts == 0 and model_type == "granitemoehybrid":  # its dense models keep their num_experts_per_tok
            return
        raise InputError(f"{name} is an MoE, but gives no number of experts. Add one of {', '.join(KEYS['experts'])}.")
    if own_width and not keys.keys() & OWN_WIDTH_KEYS:
        raise InputError(f"{name} has no moe_intermediate_size, the width of its experts. Add it.")


def _remedy(keys: Keys, family: Family, name: str) -> str:
    """A model section that loads as it is printed."""
    try:
        sizes = _model(common_fields(keys, family, name), name).given()
    except _UNUSABLE:
        return "To approximate it, write its sizes, `pattern` and `parts` as a scenario's `model` (docs/layers.md)."
    section = ", ".join(f"{field}: {str(value).lower()}" for field, value in sizes.items() if field != "name")
    return (
        "To approximate it as a plain decoder, put this in the scenario, and add what `pattern` and `parts` can "
        f"describe (docs/layers.md):\nmodel: {{{section}}}"
    )
