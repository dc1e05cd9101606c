"""A gated short convolution as a token mixer."""

from typing import ClassVar

from pydantic import Field

from moesim.base.schema import Count
from moesim.model.layers.part import Cache, Heads
from moesim.model.layers.recurrent import Recurrent, convolution, elementwise, local_bytes
from moesim.model.operators import Operator, Shard
from moesim.model.tasks import BF16_BYTES, Collective, Memory


class ShortConv(Recurrent):
    """A convolution over the last few tokens between two gates, as in LFM2.

    `tp` splits its channels. Under `cp`, a rank needs only the last tokens of the rank before it.
    """

    kind: ClassVar[str] = "short_conv"
    conv_size: Count = Field(3, le=64, description="Tokens that the convolution spans.")

    @property
    def inner_width(self) -> int:
        return self.hidden

    def head_counts(self) -> tuple[Heads, ...]:
        return (Heads("the convolution's channels", self.hidden),)

    def caches(self) -> tuple[Cache, ...]:
        return (Cache(state_bytes=(self.conv_size - 1) * self.hidden * BF16_BYTES),)

    def mixing(self, shard: Shard) -> list[Operator]:
        size = local_bytes(shard, self.hidden)
        before, after = (elementwise(name, 3 * size, 6 * size) for name in ("input gate", "output gate"))
        before.saved_bytes = after.saved_bytes = 2 * size
        conv = convolution(shard, self.hidden, self.conv_size, False, backward_passes=3)
        if shard.cp > 1:  # a rank holds two pieces of each sequence
            edges = 2 * sum(each.number for each in shard.batch) * (self.conv_size - 1)
            halo = Collective("sendrecv", "cp", edges * size / shard.tokens)
            conv.forward, conv.backward = (halo, *conv.forward), (*conv.backward, halo)
        join = Operator("join gradients", (), (Memory(6 * size),), scratch_bytes=6 * size)
        return [self.projection(shard, 3 * self.hidden), join, before, conv, after]
