"""Selective state-space mixers, as mamba_ssm's fused kernels run them."""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from moesim.base.errors import InputError, divisors, suggest_number
from moesim.base.schema import Count
from moesim.model.layers.part import Cache, Heads
from moesim.model.layers.recurrent import Recurrent, convolution, elementwise, local_bytes, scan, swap_heads_and_tokens
from moesim.model.operators import Operator, Shard, linear, norm
from moesim.model.scans import ScanShape, Step
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Collective, Memory, Scan

CONVOLUTION_BACKWARD_PASSES = 3
SELECTIVE_BACKWARD_SCANS = 3  # the states again, their gradients in reverse, and the parameters' gradients


class StateSpace(Recurrent):
    modules: ClassVar[tuple[str, ...]] = ("mamba",)
    scope: ClassVar[str] = "mamba"
    conv_size: Count = Field(4, le=64, description="Tokens that the convolution spans.")

    def _caches(self, state_dim: int, convolved: int) -> tuple[Cache, ...]:
        recent_bytes = (self.conv_size - 1) * convolved * BF16_BYTES
        return (Cache(state_bytes=self.inner_width * state_dim * FP32_BYTES + recent_bytes),)


class Mamba2(StateSpace):
    """Mamba-2, as in Nemotron-H, Nemotron 3 and Granite 4: a state-space layer with one decay for each head.

    `tp` divides its groups and `tp` x `cp` its heads. `cuda_graphs: mamba` captures it.
    """

    kind: ClassVar[str] = "mamba2"
    heads: Count = Field(le=4096, description="Heads, each with a state of its own.")
    head_dim: Count = Field(64, le=4096, description="Channels of a head.")
    state_dim: Count = Field(128, le=4096, description="Size of each channel's state.")
    groups: Count = Field(1, description="Groups of heads that share B and C, their keys and queries.")
    chunk_size: Count = Field(128, le=4096, description="Tokens in a chunk of the scan.")

    @property
    def inner_width(self) -> int:
        return self.heads * self.head_dim

    def check(self) -> None:
        if self.heads % self.groups:
            raise InputError(
                f"groups = {self.groups} does not divide heads = {self.heads}. "
                + suggest_number(self.groups, divisors(self.heads))
            )

    def head_counts(self) -> tuple[Heads, ...]:
        return Heads("the Mamba heads", self.heads, split_by_cp="always"), Heads("the Mamba groups", self.groups)

    def caches(self) -> tuple[Cache, ...]:
        return self._caches(self.state_dim, self.inner_width + 2 * self.groups * self.state_dim)

    def mixing(self, shard: Shard) -> list[Operator]:
        ranks, inner = shard.tp * shard.cp, self.inner_width
        groups = -(-self.groups // ranks)  # CP ranks that share a group each get a copy of it
        own, copied = (inner + 2 * each * self.state_dim for each in (self.groups, groups * ranks))
        projected = inner + copied + self.heads
        # One autograd function holds the convolution, the scan and the gate. It keeps the projection and the output
        # before the gate, and convolves again in backward.
        conv = convolution(shard, copied, self.conv_size, True, 2 + CONVOLUTION_BACKWARD_PASSES)
        conv.parameters = own // shard.tp * (self.conv_size + 1)
        conv.saved_bytes = local_bytes(shard, projected)
        shape = ScanShape("ssd", self.heads // ranks, groups, self.state_dim, self.head_dim, self.chunk_size)
        core = scan(shard, shape, Step(values=2), Step(keys=20, values=12, scores=8, states=12))
        core.parameters = 3 * self.heads // shard.tp  # a rate, a time step's bias and a skip weight
        size = local_bytes(shard, inner)
        forward, backward = Memory(2 * size, access="norm"), Memory(3 * size, access="norm", launches=2)
        return [
            self.projection(shard, inner + own + self.heads),
            *swap_heads_and_tokens(shard, projected),
            *self._transposes(shard, projected),
            conv,
            core,
            *swap_heads_and_tokens(shard, inner),
            Operator("output norm", (forward,), (backward,), parameters=inner // shard.tp, saved_bytes=size),
        ]

    def _transposes(self, shard: Shard, projected: int) -> list[Operator]:
        """The kernel takes the batch first. Megatron transposes around it, or around the mixer if that copies less."""
        if not shard.kernels.sequence_first or sum(each.number for each in shard.batch) == 1:
            return []
        copied = [local_bytes(shard, projected + self.inner_width), local_bytes(shard, projected)]
        around_mixer = 2 * shard.tokens * self.hidden * BF16_BYTES
        if shard.cp == 1 and shard.residual_tokens == shard.tokens and 2 * around_mixer < sum(copied):
            copied = [around_mixer, around_mixer]
        return [elementwise("transpose", 2 * copied[0], 2 * copied[1], launches=2)]


class Mamba1(StateSpace):
    """The first Mamba, as in Jamba: each element of the state has its own decay, so the scan uses no tensor cores.

    `tp` x `cp` divides its width.
    """

    kind: ClassVar[str] = "mamba1"
    width: Count = Field(le=2**20, description="Its channels.")
    state_dim: Count = Field(16, le=4096, description="Size of each channel's state.")
    time_step_rank: Count = Field(le=2**16, description="Rank of the time steps' projection.")

    @property
    def inner_width(self) -> int:
        return self.width

    def head_counts(self) -> tuple[Heads, ...]:
        return (Heads("the Mamba channels", self.width, split_by_cp="always"),)

    def caches(self) -> tuple[Cache, ...]:
        return self._caches(self.state_dim, self.width)

    def mixing(self, shard: Shard) -> list[Operator]:
        channels, size = self.width // shard.tp, local_bytes(shard, self.width)
        selected, updates = self.time_step_rank + 2 * self.state_dim, shard.tokens * channels * self.state_dim
        local = shard._replace(tp=1)  # every rank needs all of B, C and the low-rank time steps
        select = linear(local, "selection", channels, selected, None, precision="bf16")
        if shard.tp > 1:
            total = Collective("all_reduce", "tp", shard.tokens * selected * BF16_BYTES)
            select = replace(select, forward=(*select.forward, total), backward=(total, *select.backward))
        core = Operator(
            "scan",
            (Scan("selective", 5 * size, 0, 0, updates, launches=1),),
            (Scan("selective", 8 * size, 0, 0, SELECTIVE_BACKWARD_SCANS * updates, launches=4),),
            parameters=channels * (self.state_dim + 2),  # rates, a time step's bias and a skip weight
            saved_bytes=3 * size,  # the time steps, the gate and the output before it
            scratch_bytes=4 * size,
            products=updates,
        )
        return [
            self.projection(shard, 2 * self.width),
            convolution(shard, self.width, self.conv_size, True, CONVOLUTION_BACKWARD_PASSES),
            select,
            norm(shard, "selection norm", shard.tokens, selected),
            linear(local, "time steps", self.time_step_rank, channels, None, precision="bf16"),
            *swap_heads_and_tokens(shard, 3 * self.width),
            core,
            *swap_heads_and_tokens(shard, self.width),
        ]
