"""What the mixers share that carry a state of fixed size from token to token."""

from typing import ClassVar

from moesim.model.layers.part import Part
from moesim.model.operators import Operator, Shard, adds, linear, norm, placed, residual_add
from moesim.model.scans import ScanShape, Step
from moesim.model.tasks import BF16_BYTES, Collective, Memory


class Recurrent(Part):
    """A norm, projections in, the mixing itself and a projection out. TP splits the heads."""

    scope: ClassVar[str] = "attn"
    recomputed_by: ClassVar[str] = ""
    """The module that runs all but the norm again."""

    @property
    def inner_width(self) -> int:
        """What the output projection takes."""
        raise NotImplementedError

    def mixing(self, shard: Shard) -> list[Operator]:
        """From the first projection to the input of the last."""
        raise NotImplementedError

    def operators(self, shard: Shard) -> list[Operator]:
        first = norm(shard, f"{self.name} norm", shard.residual_tokens, self.hidden)
        output = linear(shard, f"{self.name} output", self.inner_width, self.hidden, "row")
        entry, *rest = *self.mixing(shard), output
        if self.scope == "attn":  # Megatron's Mamba layers take no part in selective recomputation
            first.rerun_by = entry.freed_by = ("layernorm",)
        if self.recomputed_by:
            entry.rerun_by = (self.recomputed_by,)
            rest = [operator.within(self.recomputed_by) for operator in rest]
        return placed([first, entry, *rest, residual_add(shard.residual_tokens, self.hidden)], "main", self.scope)

    def projection(self, shard: Shard, *widths: int) -> Operator:
        return linear(shard, f"{self.name} projection", self.hidden, sum(widths), "column", parts=widths)

    def low_rank_projection(self, shard: Shard, name: str, rank: int, width: int) -> list[Operator]:
        """Of the input that `projection` keeps too."""
        down = linear(shard, f"{name} down projection", self.hidden, rank, None, precision="bf16")
        down.backward += adds(1, shard.residual_tokens * self.hidden)
        if not shard.fp8:
            down.saved_bytes = 0
        return [down, linear(shard, f"{name} up projection", rank, width, "column", precision="bf16")]


def local_bytes(shard: Shard, width: float) -> float:
    """Of a BF16 tensor that is `width` wide before TP. CP leaves its size alone, whether it splits tokens or heads."""
    return shard.tokens * width / shard.tp * BF16_BYTES


def elementwise(name: str, forward_bytes: float, backward_bytes: float, launches: int = 1) -> Operator:
    return Operator(name, (Memory(forward_bytes, launches=launches),), (Memory(backward_bytes, launches=launches),))


def swap_heads_and_tokens(shard: Shard, width: int) -> list[Operator]:
    """Under CP a rank scans whole sequences for a share of the heads, between two all-to-alls.

    Each comes with two copies: into the order of ranks, and out of or into the order that balances attention.
    """
    if shard.cp == 1:
        return []
    size = local_bytes(shard, width)
    tasks = (Collective("alltoall", "cp", size), Memory(4 * size, launches=4))
    return [Operator("swap heads and tokens", tasks, tasks, scratch_bytes=2 * size)]


def convolution(shard: Shard, channels: int, taps: int, bias: bool, backward_passes: int) -> Operator:
    """Causal, over each channel by itself, with its activation. It keeps its input alone."""
    size, local = local_bytes(shard, channels), -(-channels // shard.tp)
    return Operator(
        "convolution",
        (Memory(2 * size, access="norm"),),
        (Memory(backward_passes * size, access="norm", launches=3),),
        parameters=local * (taps + 1 if bias else taps),
        saved_bytes=size,
        scratch_bytes=2 * size,
        products=shard.tokens * local * taps,
    )


def scan(shard: Shard, shape: ScanShape, kept: Step, scratch: Step) -> Operator:
    """`kept` and `scratch` are in bytes for each element of the scan's tensors."""
    return Operator(
        "scan",
        tuple(shape.kernels(each) for each in shard.batch),
        tuple(shape.kernels(each, backward=True) for each in shard.batch),
        saved_bytes=sum(shape.step_bytes(kept, each) for each in shard.batch),
        scratch_bytes=sum(shape.step_bytes(scratch, each) for each in shard.batch),
        products=sum(shape.products(each) for each in shard.batch),
    )


def gated_norm(shard: Shard, width: int, weights: int) -> Operator:
    """One kernel normalises the scan's output and multiplies it by a gate. It keeps both."""
    size = local_bytes(shard, width)
    forward, backward = Memory(3 * size, access="norm"), Memory(5 * size, access="norm", launches=2)
    return Operator("gated norm", (forward,), (backward,), (), weights, saved_bytes=2 * size, scratch_bytes=2 * size)
