"""One policy on one model: from the tokens of a rank's micro-batch to their experts."""

from collections.abc import Iterator
from functools import cached_property
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.model.architecture import Model
from moesim.routing.capacity import NO_EXPERT, Ids, drop_overflow, spill_overflow
from moesim.routing.demand import capacity_rows, lognormal_rates, sequence_spread, young_rates
from moesim.routing.policies import balance, loads
from moesim.routing.policies.logits import Logits
from moesim.routing.policies.select import Scores, best, second_by_chance, selection_scores
from moesim.routing.spec import FIXED_TOP_K, SCORED, Routing

MAX_LOGITS = 2**27
BIAS_BATCH_LOGITS = 2**20
# For a model without a group limit: each paper's groups, and how many of them a token may use.
PAPER_GROUPS = {"deepseek-v2": (8, 3), "deepseek-v3": (8, 4)}
_EVENED = ("deepseek-v3", "sinkhorn", "base", "expert-choice", "random")


class Routed(NamedTuple):
    ids: NDArray[np.int16]
    """[tokens, k], with -1 for no expert."""
    dropped: int


class Router:
    """Experts are numbered as in one typical layer; `relabelling` makes other layers of it."""

    def __init__(self, routing: Routing, model: Model) -> None:
        self.routing, self.policy = routing, routing.policy
        if (top_k := FIXED_TOP_K.get(self.policy, model.top_k)) != model.top_k:
            raise InputError(
                f"routing: {self.policy} is top-{top_k}, but {model.name} has top_k = {model.top_k}. "
                f"Add --set model.top_k={top_k}, which changes its FLOPs too."
            )
        self.model = _with_group_limit(routing, model)

    def random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.routing.seed, *stream])

    @property
    def has_hot_experts(self) -> bool:
        """Whether all sequences of a layer load the same experts more."""
        return self.policy not in _EVENED and self.routing.option("lasting_skew") > 0

    @cached_property
    def fixed_rates(self) -> loads.Rates | None:
        """The share of tokens routed to each expert, where all tokens are alike."""
        if self.policy == "young":
            return self.random().permutation(young_rates(self.model, self.routing))
        if self.policy == "zipf":
            return loads.zipf_rates(self.routing, self.model, self.random())
        return loads.collapsed_rates(self.routing, self.model) if self.policy == "collapsed" else None

    def relabelling(self, random: np.random.Generator) -> NDArray[np.int16]:
        """New ids for the experts that keep each group together. Indexed by -1, it gives -1."""
        grouped = np.arange(self.model.experts).reshape(self.model.groups, -1)
        return np.append(random.permuted(random.permutation(grouped), axis=1), NO_EXPERT).astype(np.int16)

    def route(self, random: np.random.Generator, tokens: int, seq_len: int, sources: int = 1) -> Iterator[Routed]:
        """The micro-batches of `sources` ranks that hold parts of the same sequences, after capacity."""
        experts, capacity = self.model.experts, capacity_rows(self.routing, self.model, tokens)
        if tokens * experts > MAX_LOGITS:
            raise InputError(
                f"routing: {self.policy} takes at most {MAX_LOGITS // experts:,} tokens at once for {experts} experts, "
                f"not {tokens:,}. Use a shorter sequence or a smaller micro-batch."
            )
        tastes = np.repeat(self._tastes(random, ceil(tokens / seq_len)), min(seq_len, tokens), axis=0)[:tokens]
        for _ in range(sources):
            ids, scores = self._choose(random, tastes)
            kept = ids
            if capacity is not None and self.routing.spills and scores is not None:
                kept = spill_overflow(ids, scores, capacity)
            elif capacity is not None:
                kept = drop_overflow(ids, experts, capacity)
            yield Routed(kept.astype(np.int16), int(np.count_nonzero(ids >= 0) - np.count_nonzero(kept >= 0)))

    def _tastes(self, random: np.random.Generator, sequences: int) -> Scores:
        """[sequences, experts]: mean logits for a policy that has logits, otherwise routing rates."""
        if self.policy in SCORED:
            return np.stack([self._logits.of_sequence(random) for _ in range(sequences)])
        if self.fixed_rates is not None:
            return np.tile(self.fixed_rates, (sequences, 1))
        spread = sequence_spread(self.model, self.routing.skew) if self.policy == "natural" else 0
        return lognormal_rates(random, (sequences,), spread, self.model)

    def _choose(self, random: np.random.Generator, tastes: Scores) -> tuple[Ids, Scores | None]:
        """The chosen experts, and the scores that rank a token's next choices, if it has any."""
        top_k = self.model.top_k
        if self.policy == "hash":
            return self._hash_table.ids(random, len(tastes)), None
        if self.policy == "balanced":
            return loads.even_ids(random, len(tastes), self.model), None
        if self.policy not in SCORED:
            scores = loads.scores_at_rates(random, tastes.astype(np.float32, copy=False), self.model)
            return best(scores, top_k), scores
        logits = self._logits.of_tokens(random, tastes)
        if self.policy == "expert-choice":
            return balance.expert_choice(logits, top_k), None
        if self.policy == "base":
            return balance.balanced_assignment(logits, top_k), None
        scores = self._scores(random, logits)
        ids = best(scores, top_k)
        return second_by_chance(ids, logits, random.random(len(ids))) if self.policy == "gshard" else ids, scores

    def _scores(self, random: np.random.Generator, logits: Scores) -> Scores:
        match self.policy:
            case "noisy":
                return logits + self.routing.option("noise") * random.standard_normal(logits.shape, np.float32)
            case "sampled":  # the top-k of logits plus Gumbel noise is a sample without replacement from their softmax
                gumbel = -np.log(-np.log(np.maximum(random.random(logits.shape, np.float32), 1e-9)))
                return logits + self.routing.option("temperature") * gumbel
            case "sinkhorn":
                return balance.sinkhorn_scores(logits)
            case "deepseek-v2":
                return selection_scores(logits, "softmax", None, self.model.groups, self.model.top_groups, "max")
            case "deepseek-v3":
                return self._biased_scores(logits, self._bias)
        return logits  # softmax and sigmoid keep the order

    def _biased_scores(self, logits: Scores, bias: Scores) -> Scores:
        return selection_scores(logits, "sigmoid", bias, self.model.groups, self.model.top_groups, "top2")

    @cached_property
    def _bias(self) -> Scores:
        random, tokens = self.random(1), min(BIAS_BATCH_LOGITS // self.model.experts, 2**14)

        def route_batch(bias: Scores) -> Ids:
            return best(self._biased_scores(self._logits.of_global_batch(random, tokens), bias), self.model.top_k)

        return balance.converged_bias(route_batch, self.model.experts)

    @cached_property
    def _logits(self) -> Logits:
        return Logits(self.model, self.routing.skew, self.routing.option("lasting_skew"), self.random())

    @cached_property
    def _hash_table(self) -> loads.HashTable:
        return loads.HashTable(self.model, self.random())


def _with_group_limit(routing: Routing, model: Model) -> Model:
    """The model with the policy's group limit: a policy that is a router replaces the model's, a load keeps it."""
    if routing.policy in ("natural", "young", "balanced", "zipf", "collapsed"):
        return model
    groups, top_groups = PAPER_GROUPS.get(routing.policy, (1, 1))
    if routing.policy in PAPER_GROUPS and model.top_groups < model.groups:
        groups, top_groups = model.groups, model.top_groups
    groups = routing.groups or groups
    try:
        return model.replace(groups=groups, top_groups=routing.top_groups or min(top_groups, groups))
    except InputError as error:
        cause = str(error).removeprefix("model: ")
        raise InputError(f"routing: {cause} Set routing.groups and routing.top_groups.") from None
