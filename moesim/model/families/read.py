"""From a config to a model."""

from collections.abc import Mapping
from typing import Any

from moesim.base.errors import InputError
from moesim.base.schema import parse
from moesim.model.architecture import Model
from moesim.model.families.family import Family, Keys, UnsupportedMechanism
from moesim.model.families.keys import KEYS, MOE_KEYS, common_fields, flatten, pick, with_defaults
from moesim.model.families.registry import FAMILIES
from moesim.model.families.unfamiliar import guesses, require_plain

_OWN_EXPERT_WIDTH = ("deepseek", "deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe", "qwen2_moe", "qwen3_moe")
_MOE_FAMILIES = ("mixtral", "dbrx", "gpt_oss", "olmoe", "phimoe", "granitemoe", "granitemoeshared", "llama4_text")


def model_from_config(config: Mapping[str, Any], name: str) -> Model:
    given = flatten(config, name)
    model_type = str(given.get("model_type") or "").strip().lower()
    family = FAMILIES.get(model_type) or FAMILIES.get(model_type.removesuffix("_text"))
    flat = with_defaults(given, family.defaults if family else {})
    try:
        if not (family and family.read):
            require_plain(flat, model_type, is_known=bool(family))
        family = family or Family(guesses(flat, model_type))
        fields = {"name": name, **family.fields, **pick(flat, KEYS)}
        for field in ("layers", "hidden", "heads", "vocab"):
            if field not in fields:
                raise InputError(f"{name} has no {KEYS[field][0]}. Give a decoder's whole config.json.")
        _require_expert_sizes(flat, model_type, name)
        fields = common_fields(flat, model_type, fields)
        if family.read:
            fields |= family.read(flat, fields)
    except InputError:
        raise
    except UnsupportedMechanism as mechanism:
        raise InputError(
            f"{name} ({model_type or 'no model_type'}) uses {mechanism}, which moesim cannot cost."
        ) from None
    except KeyError as key:
        raise InputError(f"{name} has no {key.args[0]}. Compare it with the original.") from None
    except (TypeError, ValueError, ZeroDivisionError, IndexError, AttributeError) as error:
        raise InputError(f"{name} holds a size that cannot be used ({error}). Compare it with the original.") from None
    return parse(Model, {field: value for field, value in fields.items() if value is not None}, name)


def _require_expert_sizes(flat: Keys, family: str, name: str) -> None:
    """A missing or mistyped key must not turn an MoE into a dense model, or give its experts the dense MLP's width."""
    found = pick(flat, MOE_KEYS | {"experts": KEYS["experts"]})
    own_width = family in _OWN_EXPERT_WIDTH
    if not (own_width or family in _MOE_FAMILIES or found.get("top_k", 1) not in (0, 1)):
        return
    if not isinstance(found.get("experts"), int) or found["experts"] < 1:
        raise InputError(f"{name} is an MoE, but gives no number of experts. Add one of {', '.join(KEYS['experts'])}.")
    if own_width and not flat.keys() & {"moe_intermediate_size", "moe_inter_dim"}:
        raise InputError(f"{name} has no moe_intermediate_size, the width of its experts. Add it.")
