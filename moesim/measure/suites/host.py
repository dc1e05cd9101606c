"""The host's time to launch operators, forward and backward, on tensors so small that the device always waits."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from moesim.measure.bench import Bench
from moesim.measure.operators import swiglu
from moesim.measure.suites.case import Case

WIDTH = 16
CHAIN = 16  # operators in a row, so that starting autograd counts for little

# Each keeps the shape of its values, and takes weights of the shapes beside it.
_OPERATORS: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "linear": (linear, [(WIDTH, WIDTH)]),
    "norm": (lambda values, weight: rms_norm(values, [WIDTH], weight), [(WIDTH,)]),
    "mlp": (lambda values, up, down: linear(swiglu(linear(values, up)), down), [(2 * WIDTH, WIDTH), (WIDTH, WIDTH)]),
}


def launches(bench: Bench) -> Iterator[Case]:
    for operator in _OPERATORS:
        yield Case("launch", {"operator": operator}, partial(_chain, operator))
    if bench.on_gpu:
        yield Case("launch", {"operator": "sync"}, _sync)


def _chain(operator: str, bench: Bench) -> dict[str, float]:
    (apply, shapes), first = _OPERATORS[operator], bench.random(WIDTH, WIDTH).requires_grad_()
    weights = [[(bench.random(*shape) / WIDTH**0.5).requires_grad_() for shape in shapes] for _ in range(CHAIN)]

    def run() -> None:
        values = first
        for own in weights:
            values = apply(values, *own)
        torch.autograd.grad(values, [first, *(weight for own in weights for weight in own)], first)

    timing = bench.time(run)
    return timing._replace(seconds=timing.seconds / CHAIN).cells()


def _sync(bench: Bench) -> dict[str, float]:
    """What the layer does between its counts being ready and its dispatch."""
    counts = torch.ones(8, 8, dtype=torch.int32, device=bench.device)
    return bench.time(lambda: torch.stack([counts, counts]).sum(2).tolist()).cells()
