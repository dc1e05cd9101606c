"""Reads the inference engines' data files: how each schedules, what it can run, and its defaults."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import yaml


class Engine(NamedTuple):
    name: str
    """Also the scope of its constants."""
    mixes_phases: bool
    """A rank decodes in the step in which it prefills. Otherwise prefill goes first, and decode waits."""
    chunks_prefill: bool
    """It splits a prompt to fill a step. Otherwise only a prompt that is longer than a whole step is split."""
    reserved_output_share: float
    """Of the tokens yet to be generated, for which admission keeps room in the KV cache. At 1 it never preempts."""
    balancing: Literal["round-robin", "fewest-requests"]
    """How requests are spread over attention-DP ranks."""
    page_tokens: int
    graph_batches: Mapping[int, int]
    """Decode batches up to each size are padded to a multiple of its value. Larger ones run without CUDA graphs."""
    max_batch: int
    max_step_tokens: Mapping[int, int]
    """Its default, by the least GiB of GPU memory from which it holds."""
    memory_share: float
    dispatchers: Sequence[str]
    """Under DP attention, the default first."""
    two_batch_overlap: bool
    switches_deepep_mode: bool = True
    """One server can prefill in DeepEP's normal mode and decode in its low-latency one."""
    window_share: float = 0
    """Of a request's tokens, for which a windowed layer has room whatever its window."""
    prefill_wait_steps: int = 0
    """For which attention-DP ranks put prefill off, until all of them have a prompt."""
    splits_step_tokens: bool = False
    """The default `max_step_tokens` is shared among the attention-DP ranks."""
    decode_pool_headroom_tokens: int = 0
    """If set, a pool that only decodes keeps this room for each request, in place of `reserved_output_share`."""
    decode_pool_swaps: bool = False
    """There, a preempted request's KV cache waits on the host, and is not computed again."""
    compiled_before: str | None = None
    """Earlier releases schedule in C++, and not in Python."""


ENGINES = {
    path.stem: Engine(path.stem, **yaml.load(path.read_text(encoding="utf-8"), yaml.CSafeLoader))
    for path in sorted(Path(__file__).parent.glob("*.yaml"))
}
