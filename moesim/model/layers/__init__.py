"""One file for each mechanism that a layer can hold."""

from moesim.model.layers.attention import GroupedAttention
from moesim.model.layers.compressed_attention import CompressedAttention
from moesim.model.layers.latent_attention import LatentAttention
from moesim.model.layers.linear_attention import GatedDeltaNet, KimiDeltaAttention, LightningAttention
from moesim.model.layers.mamba import Mamba1, Mamba2
from moesim.model.layers.mlp import Mlp
from moesim.model.layers.part import Part
from moesim.model.layers.short_conv import ShortConv
from moesim.model.layers.sparse_attention import BlockSparseAttention, SparseLatentAttention

KINDS: dict[str, type[Part]] = {
    each.kind: each
    for each in (
        GroupedAttention,
        LatentAttention,
        SparseLatentAttention,
        BlockSparseAttention,
        CompressedAttention,
        GatedDeltaNet,
        KimiDeltaAttention,
        LightningAttention,
        Mamba2,
        Mamba1,
        ShortConv,
        Mlp,
    )
}
