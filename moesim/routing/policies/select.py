"""Selection rules of token-choice routers: from logits [tokens, experts] to ids [tokens, top_k], best first."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from moesim.routing.capacity import NO_EXPERT, Ids

Scores = NDArray[np.floating]
Score = Literal["softmax", "sigmoid"]
GroupScore = Literal["top2", "max"]


def top_k_experts(
    logits: Scores,
    top_k: int,
    score: Score = "softmax",
    bias: Scores | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_score: GroupScore = "top2",
) -> Ids:
    """The best experts of each token, within its `top_groups` best groups. `bias` is added to the scores."""
    return best(selection_scores(logits, score, bias, groups, top_groups, group_score), top_k)


def selection_scores(
    logits: Scores, score: Score, bias: Scores | None, groups: int, top_groups: int, group_score: GroupScore
) -> Scores:
    """What a token ranks the experts by: minus infinity outside the groups that it may use."""
    scores = softmax(logits) if score == "softmax" else 0.5 + 0.5 * np.tanh(0.5 * logits)
    if bias is not None:
        scores += bias
    if top_groups >= groups:
        return scores
    grouped = scores.reshape(len(scores), groups, -1)
    merit = grouped.max(-1) if group_score == "max" else np.sort(grouped)[..., -2:].sum(-1)
    return within_groups(scores, best(merit, top_groups), groups)


def within_groups(scores: Scores, chosen: Ids, groups: int) -> Scores:
    penalty = np.full((len(scores), groups), -np.inf, scores.dtype)
    np.put_along_axis(penalty, chosen, 0, 1)
    return (scores.reshape(len(scores), groups, -1) + penalty[..., None]).reshape(scores.shape)


def softmax(logits: Scores) -> Scores:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights


def best(scores: Scores, count: int) -> Ids:
    """The columns of each row's `count` highest scores, highest first."""
    if count > 16:
        return np.argsort(-scores)[:, :count]
    left, rows = scores.copy(), np.arange(len(scores))
    ids = np.empty((len(scores), count), np.intp)
    for place in range(count):  # for a few experts this beats a partition
        ids[:, place] = left.argmax(1)
        left[rows, ids[:, place]] = -np.inf
    return ids


def second_by_chance(ids: Ids, logits: Scores, uniform: Scores) -> Ids:
    """GShard: the second expert is used with a chance of twice its share of the two gates."""
    gates = softmax(np.take_along_axis(logits, ids, 1))
    return np.stack([ids[:, 0], np.where(uniform < 2 * gates[:, 1], ids[:, 1], NO_EXPERT)], axis=1)
