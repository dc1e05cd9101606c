"""What PyTorch's own operators launch, move and save where no fused kernel replaces them.

Bytes are for each element of the tensor named, with each input read once and each output written once.
tests/counts holds these to the frameworks' real code.
"""

from typing import Literal, NamedTuple

from moesim.model.tasks import Memory


class Chain(NamedTuple):
    """Operators that run one after another."""

    bytes: float
    launches: int
    access: Literal["stream", "strided", "index"] = "strided"

    def over(self, elements: float, row_elements: float = 0) -> Memory:
        return Memory(elements * self.bytes, row_elements * self.bytes, self.access, self.launches, eager=True)


class Counts(NamedTuple):
    forward: Chain
    backward: Chain
    saved_bytes: float = 0
    scratch_bytes: float = 0
    """Alive besides, at the peak of its backward."""


NORM = Counts(Chain(36, 8), Chain(92, 16), saved_bytes=6, scratch_bytes=12)
"""Of the input."""
ROPE = Counts(Chain(20, 5), Chain(26, 7))
"""Of the rotated queries, and again of the keys."""
MLA_ASSEMBLY = Counts(Chain(3, 4), Chain(4, 4))
"""Of the queries, keys and values, which are split and joined around their rotated parts."""
SWIGLU = Counts(Chain(10, 2, "stream"), Chain(18, 3, "stream"), saved_bytes=6)
PLAIN_ACTIVATION = Counts(Chain(4, 1, "stream"), Chain(6, 1, "stream"), saved_bytes=2)
CLAMPED_SWIGLU = Counts(Chain(32, 7), Chain(86, 16), saved_bytes=14)
CLAMPS = Counts(Chain(16, 3), Chain(30, 7), saved_bytes=4)
"""Of the output."""
EXPERT_BIAS = Counts(Chain(28, 2), Chain(40, 2))
"""Of an expert's output. The bias is weighted by the router's FP32 score, so the sum is in FP32."""
EXPERT_BIAS_LAUNCHES = (2, 6)
"""For each expert, in forward and in backward."""
PERMUTE = Counts(Chain(4, 6, "index"), Chain(6, 1, "index"))
UNPERMUTE = Counts(Chain(6, 1, "index"), Chain(4, 1, "index"))
WEIGH_OUTPUTS = Counts(Chain(12, 3), Chain(16, 4), saved_bytes=4, scratch_bytes=6)
COMPILED_PERMUTE = Counts(Chain(6, 4, "stream"), Chain(12, 3, "stream"))
COMPILED_UNPERMUTE = Counts(Chain(22, 4, "stream"), Chain(6, 2, "stream"), saved_bytes=4)
INDEX_BY_EXPERT = Counts(Chain(8, 12, "index"), Chain(8, 3, "index"))
INDEX_BY_RANK = Counts(Chain(4, 1, "index"), Chain(8, 3, "index"))
"""Of the routed rows."""
ZEROED_SUM = Chain(4, 1, "stream")
"""Of the tokens into which rows are added."""
FP8_CAST = Chain(35, 12)
ROUTER = Counts(Chain(100, 35), Chain(80, 16))
"""Of the scores, with the auxiliary loss."""
LOSS = Counts(Chain(14, 3, "stream"), Chain(22, 3, "stream"), saved_bytes=4, scratch_bytes=8)
VOCAB_PARALLEL_LOSS = Counts(Chain(38, 22), Chain(14, 8), saved_bytes=4, scratch_bytes=2)
UPCAST_FUSED_LOSS = Counts(Chain(26, 8, "stream"), Chain(14, 2, "stream"), saved_bytes=4, scratch_bytes=2)
"""Of the logits."""
