"""What a replica keeps of the steps that it has run."""

from dataclasses import dataclass
from typing import NamedTuple

from moesim.serve.step import StepShape

Decoding = tuple[int, int, float, float]
"""The busiest rank's batch, the replica's, the former's mean context length, and its growth in a step."""


class Span(NamedTuple):
    """One step with prefill in it, or a run of decode steps."""

    start_s: float
    end_s: float
    steps: int
    shape: StepShape
    """Of its first step."""
    running: int
    kv_share: float


@dataclass(slots=True)
class Totals:
    prefill_steps: int = 0
    prefill_s: float = 0
    prefill_rank_tokens: int = 0
    prefill_group_tokens: int = 0
    prefill_sequences: int = 0
    prefill_attention_s: float = 0
    prefill_drafting_s: float = 0
    decode_steps: int = 0
    decode_s: float = 0
    decode_batch: int = 0
    decode_group_batch: int = 0
    decode_context_len: float = 0
    """These are sums over steps."""
    preemptions: int = 0
    peak_tokens: float = 0

    def add_prefill(self, shape: StepShape, seconds: float) -> None:
        self.prefill_steps += 1
        self.prefill_s += seconds
        self.prefill_rank_tokens += shape.rank_tokens
        self.prefill_group_tokens += shape.group_tokens
        self.prefill_sequences += shape.sequences
        self.prefill_attention_s += shape.attention_s
        self.prefill_drafting_s += shape.drafting_s

    def add_decode(self, first: Decoding, steps: int, seconds: float) -> None:
        batch, group_batch, context_len, growth = first
        self.decode_steps += steps
        self.decode_s += seconds
        self.decode_batch += steps * batch
        self.decode_group_batch += steps * group_batch
        self.decode_context_len += steps * (context_len + growth * (steps - 1) / 2)
