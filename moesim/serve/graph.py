"""The tasks of one serving step: the forward pass of training's layers, as an inference engine runs it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from moesim.model.architecture import Model
from moesim.model.blocks import model_blocks, table_parameters
from moesim.model.layers.part import Cache
from moesim.model.operators import Operator, Shard
from moesim.model.tasks import (
    BF16_BYTES,
    FP32_BYTES,
    KV_BYTES,
    WEIGHT_BYTES,
    Attention,
    Collective,
    DecodeAttention,
    EngineGemm,
    Gemm,
    IndexScores,
    Memory,
    PrefillAttention,
    Scan,
    Sequences,
    SparseAttention,
    Task,
)

Tasks = tuple[tuple[Task, int], ...]
"""Each with the number of times that it runs in a step."""
_SEES_CONTEXT = (Attention, DecodeAttention, SparseAttention, IndexScores, Scan)
_ALWAYS_BF16 = ("router", "k up projection", "v up projection")
_LATENTS = ("q down projection", "kv down projection")
SAMPLING_PASSES = 3


class Precisions(NamedTuple):
    """Of the weights, as kernels name them, and of the KV cache."""

    attention: str
    mlps: str
    experts: str
    kv_cache: str


def precisions_of(model: Model, weights: str, kv_cache: str, blockwise: bool) -> Precisions:
    """As published checkpoints have them. NVFP4 covers MLPs and attention's output; MXFP4 and INT4 only experts."""
    dtype = "fp8-blockwise" if weights == "fp8" and blockwise else weights
    if weights in ("bf16", "fp8") or not model.experts:
        return Precisions(dtype, dtype, dtype, kv_cache)
    return Precisions("bf16", dtype if weights == "nvfp4" else "bf16", dtype, kv_cache)


class Graph(NamedTuple):
    """One GPU's share of all layers, but for the routed experts and their traffic."""

    dense: Tasks
    """Those that depend only on the number of tokens."""
    shared_experts: Tasks
    attention: Tasks
    weight_bytes: float


@lru_cache(maxsize=4096)
def step_graph(model: Model, tp: int, precisions: Precisions, sequences: Sequences, decodes: bool) -> Graph:
    shard = Shard(
        (sequences,), tp, sequence_parallel=False, sender_permutes=False, dispatcher_sorts=True, decodes=decodes
    )
    dense: Counter[Task] = Counter()
    shared: Counter[Task] = Counter()
    attention: Counter[Task] = Counter()
    weight_bytes = 0.0
    for block, number in Counter(model_blocks(model, shard)[: 1 + model.layers]).items():
        for operator in _with_inputs_joined(block.operators, model.hidden):
            if operator.segment == "experts":
                continue
            dtype = _dtype(operator, precisions)
            weight_bytes += number * operator.parameters * WEIGHT_BYTES[dtype]
            sees_context = any(isinstance(task, _SEES_CONTEXT) for task in operator.forward)
            tasks = attention if sees_context else shared if operator.segment == "shared" else dense
            for task in _served(operator, dtype, precisions.kv_cache, decodes):
                tasks[task] += number
    if decodes and (state_bytes := sum(cache.state_bytes for cache in caches_of(model))):
        attention[Memory(2 * sequences.number * state_bytes / tp, launches=0)] += 1  # read, updated and written
    return Graph(tuple(dense.items()), tuple(shared.items()), tuple(attention.items()), weight_bytes)


@lru_cache(maxsize=64)
def caches_of(model: Model) -> tuple[Cache, ...]:
    return tuple(cache for layer in model.decoder_layers() for part in layer for cache in part.caches())


def _with_inputs_joined(operators: tuple[Operator, ...], hidden: int) -> Iterator[Operator]:
    """Engines project a layer's input down to all of its latents in one GEMM."""
    downs = [each for each in operators if each.name in _LATENTS]
    for operator in operators:
        if operator not in downs:
            yield operator
        elif operator is downs[0]:
            weights, (gemm, *rest) = sum(each.parameters for each in downs), operator.forward
            assert isinstance(gemm, Gemm)
            yield replace(operator, forward=(gemm._replace(n=weights // hidden), *rest), parameters=weights)


def _dtype(operator: Operator, precisions: Precisions) -> str:
    if not operator.weight or operator.name in _ALWAYS_BF16 or operator.scope == "ends":
        return "bf16"
    like_mlps = operator.scope == "mlp" or operator.segment == "shared" or operator.name == "attention output"
    return precisions.mlps if like_mlps else precisions.attention


def _served(operator: Operator, dtype: str, kv_dtype: str, decodes: bool) -> Iterator[Task]:
    for task in operator.forward:
        match task:
            case Gemm(m, n, k):
                yield EngineGemm(m, n, k, dtype)
                if (others := operator.parameters - n * k) > 0:  # a batched product has weights for each head
                    yield Memory(others * WEIGHT_BYTES[dtype], launches=0)
            case Collective() if operator.name == "router" or operator.segment == "shared":
                pass  # there is no auxiliary loss, and the shared experts' sum travels with the routed ones'
            case Collective():
                yield task._replace(op="all_reduce", custom=True)
            case Memory():  # engines fuse each step into one kernel, and the residual into the next norm
                launches = 0 if operator.name == "residual add" else min(task.launches, 1)
                yield task._replace(launches=launches, eager=False)
            case Attention():
                yield PrefillAttention(task, kv_dtype)
            case DecodeAttention():
                yield task._replace(kv_dtype=kv_dtype)
            case SparseAttention() if decodes:  # each query reads its own keys
                sizes = (task.heads, task.kv_heads, task.qk_dim, task.v_dim, task.values_in_keys)
                yield DecodeAttention(task.queries, 1, task.keys_per_query, *sizes, kv_dtype)
            case IndexScores() if decodes:
                yield task
                yield Memory(task.queries * task.keys_per_query * task.dim * KV_BYTES[kv_dtype], launches=0)
            case Scan() if decodes:
                yield Memory(0)
            case _:
                yield task


def head_tasks(model: Model, tp: int, sequences: int) -> Tasks:
    """Logits for each sequence's last token, and sampling from them."""
    tasks: list[Task] = [EngineGemm(sequences, table_parameters(model, tp) // model.hidden, model.hidden)]
    if tp > 1:
        tasks.append(Collective("all_gather", "tp", sequences * model.vocab * BF16_BYTES))
    tasks.append(Memory(SAMPLING_PASSES * sequences * model.vocab * FP32_BYTES, launches=SAMPLING_PASSES))
    return tuple((task, 1) for task in tasks)


def least_bytes(task: EngineGemm | Memory) -> float:
    return task.bytes if isinstance(task, Memory) else task.n * task.k * WEIGHT_BYTES[task.dtype]
