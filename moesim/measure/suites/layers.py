"""Whole layers and whole steps. Calibration never sees them, and their shapes are not those of the kernels."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from moesim.base.schema import parse
from moesim.base.units import GIB
from moesim.measure.bench import Bench, Launch, Run
from moesim.measure.layer import MoeLayer, Weights
from moesim.measure.operators import saved_storages
from moesim.measure.router import RouterOptions
from moesim.measure.suites.case import Case, chosen, ids_with, picks_per_expert, spaced
from moesim.measure.transformer import Trainer, Transformer
from moesim.model.architecture import Model
from moesim.model.families.read import model_from_config

SKEW = 0.5
# Hidden, expert width, experts, top-k and tokens, after DeepSeek-V2-Lite, Qwen3-235B, DeepSeek-V3, Mixtral and Granite.
_LAYERS = (
    [(2048, 1408, 64, 6, 8192), (4096, 1536, 64, 8, 4096)],
    [(7168, 2048, 64, 8, 4096), (4096, 14336, 8, 2, 4096), (1024, 512, 32, 8, 16384)],
)
# Hidden, expert width, experts, top-k, sequence length, sequences in a micro-batch, and micro-batches.
_STEPS = ([(2048, 1408, 16, 6, 4096, 4, 2)], [(4096, 1536, 16, 8, 8192, 1, 4), (1024, 512, 32, 8, 2048, 16, 1)])
STEP_LAYERS = 4
VOCAB = 32768


def single_layers(bench: Bench) -> Iterator[Case]:
    for shape, skew in product(chosen(bench, *_LAYERS), (0, SKEW)):
        model, counts, cells = _layer_shape(bench, shape, skew, 1)
        yield Case("moe_layer", cells, partial(_single, model, counts))


def parallel_layers(bench: Bench) -> Iterator[Case]:
    for ep, shape, skew in product(bench.ranks.group_sizes(every=False) or [1], chosen(bench, *_LAYERS), (0, SKEW)):
        model, counts, cells = _layer_shape(bench, shape, skew, ep)
        for overlapped in (1, 2) if ep > 1 and not skew else (1,):
            run = partial(_time_layer, model, counts, ep, overlapped, "eager")
            yield Case("ep_layer", {"ep": ep, "micro_batches": overlapped, **cells}, run)


def _layer_shape(
    bench: Bench, shape: tuple[int, ...], skew: float, ep: int
) -> tuple[Model, NDArray[np.int64], dict[str, Any]]:
    hidden, width, experts, top_k, tokens = shape
    sizes = {"hidden": bench.sized(hidden), "expert_width": bench.sized(width)}
    sizes |= {"experts": ceil(experts / ep) * ep, "top_k": top_k}
    counts = picks_per_expert(bench.sized(tokens), top_k, sizes["experts"], skew)
    model = parse(Model, {"layers": 1, "vocab": 1, "heads": 1, **sizes})
    return model, counts, {**sizes, "tokens": bench.sized(tokens), "tokens_per_expert": spaced(counts)}


def _single(model: Model, counts: NDArray[np.int64], bench: Bench) -> dict[str, Any]:
    eager = {"note": "launched eagerly"} if bench.on_gpu and bench.experts_launch == "eager" else {}
    return _time_layer(model, counts, 1, 1, bench.experts_launch, bench) | eager


def _time_layer(
    model: Model, counts: NDArray[np.int64], ep: int, micro_batches: int, launch: Launch, bench: Bench
) -> dict[str, Any]:
    """Every rank replays assignments with the same `counts`."""
    layer = MoeLayer(model, Weights(bench.device), peers=bench.peers(ep))
    replay = layer.replay(ids_with(counts, model.top_k))
    inputs = [bench.random(len(replay.ids), model.hidden).requires_grad_() for _ in range(micro_batches)]
    gradients = [torch.randn_like(each) for each in inputs]

    def forward() -> list[torch.Tensor]:
        return [output.values for output in layer.overlapped(inputs, [replay] * micro_batches)]

    def forward_and_backward() -> object:
        return torch.autograd.grad(forward(), [*inputs, *layer.parameters()], gradients)

    alone, both = bench.time(forward, launch=launch), bench.time(forward_and_backward, launch=launch)
    with saved_storages(layer) as sizes:
        forward()
    saved = {"saved_bytes": int(bench.ranks.largest(sum(sizes.values())))}
    return alone.cells("fwd_us") | both.cells("fwd_bwd_us") | saved | {"spread": max(alone.spread, both.spread)}


def steps(bench: Bench) -> Iterator[Case]:
    gpus, head_dim = bench.ranks.size, 128 if bench.on_gpu else 16
    for hidden, width, experts, top_k, length, sequences, micro_batches in chosen(bench, *_STEPS):
        heads = bench.sized(hidden) // head_dim
        config = {
            "model_type": "mixtral",
            "num_hidden_layers": STEP_LAYERS,
            "hidden_size": bench.sized(hidden),
            "vocab_size": bench.sized(VOCAB),
            "num_attention_heads": heads,
            "num_key_value_heads": heads // 4,
            "intermediate_size": bench.sized(width),
            "num_local_experts": ceil(experts / gpus) * gpus,
            "num_experts_per_tok": top_k,
        }
        name = f"model-{config['hidden_size']}.json"
        cells = {
            "set": "measured",
            "model": name,
            "gpus": gpus,
            "framework": "pytorch",
            "precision": "bf16",
            "global_batch": sequences * micro_batches * gpus,
            "micro_batch": sequences,
            "seq_len": bench.sized(length),
            "tp": 1,
            "pp": 1,
            "ep": gpus,
            "zero": 0,
            "grad_precision": "bf16",
            "optimizer_precision": "fp32",
            "dispatcher": "alltoall",
            "a2a_overlap": "false",
            "dp_overlap": "false",
            "recompute": "none",
            "cuda_graphs": "none",
            "routing": "balanced",
        }
        build = partial(_training, model_from_config(config, name), micro_batches, sequences, bench.sized(length))
        files = {name: json.dumps(config, indent=2) + "\n"}
        yield Case("runs", cells, partial(_time_step, build), files, partial(_step_alone, build))


class Training(NamedTuple):
    step: Run
    state_bytes: int


def _training(model: Model, micro_batches: int, sequences: int, length: int, bench: Bench) -> Training:
    transformer = Transformer(
        model, Weights(bench.device), RouterOptions(expert_loss=0.01), bench.peers(bench.ranks.size)
    )
    trainer = Trainer(transformer)
    counts = picks_per_expert(sequences * length, model.top_k, model.experts, 0)
    text = torch.randint(model.vocab, (micro_batches, sequences, length + 1), device=bench.device)
    step = partial(trainer.step, list(text), transformer.moe_layers[0].replay(ids_with(counts, model.top_k)))
    return Training(step, sum(each.nbytes for each in trainer.state))


def _step_alone(build: Callable[[Bench], Training], bench: Bench) -> Run:
    return build(bench).step


def _time_step(build: Callable[[Bench], Training], bench: Bench) -> dict[str, float]:
    step, state_bytes = build(bench)
    timing = bench.time(step)
    peak_gib = (state_bytes + bench.peak_bytes(step)) / GIB
    return {"step_time_s": round(timing.seconds, 6), "peak_allocated_gib": round(peak_gib, 6), "spread": timing.spread}
