"""The MoE layer: a router, SwiGLU experts on grouped GEMMs behind two all-to-alls, and shared experts."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import linear

from moesim.base.errors import InputError
from moesim.measure.exchange import Peers, Transfer
from moesim.measure.operators import grouped_linear, permute, sort_assignments, swiglu, unpermute
from moesim.measure.router import Router, RouterOptions
from moesim.model.architecture import Model
from moesim.routing.capacity import NO_EXPERT
from moesim.routing.placement import Placement, resolve_placement

# Grouped GEMMs need rows of a multiple of 16 bytes, and give each expert a thread of one block.
WIDTH_MULTIPLE = 8
MAX_LOCAL_EXPERTS = 1023


class Weights:
    """Draws weights from a seed, so that every rank builds the same ones."""

    def __init__(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.bfloat16, seed: int = 0) -> None:
        self.device, self.dtype, self.seed = torch.device(device), dtype, seed

    def part(self, number: int) -> "Weights":
        return Weights(self.device, self.dtype, int(np.random.SeedSequence([self.seed, number]).generate_state(1)[0]))

    def draw(self, outputs: int, inputs: int) -> Tensor:
        random = torch.Generator(self.device).manual_seed(self.seed)
        weight = torch.empty(outputs, inputs, device=self.device, dtype=self.dtype)
        return weight.normal_(std=inputs**-0.5, generator=random)


class Mlp(nn.Module):
    def __init__(self, hidden: int, width: int, weights: Weights) -> None:
        super().__init__()
        self.up = nn.Parameter(weights.part(0).draw(2 * width, hidden))
        self.down = nn.Parameter(weights.part(1).draw(hidden, width))

    def forward(self, tokens: Tensor) -> Tensor:
        return linear(swiglu(linear(tokens, self.up)), self.down)


class Replay(NamedTuple):
    """Assignments that take the place of the router's own. `MoeLayer.replay` makes one."""

    ids: Tensor
    has_gaps: bool


class Output(NamedTuple):
    values: Tensor
    ids: Tensor
    """[tokens, k]: the experts that processed each token; -1 for a dropped assignment."""
    losses: dict[str, Tensor]


class MoeLayer(nn.Module):
    """One rank's part of the `moe_layer`-th MoE layer of `model`. Without `peers` it holds every expert.

    Tokens take the replicas of an expert in turn, and each replica gets the gradient of its own tokens. `upcycled`
    experts start as copies of one MLP: a given one, or with True a random one.
    """

    slots_of: Tensor
    replicas: Tensor

    def __init__(
        self,
        model: Model,
        weights: Weights | None = None,
        options: RouterOptions | None = None,
        peers: Peers | None = None,
        placement: Placement | str = "contiguous",
        moe_layer: int = 0,
        upcycled: Mlp | Literal[True] | None = None,
    ) -> None:
        super().__init__()
        weights, self.model, self.peers = weights or Weights(), model, peers
        rank, ranks = (peers.group.rank(), peers.group.size()) if peers else (0, 1)
        _check(model, ranks)
        slots = resolve_placement(placement, model, ranks).of_layer(moe_layer)
        self.slot_count, self.local_experts = len(slots), slots.reshape(ranks, -1)[rank].tolist()
        self.in_order = np.array_equal(slots, np.arange(model.experts))
        for name, table in zip(("slots_of", "replicas"), _replica_tables(slots), strict=True):
            self.register_buffer(name, torch.tensor(table, device=weights.device), persistent=False)

        self.router = Router(model, options or RouterOptions(), weights.part(0).draw(model.experts, model.hidden))
        self.shared = Mlp(model.hidden, model.shared_total_width, weights.part(1)) if model.shared_experts else None
        held, sizes = len(self.local_experts), (model.hidden, model.expert_width)
        self.up = nn.Parameter(self.router.weight.new_empty(held, 2 * model.expert_width, model.hidden))
        self.down = nn.Parameter(self.router.weight.new_empty(held, *sizes))
        if isinstance(upcycled, Mlp) and upcycled.down.shape != sizes:
            raise InputError(f"the MLP to upcycle is {tuple(upcycled.down.shape)}, not {sizes}. Change expert_width.")
        for at, expert in enumerate(self.local_experts):
            mlp = upcycled if isinstance(upcycled, Mlp) else Mlp(*sizes, weights.part(2 if upcycled else 2 + expert))
            self.up.data[at], self.down.data[at] = mlp.up.data, mlp.down.data

    def replay(self, ids: NDArray[np.integer]) -> Replay:
        """From this rank's [tokens, k] of a trace, as `trace.ids[start:stop, layer]`. An unknown id is no expert."""
        if ids.ndim != 2 or ids.shape[1] != self.model.top_k:
            raise InputError(f"ids to replay have the shape {ids.shape}. Give [tokens, {self.model.top_k}].")
        known = (ids >= 0) & (ids < self.model.experts)
        on_device = torch.from_numpy(np.where(known, ids.astype(np.int64), NO_EXPERT)).to(self.up.device)
        return Replay(on_device, not known.all())

    def forward(self, inputs: Tensor, replay: Replay | None = None) -> Output:
        """`inputs` is [sequences, tokens, hidden], or [tokens, hidden] for one sequence."""
        return self.overlapped([inputs], [replay])[0]

    def overlapped(self, inputs: Sequence[Tensor], replays: Sequence[Replay | None] = ()) -> list[Output]:
        """Several micro-batches, each computing while the other's tokens travel. One `backward` overlaps likewise."""
        passes = [self._pass(*each) for each in zip(inputs, replays or [None] * len(inputs), strict=True)]
        return [output for turn in zip(*passes, strict=True) for output in turn if output]

    def _pass(self, inputs: Tensor, replay: Replay | None) -> Iterator[Output | None]:
        """Yields None whenever it has started a transfer, and last its output."""
        tokens = inputs.flatten(0, -2)
        if replay and len(replay.ids) != len(tokens):
            raise InputError(f"the replay holds {len(replay.ids)} tokens, but the input {len(tokens)}. Give as many.")
        choice = self.router(tokens, inputs.shape[:-2].numel(), replay.ids if replay else None)
        has_gaps = bool(self.router.options.capacity_factor or (replay and replay.has_gaps))
        order, ends = sort_assignments(self._slots(choice.ids, has_gaps), self.slot_count)
        if has_gaps:
            order = order._replace(assignment_of_row=order.assignment_of_row[: int(ends[-1])])
        rows, gates = permute(tokens, order), order.of_rows(choice.gates)
        shared = self.shared(tokens) if self.shared else None
        if self.peers is None:
            rows = self._experts(rows, gates, ends)
        else:
            counts = ends.diff(prepend=ends.new_zeros(1)).view(-1, len(self.local_experts))
            arriving = self.peers.swap_counts(counts)
            sent, received = torch.stack([counts, arriving]).sum(2).tolist()  # the host waits here
            transfer = Transfer(self.peers, sent, received, rows, gates)
            del rows, gates
            yield None
            transfer = Transfer(self.peers, received, sent, self._serve(*transfer.wait(), arriving))  # type: ignore[call-arg]
            yield None
            (rows,) = transfer.wait()
        values = unpermute(rows, order)
        yield Output((values if shared is None else values + shared).view_as(inputs), choice.ids, choice.losses)

    def _slots(self, ids: Tensor, has_gaps: bool) -> Tensor:
        """The slot of each assignment, and one past the last for what is no expert."""
        slots = ids
        if not self.in_order:
            experts = ids.clamp(min=0)
            slots = self.slots_of[experts, torch.arange(len(ids), device=ids.device)[:, None] % self.replicas[experts]]
        return torch.where(ids < 0, self.slot_count, slots) if has_gaps else slots

    def _serve(self, rows: Tensor, gates: Tensor, arriving: Tensor) -> Tensor:
        """Rows arrive by rank, and the grouped GEMMs need them by expert."""
        ranks, held = arriving.shape
        if 1 in (ranks, held):
            return self._experts(rows, gates, arriving.sum(0).cumsum(0).int())
        every_row = torch.arange(len(rows), device=rows.device)
        slots = torch.searchsorted(arriving.flatten().cumsum(0), every_row, right=True) % held
        order, ends = sort_assignments(slots[:, None], held)
        return unpermute(self._experts(permute(rows, order), order.of_rows(gates), ends), order)

    def _experts(self, rows: Tensor, gates: Tensor, ends: Tensor) -> Tensor:
        return grouped_linear(swiglu(grouped_linear(rows, self.up, ends), gates), self.down, ends)


def _check(model: Model, ranks: int) -> None:
    if not model.experts or not model.gated:
        raise InputError(f"the layer has SwiGLU experts, and {model.name} has none. Choose a gated MoE model.")
    if extra := [name for name in ("latent_width", "zero_experts") if getattr(model, name)]:
        raise InputError(f"the layer has no {' or '.join(extra)}, which {model.name} has. Choose another model.")
    if model.hidden % WIDTH_MULTIPLE or model.expert_width % WIDTH_MULTIPLE:
        raise InputError(
            f"hidden = {model.hidden} and expert_width = {model.expert_width}. Make both multiples of {WIDTH_MULTIPLE}."
        )
    if model.experts > MAX_LOCAL_EXPERTS * ranks:
        raise InputError(f"{model.experts} experts put over {MAX_LOCAL_EXPERTS} on a rank. Use more ranks.")


def _replica_tables(slots: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """[experts, most replicas] of slots, and the number of replicas of each expert."""
    replicas = np.bincount(slots)
    turn = np.arange(replicas.max()) % replicas[:, None]
    return np.argsort(slots, kind="stable")[(replicas.cumsum() - replicas)[:, None] + turn], replicas
