"""The FP32 router: top-k within group limits, a balancing bias, the auxiliary losses, and capacity."""

from typing import Literal, NamedTuple

import torch
import torch.distributed as dist
from pydantic import Field
from torch import Tensor, nn

from moesim.base.errors import InputError
from moesim.base.schema import NonNegative, Positive, Record, parse
from moesim.measure.operators import sort_assignments
from moesim.model.architecture import Model
from moesim.routing.capacity import NO_EXPERT
from moesim.routing.demand import capacity_rows
from moesim.routing.spec import Routing


class RouterOptions(Record):
    """The scores, top-k and groups are the model's. A loss is off while its coefficient is 0."""

    group_score: Literal["top2", "max"] = Field("top2", description="A group's merit: DeepSeek-V3's, or V2's.")
    normalise_gates: bool = Field(True, description="A token's gates sum to 1.")
    bias_rate: NonNegative = Field(0, description="The step by which `update_bias` moves each expert's bias.")
    expert_loss: NonNegative = Field(0, description="Balances experts over the micro-batch.")
    device_loss: NonNegative = Field(0, description="Balances the assignments of the model's groups.")
    communication_loss: NonNegative = Field(0, description="Balances the tokens that each group receives.")
    sequence_loss: NonNegative = Field(0, description="Balances experts within each sequence.")
    z_loss: NonNegative = Field(0, description="Keeps the logits small.")
    capacity_factor: Positive | None = Field(
        None, description="Assignments past this share are dropped; None for dropless."
    )


class Choice(NamedTuple):
    ids: Tensor
    """[tokens, k], best first; -1 where an assignment is dropped."""
    gates: Tensor
    losses: dict[str, Tensor]
    """Those that are on, times their coefficients."""


class Router(nn.Module):
    bias: Tensor
    load: Tensor

    def __init__(self, model: Model, options: RouterOptions, weight: Tensor) -> None:
        super().__init__()
        if model.groups == 1 and (options.device_loss or options.communication_loss):
            raise InputError("device_loss and communication_loss balance groups of experts. Set the model's groups.")
        self.model, self.options, self.weight = model, options, nn.Parameter(weight)
        self.capacity = parse(Routing, {"capacity_factor": options.capacity_factor})
        self.register_buffer("bias", torch.zeros(model.experts, device=weight.device))
        self.register_buffer("load", torch.zeros(model.experts, device=weight.device), persistent=False)

    def forward(self, tokens: Tensor, sequences: int = 1, replayed: Tensor | None = None) -> Choice:
        """`replayed` ids take the place of the router's own, which it still works out so that it costs the same."""
        logits = tokens.float() @ self.weight.float().t()
        scores = logits.softmax(1) if self.model.score == "softmax" else logits.sigmoid()
        ids = self.select(scores.detach())
        if replayed is None:
            gates = scores.gather(1, ids)
        else:
            ids, gates = replayed, scores.gather(1, replayed.clamp(min=0)) * (replayed >= 0)
        if self.options.normalise_gates and self.model.top_k > 1:  # a lone gate of 1 would have no gradient
            gates = gates / (gates.sum(1, keepdim=True) + 1e-20)
        if self.options.bias_rate and self.training:
            self.load += self._chosen(ids).sum(0)
        losses = self._losses(logits, scores, ids, sequences)
        return Choice(self._within_capacity(ids), gates, losses)

    def select(self, scores: Tensor) -> Tensor:
        model = self.model
        scores = scores + self.bias
        if model.top_groups < model.groups:
            grouped = scores.view(len(scores), model.groups, -1)
            best = min(2 if self.options.group_score == "top2" else 1, grouped.shape[2])
            merit = grouped.topk(best).values.sum(2)
            penalty = torch.full_like(merit, -torch.inf).scatter_(1, merit.topk(model.top_groups).indices, 0)
            scores = (grouped + penalty[..., None]).flatten(1)
        return scores.topk(model.top_k).indices

    def update_bias(self, group: dist.ProcessGroup | None = None) -> None:
        """Once a step: lower the bias of experts that were busier than the mean in `group`, and raise the others'."""
        if group is not None:
            dist.all_reduce(self.load, group=group)
        self.bias += self.options.bias_rate * (self.load.mean() - self.load).sign()
        self.load.zero_()

    def _chosen(self, ids: Tensor) -> Tensor:
        """[tokens, experts] of ones and zeros."""
        chosen = torch.zeros(len(ids), self.model.experts, device=ids.device)
        return chosen.scatter_add_(1, ids.clamp(min=0), (ids >= 0).float())

    def _losses(self, logits: Tensor, scores: Tensor, ids: Tensor, sequences: int) -> dict[str, Tensor]:
        """Each balancing loss weighs mean scores by load, which is 1 where it is even (DeepSeek-V2 and V3)."""
        model, options = self.model, self.options
        losses = {"z_loss": logits.logsumexp(1).square().mean()} if options.z_loss else {}
        if options.expert_loss or options.device_loss or options.communication_loss or options.sequence_loss:
            chosen = self._chosen(ids)
            shares = scores if model.score == "softmax" else scores / scores.sum(1, keepdim=True)
            load = chosen.view(sequences, -1, model.experts).mean(1) * (model.experts / model.top_k)
            share = shares.view(sequences, -1, model.experts).mean(1)
            if options.sequence_loss:
                losses["sequence_loss"] = (load * share).sum(1).mean()
            load, share = load.mean(0).view(model.groups, -1), share.mean(0).view(model.groups, -1)
            if options.expert_loss:
                losses["expert_loss"] = (load * share).sum()
            if options.device_loss:
                losses["device_loss"] = (load.mean(1) * share.sum(1)).sum()
            if options.communication_loss:
                reached = chosen.view(len(ids), model.groups, -1).amax(2).mean(0) * (model.groups / model.top_groups)
                losses["communication_loss"] = (reached * share.sum(1)).sum()
        return {name: getattr(options, name) * loss for name, loss in losses.items()}

    def _within_capacity(self, ids: Tensor) -> Tensor:
        """Each expert keeps its first assignments in token order."""
        if (capacity := capacity_rows(self.capacity, self.model, len(ids))) is None:
            return ids
        order, ends = sort_assignments(ids + 1, self.model.experts)  # what is no expert comes first, so ends are starts
        return torch.where(order.row_of_assignment - ends[ids.clamp(min=0)] < capacity, ids, NO_EXPERT)
