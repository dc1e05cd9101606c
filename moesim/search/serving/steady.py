"""One replica in a steady state, from the step times that simulation uses. It only chooses what to simulate."""

from functools import cached_property
from math import ceil, exp, expm1, log, sqrt
from typing import NamedTuple

from moesim.cost.limits import US
from moesim.search.serving.demand import Demand
from moesim.serve.rank import Rules
from moesim.serve.step import StepCosts

DRIFT = 7  # standard deviations of the answers' lengths, over which users who started together have come apart
ITERATIONS = 3
WAVE_STEPS = 2.5
BUSIEST = 0.9  # beyond it a queue is taken to grow no further, as in a closed loop


class State(NamedTuple):
    requests_per_s: float
    ttft_s: float
    tpot_s: float


class Bout(NamedTuple):
    """The steps that prefill some prompts which came together."""

    seconds: float
    steps: int
    mean_wait_s: float
    """Until one of them is done."""


def largest_of(number: float) -> float:
    """Of so many normal draws, about; in standard deviations."""
    return 0.8 * sqrt(2 * log(max(number, 1)))


class Steady:
    def __init__(self, costs: StepCosts, rules: Rules, demand: Demand) -> None:
        self.costs, self.rules, self.demand, self.pool, self.engine = costs, rules, demand, costs.pool, costs.engine
        self.gpus = self.pool.stage_gpus * self.pool.pp
        self._new_tokens = max(demand.input_len * (1 - demand.hit_share), 1)
        self._step_tokens = self.pool.max_step_tokens * self.pool.pp
        self._steps = max((demand.output_len - 1) / rules.gain, 1e-3)
        self.evenness = 1.0 if demand.kind == "rate" else min(DRIFT * demand.output_spread, 1)
        """The share of a request's life over which the others arrive."""
        grown = max(0.5 + rules.reserved_output_share / 2, 1 - self.evenness / 2) - 0.5
        length = demand.context_len + max(grown * demand.output_len, rules.headroom_tokens) + rules.request_tokens
        self.places = self.pool.dp * max(int(min(rules.max_batch, rules.capacity_tokens / length)), 1)
        c = costs.prices.stack.gpu.constants
        self._lag_steps, self._handshake_s = c.output_lag_steps, c.kv_handshake_us * US
        self._front_s = (c.request_latency_us + c.tokenize_us * demand.input_len) * US
        self._states: dict[int, State] = {}
        self._bouts: dict[int, Bout] = {}

    def _busiest_batch(self, batch: int) -> int:
        dp = self.pool.dp
        uneven = 0.3 if self.engine.balancing != "round-robin" else 1
        noise = uneven * min(self.demand.output_spread, 0.7) * largest_of(dp) * sqrt(batch / dp)
        return min(ceil(batch / dp + noise), batch, self.places // dp)

    @cached_property
    def _prompt_attention_s(self) -> float:
        lens, hit_share, total_s = self.demand.prompt_lens, self.demand.hit_share, 0.0
        for length in lens:
            cached = int(length * hit_share)
            total_s += self.costs.chunk_attention_s(max(int(length) - cached, 1), cached, False)
        return total_s / len(lens)

    def bout(self, prompts: float, batch: int = 0) -> Bout:
        """While `batch` others are decoding."""
        dp, demand, queries = self.pool.dp, self.demand, 1 + self.costs.drafts
        each = max(prompts / dp, 1)
        each += min(demand.input_spread, 1.5) * largest_of(min(prompts, dp)) * sqrt(each)
        own = self._busiest_batch(batch) if batch and self.engine.mixes_phases else 0
        steps = ceil(each * self._new_tokens / max(self._step_tokens - own * queries, 1) - 0.05) or 1
        attention_s = each * self._prompt_attention_s / steps
        if own:
            attention_s += self.costs.decode_attention_s(own, demand.context_len)
        rank_tokens = ceil(each * self._new_tokens / steps) + own * queries
        group_tokens = ceil(prompts * self._new_tokens / steps) + (batch * queries if own else 0)
        drafting_s = self.costs.drafting_s(own, batch, demand.context_len)
        step_s = sum(
            self.costs.time(rank_tokens, group_tokens, ceil(each / steps) + own, attention_s, False, drafting_s)
        )
        own_steps = min(ceil(self._new_tokens / self._step_tokens), steps)
        return Bout(steps * step_s, steps, step_s * (steps + own_steps) / 2)

    @cached_property
    def _full_prompts(self) -> int:
        """That fill a step on every rank."""
        return self.pool.dp * max(int(min(self._step_tokens / self._new_tokens, self.rules.max_batch)), 1)

    @cached_property
    def prefills_per_s(self) -> float:
        """The most, with a queue at every rank."""
        rank_tokens = min(self._step_tokens, ceil(self.rules.max_batch * self._new_tokens))
        dp, fill = self.pool.dp, 1 if self.engine.chunks_prefill else self.demand.whole_prompt_fill(rank_tokens)
        group_tokens = ceil(fill * rank_tokens) * dp
        rank_tokens = ceil(rank_tokens * (1 - (1 - fill) / dp))  # the fullest of many ranks is about full
        prompts = rank_tokens / self._new_tokens
        shape = (rank_tokens, group_tokens, ceil(prompts), prompts * self._prompt_attention_s, False)
        return group_tokens / self._new_tokens / sum(self.costs.time(*shape))

    def start_slowdown(self, users: int) -> float:
        """While users who started at once are prefilled, the first of them already decode in the same steps."""
        if self.pool.role != "both" or not self.engine.mixes_phases or users <= self._full_prompts:
            return 1
        prompts = 4 * self._full_prompts  # so that whole steps round little
        return self.bout(prompts, users // 2).seconds / self.bout(prompts).seconds

    def prefill_s(self, rate_per_s: float) -> float:
        """In a pool that only prefills: a step takes the prompts that came during the last one."""
        prompts = 1
        while True:
            if (bout := self._bouts.get(prompts)) is None:
                bout = self._bouts[prompts] = self.bout(prompts)
            busy = rate_per_s * bout.seconds / prompts
            if busy <= 1 or prompts >= self._full_prompts:
                full = min(rate_per_s / self.prefills_per_s, BUSIEST)
                queue_s = full / (1 - full) / 2 / self.prefills_per_s * (self.evenness + self.demand.input_spread**2)
                return self._handshake_s + bout.mean_wait_s + min(busy, 1) * bout.seconds / bout.steps / 2 + queue_s
            prompts = min(ceil(prompts * 1.3), self._full_prompts)

    def state(self, users: int) -> State:
        """With so many requests in the replica, which are at most its `places`."""
        if (state := self._states.get(users)) is None:
            state = self._states[users] = self._state(users)
        return state

    def _state(self, users: int) -> State:
        costs, demand = self.costs, self.demand
        if self.pool.role == "prefill":
            bout = self.bout(users)
            return State(users / bout.seconds, bout.seconds, 0)
        step_s = sum(costs.time(*costs.decode_shape(self._busiest_batch(users), users, demand.context_len)))
        if self.pool.role == "decode":
            state = State(users / (self._steps * step_s), step_s / 2, step_s / self.rules.gain)
        else:
            state = self._shared_state(users, step_s)
        return state._replace(ttft_s=state.ttft_s + self._front_s + self._lag_steps * step_s)

    def _shared_state(self, users: int, step_s: float) -> State:
        """A request's life is its decode steps, and the bouts in which it and each of the others is prefilled."""
        dp, mixes, is_open = self.pool.dp, self.engine.mixes_phases, self.demand.kind == "rate"
        prompt_steps = self._new_tokens / self._step_tokens
        window = min(1 + self.evenness * self._steps + (users / dp * prompt_steps if mixes else 0), self._steps)
        per_step = users / max(window, 1)
        gathered = min(per_step * self.engine.prefill_wait_steps, dp - 1)
        together = per_step * (max(prompt_steps, 1) if mixes or dp > 1 else 1)
        for _ in range(ITERATIONS if is_open else 1):
            prompts = min(max(together / -expm1(-together), 1 + gathered), users)
            bout = self.bout(prompts, users)
            decoding = 1.0 if mixes else 0.0 if self.costs.drafts else max(1 - prompts / dp, 0)
            prefill_s = users / prompts * bout.seconds
            life_s = prefill_s + max(self._steps - users / prompts * bout.steps * decoding, 0) * step_s
            busy = prefill_s / life_s
            during = users / life_s * bout.seconds
            together = max(during * (1 - exp(-during)) + users / life_s * step_s * exp(-during), 1e-9)
        ttft_s = bout.mean_wait_s
        if is_open:
            ttft_s += (busy * bout.seconds + (1 - busy) * step_s) / 2
        elif window > 1:
            ttft_s += step_s / 2
            if mixes:  # a wave of users comes back a little faster than full steps take it in
                ttft_s += (
                    (1 - self.evenness) * min(users / self._full_prompts / 8, WAVE_STEPS) * bout.seconds / bout.steps
                )
        ttft_s += gathered / per_step / 2 * step_s
        decode_s = max(life_s - (bout.mean_wait_s if is_open else ttft_s), self._steps * step_s)
        return State(users / life_s, ttft_s, decode_s / max(self.demand.output_len - 1, 1))
