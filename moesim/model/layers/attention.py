"""Softmax attention, full or windowed: multi-head and grouped-query attention, and what they share with MLA."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from moesim.base.errors import InputError, divisors, suggest_number
from moesim.base.schema import AnyCase, Count, CountOrZero
from moesim.model import eager
from moesim.model.layers.part import Cache, Heads, Part
from moesim.model.operators import (
    FP8_SAVED_BYTES,
    Operator,
    Shard,
    chained,
    gating,
    linear,
    norm,
    residual_add,
    unfused,
)
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Attention, Collective, DecodeAttention, Gemm, Memory, Sequences

KERNELS_WITH_SINKS = ("cudnn", "flash3", "flash4", "eager")


def fused_rope(moved_bytes: float, launches: int) -> Operator:
    kernel = Memory(moved_bytes, launches=launches)
    return Operator("rotary embedding", (kernel,), (kernel,))


def unfused_rope(shard: Shard, *elements: int) -> list[Operator]:
    counts = eager.COMPILED_ROPE if shard.kernels.compiled else eager.ROPE
    return [unfused("rotary embedding", counts, each) for each in elements]


class GroupedAttention(Part):
    """Multi-head or grouped-query attention."""

    kind: ClassVar[str] = "attention"
    attends: ClassVar[bool] = True
    modules: ClassVar[tuple[str, ...]] = ("core_attn",)
    heads: Count = Field(le=4096, description="Query heads.")
    kv_heads: CountOrZero = Field(0, description="Key and value heads; 0 for as many as `heads`.")
    head_dim: CountOrZero = Field(0, le=2**16, description="Query and key width of a head; 0 for `hidden / heads`.")
    v_head_dim: CountOrZero = Field(0, le=2**16, description="Value width of a head; 0 for `head_dim`.")
    qk_norm: bool = Field(False, description="Queries and keys are normalised.")
    window: CountOrZero = Field(0, description="Tokens that a query attends to; 0 for all.")
    window_kind: Annotated[Literal["sliding", "chunked"], AnyCase] = Field("sliding", description="How it moves.")
    output_gate: bool = Field(False, description="A further projection gates each value of the output.")
    head_gate: bool = Field(False, description="A further projection gates the output of each head as a whole.")
    sinks: bool = Field(False, description="Each head has a learned logit that takes a share of its softmax.")
    k_equals_v: bool = Field(False, description="The keys serve as values too, which then have no projection.")

    @property
    def name(self) -> str:
        return "windowed" if self.window else ""

    @property
    def label(self) -> str:
        return f"windowed_{self.kind}" if self.window else self.kind

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def qk_dim(self) -> int:
        return self.head_dim or self.hidden // self.heads

    @property
    def v_dim(self) -> int:
        return self.v_head_dim or self.qk_dim

    @property
    def gate_dim(self) -> int:
        """For each head."""
        return self.v_dim if self.output_gate else int(self.head_gate)

    def check(self) -> None:
        if not self.head_dim and self.hidden % self.heads:
            raise InputError(
                f"heads = {self.heads} does not divide hidden = {self.hidden}. Set head_dim, or change heads. "
                + suggest_number(self.heads, divisors(self.hidden))
            )
        if self.heads % self.key_heads:
            raise InputError(
                f"kv_heads = {self.kv_heads} does not divide heads = {self.heads}. "
                + suggest_number(self.kv_heads, divisors(self.heads))
            )
        if self.k_equals_v and self.v_dim != self.qk_dim:
            raise InputError("k_equals_v needs values as wide as the keys. Leave v_head_dim out.")
        if self.output_gate and self.head_gate:
            raise InputError("output_gate and head_gate are two kinds of one gate. Choose one.")
        if not self.window and self.window_kind != "sliding":
            raise InputError("window_kind needs a window. Set window, or leave it out.")

    def head_counts(self) -> tuple[Heads, ...]:
        return Heads("the attention heads", self.heads), Heads("the key-value heads", self.key_heads, True, "a2a")

    def caches(self) -> tuple[Cache, ...]:
        """Keys are rotated and values are not, so both are kept even where they share a projection."""
        return (Cache(self.key_heads * (self.qk_dim + self.v_dim) * BF16_BYTES, self.window, heads=self.key_heads),)

    def operators(self, shard: Shard) -> list[Operator]:
        first = norm(shard, "attention norm", shard.residual_tokens, self.hidden)
        first.rerun_by = ("layernorm",)
        projections = self._projections(shard)
        projections[0].freed_by += ("layernorm",)
        output = linear(shard, "attention output", self.heads * self.v_dim, self.hidden, "row")
        if not self.gate_dim and (shard.cp == 1 or shard.cp_ring) and (not shard.fp8 or shard.fp8_saves):
            output.saved_bytes = 0  # it shares the tensor that attention keeps
        last = residual_add(shard.residual_tokens, self.hidden)
        return [first, *projections, *self._core(shard), *self._sinks(shard), *self._gate(shard), output, last]

    def _sinks(self, shard: Shard) -> list[Operator]:
        """Kernels that do not take sinks have their output rescaled from its log-sum-exp."""
        if not self.sinks:
            return []
        heads = self._local_heads(shard)[0]
        if shard.kernels.attention in KERNELS_WITH_SINKS:
            return [Operator("sinks", (), (), parameters=heads)]
        return [replace(gating("sinks", shard.tokens * heads * self.v_dim, gate_share=0), parameters=heads)]

    def _gate(self, shard: Shard) -> list[Operator]:
        if not self.gate_dim:
            return []
        elements = shard.tokens * self._local_heads(shard)[0] * self.v_dim
        return [gating("output gate", elements, self.gate_dim / self.v_dim)]

    def _local_heads(self, shard: Shard) -> tuple[int, int]:
        return self.heads // shard.tp, max(self.key_heads // shard.tp, 1)

    def _projections(self, shard: Shard) -> list[Operator]:
        heads, kv_heads = self._local_heads(shard)
        rotated = (heads + kv_heads) * self.qk_dim
        parts: tuple[int, ...] = (heads * self.qk_dim, kv_heads * self.qk_dim)
        if not self.k_equals_v:
            parts += (kv_heads * self.v_dim,)
        if self.gate_dim:
            parts += (heads * self.gate_dim,)
        operators = [linear(shard, "qkv projection", self.hidden, sum(parts) * shard.tp, "column", parts=parts)]
        if shard.kernels.copies_qkv:
            operators.append(unfused("split heads", eager.COPY, shard.tokens * sum(parts)))
        if self.qk_norm:
            operators += [norm(shard, "q norm", shard.tokens, heads * self.qk_dim, self.qk_dim)]
            operators += [norm(shard, "k norm", shard.tokens, kv_heads * self.qk_dim, self.qk_dim)]
        if "rope" in shard.kernels.unfused:
            return operators + unfused_rope(shard, *(shard.tokens * width for width in parts[:2]))
        return [*operators, fused_rope(2 * shard.tokens * rotated * BF16_BYTES, launches=4)]

    def _core(self, shard: Shard) -> tuple[Operator, Operator]:
        """Attention itself, which keeps its inputs, and the output that it keeps too."""
        heads, kv_heads = self._local_heads(shard)
        query, output = (shard.tokens * heads * width * BF16_BYTES for width in (self.qk_dim, self.v_dim))
        key_value = shard.tokens * kv_heads * (self.qk_dim + self.v_dim) * BF16_BYTES
        ring, split = (shard.cp, 1) if shard.cp_ring else (1, shard.cp)
        is_eager = shard.kernels.attention == "eager"
        core = self._written_out(shard) if is_eager else self._fused(shard, ring, split)
        forward, backward = core.forward, core.backward
        if ring > 1:  # keys circle the ring, in backward with their gradients; partial results are merged at each turn
            forward += (Collective("sendrecv", "cp", (ring - 1) * key_value, overlapped=True),)
            forward += (Memory(3 * ring * output, launches=3 * ring),)
            backward += (Collective("sendrecv", "cp", (2 * ring - 1) * key_value, overlapped=True),)
            backward += (Memory(3 * ring * (query + key_value), launches=3 * ring),)
        elif split > 1:
            exchange = query + key_value + output
            swap = (Collective("alltoall", "cp", exchange), Memory(2 * exchange, launches=8))
            forward, backward = forward + swap, backward + swap
        core = replace(core, forward=forward, backward=backward, rerun_by=("core_attn",), freed_by=("mla_up_proj",))
        core.saved_bytes += query + key_value
        core.scratch_bytes += query + key_value
        kept = output / BF16_BYTES * FP8_SAVED_BYTES if shard.fp8 and shard.fp8_saves else output
        statistics = 0 if is_eager else shard.tokens * heads * FP32_BYTES
        return core, Operator("attention result", (), (), saved_bytes=kept + statistics)

    def _fused(self, shard: Shard, ring: int, split: int) -> Operator:
        if shard.decodes:
            return Operator("attention", tuple(self._decode_kernel(shard, each) for each in shard.batch), ())
        heads, kv_heads = self._local_heads(shard)
        sizes = (heads // split, kv_heads // split, self.qk_dim, self.v_dim)
        name, chunked = shard.kernels.attention, self.window_kind == "chunked"
        if name == "sdpa":  # its FlashAttention needs heads of one width
            name = "flash2" if self.qk_dim == self.v_dim else "efficient"
        kernels = tuple(Attention(each, *sizes, False, self.window, chunked, ring, name) for each in shard.batch)
        return Operator("attention", kernels, tuple(kernel._replace(backward=True) for kernel in kernels))

    def _decode_kernel(self, shard: Shard, sequences: Sequences) -> DecodeAttention:
        number, query_len, key_len = sequences
        keys = min(self.window or key_len, key_len)
        return DecodeAttention(number, query_len, keys, *self._local_heads(shard), self.qk_dim, self.v_dim)

    def _written_out(self, shard: Shard) -> Operator:
        """Every score goes through memory, whatever masks it. A batched product is priced as one tall GEMM."""
        heads, kv_heads = self._local_heads(shard)
        head_elements = shard.tokens * (self.qk_dim + self.v_dim)
        steps = []
        if heads > kv_heads:
            steps.append(unfused("attention", eager.REPEAT, (heads + kv_heads) * head_elements))
            steps[0].saved_bytes = (heads - kv_heads) * head_elements * BF16_BYTES
        for number, query_len, keys in shard.batch:
            queries = number * query_len * heads // shard.cp
            scores, score_gradients = (Gemm(queries, keys, width) for width in (self.qk_dim, self.v_dim))
            to_keys, to_values = (Gemm(queries, width, keys, layout="nn") for width in (self.qk_dim, self.v_dim))
            mask = Memory(queries // heads * keys * BF16_BYTES, launches=0, eager=True)
            steps.append(Operator("attention", (scores, mask), (to_keys, to_keys)))
            softmax = eager.SOFTMAX_WITH_SINKS if self.sinks else eager.SOFTMAX
            steps += [unfused("attention", counts, queries * keys) for counts in softmax]
            steps.append(Operator("attention", (to_values,), (to_values, score_gradients)))
        by_token = eager.REORDER.over(shard.tokens * heads * self.v_dim)
        return chained(*steps, Operator("attention", (by_token,), ()))
