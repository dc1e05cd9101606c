"""A small MoE transformer and its training step, built from the operators that the simulator describes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, rms_norm

from moesim.base.errors import InputError
from moesim.measure import fused
from moesim.measure.exchange import Peers
from moesim.measure.layer import MoeLayer, Output, Replay, Weights
from moesim.measure.operators import attention, cross_entropy, rotary
from moesim.measure.router import RouterOptions
from moesim.model.architecture import Model

ROPE_BASE = 10_000
NORM_EPSILON = 1e-6
MAX_GRADIENT_NORM = 1.0
_BUILT = (
    *("name", "layers", "hidden", "vocab", "heads", "kv_heads", "head_dim", "dense_width", "experts", "top_k"),
    *("expert_width", "shared_experts", "shared_width", "groups", "top_groups", "score"),
)


class Loss(NamedTuple):
    language: Tensor
    balancing: Tensor | int
    ids: list[Tensor]
    """The assignments of each layer."""


def _ones(width: int, weights: Weights) -> nn.Parameter:
    return nn.Parameter(torch.ones(width, device=weights.device, dtype=weights.dtype))


def _norm(values: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(values, weight.shape, weight, NORM_EPSILON)


class Block(nn.Module):
    def __init__(self, model: Model, weights: Weights, options: RouterOptions | None, peers: Peers | None) -> None:
        super().__init__()
        self.model = model
        self.attention_norm, self.moe_norm = _ones(model.hidden, weights), _ones(model.hidden, weights)
        self.qkv = nn.Parameter(weights.part(0).draw((model.heads + 2 * model.key_heads) * model.qk_dim, model.hidden))
        self.output = nn.Parameter(weights.part(1).draw(model.hidden, model.heads * model.qk_dim))
        self.moe = MoeLayer(model, weights.part(2), options, peers)

    def forward(self, stream: Tensor, cos: Tensor, sin: Tensor, replay: Replay | None) -> Output:
        qkv = linear(_norm(stream, self.attention_norm), self.qkv).flatten(0, 1).unflatten(1, (-1, self.model.qk_dim))
        heads = [each.unflatten(0, stream.shape[:2]) for each in rotary(qkv, cos, sin, self.model.key_heads)]
        del qkv
        attended = attention(*(each.transpose(1, 2) for each in heads)).transpose(1, 2).flatten(2)
        stream = stream + linear(attended, self.output)
        output = self.moe(_norm(stream, self.moe_norm), replay)
        return output._replace(values=stream + output.values)


class Transformer(nn.Module):
    """Pre-norm, with rotary grouped-query attention and an MoE in every layer."""

    def __init__(
        self, model: Model, weights: Weights, options: RouterOptions | None = None, peers: Peers | None = None
    ) -> None:
        super().__init__()
        if extra := [name for name in model.given() if name not in _BUILT]:
            raise InputError(f"the transformer has no {', '.join(extra)}. Leave that out.")
        if len(model.moe_layer_ids) < model.layers:
            raise InputError("the transformer has no dense layers. Give it experts in every layer.")
        self.model, self.peers = model, peers
        self.table = nn.Parameter(weights.part(0).draw(model.vocab, model.hidden))
        self.head = nn.Parameter(weights.part(1).draw(model.vocab, model.hidden))
        self.final_norm = _ones(model.hidden, weights)
        self.blocks = nn.ModuleList(Block(model, weights.part(2 + at), options, peers) for at in range(model.layers))

    @property
    def moe_layers(self) -> list[MoeLayer]:
        return [module for module in self.modules() if isinstance(module, MoeLayer)]

    def forward(self, text: Tensor, replay: Replay | None = None) -> Loss:
        """Predicts each next token of [sequences, length + 1] ids. Every layer replays `replay`."""
        (sequences, length), half = text[:, 1:].shape, self.model.qk_dim // 2
        position = torch.arange(sequences * length, device=text.device) % length
        angles = position[:, None, None] * ROPE_BASE ** (torch.arange(half, device=text.device) / -half)
        cos, sin, stream = angles.cos(), angles.sin(), embedding(text[:, :-1], self.table)
        ids, balancing = [], []
        for block in self.blocks:
            stream, chosen, losses = block(stream, cos, sin, replay)
            ids.append(chosen)
            balancing += losses.values()
        logits = linear(_norm(stream, self.final_norm).flatten(0, 1), self.head)
        return Loss(cross_entropy(logits, text[:, 1:].flatten()).mean(), sum(balancing), ids)


class Trainer:
    """Adam with clipping, on FP32 master weights. Weights and gradients live in flat buffers, dense ones first.

    Every rank of the expert-parallel group has its own batch, and a copy of the dense weights.
    """

    def __init__(self, transformer: Transformer, learning_rate: float = 1e-4) -> None:
        self.transformer, self.learning_rate, self.steps = transformer, learning_rate, 0
        experts = dict.fromkeys(weight for layer in transformer.moe_layers for weight in (layer.up, layer.down))
        dense = [weight for weight in transformer.parameters() if weight not in experts]
        self.dense_count, sizes = sum(map(Tensor.numel, dense)), [weight.numel() for weight in (*dense, *experts)]
        self.weights = torch.cat([weight.data.flatten() for weight in (*dense, *experts)])
        self.gradients = torch.zeros_like(self.weights)
        parts = zip((*dense, *experts), self.weights.split(sizes), self.gradients.split(sizes), strict=True)
        for weight, values, gradient in parts:
            weight.data, weight.grad = values.view_as(weight), gradient.view_as(weight)
        self.master = self.weights.to(torch.float32, copy=True)
        self.mean, self.variance = torch.zeros_like(self.master), torch.zeros_like(self.master)

    @property
    def state(self) -> list[Tensor]:
        return [self.weights, self.gradients, self.master, self.mean, self.variance]

    def step(self, micro_batches: Sequence[Tensor], replay: Replay | None = None) -> list[Loss]:
        group = self.transformer.peers.group if self.transformer.peers else None
        losses = []
        for text in micro_batches:
            loss = self.transformer(text, replay)
            ((loss.language + loss.balancing) / (len(micro_batches) * (group.size() if group else 1))).backward()
            losses.append(Loss(loss.language.detach(), torch.as_tensor(loss.balancing).detach(), loss.ids))
        self._update(self._gradient_norm())
        for layer in self.transformer.moe_layers:
            if layer.router.options.bias_rate:
                layer.router.update_bias(group)
        return losses

    def _gradient_norm(self) -> Tensor:
        """Of the whole model, once the dense gradients are summed over the ranks."""
        dense, of_experts = self.gradients[: self.dense_count], fused.squared_norm(self.gradients[self.dense_count :])
        if peers := self.transformer.peers:
            peers.before_transfer()
            dist.all_reduce(dense, group=peers.group)
            dist.all_reduce(of_experts, group=peers.group)
        return (fused.squared_norm(dense) + of_experts).sqrt()

    def _update(self, norm: Tensor) -> None:
        self.steps += 1
        first, second = (1 - beta**self.steps for beta in fused.ADAM_BETAS)
        rate = torch.full_like(norm, self.learning_rate * second**0.5 / first)
        fused.adam(self.master, self.gradients, self.mean, self.variance, (MAX_GRADIENT_NORM / norm).clamp(max=1), rate)
        self.weights.copy_(self.master)
        self.gradients.zero_()
