"""Softmax attention, full or windowed: multi-head and grouped-query attention, and what they share with MLA."""

from dataclasses import dataclass

from moesim.model import eager
from moesim.model.operators import FP8_SAVED_BYTES, Operator, Shard, linear, norm, residual_add, unfused
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Attention, Collective, Memory, Task


def fused_rope(moved_bytes: float, launches: int) -> Operator:
    kernel = Memory(moved_bytes, launches=launches)
    return Operator("rotary embedding", (kernel,), (kernel,))


def unfused_rope(shard: Shard, *elements: int) -> list[Operator]:
    counts = eager.COMPILED_ROPE if shard.kernels.compiled else eager.ROPE
    return [unfused("rotary embedding", counts, each) for each in elements]


@dataclass(frozen=True)
class GroupedAttention:
    hidden: int
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    window: int = 0
    chunked: bool = False
    qk_norm: bool = False

    @property
    def name(self) -> str:
        return "windowed" if self.window else ""

    def operators(self, shard: Shard) -> list[Operator]:
        first = norm(shard, "attention norm", shard.residual_tokens, self.hidden)
        first.rerun_by = ("layernorm",)
        projections = self._projections(shard)
        projections[0].freed_by += ("layernorm",)
        output = linear(shard, "attention output", self.heads * self.v_dim, self.hidden, "row")
        if (shard.cp == 1 or shard.cp_ring) and (not shard.fp8 or shard.fp8_saves):
            output.saved_bytes = 0  # it shares the tensor that attention keeps
        return [first, *projections, *self._core(shard), output, residual_add(shard.residual_tokens, self.hidden)]

    def _local_heads(self, shard: Shard) -> tuple[int, int]:
        return self.heads // shard.tp, max(self.kv_heads // shard.tp, 1)

    def _projections(self, shard: Shard) -> list[Operator]:
        heads, kv_heads = self._local_heads(shard)
        rotated = (heads + kv_heads) * self.qk_dim
        parts = (heads * self.qk_dim, kv_heads * self.qk_dim, kv_heads * self.v_dim)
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
        sizes = (heads // split, kv_heads // split, self.qk_dim, self.v_dim)
        name = shard.kernels.attention
        if name == "sdpa":  # its FlashAttention needs heads of one width
            name = "flash2" if self.qk_dim == self.v_dim else "efficient"
        kernels = [Attention(each, *sizes, False, self.window, self.chunked, ring, name) for each in shard.batch]
        forward: tuple[Task, ...] = tuple(kernels)
        backward: tuple[Task, ...] = tuple(kernel._replace(backward=True) for kernel in kernels)
        if ring > 1:  # keys circle the ring, in backward with their gradients; partial results are merged at each turn
            forward += (Collective("sendrecv", "cp", (ring - 1) * key_value, overlapped=True),)
            forward += (Memory(3 * ring * output, launches=3 * ring),)
            backward += (Collective("sendrecv", "cp", (2 * ring - 1) * key_value, overlapped=True),)
            backward += (Memory(3 * ring * (query + key_value), launches=3 * ring),)
        elif split > 1:
            exchange = query + key_value + output
            swap = (Collective("alltoall", "cp", exchange), Memory(2 * exchange, launches=8))
            forward, backward = forward + swap, backward + swap
        core = Operator("attention", forward, backward, saved_bytes=query + key_value, rerun_by=("core_attn",))
        core.freed_by, core.scratch_bytes = ("mla_up_proj",), query + key_value
        kept = output / BF16_BYTES * FP8_SAVED_BYTES if shard.fp8 and shard.fp8_saves else output
        statistics = shard.tokens * heads * FP32_BYTES
        return core, Operator("attention result", (), (), saved_bytes=kept + statistics)
