"""Single kernels, the same ones that the layer and the step are made of."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import rms_norm

from moesim.measure import fused
from moesim.measure.bench import Bench, Run, Timing
from moesim.measure.operators import attention, grouped_product, preferred_attention, sort_assignments
from moesim.measure.suites.case import Case, chosen, ids_with, picks_per_expert, spaced

TOP_K = 8
_GEMMS = (
    [(256, 512, 256), (1024, 1024, 1024), (4096, 1536, 7168), (4096, 7168, 2048), (8192, 8192, 8192), (9216, 768, 640)],
    [
        *((128, 4096, 4096), (512, 7168, 1536), (640, 768, 12288), (2048, 2048, 512), (2304, 5120, 3072)),
        *((3072, 576, 7168), (4096, 18432, 7168), (6144, 3584, 1280), (8192, 28672, 4096), (20480, 1024, 4096)),
    ],
)  # fmt: skip
_ROUTERS = [(4096, 128, 4096), (8192, 32, 2048)]
# Experts, mean rows of each, inputs, outputs, skew.
_GROUPED = (
    [(4, 4096, 7168, 4096, 0), (16, 512, 1536, 4096, 0.6), (32, 128, 2048, 1536, 0), (8, 3072, 768, 2048, 0.6)],
    [(2, 8192, 4096, 14336, 0), (64, 256, 1024, 1024, 1), (8, 1024, 2880, 5760, 1), (48, 1536, 2048, 2816, 0.3)],
)
# Batch, length, heads, key heads, query width, value width.
_ATTENTION = (
    [(8, 1024, 16, 8, 64, 64), (2, 2048, 32, 8, 128, 128), (1, 8192, 32, 8, 128, 128), (1, 512, 8, 8, 128, 128)],
    [(1, 4096, 64, 4, 128, 128), (1, 4096, 128, 128, 192, 128), (1, 16384, 16, 8, 128, 128), (2, 4096, 64, 8, 64, 64)],
)


def gemm_run(bench: Bench, dtype: str, layout: str, m: int, n: int, k: int) -> Run:
    drawn = torch.float32 if dtype == "fp32" else torch.bfloat16
    left = bench.random(k, m, dtype=drawn).t() if layout[0] == "t" else bench.random(m, k, dtype=drawn)
    right = bench.random(n, k, dtype=drawn).t() if layout[1] == "t" else bench.random(k, n, dtype=drawn)
    if dtype != "fp8":
        return partial(torch.mm, left, right)
    left, right, one = left.to(torch.float8_e4m3fn), right.to(torch.float8_e4m3fn), torch.ones((), device=bench.device)
    return partial(torch._scaled_mm, left, right, one, one, out_dtype=torch.bfloat16)


def time_gemm(bench: Bench, dtype: str, layout: str, m: int, n: int, k: int) -> Timing:
    runs = [gemm_run(bench, dtype, layout, m, n, k) for _ in bench.copies(2 * (m * k + k * n + m * n))]
    return bench.time(*runs, launch="graph")


def gemms(bench: Bench) -> Iterator[Case]:
    kinds = [("bf16", layout) for layout in ("nt", "nn", "tn")]
    if bench.capability >= (8, 9):
        kinds.append(("fp8", "nt"))
    for (dtype, layout), shape in (*product(kinds, chosen(bench, *_GEMMS)), *product([("fp32", "nt")], _ROUTERS)):
        cells = {"dtype": dtype, "layout": layout, **dict(zip("mnk", map(bench.sized, shape), strict=True))}
        yield Case("gemm", cells, partial(_gemm, cells))


def _gemm(cells: dict[str, Any], bench: Bench) -> dict[str, float]:
    return time_gemm(bench, **cells).cells()


def grouped_run(bench: Bench, direction: str, counts: NDArray[np.int64], inputs: int, outputs: int) -> Run:
    rows, ends = int(counts.sum()), torch.tensor(counts.cumsum(), dtype=torch.int32, device=bench.device)
    other = bench.random(rows, inputs) if direction == "wgrad" else bench.random(len(counts), outputs, inputs)
    return partial(
        grouped_product, direction, bench.random(rows, inputs if direction == "fwd" else outputs), other, ends
    )


def grouped_gemms(bench: Bench) -> Iterator[Case]:
    for (experts, *sizes, skew), direction in product(chosen(bench, *_GROUPED), ("fwd", "dgrad", "wgrad")):
        rows, inputs, outputs = (bench.sized(int(size)) for size in sizes)
        counts = picks_per_expert(rows * int(experts), 1, int(experts), skew)
        cells = {"dtype": "bf16", "direction": direction, "in_features": inputs, "out_features": outputs}
        cells["tokens_per_expert"] = spaced(counts)
        yield Case("grouped_gemm", cells, partial(_grouped, direction, counts, inputs, outputs))


def _grouped(direction: str, counts: NDArray[np.int64], inputs: int, outputs: int, bench: Bench) -> dict[str, float]:
    copies = bench.copies(2 * (len(counts) * inputs * outputs + counts.sum() * (inputs + outputs)))
    runs = [grouped_run(bench, direction, counts, inputs, outputs) for _ in copies]
    return bench.time(*runs, launch=bench.experts_launch).cells()


def attention_inputs(
    bench: Bench, batch: int, seq_len: int, heads: int, kv_heads: int, qk_dim: int, v_dim: int
) -> list[Tensor]:
    """Laid out by token, as a projection leaves them."""
    shapes = ((heads, qk_dim), (kv_heads, qk_dim), (kv_heads, v_dim))
    return [bench.random(batch, seq_len, *shape).transpose(1, 2).requires_grad_() for shape in shapes]


def attentions(bench: Bench) -> Iterator[Case]:
    for batch, length, *rest in chosen(bench, *_ATTENTION):
        sizes = (batch, bench.sized(length), *(size if bench.on_gpu else size // 4 for size in rest))
        cells = dict(zip(("batch", "seq_len", "heads", "kv_heads", "qk_dim", "v_dim"), sizes, strict=True))
        if bench.on_gpu or cells["qk_dim"] == cells["v_dim"]:  # the CPU has no fused kernel for unequal widths
            yield Case("attention", cells, partial(_attention, cells))


def _attention(cells: dict[str, int], bench: Bench) -> dict[str, Any]:
    query, key, value = inputs = attention_inputs(bench, **cells)
    with preferred_attention():
        backend = torch._fused_sdp_choice(query, key, value, is_causal=True, enable_gqa=key.shape[1] < query.shape[1])
    forward, output = bench.time(partial(attention, *inputs), launch="queued"), attention(*inputs)
    run = partial(torch.autograd.grad, output, inputs, torch.randn_like(output), retain_graph=True)
    backward = bench.time(run, launch="queued")
    name = SDPBackend(backend).name.removesuffix("_ATTENTION").lower()
    return {"backend": name, **forward.cells("fwd_us"), **backward.cells("bwd_us")} | {
        "spread": max(forward.spread, backward.spread)
    }


def _permutation(bench: Bench, tokens: int) -> Any:
    ids = ids_with(picks_per_expert(tokens, TOP_K, 8 * TOP_K, 0), TOP_K)
    return sort_assignments(torch.tensor(ids, device=bench.device), 8 * TOP_K)[0]


def _adam(bench: Bench, rows: int, columns: int) -> Run:
    master, mean, variance = (bench.random(rows * columns, dtype=torch.float32).abs() for _ in range(3))
    clip, rate = (torch.full((), value, device=bench.device) for value in (1.0, 1e-4))
    return partial(fused.adam, master, bench.random(rows * columns), mean, variance, clip, rate)


# The least bytes moved for each of rows x columns, and how to set the kernel up.
MEMORY_OPS: dict[str, tuple[int, Callable[[Bench, int, int], Run]]] = {
    "copy": (4, lambda b, rows, width: partial(torch.mul, b.random(rows, width), 1)),
    "add": (6, lambda b, rows, width: partial(torch.add, b.random(rows, width), b.random(rows, width))),
    "rmsnorm": (4, lambda b, rows, width: partial(rms_norm, b.random(rows, width), [width], b.random(width))),
    "swiglu": (6, lambda b, rows, width: partial(fused.swiglu, b.random(rows, 2 * width), None)),
    "swiglu_bwd": (
        10,
        lambda b, rows, width: partial(fused.swiglu_gradient, b.random(rows, width), b.random(rows, 2 * width), None),
    ),
    "permute_top8": (18, lambda b, rows, width: partial(_permutation(b, rows).spread, b.random(rows, width))),
    "unpermute_top8": (
        18,
        lambda b, rows, width: partial(_permutation(b, rows).collect, b.random(TOP_K * rows, width)),
    ),
    "fused_adam": (26, _adam),
}


def memory_ops(bench: Bench) -> Iterator[Case]:
    # Widths cost a compilation each, and rows do not. The first shape steers it, so it is a large one.
    shapes = chosen(bench, [(32768, 2048), (4096, 2048), (256, 2048)], [(16384, 7168), (2048, 7168), (8192, 1024)])
    for op, shape in product(MEMORY_OPS, shapes):
        rows, columns = map(bench.sized, shape)
        cells = {"op": op, "rows": rows, "columns": columns, "least_bytes": MEMORY_OPS[op][0] * rows * columns}
        yield Case("memory_ops", cells, partial(_memory_op, cells))


def _memory_op(cells: dict[str, Any], bench: Bench) -> dict[str, float]:
    make = partial(MEMORY_OPS[cells["op"]][1], bench, cells["rows"], cells["columns"])
    return bench.time(*(make() for _ in bench.copies(cells["least_bytes"])), launch="graph").cells()
