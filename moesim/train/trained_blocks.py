"""The model's blocks as a plan trains them: with packed documents, LoRA and offloaded activations."""

from dataclasses import replace
from functools import lru_cache

from moesim.model.architecture import Model
from moesim.model.blocks import Block, model_blocks
from moesim.model.operators import Shard
from moesim.train.lora import Lora, adapted
from moesim.train.packing import Packing, packed


@lru_cache(maxsize=256)
def trained_blocks(
    model: Model, shard: Shard, packing: Packing | None, lora: Lora | None, offloaded_share: float
) -> tuple[Block, ...]:
    blocks = model_blocks(model, shard)
    if not (packing or lora or offloaded_share):
        return blocks

    def changed(block: Block) -> Block:
        block = packed(block, packing) if packing else block
        block = adapted(block, shard, lora) if lora else block
        return replace(block, offloaded_share=offloaded_share if block.is_layer else 0)

    new = {block: changed(block) for block in dict.fromkeys(blocks)}
    return tuple(new[block] for block in blocks)
