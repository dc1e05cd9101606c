"""The lengths of the documents that are packed: as users give them, and as the histogram that a plan keeps."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from io import StringIO
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from moesim.base.errors import InputError
from moesim.base.files import read_text
from moesim.base.spreadsheets import Header, find_header, lines_below, parse_rows

Histogram = tuple[tuple[int, int], ...]
"""Lengths in rising order, each with its number of documents."""
MAX_DOCUMENT_LEN = 2**32
MAX_LENGTHS_BYTES = 2**25
MAX_BINS = 128
BINS_PER_DOUBLING = 4
LENGTH_COLUMNS = ("length", "lengths", "len", "tokens", "num_tokens", "n_tokens", "token_count", "document_len")
COUNT_COLUMNS = ("count", "counts", "documents", "frequency")
ROWS_AT_ONCE = 2**16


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
    """A table with a column of lengths and perhaps one of counts; bare lengths; or a list or a mapping of them."""
    text = read_text(path, MAX_LENGTHS_BYTES)
    if header := find_header(text, lambda names: any(name in LENGTH_COLUMNS for name in names)):
        counted = _table_lengths(path, header, lines_below(text, header.line))
    else:
        counted = _bare_lengths(text)
    lengths = Counter[float]()
    for cell, documents in counted:
        try:
            lengths[float(cell)] += float(documents)  # type: ignore[assignment]
        except ValueError:
            raise InputError(
                f"{path}: {cell[:40]!r} is not a length, or has no count. Give one number of tokens on each line, or a "
                "table with a column named length."
            ) from None
    if not lengths:
        raise InputError(f"{path} holds no lengths. Give one number of tokens on each line.")
    try:
        return dict(histogram_of(lengths))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _table_lengths(path: Path, header: Header, text: str) -> Iterator[tuple[str, float | str]]:
    """Lengths repeat, so only the distinct ones are kept."""
    lengths, counts = ([name for name in header.names if name in known] for known in (LENGTH_COLUMNS, COUNT_COLUMNS))
    for names in (lengths, counts):
        if len(names) > 1:
            raise InputError(f"{path}: the columns {names[0]} and {names[1]} may mean the same. Keep one.")
    lines = StringIO(text)
    for first_line in count(header.line + 1, ROWS_AT_ONCE):
        if not (batch := "".join(islice(lines, ROWS_AT_ONCE))):
            return
        rows = parse_rows(path, header, batch, first_line).rows
        if counts:
            yield from ((row[lengths[0]], row[counts[0]]) for row in rows)
        else:
            yield from Counter(row[lengths[0]] for row in rows).items()


def _bare_lengths(text: str) -> Iterator[tuple[str, float | str]]:
    is_one_row = text.lstrip().startswith(("[", "{")) or "\n" not in text.strip()
    lines = Counter(StringIO(re.sub(r"[,;]", "\n", text) if is_one_row else text))
    for line, times in lines.items():
        if (cell := line.strip(' \t\n,;"[]{}')) and not cell.startswith("#"):
            length, _, documents = cell.partition(":")
            yield length.strip('"'), documents or times
