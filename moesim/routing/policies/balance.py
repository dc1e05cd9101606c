"""Rules that even out the load: expert choice, Sinkhorn, BASE's assignment and DeepSeek-V3's bias."""

from collections.abc import Callable
from math import ceil

import numpy as np

from moesim.routing.capacity import NO_EXPERT, Ids, count_routed, spill_overflow
from moesim.routing.policies.select import Scores, best, softmax

SINKHORN_ROUNDS = 20
PRICE_ROUNDS = 6
BIAS_STEPS = 24
# Bias per unit of log-load. A sigmoid score near the top-k threshold moves an expert's load by about e per 0.05.
BIAS_GAIN = 0.05


def expert_choice(logits: Scores, top_k: int) -> Ids:
    """Each expert takes its even share of the tokens that score it highest. Rows are padded with -1."""
    tokens, experts = logits.shape
    share = ceil(tokens * top_k / experts)
    taken = np.argpartition(-softmax(logits).T.copy(), share - 1)[:, :share].ravel()
    order, takers = np.argsort(taken, kind="stable"), np.bincount(taken, minlength=tokens)
    ids = np.full((tokens, takers.max()), NO_EXPERT)
    ids[taken[order], np.arange(len(order)) - np.repeat(np.cumsum(takers) - takers, takers)] = order // share
    return ids


def sinkhorn_scores(logits: Scores) -> Scores:
    """exp(logits), scaled so that each token's scores sum to 1 and all experts' sums are equal."""
    weights = softmax(logits)
    of_token = np.ones(len(weights), weights.dtype)
    share = len(weights) / weights.shape[1]  # with any other sum, the scales drift apart until they overflow
    for _ in range(SINKHORN_ROUNDS):
        of_expert = share / (of_token @ weights)
        of_token = 1 / (weights @ of_expert)
    return weights * of_expert * of_token[:, None]


def balanced_assignment(logits: Scores, top_k: int) -> Ids:
    """BASE: `top_k` experts for each token and an even share for each expert, with nearly the highest total logit.

    As in an auction, each expert's price moves until just its share of tokens wants it. The few left over spill.
    """
    tokens, experts = logits.shape
    share = ceil(tokens * top_k / experts)
    net, by_expert = logits - logits.mean(0), logits.T.copy()
    for _ in range(PRICE_ROUNDS if share < tokens else 0):
        cut_off = np.sort(net)[:, -top_k - 1 :][:, :2].mean(1)
        bids = np.partition(by_expert - cut_off, tokens - share - 1)
        net = logits - (bids[:, -share - 1] + bids[:, -share:].min(1)) / 2
    ids = spill_overflow(best(net, top_k), net, share)
    for token, place in np.argwhere(ids < 0):  # only experts that the token already has are left with room
        free = int(count_routed(ids, experts).argmin())
        gain = logits[token, ids] + logits[:, free, None] - np.take_along_axis(logits, ids, 1)
        gain[(ids < 0) | np.isin(ids, ids[token]) | (ids == free).any(1, keepdims=True)] = -np.inf
        swap = np.unravel_index(gain.argmax(), gain.shape)
        ids[token, place], ids[swap] = ids[swap], free
    return ids


def converged_bias(route_batch: Callable[[Scores], Ids], experts: int) -> Scores:
    """The bias at which every expert gets the same load. `route_batch` routes fresh tokens under a bias.

    Training lowers the bias of busy experts by a fixed step, thousands of times. Shrinking steps in proportion to the
    excess converge at the same point much sooner.
    """
    bias = np.zeros(experts, np.float32)
    for step in range(BIAS_STEPS):
        load = count_routed(route_batch(bias), experts) + 1
        bias -= BIAS_GAIN * min(4 / (step + 1), 1) * np.log(load / load.mean())
    return bias
