"""The tasks that a layer is made of: kernels and collectives, by their shapes. `cost` gives each its price."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

BF16_BYTES = 2
FP32_BYTES = 4
# Stages are balanced in BF16 FLOPs of a nominal GPU, so that a layout does not move when the hardware changes.
NOMINAL_FLOPS_PER_HBM_BYTE = 400
NOMINAL_FP8_SPEED = 1.6
WEIGHT_BYTES: dict[str, float] = {
    "bf16": BF16_BYTES,
    "fp8": 1,
    "fp8-blockwise": 1 + FP32_BYTES / 128**2,
    "nvfp4": 1 / 2 + 1 / 16,
    "mxfp4": 1 / 2 + 1 / 32,
    "int4": 1 / 2 + BF16_BYTES / 32,
}
"""Of one weight in an inference engine, with its share of the scales."""
KV_BYTES = {"bf16": BF16_BYTES, "fp8": 1}


class Gemm(NamedTuple):
    """An m x k by k x n product: `nt` in forward, `nn` for the input gradient, `tn` for the weight gradient."""

    m: int
    n: int
    k: int
    dtype: str = "bf16"
    layout: str = "nt"
    output_bytes: int = BF16_BYTES
    """Moved for each element of the result; more when it is added to a gradient."""

    def nominal_flops(self, expert_rows: int) -> float:
        return 2 * self.m * self.n * self.k / (NOMINAL_FP8_SPEED if "fp8" in self.dtype else 1)


class GroupedGemm(NamedTuple):
    """One product for each local expert. Routing decides the rows."""

    in_features: int
    out_features: int
    direction: Literal["fwd", "dgrad", "wgrad"]
    dtype: str = "bf16"
    output_bytes: int = BF16_BYTES
    kernel: Literal["grouped", "fused", "streams", "loop"] = "grouped"
    """One kernel, bare or with its epilogue; or one for each expert, on several streams or one after another."""

    def nominal_flops(self, expert_rows: int) -> float:
        return Gemm(expert_rows, self.out_features, self.in_features, self.dtype).nominal_flops(0)


class Sequences(NamedTuple):
    """Sequences of one shape. The queries are the last of the keys, so a decode step has one query and many keys."""

    number: int
    query_len: int
    key_len: int


def causal_scores(positions: Any, window: int, chunked: bool) -> Any:
    """Of the first `positions` queries of a sequence, or of each of an array of sequences."""
    if chunked:
        rest = positions % window
        return ((positions - rest) * window + rest * rest) / 2
    beyond = (positions - window) * (positions > window)
    return (positions * positions - beyond * beyond) / 2


class Attention(NamedTuple):
    sequences: Sequences
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    backward: bool = False
    window: int = 0
    chunked: bool = False
    ring: int = 1
    """Context-parallel ranks that share the sequence; this kernel is one rank's whole share."""
    kernel: str = "cudnn"
    unmasked: float = 1
    """Of its scores, the share that lies inside one packed document; 2 where it computes even the future's."""

    @property
    def visible_keys(self) -> int:
        """The most that one query sees."""
        return min(self.window or self.sequences.key_len, self.sequences.key_len)

    @property
    def keys_per_query(self) -> float:
        """Under the causal mask, the window and the documents' mask, on average."""
        _, query_len, key_len = self.sequences
        last, first = (causal_scores(end, self.visible_keys, self.chunked) for end in (key_len, key_len - query_len))
        return self.unmasked * (last - first) / query_len

    def nominal_flops(self, expert_rows: int) -> float:
        scores = self.sequences.number * self.heads * self.sequences.query_len * self.keys_per_query
        return scores * (self.qk_dim + self.v_dim) * (7 if self.backward else 2.5)


ScanRule = Literal["gdn", "kda", "lightning", "ssd", "selective"]


class Scan(NamedTuple):
    """The kernels of a recurrent mixer's forward or backward pass, by their work. `scans` counts it from shapes."""

    rule: ScanRule
    bytes: float
    """Moved by the kernels that take all chunks at once."""
    walk_bytes: float
    """Moved by those that take a sequence's chunks in order."""
    walk_chunks: int
    """That these take one after another."""
    products: float
    launches: int

    def nominal_flops(self, expert_rows: int) -> float:
        return 2 * self.products + (self.bytes + self.walk_bytes) * NOMINAL_FLOPS_PER_HBM_BYTE


class SparseAttention(NamedTuple):
    """Each query attends to its own list of keys. Without values, it gives only the scores of those keys."""

    queries: int
    keys_per_query: float
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    block: int = 1
    """Neighbouring keys that are listed together."""
    values_in_keys: bool = False
    backward: bool = False

    def nominal_flops(self, expert_rows: int) -> float:
        scores = self.queries * self.heads * self.keys_per_query
        return scores * (self.qk_dim + self.v_dim) * (12 if self.backward else 3)


class IndexScores(NamedTuple):
    """Narrow heads score every earlier key. Their scores make `lists` rankings, of which the top is taken."""

    queries: int
    keys_per_query: float
    selected: float
    heads: int
    dim: int
    lists: int = 1
    block: int = 1
    """Neighbouring keys that are ranked by their best score."""

    def nominal_flops(self, expert_rows: int) -> float:
        return 3 * self.queries * self.keys_per_query * self.heads * self.dim


class Memory(NamedTuple):
    """Memory-bound kernels that move `bytes`, and `row_bytes` more for each expert row."""

    bytes: float
    row_bytes: float = 0
    access: Literal["stream", "norm", "gather", "strided", "index", "adam"] = "stream"
    launches: int = 1
    eager: bool = False
    """Each is one of PyTorch's own operators, and not a framework's fused kernel."""
    casts: bool = False
    """To FP8."""
    expert_bytes: float = 0
    expert_launches: int = 0
    """More of both for each local expert."""

    def nominal_flops(self, expert_rows: int) -> float:
        return (self.bytes + self.row_bytes * expert_rows) * NOMINAL_FLOPS_PER_HBM_BYTE


class Straggler(NamedTuple):
    """The wait for a rank that runs `slowest` where the average rank runs `mean`."""

    slowest: Attention | SparseAttention | IndexScores
    mean: Attention | SparseAttention | IndexScores

    def nominal_flops(self, expert_rows: int) -> float:
        return self.slowest.nominal_flops(0) - self.mean.nominal_flops(0)


class EngineGemm(NamedTuple):
    """An inference engine's product of m tokens of width k with weights in `dtype`, and the tokens' quantisation."""

    m: int
    n: int
    k: int
    dtype: str = "bf16"

    def nominal_flops(self, expert_rows: int) -> float:
        return 2 * self.m * self.n * self.k


class FusedExperts(NamedTuple):
    """One GPU's routed experts in an inference engine, from permute to weighted sum. Routing decides the rows."""

    token_width: int
    expert_width: int
    """This GPU's part, under expert TP."""
    gated: bool
    dtype: str
    tokens: float
    """That arrive on this GPU, whether or not it holds one of their experts."""
    top_k: int
    dispatched: bool = False
    """The tokens came by an all-to-all, as in wide EP, so grouped GEMMs take just this GPU's rows. Otherwise one fused
    kernel goes through every pick of every token."""

    @property
    def expert_weights(self) -> int:
        return (3 if self.gated else 2) * self.token_width * self.expert_width

    def nominal_flops(self, expert_rows: int) -> float:
        return 2 * expert_rows * self.expert_weights


class DecodeAttention(NamedTuple):
    """A few new tokens of each sequence join its paged KV cache, and attend to it."""

    sequences: float
    query_len: int
    """One, and the drafts."""
    key_len: float
    """On average, within the window."""
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    values_in_keys: bool = False
    """As in absorbed MLA, whose cache holds one latent for both."""
    kv_dtype: str = "bf16"

    def nominal_flops(self, expert_rows: int) -> float:
        return 2 * self.sequences * self.query_len * self.key_len * self.heads * (self.qk_dim + self.v_dim)


class PrefillAttention(NamedTuple):
    """An inference engine's call for new prompt tokens. Keys beyond the queries are a cached prefix."""

    kernel: Attention
    kv_dtype: str = "bf16"

    def nominal_flops(self, expert_rows: int) -> float:
        return self.kernel.nominal_flops(0)


@dataclass(frozen=True)
class HostCopy:
    """Between a GPU and its host's pinned memory."""

    bytes: float
    to_host: bool


@dataclass(frozen=True)
class CpuUpdate:
    """A pass of the CPU over offloaded state, while the node's other `ranks` make theirs."""

    bytes: float
    ranks: int


class Collective(NamedTuple):
    """Even traffic in a named group of ranks. `bytes` and `row_bytes` are the whole buffer, as in nccl-tests."""

    op: Literal["all_gather", "reduce_scatter", "all_reduce", "alltoall", "sendrecv"]
    group: str
    bytes: float
    row_bytes: float = 0
    overlapped: bool = False
    """It overlaps with the operator's GEMM or attention of the same phase."""
    custom: bool = False
    """An inference engine's all-reduce, which has its own kernels inside an NVLink domain."""


class TokenExchange(NamedTuple):
    """The all-to-all that takes routed tokens to their experts, or `returns` them. Routing decides the traffic."""

    width: int
    fp8: bool = False
    returns: bool = False
    fp4: bool = False


EngineKernel = EngineGemm | FusedExperts | DecodeAttention | PrefillAttention
Kernel = Gemm | GroupedGemm | Attention | SparseAttention | IndexScores | Scan | Memory | Straggler | EngineKernel
Task = Kernel | Collective | TokenExchange | HostCopy | CpuUpdate
