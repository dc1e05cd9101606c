"""Synthetic router logits: what all tokens of a layer prefer, what a sequence prefers, and each token's own part."""

from math import hypot, pi, sqrt
from statistics import NormalDist

import numpy as np

from moesim.model.architecture import Model
from moesim.routing.demand import lognormal_rates, normal_quantiles, sequence_spread
from moesim.routing.policies.select import Scores

NATURAL_CELLS = 2**17


class Logits:
    """Standard normal, and split so that plain top-k is as skewed as natural routing with the same `skew`."""

    def __init__(self, model: Model, skew: float, lasting_skew: float, random: np.random.Generator) -> None:
        lasting = _shared_variance(model, lasting_skew)
        shared = _shared_variance(model, hypot(skew, lasting_skew))
        self.lasting = sqrt(lasting) * random.permutation(normal_quantiles(model.experts))
        self.sequence_std, self.token_std = sqrt(max(shared - lasting, 0)), sqrt(1 - shared)

    def of_sequence(self, random: np.random.Generator) -> Scores:
        """[experts]: the mean of one sequence's logits."""
        return self.lasting + self.sequence_std * random.standard_normal(len(self.lasting), np.float32)

    def of_tokens(self, random: np.random.Generator, means: Scores) -> Scores:
        return means + self.token_std * random.standard_normal(means.shape, np.float32)

    def of_global_batch(self, random: np.random.Generator, tokens: int) -> Scores:
        """Tokens that each come from another sequence."""
        noise = random.standard_normal((tokens, len(self.lasting)), np.float32)
        return self.lasting + hypot(self.sequence_std, self.token_std) * noise


def _shared_variance(model: Model, skew: float) -> float:
    """The share of the logits' variance that tokens must have in common for the loads to vary as natural ones do.

    The variance of a routing rate is the covariance of two correlated logits both passing the top-k threshold,
    which is an integral over the arcsine of their correlation.
    """
    rate = model.top_k / model.experts
    if rate == 1:
        return 0.0
    angles, step = np.linspace(0, 0.45 * pi, 512, retstep=True)
    slopes = np.exp(-(NormalDist().inv_cdf(rate) ** 2) / (1 + np.sin(angles))) / (2 * pi)
    sample = (NATURAL_CELLS // model.experts,)
    wanted = lognormal_rates(np.random.default_rng(0), sample, sequence_spread(model, skew), model).var()
    return float(np.sin(np.interp(wanted, (np.cumsum(slopes) - slopes) * step, angles)))
