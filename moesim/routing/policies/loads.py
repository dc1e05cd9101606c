"""Policies without router logits: loads of a given shape, and ids that follow them."""

from math import ceil

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.model.architecture import Model
from moesim.routing.capacity import Ids
from moesim.routing.demand import routing_rates, share_out
from moesim.routing.policies.select import Scores, best, within_groups
from moesim.routing.spec import Routing

Rates = NDArray[np.float32]


def zipf_rates(routing: Routing, model: Model, random: np.random.Generator) -> Rates:
    popularity = random.permutation(np.arange(1.0, model.experts + 1)) ** -routing.option("exponent")
    return routing_rates(np.maximum(popularity, 1e-12).astype(np.float32), model)


def collapsed_rates(routing: Routing, model: Model) -> Rates:
    """The hot experts fill as few groups as they can, so that a token under a group limit can choose them all."""
    hot, share = routing.hot_experts or model.top_k, routing.option("hot_share")
    if hot >= model.experts:
        raise InputError(f"routing: hot_experts = {hot} leaves none of {model.experts} experts cold. Choose fewer.")
    if not hot / model.experts <= share <= hot / model.top_k:
        raise InputError(
            f"routing: {hot} hot experts of {model.experts} take {hot / model.experts:.3g} to "
            f"{min(hot / model.top_k, 1):.3g} of the routed tokens at top_k = {model.top_k}, not {share:g}. "
            "Change hot_share or hot_experts."
        )
    popularity = np.where(np.arange(model.experts) < hot, share / hot, (1 - share) / (model.experts - hot) + 1e-12)
    return routing_rates(popularity.astype(np.float32), model)


def scores_at_rates(random: np.random.Generator, rates: Rates, model: Model) -> Scores:
    """Random scores whose top-k chooses experts at `rates` [tokens, experts], within the model's group limit."""
    if model.top_groups >= min(model.groups, model.top_k):
        return _lots(random, rates, model.top_k)
    grouped = rates.reshape(len(rates), model.groups, -1)
    chance = share_out(grouped.sum(-1), model.top_groups)
    chosen = best(_lots(random, chance, model.top_groups), model.top_groups)
    rates_if_chosen = (grouped / chance[..., None]).reshape(rates.shape)
    return within_groups(_lots(random, rates_if_chosen, model.top_k), chosen, model.groups)


def _lots(random: np.random.Generator, chances: Rates, count: int) -> Scores:
    """Scores whose best `count` hold each column with very nearly its chance (Pareto sampling; exact for one)."""
    uniform = np.maximum(random.random(chances.shape, np.float32), 1e-9)
    if count == 1:
        return chances / -np.log(uniform)
    return chances / np.maximum(1 - chances, 1e-9) * (1 - uniform) / uniform


def even_ids(random: np.random.Generator, tokens: int, model: Model) -> Ids:
    """A random token's experts, turned through every group and every place in a group, load all experts alike."""
    rates = np.full((ceil(tokens / model.experts), model.experts), model.top_k / model.experts, np.float32)
    size = model.experts // model.groups
    group, place = np.divmod(best(scores_at_rates(random, rates, model), model.top_k)[:, None], size)
    group_turn, place_turn = np.divmod(np.arange(model.experts)[:, None], size)
    turned = (group + group_turn) % model.groups * size + (place + place_turn) % size
    return random.permutation(turned.reshape(-1, model.top_k)[:tokens])


class HashTable:
    """Each token id has fixed experts. Ids follow Zipf's law, so the experts of frequent ones stay hot."""

    def __init__(self, model: Model, random: np.random.Generator) -> None:
        self.experts_of = np.empty((model.vocab, model.top_k), np.int16)
        for place, last in enumerate(range(model.experts - model.top_k, model.experts)):  # Floyd's sampling
            chosen = random.integers(0, last + 1, model.vocab, np.int16)
            self.experts_of[:, place] = np.where((self.experts_of[:, :place] == chosen[:, None]).any(1), last, chosen)

    def ids(self, random: np.random.Generator, tokens: int) -> Ids:
        # Id r has a frequency near 1 / (r + 2): the commonest is about 4% of the text.
        token_ids = 1.5 * ((len(self.experts_of) / 1.5 + 1) ** random.random(tokens) - 1)
        return self.experts_of.take(token_ids.astype(np.intp), axis=0, mode="clip")
