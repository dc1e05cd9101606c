"""What PyTorch's own operators launch, move and save where no fused kernel replaces them.

Bytes are for each element of the tensor named, with each input read once and each output written once.
tests/counts holds these to the frameworks' real code, except for those called estimates.
"""

from typing import Literal, NamedTuple

from moesim.model.tasks import Memory


class Chain(NamedTuple):
    """Operators that run one after another."""

    bytes: float
    launches: int
    access: Literal["stream", "strided", "index"] = "strided"
    expert_launches: int = 0
    """More for each local expert."""

    def over(self, elements: float, row_elements: float = 0) -> Memory:
        sizes = (elements * self.bytes, row_elements * self.bytes)
        return Memory(*sizes, self.access, self.launches, eager=True, expert_launches=self.expert_launches)


class Counts(NamedTuple):
    forward: Chain
    backward: Chain
    saved_bytes: float = 0
    scratch_bytes: float = 0
    """Alive besides, at the peak of its backward."""


ADD = Chain(6, 1, "stream")
"""Of a sum of two tensors, such as the gradients of an input that two projections share."""
COPY = Counts(Chain(4, 1, "stream"), Chain(4, 1, "stream"))
"""Of a tensor that is joined from pieces, or split into them."""
SLICE_GRADIENT = Chain(8, 0, "stream", expert_launches=2)
"""Of a tensor that each expert takes a part of: that part's gradient is written among zeros, and added to the rest."""
REORDER = Chain(4, 1)
"""Of a tensor whose chunks are joined in another order."""
FP8_CAST = Chain(35, 12)
"""Of the input. An estimate."""
NORM = Counts(Chain(36, 8), Chain(92, 16), saved_bytes=6, scratch_bytes=12)
"""Of the input, for an RMSNorm written out in FP32."""
FROZEN_NORM = NORM._replace(backward=Chain(84, 14), saved_bytes=4)
"""The same where its weight needs no gradient."""
ADAPTER_CASTS = Counts(Chain(12, 4), Chain(12, 4), saved_bytes=2)
"""Of an FP32 adapter's input: PEFT widens it, and autocast narrows it into a copy, as it does both matrices."""
ROPE = Counts(Chain(20, 5), Chain(26, 7))
"""Of the rotated queries, and again of the keys."""
MLA_ASSEMBLY = Counts(Chain(3, 3), Chain(4, 4))
"""Of the queries, keys and values, which are split and joined around their rotated parts."""

SOFTMAX = (
    Counts(Chain(12, 2, "stream"), Chain(16, 2, "stream"), saved_bytes=6, scratch_bytes=6),
    Counts(Chain(16, 3), Chain(12, 2)),
)
"""Of attention's scores, masked or not: scaling and an FP32 softmax; then the mask and the casts."""
SOFTMAX_WITH_SINKS = (
    Counts(Chain(10, 3, "stream"), Chain(24, 8, "stream"), saved_bytes=2, scratch_bytes=4),
    Counts(Chain(12, 3), Chain(4, 1)),
)
"""The same in BF16, with a column of sinks joined on and each row's largest score taken off."""
REPEAT = Counts(Chain(2, 2), Chain(2, 2))
"""Of the keys and values and of their copies for every query head."""

PLAIN_ACTIVATION = Counts(Chain(4, 1, "stream"), Chain(6, 1, "stream"), saved_bytes=2)
"""Of the output, as are the next five."""
SWIGLU = Counts(Chain(10, 2, "stream"), Chain(18, 3, "stream"), saved_bytes=6)
"""After two projections."""
JOINED_SWIGLU = Counts(Chain(10, 2), Chain(26, 4), saved_bytes=6)
"""After one projection, whose halves it reads and whose gradient it joins."""
WEIGHTED_SWIGLU = Counts(Chain(18, 4), Chain(38, 7), saved_bytes=10)
"""In Megatron's experts, with an offset and the router's weight."""
CLAMPED_SWIGLU = Counts(Chain(32, 7), Chain(86, 16), saved_bytes=14)
"""gpt-oss's."""
CLAMPS = Counts(Chain(16, 3), Chain(30, 7), saved_bytes=4)
"""gpt-oss's clamps alone, which Megatron runs before its fused activation."""
GATHERED_BIAS = Counts(Chain(10, 2), Chain(6, 2, "index"))
"""Of each GEMM's output: every row looks up its expert's bias."""
WEIGHTED_BIAS = Counts(Chain(28, 1, expert_launches=2), Chain(40, 2, expert_launches=6))
"""Of an expert's output. Megatron weighs the bias by the router's FP32 score, so the sum is in FP32."""

LOSS = Counts(Chain(14, 3, "stream"), Chain(22, 3, "stream"), saved_bytes=4, scratch_bytes=8)
"""Of the logits, as are the next two: PyTorch's cross-entropy on an FP32 copy."""
VOCAB_PARALLEL_LOSS = Counts(Chain(38, 22), Chain(14, 8), saved_bytes=4, scratch_bytes=2)
"""Megatron's, which works in place on its FP32 copy."""
UPCAST_FUSED_LOSS = Counts(Chain(26, 8, "stream"), Chain(14, 2, "stream"), saved_bytes=4, scratch_bytes=2)
"""The same with its steps compiled. An estimate."""
WIDENED_SUM = Chain(14, 2)
"""Of a BF16 gradient that is copied to FP32 and added to a BF16 sum."""

COMPILED_ROPE = Counts(Chain(20, 3, "stream"), Chain(20, 3, "stream"))
"""As `ROPE`: `torch.compile` does not fuse complex numbers. This and the next two are estimates."""
COMPILED_PERMUTE = Counts(Chain(6, 4, "stream"), Chain(12, 3, "stream"))
"""Of the routed rows."""
COMPILED_UNPERMUTE = Counts(Chain(22, 4, "stream"), Chain(6, 2, "stream"))
"""Of the routed rows. It saves what the operators that it replaces save."""
PERMUTE = Counts(Chain(4, 1, "index"), Chain(6, 3, "index"))
"""Of the routed rows, in every framework."""

LOOP_GATHER = Counts(Chain(4, 0, "index", 1), Chain(6, 0, "index", 1))
"""Of the routed rows, as are the next two: transformers' loop picks out one expert's tokens,"""
LOOP_WEIGH = Counts(Chain(4, 0, expert_launches=2), Chain(12, 0, expert_launches=6), saved_bytes=2)
"""looks up their weights and multiplies the outputs by them,"""
LOOP_ADD = Counts(Chain(6, 0, "index", 1), Chain(4, 0, "index", 1), saved_bytes=2)
"""and adds those to the tokens' sums."""
LOOP_BIAS = Counts(Chain(4, 0, expert_launches=2), Chain(2, 0, expert_launches=6))
"""Of both GEMMs' outputs."""
LOOP_MASK = Chain(24, 7, "strided", 2)
"""Of a one-hot mask with a 64-bit entry for each routed token and expert, which is written, summed and searched."""
LOOP_SYNCS = {"stacked": 5, "biased": 7, "modules": 2}
"""For each expert, the host waits for its tokens' count, and for its number wherever that picks a slice or module."""
SYNC_LAUNCHES = 2
"""A copy to the host and the wait for it. An estimate."""

MoeStyle = Literal["chunks", "indexing", "scatter", "unsort"]


class MoeCounts(NamedTuple):
    """The steps of an MoE layer that frameworks write differently."""

    router: Counts
    """Of the scores."""
    regroup: tuple[Counts, Counts]
    """Of the rows that an all-to-all delivers by sender: into the order of the experts, and back."""
    unpermute: Counts
    """Of the routed rows."""
    sums: Counts
    """Of the tokens, into which the rows are added."""
    weigh: Counts | None = None
    """Of the routed rows, where the experts' outputs are multiplied by the router's weights."""


MOE: dict[MoeStyle, MoeCounts] = {
    # Megatron, with an auxiliary loss. Its experts apply the router's weights.
    "chunks": MoeCounts(
        router=Counts(Chain(100, 35), Chain(80, 16)),
        regroup=(COPY, COPY),
        unpermute=Counts(Chain(6, 1, "index"), Chain(4, 1, "index")),
        sums=Counts(Chain(2, 1, "stream"), Chain(2, 1, "stream")),
    ),
    # torchtitan up to 0.2. Regrouping also pads each expert's rows, and an FP32 batched product adds the outputs.
    "indexing": MoeCounts(
        router=Counts(Chain(40, 9), Chain(44, 12)),
        regroup=(
            Counts(Chain(8, 16, "index"), Chain(8, 2, "index")),
            Counts(Chain(4, 1, "index"), Chain(8, 2, "index")),
        ),
        unpermute=Counts(Chain(6, 2, "index"), Chain(4, 1, "index")),
        sums=Counts(Chain(10, 1, "stream"), Chain(16, 1, "stream")),
        weigh=Counts(Chain(10, 2), Chain(14, 3), saved_bytes=4, scratch_bytes=7),
    ),
    # Later torchtitan, with an auxiliary loss.
    "scatter": MoeCounts(
        router=Counts(Chain(60, 30), Chain(120, 28)),
        regroup=(
            Counts(Chain(8, 21, "index"), Chain(8, 4, "index")),
            Counts(Chain(8, 3, "index"), Chain(8, 4, "index")),
        ),
        unpermute=Counts(Chain(6, 1, "index"), Chain(4, 1, "index")),
        sums=Counts(Chain(6, 1, "stream"), Chain(2, 1, "stream")),
        weigh=Counts(Chain(12, 2), Chain(34, 5), saved_bytes=2, scratch_bytes=14),
    ),
    # transformers' grouped experts. Rows go back to their tokens' order, and are weighed and summed there in BF16.
    "unsort": MoeCounts(
        router=Counts(Chain(20, 6), Chain(24, 10)),
        regroup=(PERMUTE, PERMUTE),
        unpermute=Counts(Chain(4, 1, "index"), Chain(4, 1, "index"), saved_bytes=2),
        sums=Counts(Chain(2, 0, "stream"), Chain(6, 0, "stream")),
        weigh=Counts(Chain(6, 2), Chain(8, 3), saved_bytes=2, scratch_bytes=4),
    ),
}
