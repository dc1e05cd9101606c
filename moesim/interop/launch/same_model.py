"""Whether two models are one network, however each was written."""

from collections.abc import Iterator
from typing import Any

from moesim.base.units import setting
from moesim.model.architecture import Model
from moesim.model.layers.latent_attention import LatentAttention
from moesim.model.layers.moe import Moe
from moesim.model.layers.part import Part
from moesim.model.structure import Layer

# These say nothing that the layers' parts do not.
_IN_THE_PARTS = {
    *LatentAttention.model_fields.keys() - {"hidden"},
    *Moe.model_fields.keys() - {"hidden"},
    *("name", "assumptions", "notes", "pattern", "mtp_pattern", "parts", "window_pattern", "shared_experts"),
    *("dense_width", "dense_layers", "moe_every", "dense_layer_ids"),
}


def sizes_of(part: Part) -> dict[str, Any]:
    """Its fields, with each 0 that stands for another size spelled out, and without those that change nothing."""
    sizes = dict(part.__dict__)
    if sizes.get("head_dim") == 0:
        sizes["head_dim"] = part.hidden // sizes["heads"]
    for name, usual in (("v_head_dim", "head_dim"), ("kv_heads", "heads"), ("key_heads", "heads")):
        if sizes.get(name) == 0:
            sizes[name] = sizes[usual]
    if isinstance(part, LatentAttention):
        del sizes["qk_norm"]
    if sizes.get("index_heads") == 0:
        del sizes["index_dim"]
    return sizes


def every_layer(model: Model) -> tuple[Layer, ...]:
    return model.decoder_layers() + (model.mtp_layer(),) * model.mtp_layers


def differences(model: Model, other: Model) -> Iterator[str]:
    """What `model` has and `other` has not, some of it more than once."""
    for name in Model.model_fields:
        is_moot = name in _IN_THE_PARTS or (name == "tied_mtp" and not model.mtp_layers)
        if not is_moot and getattr(model, name) != getattr(other, name):
            yield f"{name}: {setting(getattr(model, name))}"
    for ours, theirs in dict.fromkeys(zip(every_layer(model), every_layer(other), strict=False)):
        if [part.kind for part in ours] != [part.kind for part in theirs]:
            yield f"a layer of {'+'.join(part.label for part in ours)} in that place"
            continue
        for part, counterpart in zip(ours, theirs, strict=True):
            sizes, others = sizes_of(part), sizes_of(counterpart)
            if unlike := [f"{name}: {setting(size)}" for name, size in sizes.items() if size != others.get(name)]:
                yield f"{part.label} with {', '.join(unlike)}"
