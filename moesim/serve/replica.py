"""A replica's scheduler, as events: continuous batching over attention-DP ranks that step together.

What runs in every event compares with `if`, which is faster than `min` and `max`.
"""

from collections.abc import Callable, Sequence
from math import ceil, inf, sqrt
from typing import NamedTuple

import simpy

from moesim.serve.curve import span_of
from moesim.serve.rank import Rank, Request, Rules
from moesim.serve.records import Decoding, Span, Totals
from moesim.serve.step import StepCosts, StepShape

SAME_MOMENT_S = 1e-9


class Chunks(NamedTuple):
    """What one rank prefills in a step."""

    rank: Rank
    tokens: int
    prompts: int
    attention_s: float


class Replica:
    def __init__(
        self,
        env: simpy.Environment,
        costs: StepCosts,
        rules: Rules,
        leaves: Callable[[Request, "Replica", int], None],
        most_skipped: float = inf,
        spans: list[Span] | None = None,
    ) -> None:
        """`leaves` gets each request that is done here, with its rank. `spans` collects the timeline."""
        self.env, self.costs, self.rules, self._leaves, self.spans = env, costs, rules, leaves, spans
        pool, engine = costs.pool, costs.engine
        self.ranks = [Rank(index, rules) for index in range(pool.dp)]
        self.totals = Totals()
        self.loads = [0] * pool.dp
        """Requests that were assigned to each rank and have not left."""
        self.step = 0
        """Decode steps so far."""
        self.delay_s = 0.0
        """That other traffic on its links adds to its next step."""
        self.shape: StepShape | Decoding = (0, 0, 0.0, 0.0)
        self.step_s = 0.0
        """Both of the step that it began last."""
        self._most_skipped, self._turn = most_skipped, -1
        self._takes_turns, self._mixes = engine.balancing == "round-robin", engine.mixes_phases
        self._step_tokens, self._queries = pool.max_step_tokens * pool.pp, 1 + costs.drafts
        self._batches, self._contexts, self._last_steps = [0] * pool.dp, [0.0] * pool.dp, [inf] * pool.dp
        self._running, self._largest_batch, self._next_end = 0, 0, inf
        """The sum and the largest of `_batches`, and the least of `_last_steps`."""
        self._to_ask: dict[int, Rank] = {}
        """Ranks whose first waiting request may be admitted."""
        self._timer: simpy.Event | None = None
        self._start_s, self._steps, self._first_s, self._growth_s = 0.0, 0, 0.0, 0.0
        self._prefilled: list[tuple[Rank, Request]] = []
        self._wait_steps = engine.prefill_wait_steps if pool.role == "both" else 0
        self._put_off_until: int | None = None
        self._lag_steps, self._decode_s = costs.prices.stack.gpu.constants.output_lag_steps, 0.0
        self._chunks, self._peak_tokens = engine.chunks_prefill, 0.0

    @property
    def is_busy(self) -> bool:
        return self._steps > 0

    def choose_rank(self) -> int:
        loads = self.loads
        self._turn = (self._turn + 1) % len(loads) if self._takes_turns else loads.index(min(loads))
        loads[self._turn] += 1
        return self._turn

    def submit(self, request: Request, index: int, now: bool = True) -> None:
        """Unless `now`, it stays in the queue until `interrupt`."""
        rank = self.ranks[index]
        rank.waiting.append(request)
        if len(rank.waiting) == 1:
            self._to_ask[index] = rank
            if now:
                self.interrupt()

    def interrupt(self) -> None:
        """Schedule again at the end of the step in progress."""
        if self._timer is None:
            self._schedule(self.env.now)
        elif self._steps > 1:
            now_s = self.env.now
            gone_s, first_s, growth_s = now_s - self._start_s - SAME_MOMENT_S, self._first_s, self._growth_s
            pace_s = first_s - growth_s / 2
            square = pace_s * pace_s + 2 * growth_s * gone_s
            steps = ceil(2 * gone_s / (pace_s + sqrt(square if square > 0 else 0))) if gone_s > 0 else 1
            if steps < self._steps:
                self._run(now_s, self._start_s, steps, first_s, growth_s)

    def _run(self, now_s: float, start_s: float, steps: int, first_s: float, growth_s: float) -> None:
        self._start_s, self._steps, self._first_s, self._growth_s = start_s, steps, first_s, growth_s
        left_s = start_s + steps * (first_s + growth_s * (steps - 1) / 2) - now_s
        self._timer = timer = simpy.Timeout(self.env, left_s if left_s > 0 else 0)
        timer.callbacks.append(self._wake)

    def _wake(self, timer: simpy.Event) -> None:
        if timer is not self._timer:
            return
        now_s, steps, self._steps = self.env.now, self._steps, 0
        self._count(now_s, steps)
        self.step += steps
        while self.step == self._next_end:
            rank = self.ranks[self._last_steps.index(self.step)]
            self._leave(rank.finish(), rank)
        for rank, request in self._prefilled:  # prefill yields a token
            rank.release(request)
            request.length += 1
            request.to_generate -= 1
            self._start_decoding(rank, request)
        self._prefilled.clear()
        self._schedule(now_s)

    def _schedule(self, now_s: float) -> None:
        put_off_steps = self._put_off_steps() if self._wait_steps and self._to_ask else 0
        chunks = self._admit() if self._to_ask and not put_off_steps else ()
        batches, gain = self._batches, self.rules.gain
        if not chunks and not self._running:
            self._timer, self._decode_s = None, 0.0
            return
        batch, context, busiest, most_steps = self._busiest()
        if most_steps < 1:
            for rank in self.ranks:
                self._make_room(rank)
            batch, context, busiest, most_steps = self._busiest()
        self._peak_tokens = context + self.rules.request_tokens * batch
        if chunks:
            shape = self._mixed_shape(chunks, batch, context)
            self.shape, self.step_s = shape, sum(self.costs.time(*shape))
            self._run(now_s, now_s, 1, self.step_s + self.delay_s, 0.0)
        else:
            context_len, growth, group_batch = context / batch, gain * batches[busiest] / batch, self._running
            low, high = span_of(context_len)
            at_zero_s, per_token_s = self.costs.decode_line(batch, group_batch, low, high)
            self.shape, self.step_s = (batch, group_batch, context_len, growth), at_zero_s + per_token_s * low
            self._decode_s = self.step_s
            steps = min(self._next_end - self.step, most_steps, (high - context_len) / growth + 1, put_off_steps or inf)
            steps = 1 if self.delay_s or steps < 1 else int(steps)
            self._run(now_s, now_s, steps, at_zero_s + per_token_s * context_len + self.delay_s, per_token_s * growth)
        self.delay_s = 0.0

    def _put_off_steps(self) -> int:
        """A rank that prefills alone holds up the others, so it may wait a while for them to have prompts too."""
        asking = self._to_ask.values()
        if len(asking) < len(self.ranks) and all(self._batches) and not any(rank.prefilling for rank in asking):
            if self._put_off_until is None:
                self._put_off_until = self.step + self._wait_steps
            if self._put_off_until > self.step:
                return self._put_off_until - self.step
        self._put_off_until = None
        return 0

    def _busiest(self) -> tuple[int, float, int, float]:
        """The largest batch; the most context, and its rank; and the steps for which that holds, with room."""
        batches, rules, most_steps = self._batches, self.rules, self._most_skipped
        if not self._running:
            return 0, 0.0, 0, most_steps
        batch, grown = self._largest_batch, rules.gain * self.step
        if batch == self._running:
            busiest = batches.index(batch)
            context = self._contexts[busiest] + grown * batch
        else:
            contexts = [at_zero + grown * each for at_zero, each in zip(self._contexts, batches)]  # noqa: B905
            context = max(contexts)
            busiest = contexts.index(context)
            if batches[busiest] < batch:  # a rank with more requests may catch up
                contexts[busiest] = 0
                most_steps = min(most_steps, 1 + (context - max(contexts)) / (rules.gain * (batch - batches[busiest])))
        roomy_steps = (rules.capacity_tokens - context - rules.request_tokens * batch) / (rules.gain * batch)
        return batch, context, busiest, roomy_steps if roomy_steps < most_steps else most_steps

    def _make_room(self, rank: Rank) -> None:
        rules = self.rules
        while (
            rank.running
            and len(rank.running) + rank.prefilling > 1
            and rank.used_tokens(self.step) + rules.gain * len(rank.running) > rules.capacity_tokens
        ):
            rank.preempt(self.step)
            self.totals.preemptions += 1
            self._changed(rank)

    def _admit(self) -> list[Chunks]:
        """First come, first served, on each rank."""
        found = []
        for rank in list(self._to_ask.values()):
            if rank.prefilling:
                self._make_room(rank)
            waiting, tokens, prompts, attention_s, may_go_on = rank.waiting, 0, 0, 0.0, False
            budget = self._step_tokens - (len(rank.running) * self._queries if self._mixes else 0)
            while waiting:
                request = waiting[0]
                if tokens and (tokens >= budget or (not self._chunks and tokens + request.to_prefill > budget)):
                    may_go_on = True
                    break
                if not request.is_admitted and not rank.admit(request, self.step):
                    break
                if not request.to_prefill:  # its KV cache came from another pool
                    rank.release(waiting.popleft())
                    self._start_decoding(rank, request)
                    continue
                room = (budget - tokens if budget > tokens else 1) if self._chunks else self._step_tokens
                size = request.to_prefill if request.to_prefill < room else room
                attention_s += self.costs.chunk_attention_s(size, request.length - request.to_prefill, not tokens)
                tokens, prompts, request.to_prefill = tokens + size, prompts + 1, request.to_prefill - size
                if not request.to_prefill:
                    self._prefilled.append((rank, waiting.popleft()))
            if not may_go_on:
                del self._to_ask[rank.index]
            if tokens:
                found.append(Chunks(rank, tokens, prompts, attention_s))
        return found

    def _mixed_shape(self, chunks: Sequence[Chunks], batch: int, context: float) -> StepShape:
        queries = self._queries
        decode_s = self.costs.decode_attention_s(batch, context / batch) if batch else 0.0
        rank_tokens, group_tokens, sequences, attention_s = batch * queries, self._running * queries, batch, 0.0
        if not self._mixes:  # the other ranks decode, unless a step with drafts cannot be shared with prefill
            waiting = self.ranks if self.costs.drafts else [each.rank for each in chunks]
            for rank in waiting if batch else ():
                rank.miss_step()
                self._contexts[rank.index], self._last_steps[rank.index] = rank.context_at_zero, rank.last_step()
                group_tokens -= len(rank.running) * queries
            self._next_end = min(self._last_steps) if batch else inf
            if not group_tokens:
                rank_tokens, sequences, decode_s = 0, 0, 0.0
        drafting_s = (
            self.costs.drafting_s(batch, self._running, context / batch) if group_tokens and queries > 1 else 0.0
        )
        for rank, tokens, prompts, chunks_s in chunks:
            own = len(rank.running) if self._mixes else 0
            group_tokens += tokens
            if tokens + own * queries > rank_tokens:
                rank_tokens = tokens + own * queries
            if prompts + own > sequences:
                sequences = prompts + own
            attention_s = max(attention_s, decode_s, chunks_s + (decode_s if own else 0))
            if (used_tokens := rank.used_tokens(self.step)) > self._peak_tokens:
                self._peak_tokens = used_tokens
        return StepShape(rank_tokens, group_tokens, sequences, attention_s, False, drafting_s)

    def _count(self, now_s: float, steps: int) -> None:
        totals, shape, peak_tokens = self.totals, self.shape, self._peak_tokens
        if isinstance(shape, StepShape):
            totals.add_prefill(shape, now_s - self._start_s)
        else:
            totals.add_decode(shape, steps, now_s - self._start_s)
            peak_tokens += (steps - 1) * shape[0] * shape[3]
        if peak_tokens > totals.peak_tokens:
            totals.peak_tokens = peak_tokens
        if self.spans is not None:
            first = shape if isinstance(shape, StepShape) else self.costs.decode_shape(*shape[:3])
            kv_share = peak_tokens / self.rules.capacity_tokens
            self.spans.append(Span(self._start_s, now_s, steps, first, self._running, kv_share))

    def _start_decoding(self, rank: Rank, request: Request) -> None:
        if request.first_token_s == inf:
            request.lag_s = self._lag_steps * self._decode_s
            request.first_token_s = self.env.now + request.lag_s
        if self.rules.decodes and request.to_generate > 0:
            rank.start_decoding(request, self.step)
            self._changed(rank)
        else:
            self._leave(request, rank)

    def _changed(self, rank: Rank) -> None:
        index, batch = rank.index, len(rank.running)
        old_batch, old_end, end = self._batches[index], self._last_steps[index], rank.last_step()
        self._running += batch - old_batch
        self._batches[index], self._contexts[index], self._last_steps[index] = batch, rank.context_at_zero, end
        if batch >= self._largest_batch:
            self._largest_batch = batch
        elif old_batch == self._largest_batch and old_batch not in self._batches:
            self._largest_batch = max(self._batches)
        if end <= self._next_end:
            self._next_end = end
        elif old_end == self._next_end:
            self._next_end = min(self._last_steps)
        if rank.waiting:
            self._to_ask[index] = rank

    def _leave(self, request: Request, rank: Rank) -> None:
        if self.rules.decodes:
            self._changed(rank)
        elif rank.waiting:
            self._to_ask[rank.index] = rank
        self.loads[rank.index] -= 1
        self._leaves(request, self, rank.index)
