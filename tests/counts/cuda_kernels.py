"""Stand-ins for what needs a GPU: fused kernels, which keep and lay out what CUDA's do, and a process group."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore


@torch.library.custom_op("counts::rms_norm", mutates_args=())
def _rms_norm(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    scale = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return (x * scale * weight).to(x.dtype), scale


@torch.library.custom_op("counts::rms_norm_backward", mutates_args=())
def _rms_norm_backward(gradient: Tensor, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return torch.ones_like(x)


@torch.library.custom_op("counts::rms_norm_weight_backward", mutates_args=())
def _rms_norm_weight_backward(gradient: Tensor, x: Tensor, scale: Tensor) -> Tensor:
    return x.new_ones(x.shape[-1])


def _keep_for_norm(ctx, inputs, output):
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, output[1])


def _norm_gradients(ctx, gradient, _):
    x, weight, scale = ctx.saved_tensors
    gradient = gradient.contiguous()
    return _rms_norm_backward(gradient, x, weight, scale), _rms_norm_weight_backward(gradient, x, scale)


_rms_norm.register_autograd(_norm_gradients, setup_context=_keep_for_norm)


@torch.library.custom_op("counts::attention", mutates_args=())
def _attention(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    output = torch.empty_like(query[..., : value.shape[-1]]).normal_(std=0.1)
    return output, query.new_zeros(query.shape[:-1], dtype=torch.float32)


@torch.library.custom_op("counts::attention_backward", mutates_args=())
def _attention_backward(gradient: Tensor, kept: list[Tensor]) -> list[Tensor]:
    return [torch.ones_like(tensor) for tensor in kept[:3]]


def _keep_for_attention(ctx, inputs, output):
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, *output)


def _attention_gradients(ctx, gradient, _):
    return tuple(_attention_backward(gradient, list(ctx.saved_tensors)))


_attention.register_autograd(_attention_gradients, setup_context=_keep_for_attention)


def attention(query, key, value, *_, **__):
    """Flash attention: it keeps its inputs, its output and one FP32 log-sum-exp for each query and head."""
    return _attention(query, key, value)[0]


def rms_norm(x, _shape, weight, *_, **__):
    """`F.rms_norm` on CUDA from PyTorch 2.9: one kernel forward, and one for each of its two gradients."""
    return _rms_norm(x.contiguous(), weight)[0]


@contextmanager
def as_on_cuda():
    with patch.multiple(torch.nn.functional, rms_norm=rms_norm, scaled_dot_product_attention=attention):
        yield


@contextmanager
def one_rank_of(ranks: int):
    """A process group without peers, in which an all-to-all returns what was sent."""
    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        yield torch.distributed.group.WORLD
    finally:
        torch.distributed.destroy_process_group()
