"""One attention-DP rank's requests and KV cache: who is admitted, who finishes, and who is preempted."""

from collections import deque
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from math import ceil, inf
from typing import NamedTuple


@dataclass(slots=True, eq=False)
class Request:
    number: int
    length: int
    """Its tokens so far: the prompt, and what was generated before it last began to decode."""
    to_prefill: int
    to_generate: int
    sent_s: float = 0.0
    first_token_s: float = inf
    done_s: float = inf
    lag_s: float = 0.0
    """By which its tokens reach the client after their steps."""
    is_admitted: bool = False
    first_step: int = 0
    """Of its rank's decode steps."""


class Rules(NamedTuple):
    max_batch: int
    capacity_tokens: float
    request_tokens: float
    """What a request takes of the KV cache besides its tokens: half a page, its windows and its state."""
    reserved_output_share: float
    gain: float
    """Tokens that a request gains in a decode step."""
    decodes: bool
    headroom_tokens: int = 0
    """That admission leaves free for each request."""
    swaps: bool = False
    """A preempted request keeps its KV cache, on the host."""


class Rank:
    """All running requests gain tokens at one rate, so sums stand in for them and a decode step touches none."""

    def __init__(self, index: int, rules: Rules) -> None:
        self.index, self.rules = index, rules
        self.waiting: deque[Request] = deque()
        self.running: list[tuple[int, int, Request]] = []
        """A heap by last step."""
        self.missed_steps = 0
        """Of the replica's decode steps, those in which it prefilled instead."""
        self.prefilling = 0
        self.context_at_zero = 0.0
        """The running requests' lengths, taken back to the replica's step 0."""
        self.queued_for = {"batch": 0, "cache": 0}
        """Requests that waited for room in each."""
        self._lacks = ""
        self._final_tokens = 0
        self._held_tokens = 0.0

    def context_tokens(self, step: int) -> float:
        return self.context_at_zero + self.rules.gain * len(self.running) * step

    def used_tokens(self, step: int) -> float:
        return self.context_tokens(step) + self.rules.request_tokens * len(self.running) + self._held_tokens

    def last_step(self) -> float:
        """Of the replica's steps, that after which a request is done."""
        return self.running[0][0] + self.missed_steps if self.running else inf

    def _needed_tokens(self, request: Request) -> float:
        rules = self.rules
        growth = rules.reserved_output_share * request.to_generate if rules.decodes else 0
        return request.length + growth + rules.request_tokens

    def admit(self, request: Request, step: int) -> bool:
        """If the batch and the KV cache have room. An empty rank takes any request."""
        rules, needed, held = self.rules, self._needed_tokens(request), len(self.running) + self.prefilling
        if held:
            context = self.context_tokens(step)
            promised = context + rules.reserved_output_share * (self._final_tokens - context) + self._held_tokens
            # With a step's growth to spare, it is not preempted before it has gained a token.
            room = max(rules.gain, rules.headroom_tokens) * (held + 1)
            spare = rules.capacity_tokens - promised - rules.request_tokens * len(self.running) - room
            if held >= rules.max_batch or needed > spare:
                self._lacks = "batch" if held >= rules.max_batch else "cache"
                return False
        if self._lacks:  # a queue stands, so those behind its first are held up too
            self.queued_for[self._lacks] += 1
            self._lacks = self._lacks if len(self.waiting) > 1 else ""
        self._held_tokens += needed
        self.prefilling += 1
        request.is_admitted = True
        return True

    def release(self, request: Request) -> None:
        """Its prefill is over."""
        self.prefilling -= 1
        self._held_tokens = self._held_tokens - self._needed_tokens(request) if self.prefilling else 0.0
        request.is_admitted = False

    def start_decoding(self, request: Request, step: int) -> None:
        gain = self.rules.gain
        request.first_step = own_step = step - self.missed_steps
        heappush(self.running, (own_step + ceil(request.to_generate / gain), request.number, request))
        self.context_at_zero += request.length - gain * step
        self._final_tokens += request.length + request.to_generate

    def miss_step(self) -> None:
        self.missed_steps += 1
        self.context_at_zero -= self.rules.gain * len(self.running)

    def finish(self) -> Request:
        return self._forget(heappop(self.running)[2])

    def preempt(self, step: int) -> None:
        """The newest request gives up its cache, and goes first in line to get it back."""
        entry = max(self.running, key=lambda each: (each[2].first_step, each[1]))
        self.running.remove(entry)
        heapify(self.running)
        request = self._forget(entry[2])
        gained = min(int((step - self.missed_steps - request.first_step) * self.rules.gain), request.to_generate - 1)
        request.length += gained
        request.to_generate -= gained
        request.to_prefill = 0 if self.rules.swaps else request.length
        self.waiting.insert(1 if self.waiting and self.waiting[0].is_admitted else 0, request)

    def _forget(self, request: Request) -> Request:
        at_zero = request.length - self.rules.gain * (request.first_step + self.missed_steps)
        self.context_at_zero = self.context_at_zero - at_zero if self.running else 0.0
        self._final_tokens -= request.length + request.to_generate
        return request
