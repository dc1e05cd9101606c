"""What the columns of a request trace mean: their names, the unit of time, and the tokens of a hashed block."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError

MOONCAKE_BLOCK_TOKENS = 512
BAILIAN_BLOCK_TOKENS = 16
LEAST_SHARE_OF_FITTING_HASHES = 0.9
_INPUTS: tuple[str, ...] = ("input_len", "input_length", "input_tokens", "prompt_len", "prompt_tokens")
_INPUTS += ("contexttokens", "context_tokens", "request_tokens", "num_prefill_tokens")
_OUTPUTS: tuple[str, ...] = ("output_len", "output_length", "output_tokens", "completion_tokens")
_OUTPUTS += ("generatedtokens", "generated_tokens", "response_tokens", "num_decode_tokens")
_UNITS_S = {"arrival_s": 1.0, "arrival_ms": 1e-3, "arrived_at": 1.0, "timestamp_s": 1.0, "timestamp_ms": 1e-3}
_LIKE_A_TIME = re.compile(r"time|arriv|^date|^start|^created|^ts?$|_at$")
EXPECTED = "A request trace is CSV, or one JSON object a line, with input_len, output_len and optionally arrival_s."


@dataclass(frozen=True)
class Columns:
    """Spelled as fields are."""

    input: str
    output: str
    time: str | None
    hashes: str | None
    names: frozenset[str]
    """All that the file has. The unused ones tell whose format it is."""

    @property
    def is_bailian(self) -> bool:
        return {"chat_id", "parent_chat_id", "input_length"} <= self.names


def has_lengths(names: Collection[str]) -> bool:
    return any(name in _INPUTS for name in names) and any(name in _OUTPUTS for name in names)


def columns_of(path: Path, names: Collection[str]) -> Columns:
    if not has_lengths(names):
        raise InputError(f"{path} has no columns for the lengths of prompts and answers. {EXPECTED}")
    times = [name for name in names if name in _UNITS_S] or [name for name in names if name == "timestamp"]
    times = times or [name for name in names if _LIKE_A_TIME.search(name)]
    if len(times) > 1:
        raise InputError(
            f"{path}: {times[0]} and {times[1]} may each be the time of arrival. Call the right one arrival_s or "
            "arrival_ms, and no other."
        )
    inputs, outputs = ([name for name in names if name in known] for known in (_INPUTS, _OUTPUTS))
    for found in (inputs, outputs):
        if len(found) > 1:
            raise InputError(f"{path}: {found[0]} and {found[1]} stand for the same length. Keep one.")
    hashes = "hash_ids" if "hash_ids" in names else None
    return Columns(inputs[0], outputs[0], times[0] if times else None, hashes, frozenset(names))


def time_unit_s(path: Path, columns: Columns, block_tokens: int) -> float:
    """Of times that are plain numbers. `timestamp` is seconds in some published traces and milliseconds in others."""
    if columns.time in _UNITS_S:
        return _UNITS_S[columns.time]
    if columns.time == "timestamp":
        if columns.is_bailian or (columns.input, columns.output) == ("request_tokens", "response_tokens"):  # BurstGPT
            return 1.0
        if columns.input == "input_length" and block_tokens == MOONCAKE_BLOCK_TOKENS:
            return 1e-3
    raise InputError(
        f"{path}: the numbers under {columns.time} may be seconds or milliseconds. Call them arrival_s or arrival_ms, "
        "or remove them if they are not times of arrival."
    )


def block_tokens_of(path: Path, columns: Columns, input_lens: NDArray[np.int64], blocks: list[list[int]]) -> int:
    """The power of two that gives the prompts their numbers of hashes, with or without one for a last part."""
    counts = np.fromiter(map(len, blocks), np.int64, len(blocks))
    lens, counts = input_lens[counts > 0], counts[counts > 0]

    def fits(tokens: int) -> bool:
        return bool(np.mean(np.abs(counts * tokens - lens) <= tokens) >= LEAST_SHARE_OF_FITTING_HASHES)

    if fits(usual := BAILIAN_BLOCK_TOKENS if columns.is_bailian else MOONCAKE_BLOCK_TOKENS):
        return usual
    if len(fitting := [2**power for power in range(14) if fits(2**power)]) == 1:
        return fitting[0]
    raise InputError(
        f"{path}: the numbers of hash_ids do not tell how many tokens a block has. Give a hash for every block of each "
        "prompt, with a power of two for its size, or remove hash_ids."
    )
