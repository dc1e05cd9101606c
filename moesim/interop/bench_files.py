"""The files of `vllm bench serve` and `sglang.bench_serving`: JSON, JSONL, or the table that they print."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moesim.base.errors import InputError
from moesim.base.files import read_text

MAX_BENCH_BYTES = 2**28
_PEEK_BYTES = 2**18
_TITLE = "Serving Benchmark Result"
_KEYS = {  # by the table's labels
    "backend": "backend",
    "traffic request rate": "request_rate",
    "request rate configured (rps)": "request_rate",
    "traffic ramp-up strategy": "ramp_up_strategy",
    "burstiness factor": "burstiness",
    "max request concurrency": "max_concurrency",
    "max reqeuest concurrency": "max_concurrency",  # as SGLang once spelled it
    "maximum request concurrency": "max_concurrency",
    "successful requests": "completed",
    "failed requests": "failed",
    "benchmark duration (s)": "duration",
    "total input tokens": "total_input_tokens",
    "total generated tokens": "total_output_tokens",
    "total generated tokens (retokenized)": "total_output_tokens_retokenized",
    "output token throughput (tok/s)": "output_throughput",
    "mean ttft (ms)": "mean_ttft_ms",
    "median ttft (ms)": "median_ttft_ms",
    "mean tpot (ms)": "mean_tpot_ms",
    "mean e2e latency (ms)": "mean_e2e_latency_ms",
    "mean e2el (ms)": "mean_e2el_ms",
    "accept length": "accept_length",
    "acceptance length": "spec_decode_acceptance_length",
    "drafts": "spec_decode_num_drafts",
    "draft tokens": "spec_decode_draft_tokens",
}
_SENDING = ("request_rate", "max_concurrency", "burstiness", "ramp_up_strategy")
# A label is whole: the peak of the output token throughput is another row.
_ROW = re.compile(rf"(?i)(?<![a-z] )\b({'|'.join(map(re.escape, _KEYS))}):[ \t]+(\S+)")
_TABLE_END = re.compile(r"={40}")
_SPACE = re.compile(r"\s*")


def is_bench_result(path: Path) -> bool:
    """By its two ends: a table follows progress bars of any length."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        head = file.read(_PEEK_BYTES)
        file.seek(max(path.stat().st_size - _PEEK_BYTES, len(head)))
        ends = (head + file.read(_PEEK_BYTES)).decode("utf-8-sig", "replace")
    if ends.lstrip().startswith("{"):
        return '"request_rate"' in ends and ('"backend"' in ends or '"total_input_tokens"' in ends)
    return f"= {_TITLE} =" in ends


def bench_records(path: Path) -> list[Any]:
    """Each run, under the keys of the JSON."""
    text = read_text(path, MAX_BENCH_BYTES)
    return list(_objects(path, text) if text.lstrip().startswith("{") else _tables(path, text))


def _objects(path: Path, text: str) -> Iterator[Any]:
    """One after another, each on one line or on many."""
    decoder, end = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        try:
            record, end = decoder.raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON ({error}). Check that the file is whole.") from None
        yield record


def _tables(path: Path, text: str) -> Iterator[dict[str, Any]]:
    before, *tables = text.split(_TITLE)
    for number, rest in enumerate(tables, 1):
        if not (end := _TABLE_END.search(rest)):
            raise InputError(f"{path}: table {number} is cut short. Copy it down to its last line of = signs.")
        # Older vLLM prints how it sends requests only before the table.
        sending = {key: value for key, value in _rows(before).items() if key in _SENDING}
        record = sending | _rows(rest[: end.start()])
        if "failed" in record:  # newer vLLM leaves out an infinite rate
            record.setdefault("request_rate", "inf")
        yield record
        before = rest[end.end() :]


def _rows(text: str) -> dict[str, Any]:
    return {_KEYS[label.lower()]: None if value in ("None", "not") else value for label, value in _ROW.findall(text)}
