"""Hyper-connections (mHC): several residual streams, which each token mixes with its own weights around every part.

A part reads a weighted sum of the streams. Its output is added to each with a weight, while a matrix that Sinkhorn's
iteration makes doubly stochastic mixes them with one another. The kernels are Megatron's fused ones.
Qwen's gated kind has a `rank`: it reads each channel through a low-rank gate, and does not mix the streams.
"""

from dataclasses import replace
from typing import NamedTuple

from moesim.model.operators import Operator, Shard, adds, linear, norm, placed
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Memory


class Streams(NamedTuple):
    """With one stream, none of this adds anything."""

    shard: Shard
    number: int
    hidden: int
    rank: int = 0

    @property
    def stream_bytes(self) -> int:
        return self.shard.residual_tokens * self.hidden * BF16_BYTES

    def around(self, parts: list[list[Operator]]) -> tuple[Operator, ...]:
        """A layer's operators. Recomputing `mhc` keeps its input and each part's output, and rebuilds the streams."""
        if self.number == 1:
            return tuple(operator for part in parts for operator in part)
        operators: list[Operator] = []
        for part in parts:
            *inner, add = part
            weights, *read = self._read(writes=True)
            write = self._write(add)
            if part is not parts[0]:
                weights.freed_by = ("mhc",)
            if part is not parts[-1]:
                write.rerun_by = ("mhc",)
            read[-1].rerun_by = ("mhc",)
            for operator in inner:
                if "layernorm" in operator.rerun_by:
                    operator.within("mhc")
                elif "layernorm" in operator.freed_by:
                    operator.freed_by += ("mhc",)
            operators += [*placed([weights, *read], inner[0].segment, inner[0].scope), *inner, write]
        return tuple(operators)

    def expand(self) -> list[Operator]:
        """The embedding is copied to every stream."""
        copy = (Memory((self.number + 1) * self.stream_bytes),)
        return [Operator("expand streams", copy, copy, scope="ends")] if self.number > 1 else []

    def contract(self, after: Operator | None = None) -> list[Operator]:
        """The output head reads a weighted sum too."""
        operators = self._read(writes=False) if self.number > 1 else []
        return placed(operators, after.segment, after.scope) if after else operators

    def further_mtp_inputs(self) -> list[Operator]:
        """MTP normalises and projects the other streams as it does the first, with the same weights."""
        if self.number == 1:
            return []
        batch = tuple(each._replace(number=each.number * (self.number - 1)) for each in self.shard.batch)
        shard = self.shard._replace(batch=batch)
        first = norm(shard, "MTP norm", shard.residual_tokens, self.hidden)
        second = linear(shard, "MTP projection", self.hidden, self.hidden, "column")
        return [replace(operator, parameters=0) for operator in (first, second)]

    def _read(self, writes: bool) -> list[Operator]:
        """With the weights of the write that follows, if any. Backward adds up a gradient from each reader."""
        n, size = self.number, self.stream_bytes
        if self.rank:
            return self._read_through_gate(writes)
        weights, scales, readers = (n * (n + 2), 3, 3) if writes else (n, 1, 2)
        project = linear(self.shard, "stream weights", n * self.hidden, weights, None, precision="bf16")
        project.backward += (Memory((readers + 1) * n * size),)
        project.scratch_bytes = readers * n * size
        small = self.shard.residual_tokens * weights * FP32_BYTES
        squash = (Memory(4 * small, launches=3),)
        return [
            project,
            Operator("stream gates", squash, squash, parameters=weights + scales, saved_bytes=2 * small),
            Operator("read streams", (Memory((n + 1) * size),), (Memory((2 * n + 1) * size),)),
        ]

    def _read_through_gate(self, writes: bool) -> list[Operator]:
        """Every stream is normalised, and the part's own norm counts as one of them."""
        n, size, shard = self.number, self.stream_bytes, self.shard
        down = linear(shard, "stream weights", n * self.hidden, self.rank + (n if writes else 0), None)
        down.backward += (Memory(6 * n * size, launches=2),)
        down.scratch_bytes = 3 * n * size
        forward, backward = Memory((2 * n + 1) * size, launches=3), Memory((4 * n + 1) * size, launches=3)
        return [
            norm(shard, "stream norms", shard.residual_tokens, (n - 1) * self.hidden),
            down,
            linear(shard, "stream gates", self.rank, n * self.hidden, None),
            Operator("read streams", (forward,), (backward,), saved_bytes=n * size),
        ]

    def _write(self, add: Operator) -> Operator:
        """In place of the last sum of a part's residual add."""
        n, size, elements = self.number, self.stream_bytes, self.shard.residual_tokens * self.hidden
        others = adds(max(sum(task.launches for task in add.forward if isinstance(task, Memory)) - 1, 0), elements)
        return Operator(
            "write streams",
            (*others, Memory((2 * n + 1) * size)),
            (Memory(((1 if self.rank else 3) * n + 2) * size, launches=2), *others),
            saved_bytes=size,
            products=0 if self.rank else n * n * elements,
            segment=add.segment,
            scope=add.scope,
        )
