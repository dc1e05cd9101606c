"""The lengths of the documents that are packed: as users give them, and as the histogram that a plan keeps."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from moesim.base.errors import InputError
from moesim.base.files import read_text
from moesim.base.spreadsheets import find_header, lines_below, parse_rows

Histogram = tuple[tuple[int, int], ...]
"""Lengths in rising order, each with its number of documents."""
MAX_DOCUMENT_LEN = 2**32
MAX_LENGTHS_BYTES = 2**25
MAX_BINS = 128
BINS_PER_DOUBLING = 4
LENGTH_COLUMNS = ("length", "lengths", "len", "tokens", "num_tokens", "n_tokens", "token_count", "document_len")


def histogram_of(value: Any) -> Histogram:
    """From lengths, or from `length: documents`. Many distinct lengths are merged into bins, each at its mean."""
    if isinstance(value, tuple) and all(isinstance(each, tuple) for each in value):
        value = dict(value)
    try:
        lengths = np.array([*value] if isinstance(value, Mapping | list | tuple) else [value], float)
        counts = np.array([*value.values()], float) if isinstance(value, Mapping) else np.ones(len(lengths))
    except (TypeError, ValueError, OverflowError):
        raise InputError("should be a file of lengths, a list of them, or `length: documents` lines.") from None
    numbers = np.append(lengths, counts)
    if lengths.ndim != 1 or counts.ndim != 1 or not ((numbers >= 0) & (numbers <= MAX_DOCUMENT_LEN)).all():
        raise InputError(f"lengths and counts should be from 0 to {MAX_DOCUMENT_LEN:,}. Check the numbers.")
    if (numbers % 1).any():
        raise InputError(f"{numbers[numbers % 1 > 0][0]:g} is not a whole number. Give lengths in tokens.")
    used = (lengths > 0) & (counts > 0)
    if len(lengths) and not used.any():
        raise InputError("every document is empty. Give lengths in tokens.")
    lengths, counts = lengths[used], counts[used]
    distinct, bins = np.unique(lengths, return_inverse=True)
    if len(distinct) > MAX_BINS:
        bins = np.unique(np.floor(BINS_PER_DOUBLING * np.log2(lengths)), return_inverse=True)[1]
    documents, tokens = np.bincount(bins, counts), np.bincount(bins, counts * lengths)
    return tuple(zip(np.rint(tokens / documents).astype(int).tolist(), documents.astype(int).tolist(), strict=True))


def read_lengths(path: Path) -> dict[int, int]:
    """A table with a column of lengths, or bare lengths: one to a line, or a JSON list."""
    text = read_text(path, MAX_LENGTHS_BYTES)
    if header := find_header(text, lambda names: any(name in LENGTH_COLUMNS for name in names)):
        columns = [name for name in header.names if name in LENGTH_COLUMNS]
        if len(columns) > 1:
            raise InputError(f"{path}: both {columns[0]} and {columns[1]} may be the lengths. Keep one.")
        table = parse_rows(path, header, lines_below(text, header.line), header.line + 1)
        cells = [(line, row[columns[0]]) for line, row in zip(table.lines, table.rows, strict=True)]
    elif text.lstrip().startswith("["):
        cells = [(1, cell.strip()) for cell in text.strip().strip("[]").split(",")]
    else:
        cells = [(line, cell.strip(' \t,;"')) for line, cell in enumerate(text.splitlines(), 1)]
        cells = [(line, cell) for line, cell in cells if cell and not cell.startswith("#")]
    for line, cell in cells:
        if not (cell.isascii() and cell.removesuffix(".0").isdigit()):
            raise InputError(
                f"{path}, line {line}: {cell[:40]!r} is not a length. Give one whole number of tokens on each line, "
                "or a table with a column named length."
            )
    if not cells:
        raise InputError(f"{path} holds no lengths. Give one number of tokens on each line.")
    try:
        return dict(histogram_of([cell for _, cell in cells]))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
