"""Packed documents as a transformation of a block: attention has fewer scores, and ranks have unequally many."""

from dataclasses import replace
from functools import lru_cache
from math import prod, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.model.blocks import Block
from moesim.model.operators import Operator
from moesim.model.tasks import BF16_BYTES, Attention, IndexScores, SparseAttention, Straggler, Task, causal_scores
from moesim.train.plan.documents import Histogram
from moesim.train.plan.fields import Plan

LENGTH_SPREAD = 1.0  # of the logarithm, where only the mean is known; chat and web text both lie near it
SAMPLED_SEQUENCES = 4096
MOST_SAMPLED_DOCUMENTS = 2**17
DENSE_MASKS = ("sdpa", "eager")  # kernels that compute a score before they mask it


class Documents(NamedTuple):
    seq_len: int
    mean_len: float
    histogram: Histogram


class Packing(NamedTuple):
    documents: Documents
    micro_batch: int
    micro_batches: int
    coupled: int
    """Ranks with different sequences that wait for one another in every layer."""
    groups: int
    """Of such ranks. They wait for one another once a step."""
    dense_mask: bool = False


def packing_of(plan: Plan, gpus: int) -> Packing | None:
    if not plan.packed:
        return None
    dp = plan.dp(gpus)
    coupled = max(plan.ep * plan.etp // (plan.tp * plan.cp), 1)
    if plan.scatters_every_micro_batch:
        coupled = max(coupled, plan.fsdp // plan.cp if plan.fsdp else dp)
    batch = (plan.micro_batch, plan.micro_batches(gpus))
    documents = Documents(plan.seq_len, plan.mean_document_len, plan.document_lens)
    return Packing(documents, *batch, coupled, max(dp // coupled, 1), plan.attention_kernel in DENSE_MASKS)


@lru_cache(maxsize=16)
def _pieces(documents: Documents) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Documents in a row, cut where a sequence ends: the sequence of each piece, and its length."""
    from scipy.special import ndtri

    seq_len, mean_len, histogram = documents
    lengths, counts = np.array(histogram or [(mean_len, 1)], float).T
    number = int(np.clip(SAMPLED_SEQUENCES * seq_len * counts.sum() / (lengths @ counts), 64, MOST_SAMPLED_DOCUMENTS))
    quantiles = (np.arange(number) + 0.5) / number
    if histogram:
        sample = lengths[np.searchsorted(np.cumsum(counts), quantiles * counts.sum())]
    else:
        sample = np.maximum(np.rint(mean_len * np.exp(LENGTH_SPREAD * ndtri(quantiles) - LENGTH_SPREAD**2 / 2)), 1)
    ends = np.cumsum(np.random.default_rng(0).permutation(sample))
    sequences = int(np.clip(ends[-1] // seq_len, 1, 2 * SAMPLED_SEQUENCES))
    cuts = np.union1d(ends[ends < sequences * seq_len], np.arange(sequences + 1) * seq_len)
    if ends[-1] < seq_len:  # the sample fills only a part of one sequence, and stands for all of it
        cuts = cuts[:-1]
    return (cuts[:-1] // seq_len).astype(np.int64), np.diff(cuts)


@lru_cache(maxsize=256)
def score_shares(documents: Documents, window: int = 0, chunked: bool = False) -> NDArray[np.float64]:
    """For each sampled sequence: the share of one long document's scores that its documents have."""
    sequence, lengths = _pieces(documents)
    window = min(window or documents.seq_len, documents.seq_len)
    each = np.bincount(sequence, causal_scores(lengths, window, chunked)) / np.bincount(sequence, lengths)
    return each / (causal_scores(documents.seq_len, window, chunked) / documents.seq_len)


@lru_cache(maxsize=4096)
def mean_and_slowest(packing: Packing, window: int, chunked: bool = False) -> tuple[float, float]:
    """The share of the scores that the average rank computes, and the share for which every rank takes the time."""
    shares = score_shares(packing.documents, window, chunked)
    mean = float(shares.mean())
    # A micro-batch averages its sequences. Shrinking the spread gives the right variance and keeps the skew.
    ranks = mean + (np.sort(shares) - mean) / sqrt(packing.micro_batch)
    is_slowest = np.diff(np.linspace(0, 1, len(ranks) + 1) ** packing.coupled)
    slowest = float(is_slowest @ ranks)
    # The slowest group over the step: Blom's expected maximum of normals, with Cornish and Fisher's term for skew.
    variance, third_moment = (float(is_slowest @ (ranks - slowest) ** power) for power in (2, 3))
    sigmas = NormalDist().inv_cdf((packing.groups - 0.375) / (packing.groups + 0.25))
    skewed = max(third_moment, 0) / max(variance, 1e-18) / packing.micro_batches * max(sigmas**2 - 1, 0) / 6
    return mean, min(slowest + sigmas * sqrt(variance / packing.micro_batches) + skewed, float(ranks[-1]))


def packed(block: Block, packing: Packing) -> Block:
    def tasks(before: tuple[Task, ...]) -> tuple[Task, ...]:
        return tuple(after for task in before for after in _masked(task, packing))

    def operator(op: Operator) -> Operator:
        cores = [task for task in op.forward if isinstance(task, Attention) and packing.dense_mask]
        mask_bytes = sum(prod(core.sequences) / core.ring for core in cores) * BF16_BYTES
        saved_bytes = op.saved_bytes + mask_bytes
        return replace(op, forward=tasks(op.forward), backward=tasks(op.backward), saved_bytes=saved_bytes)

    return replace(block, operators=tuple(map(operator, block.operators)))


def _masked(task: Task, packing: Packing) -> tuple[Task, ...]:
    mean: Attention | SparseAttention | IndexScores
    match task:
        case Attention() if packing.dense_mask:  # the whole square, and of sdpa's kernels FlashAttention takes no mask
            return (task._replace(window=0, unmasked=2, kernel="cudnn" if task.kernel == "cudnn" else "efficient"),)
        case Attention():
            shares = mean_and_slowest(packing, task.window, task.chunked)
            mean, slowest = (task._replace(unmasked=share) for share in shares)
        case SparseAttention() | IndexScores():
            shares = mean_and_slowest(packing, 0 if isinstance(task, IndexScores) else round(task.keys_per_query))
            mean, slowest = (task._replace(keys_per_query=task.keys_per_query * share) for share in shares)  # type: ignore[assignment]
        case _:
            return (task,)
    return (mean, Straggler(slowest, mean)) if slowest != mean else (mean,)
