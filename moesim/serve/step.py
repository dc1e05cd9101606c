"""The time of one step of a replica, for any mix of prefill and decode. Its ranks meet in every layer."""

from collections import defaultdict
from math import ceil, hypot
from typing import NamedTuple

from moesim.cost.limits import US
from moesim.model.tasks import Sequences
from moesim.serve.curve import Curve, Curves, span_of
from moesim.serve.prices import Parts, ReplicaPrices
from moesim.software.engines import Engine

HOST_SHARPNESS = 3  # a host that launches eagerly falls behind at short kernels, before it is the limit on average
OVERLAP_SHARPNESS = 8  # two batches hide each other less well where compute and traffic take about as long


class StepShape(NamedTuple):
    rank_tokens: int
    """Of the busiest attention-DP rank, as are `sequences` and `attention_s`."""
    group_tokens: int
    sequences: int
    attention_s: float
    decodes: bool
    """No rank prefills."""
    drafting_s: float = 0.0
    """What drafts cost the requests that decode beside the prompts."""


class StepTime(NamedTuple):
    """Its parts sum to the step."""

    attention_s: float
    dense_s: float
    experts_s: float
    all_to_all_s: float
    head_s: float
    drafts_s: float
    host_s: float


class Line(NamedTuple):
    """A decode step's time within a span of context lengths."""

    at_zero_s: float
    per_token_s: float


class PhaseCurves:
    def __init__(self, prices: ReplicaPrices, decodes: bool) -> None:
        self.dense_s = Curve(lambda tokens: sum(prices.dense(tokens, decodes).values()))
        self.experts_s = Curve(lambda tokens: sum(prices.experts(tokens, decodes).values()))
        self.exchange_s = Curve(lambda tokens: prices.exchange(tokens, decodes)[0])
        self.overlap_loss = prices.overlap_loss(decodes) if prices.pool.two_batch_overlap else 0


class StepCosts:
    def __init__(self, prices: ReplicaPrices, engine: Engine, drafts: int) -> None:
        self.prices, self.pool, self.engine, self.drafts = prices, prices.pool, engine, drafts
        c, layers, pp = prices.stack.gpu.constants, prices.model.layers, prices.pool.pp
        self._phases = (PhaseCurves(prices, False), PhaseCurves(prices, True))
        self._head_s = Curve(lambda sequences: sum(prices.head(sequences).values()))
        self._decode_attention_s = Curves(self._price_decode_attention)
        self._first_chunk_s = Curves(lambda tokens, cached: self._price_chunks(1, tokens, cached))
        self._further_chunk_s = Curves(self._price_further_chunk)
        self._lines: dict[tuple[int, int, int], Line] = {}
        self._layer_share, self._stage_imbalance = 1 / layers, ceil(layers / pp) * pp / layers
        self._draft_share = self._layer_share + c.draft_verify_share
        self._gap_s, self._draft_gap_s = (each * US for each in (c.step_gap_us, c.draft_gap_us))
        self._request_s = prices.stack.step_request_s
        self._eager_s = prices.launches * c.engine_launch_us * US
        self._graph_batch = 0 if prices.dispatcher(True) == "deepep" else max(engine.graph_batches)
        if self.pool.role == "decode":  # a pool that only decodes is set up with graphs for all its batches
            self._graph_batch *= self.pool.max_batch

    def _price_decode_attention(self, batch: int, context_len: int) -> float:
        queries = 1 + self.drafts
        return sum(self.prices.attention(Sequences(batch, queries, context_len + queries), True).values())

    def _price_chunks(self, number: int, tokens: int, cached: int) -> float:
        return sum(self.prices.attention(Sequences(number, tokens, cached + tokens), False).values())

    def _price_further_chunk(self, tokens: int, cached: int) -> float:
        return max(self._price_chunks(2, tokens, cached) - self._first_chunk_s[cached][tokens], 0)

    def chunk_attention_s(self, tokens: int, cached: int, is_first: bool) -> float:
        """Of new prompt tokens after `cached` ones. A rank's first chunk pays for starting the kernels."""
        curves = self._first_chunk_s if is_first else self._further_chunk_s
        return _between(curves, tokens, cached) if cached else curves[0][tokens]

    def decode_attention_s(self, batch: int, context_len: float) -> float:
        return _between(self._decode_attention_s, batch, context_len)

    def _padded(self, batch: int) -> int:
        """To the next size for which a CUDA graph was captured."""
        for most, multiple in self.engine.graph_batches.items():
            if batch <= most:
                return min(-(-batch // multiple) * multiple, max(self.pool.max_batch, batch))
        return batch

    def decode_shape(self, batch: int, group_batch: int, context_len: float) -> StepShape:
        """`batch` and the mean `context_len` are those of the busiest rank."""
        queries, attention_s = 1 + self.drafts, self.decode_attention_s(batch, context_len)
        return StepShape(self._padded(batch) * queries, group_batch * queries, batch, attention_s, True)

    def drafting_s(self, batch: int, group_batch: int, context_len: float) -> float:
        """The same whether or not prompts share the step."""
        return self.time(*self.decode_shape(batch, group_batch, context_len)).drafts_s if self.drafts and batch else 0.0

    def decode_line(self, batch: int, group_batch: int, low: int, high: int) -> Line:
        if (line := self._lines.get((batch, group_batch, low))) is None:
            low_s, high_s = (sum(self.time(*self.decode_shape(batch, group_batch, end))) for end in (low, high))
            per_token_s = (high_s - low_s) / (high - low)
            line = self._lines[batch, group_batch, low] = Line(low_s - low * per_token_s, per_token_s)
        return line

    def time(
        self,
        rank_tokens: int,
        group_tokens: int,
        sequences: int,
        attention_s: float,
        decodes: bool,
        drafting_s: float = 0.0,
    ) -> StepTime:
        """From the fields of a `StepShape`."""
        curves, pool, requests = self._phases[decodes], self.pool, sequences
        if pool.pp > 1:  # micro-batches follow one another, so a round takes as long as one of them through all stages
            parts = min(pool.pp, max(sequences, -(-rank_tokens // pool.max_step_tokens)))
            rank_tokens, group_tokens, sequences = (
                -(-each // parts) for each in (rank_tokens, group_tokens, sequences)
            )
            attention_s /= parts
        if pool.two_batch_overlap and rank_tokens > 1:  # each half reads the weights
            half, group_half = (rank_tokens + 1) // 2, (group_tokens + 1) // 2
            dense_s, experts_s = 2 * curves.dense_s[half], 2 * curves.experts_s[group_half]
            compute_s, traffic_s = attention_s + dense_s + experts_s, 2 * curves.exchange_s[half]
            slowed_s = compute_s + curves.overlap_loss * min(compute_s, traffic_s)
            all_to_all_s = (slowed_s**OVERLAP_SHARPNESS + traffic_s**OVERLAP_SHARPNESS) ** (
                1 / OVERLAP_SHARPNESS
            ) - compute_s
        else:
            dense_s, experts_s = curves.dense_s[rank_tokens], curves.experts_s[group_tokens]
            all_to_all_s = curves.exchange_s[rank_tokens]
        layers_s, head_s, drafts_s = attention_s + dense_s + experts_s + all_to_all_s, self._head_s[sequences], 0.0
        if self.drafts:  # each runs one more layer and the head; prompts pass that layer once, and verify nothing
            share = self.drafts * self._draft_share if decodes else self._layer_share
            drafts_s = layers_s * share + max(self.drafts * (head_s + self._draft_gap_s), drafting_s)
        # The host prepares a step while the last one runs. Without a graph, it also launches every kernel.
        host_s = self._gap_s + hypot(layers_s, self._request_s * requests) - layers_s
        if not decodes or sequences > self._graph_batch:
            host_s += (self._eager_s**HOST_SHARPNESS + layers_s**HOST_SHARPNESS) ** (1 / HOST_SHARPNESS) - layers_s
        dense_s += layers_s * (self._stage_imbalance - 1)
        return StepTime(attention_s, dense_s, experts_s, all_to_all_s, head_s, drafts_s, host_s)

    def breakdown_s(self, shape: StepShape) -> Parts:
        time, prices = self.time(*shape), self.prices
        parts: Parts = defaultdict(float, attention=time.attention_s)
        for seconds, split in (
            (time.dense_s, prices.dense(shape.rank_tokens, shape.decodes)),
            (time.experts_s, prices.experts(shape.group_tokens, shape.decodes)),
            (time.head_s, prices.head(shape.sequences)),
        ):
            for part, share in split.items():
                parts[part] += seconds * share / sum(split.values())
        parts |= {"all_to_all": time.all_to_all_s, "drafts": time.drafts_s, "host": time.host_s}
        return {part: seconds for part, seconds in parts.items() if seconds}


def _between(curves: Curves, count: int, context_len: float) -> float:
    low, high = span_of(context_len)
    low_s = curves[low][count]
    return low_s + (curves[high][count] - low_s) * (context_len - low) / (high - low)
