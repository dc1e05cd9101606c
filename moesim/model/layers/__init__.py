"""One file for each mechanism that a layer can hold."""

from moesim.model.layers.attention import GroupedAttention
from moesim.model.layers.latent_attention import LatentAttention
from moesim.model.layers.mlp import Mlp
from moesim.model.layers.part import Part

KINDS: dict[str, type[Part]] = {
    each.kind: each
    for each in (
        GroupedAttention,
        LatentAttention,
        Mlp,
    )
}
