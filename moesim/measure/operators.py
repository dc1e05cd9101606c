"""Differentiable operators with their backward written out, so that every device saves the same tensors."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import grouped_mm, scaled_dot_product_attention

from moesim.measure import fused

ATTENTION_BACKENDS = [
    SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH,
]  # fmt: skip


class Permutation(NamedTuple):
    """Between assignments in token order and rows sorted by their destination."""

    assignment_of_row: Tensor
    row_of_assignment: Tensor
    """[tokens, k]."""

    def spread(self, tokens: Tensor) -> Tensor:
        if not len(self.assignment_of_row):
            return tokens.new_empty(0, tokens.shape[1])
        return fused.spread(tokens.contiguous(), self.assignment_of_row, self.row_of_assignment.shape[1])

    def collect(self, rows: Tensor) -> Tensor:
        if not len(rows):
            return rows.new_zeros(len(self.row_of_assignment), rows.shape[1])
        return fused.collect(rows.contiguous(), self.row_of_assignment)

    def of_rows(self, by_assignment: Tensor) -> Tensor:
        """One number for each assignment, in the order of the rows."""
        return by_assignment.flatten().index_select(0, self.assignment_of_row)


def sort_assignments(destinations: Tensor, count: int) -> tuple[Permutation, Tensor]:
    """Sort [tokens, k] assignments by destination, and give the row at which each of `count` destinations ends.

    Those for the destination `count` come last. Unlike `bincount`, nothing here makes the host wait for the device.
    """
    ordered, assignment_of_row = destinations.flatten().int().sort(stable=True)
    rows = torch.arange(len(ordered), device=ordered.device)
    row_of_assignment = torch.empty_like(rows).scatter_(0, assignment_of_row, rows).view_as(destinations)
    every = torch.arange(count, dtype=torch.int32, device=ordered.device)
    return Permutation(assignment_of_row, row_of_assignment), torch.searchsorted(
        ordered, every, right=True, out_int32=True
    )


class _Permute(Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, assignment_of_row: Tensor, row_of_assignment: Tensor, spreads: bool
    ) -> Tensor:
        ctx.save_for_backward(assignment_of_row, row_of_assignment)
        ctx.spreads, order = spreads, Permutation(assignment_of_row, row_of_assignment)
        return order.spread(values) if spreads else order.collect(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        order = Permutation(*ctx.saved_tensors)
        return order.collect(gradient) if ctx.spreads else order.spread(gradient), None, None, None


def permute(tokens: Tensor, order: Permutation) -> Tensor:
    return _Permute.apply(tokens, *order, True)


def unpermute(rows: Tensor, order: Permutation) -> Tensor:
    return _Permute.apply(rows, *order, False)


def grouped_product(direction: str, rows: Tensor, other: Tensor, ends: Tensor) -> Tensor:
    """`other` is the [experts, out, in] weights, or for `wgrad` the input rows that belong to the gradient `rows`.

    In these layouts an expert's rows never lie along the contiguous axis, so their number needs no alignment.
    """
    if direction == "wgrad":
        return grouped_mm(rows.t(), other, offs=ends)
    return grouped_mm(rows, other.transpose(1, 2) if direction == "fwd" else other, offs=ends)


class _GroupedLinear(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, ends)
        return grouped_product("fwd", rows, weights, ends) if len(rows) else rows.new_empty(0, weights.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        (rows, weights, ends), gradient = ctx.saved_tensors, gradient.contiguous()
        if not len(rows):  # the GPU kernel is never given an empty tensor
            return torch.empty_like(rows), torch.zeros_like(weights), None
        return grouped_product("dgrad", gradient, weights, ends), grouped_product("wgrad", gradient, rows, ends), None


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return _GroupedLinear.apply(rows, weights, ends)


class _Swiglu(Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, gates: Tensor | None) -> Tensor:
        ctx.save_for_backward(both, gates)
        return fused.swiglu(both, gates)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        return fused.swiglu_gradient(gradient.contiguous(), *ctx.saved_tensors)


def swiglu(both: Tensor, gates: Tensor | None = None) -> Tensor:
    """The router's gates are applied here, where it costs no pass and the experts' outputs need not be saved."""
    return _Swiglu.apply(both, gates)


class _Rotary(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return fused.split_and_rotate(qkv, cos, sin, kv_heads)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        query, key, value = (each.contiguous() for each in gradients)
        return fused.rotate_back_and_join(query, key, value, *ctx.saved_tensors), None, None, None


def rotary(qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    return _Rotary.apply(qkv, cos, sin, kv_heads)


class _CrossEntropy(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        losses, log_total = fused.cross_entropy(logits, labels)
        ctx.save_for_backward(logits, labels, log_total)
        return losses

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        logits, labels, log_total = ctx.saved_tensors
        fused.overwrite_with_gradient(logits, labels, log_total, gradient.contiguous())
        return logits.detach(), None


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Each token's loss. Backward overwrites the logits, as the fused kernels of training frameworks do."""
    return _CrossEntropy.apply(logits, labels)


def preferred_attention() -> AbstractContextManager[Any]:
    return sdpa_kernel(ATTENTION_BACKENDS, set_priority=True)


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal, on [batch, heads, sequence, width]."""
    with preferred_attention():
        return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=key.shape[1] < query.shape[1])


@contextmanager
def saved_storages(module: torch.nn.Module) -> Iterator[dict[int, int]]:
    """Collects the bytes of each storage that forward saves for backward, the module's weights aside."""
    sizes: dict[int, int] = {}
    weights = {weight.untyped_storage()._cdata for weight in module.parameters()}

    def note(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage())._cdata not in weights:
            sizes[storage._cdata] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes
