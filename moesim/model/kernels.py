"""The shapes of work that a GPU runs. They say nothing about time."""

from typing import Literal, NamedTuple

BF16_BYTES = 2
FP32_BYTES = 4


class Gemm(NamedTuple):
    """An m x k by k x n product: `nt` in forward, `nn` for the input gradient, `tn` for the weight gradient."""

    m: int
    n: int
    k: int
    dtype: str = "bf16"
    layout: str = "nt"
    output_bytes: int = BF16_BYTES
    """Moved for each element of the result; more when it is added to a gradient."""


class GroupedGemm(NamedTuple):
    """One product for each local expert. Routing decides the rows."""

    in_features: int
    out_features: int
    direction: Literal["fwd", "dgrad", "wgrad"]
    dtype: str = "bf16"
    output_bytes: int = BF16_BYTES


class Attention(NamedTuple):
    batch: int
    seq_len: int
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    backward: bool = False
    window: int = 0
    chunked: bool = False
    ring: int = 1
    """Context-parallel ranks that share the sequence; this kernel is one rank's whole share."""

    @property
    def keys_per_query(self) -> float:
        """Under the causal mask and the window, on average."""
        window = min(self.window or self.seq_len, self.seq_len)
        if self.chunked:
            rest = self.seq_len % window
            return ((self.seq_len - rest) * window + rest * rest) / (2 * self.seq_len)
        return window - window * window / (2 * self.seq_len)


class Memory(NamedTuple):
    """Memory-bound kernels that move `bytes`, and `row_bytes` more for each expert row."""

    bytes: float
    row_bytes: float = 0
    access: Literal["stream", "norm", "gather", "adam"] = "stream"
    purpose: Literal["elementwise", "permute", "cast", "expert_cast", "bias", "loss"] = "elementwise"
    launches: int = 1


class Transfer(NamedTuple):
    """A collective inside an operator. `bytes` and `row_bytes` are the whole buffer, as nccl-tests counts it."""

    op: Literal["all_gather", "reduce_scatter", "all_reduce", "alltoall", "sendrecv"]
    group: Literal["tp", "cp", "etp"]
    bytes: float
    row_bytes: float = 0
    overlapped: bool = False
    """It runs beneath the operator's GEMM or attention of the same phase."""


Kernel = Gemm | GroupedGemm | Attention | Memory | Transfer
