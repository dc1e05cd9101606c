"""Memory-bound kernels. `torch.compile` fuses each into one pass: by default on a GPU, and on request on a CPU.

They compute in FP32 and know nothing of autograd: `operators` pairs each with its gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn.functional import silu

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
MAX_SHAPES = 256
ADAM_BETAS = (0.9, 0.95)
ADAM_EPSILON = 1e-8
_fused_devices: tuple[str, ...] = ("cuda",)


@contextmanager
def fusing(on: bool) -> Iterator[None]:
    """On every device, or on none. It is global, since autograd has threads of its own."""
    global _fused_devices
    before, _fused_devices = _fused_devices, ("cuda", "cpu") if on else ()
    try:
        yield
    finally:
        _fused_devices = before


@cache
def _compiled(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(kernel, dynamic=False, fullgraph=True)


def fused(kernel: Kernel) -> Kernel:
    """Compiled once for each width. The number of rows stays open, since routing changes it at every call."""

    @wraps(kernel)
    @torch.no_grad()
    def run(*arguments: Any) -> Any:
        if arguments[0].device.type not in _fused_devices:
            return kernel(*arguments)
        # `data` is a tensor of its own, so that neither autograd's flags nor a view's base cause a new compilation.
        bare = [each.data if isinstance(each, Tensor) else each for each in arguments]
        for each in bare:
            if isinstance(each, Tensor) and each.ndim:
                torch._dynamo.maybe_mark_dynamic(each, 0)
        if torch._dynamo.config.recompile_limit < MAX_SHAPES:  # each thread may have its own setting
            torch._dynamo.config.recompile_limit = MAX_SHAPES
        return _compiled(kernel)(*bare)

    return cast(Kernel, run)


@fused
def spread(tokens: Tensor, assignment_of_row: Tensor, top_k: int) -> Tensor:
    """Copy each token to the rows of its assignments."""
    return tokens[assignment_of_row.int().div(top_k, rounding_mode="trunc")]


@fused
def collect(rows: Tensor, row_of_assignment: Tensor) -> Tensor:
    """Sum each token's rows. `row_of_assignment` is [tokens, k], and points past the last row where dropped."""
    kept, row = row_of_assignment < rows.shape[0], row_of_assignment.clamp(max=rows.shape[0] - 1)
    # A written-out sum becomes one element-wise kernel, where a reduction over k would read with a stride.
    parts = [torch.where(kept[:, k, None], rows[row[:, k]].float(), 0) for k in range(row.shape[1])]
    return sum(parts[1:], parts[0]).to(rows.dtype)


@fused
def swiglu(both: Tensor, gates: Tensor | None) -> Tensor:
    switch, value = both.float().chunk(2, 1)
    active = silu(switch) * value
    return (active if gates is None else active * gates[:, None]).to(both.dtype)


@fused
def swiglu_gradient(gradient: Tensor, both: Tensor, gates: Tensor | None) -> tuple[Tensor, Tensor | None]:
    (switch, value), outer = both.float().chunk(2, 1), gradient.float()
    sigmoid = torch.sigmoid(switch)
    ungated = torch.cat([outer * value * sigmoid * (1 + switch * (1 - sigmoid)), outer * switch * sigmoid], 1)
    if gates is None:
        return ungated.to(both.dtype), None
    # Summing over the whole width, with the switch masked out, lets both results come from one kernel.
    is_value = torch.arange(both.shape[1], device=both.device) >= value.shape[1]
    return (ungated * gates[:, None]).to(both.dtype), (ungated * both.float() * is_value).sum(1)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """With no `cat`, which inside another would be written to memory."""
    halves, sign = heads.float().unflatten(-1, (2, -1)), torch.arange(2, device=heads.device)[:, None] * 2 - 1
    return (halves * cos[..., None, :] + halves.flip(-2) * sign * sin[..., None, :]).flatten(-2).to(heads.dtype)


@fused
def split_and_rotate(qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """From [tokens, all heads, width]. Values are copied, or attention would keep the whole input alive."""
    query, key, value = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    return _rotated(query, cos, sin), _rotated(key, cos, sin), value.contiguous()


@fused
def rotate_back_and_join(query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.cat([_rotated(query, cos, -sin), _rotated(key, cos, -sin), value], 1)


@fused
def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and the logarithm of its softmax's denominator."""
    log_total = logits.float().logsumexp(1)
    return log_total - logits.gather(1, labels[:, None])[:, 0].float(), log_total


@fused
def overwrite_with_gradient(logits: Tensor, labels: Tensor, log_total: Tensor, gradient: Tensor) -> None:
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    logits.copy_(((logits.float() - log_total[:, None]).exp() - is_label.float()) * gradient[:, None])


@fused
def squared_norm(values: Tensor) -> Tensor:
    return values.float().square().sum()


@fused
def adam(master: Tensor, gradient: Tensor, mean: Tensor, variance: Tensor, clip: Tensor, rate: Tensor) -> None:
    """`rate` includes the correction of the moments' bias."""
    clipped = gradient.float() * clip
    mean.mul_(ADAM_BETAS[0]).add_(clipped * (1 - ADAM_BETAS[0]))
    variance.mul_(ADAM_BETAS[1]).add_(clipped.square() * (1 - ADAM_BETAS[1]))
    master.sub_(rate * mean / (variance.sqrt() + ADAM_EPSILON))
