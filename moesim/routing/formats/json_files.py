"""JSON and JSON Lines: arrays, rows of a table, or a server's responses."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from moesim.base.documents import parse_json
from moesim.base.errors import InputError
from moesim.base.files import read_text
from moesim.routing.formats.arrays import from_bare, from_named
from moesim.routing.formats.numpy_files import description
from moesim.routing.formats.recording import Hints, Recording, check_files
from moesim.routing.formats.responses import from_responses, is_response
from moesim.routing.trace import Trace

MAX_JSON_BYTES = 2**28
MAX_LINES_BYTES = 2**32


def json_lines(path: Path) -> Iterator[Any]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_JSON_BYTES), ""), 1):
            try:
                if line.strip():
                    yield json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(
                    f"line {number} of {path.name} is not valid JSON ({error.msg}). If the run was stopped while "
                    "writing, delete that line."
                ) from None


def read_json(path: Path, hints: Hints) -> Recording:
    document = parse_json(read_text(path, MAX_JSON_BYTES), str(path))
    if isinstance(document, dict):
        return from_responses([document], hints) if is_response(document) else from_named(document, hints)
    if isinstance(document, list) and document and isinstance(document[0], dict):
        return _from_records(iter(document), path, hints)
    return from_bare(document, hints)


def read_json_lines(path: Path, hints: Hints) -> Recording:
    check_files([path], MAX_LINES_BYTES)
    return _from_records(json_lines(path), path, hints)


def _from_records(records: Iterator[Any], path: Path, hints: Hints) -> Recording:
    first = next(records, None)
    records = chain([first], records)
    if is_response(first):
        return from_responses(records, hints)
    check_files([path], MAX_JSON_BYTES)
    if isinstance(first, list):
        return from_bare(list(records), hints)
    from moesim.routing.formats.tables import from_rows  # pandas is slow to import

    return from_rows(records, hints)


def write_json(trace: Trace, path: Path) -> None:
    """Counts alone. With a row for every decoder layer, SGLang takes the file as `--init-expert-location`."""
    counts, fields = trace.counts if trace.ids is None else trace.counts.sum(0, keepdims=True), description(trace)
    if trace.layer_ids and trace.decoder_layers:
        counts, moe_counts = np.zeros((len(counts), trace.decoder_layers, trace.experts)), counts
        counts[:, fields.pop("layer_ids")] = moe_counts
    values = counts.astype(np.int64) if (counts == counts.round()).all() else counts
    document = {**fields, "logical_count": (values[0] if len(values) == 1 else values).tolist()}
    path.write_text(json.dumps(document) + "\n", encoding="utf-8")
