"""Request traces, as CSV or JSONL, plain or gzipped."""

import gzip
import zlib
from itertools import chain
from pathlib import Path

import numpy as np

from moesim.base.errors import InputError
from moesim.base.files import require_file
from moesim.base.spreadsheets import lines_below
from moesim.serve.fields import MAX_REQUESTS
from moesim.serve.request_formats import EXPECTED, Columns, block_tokens_of, time_unit_s
from moesim.serve.request_rows import Batch, CsvRows, JsonRows
from moesim.serve.requests import Requests

MAX_FILE_BYTES = 2**36
MAX_CHARACTERS = 2**30
BATCH_CHARACTERS = 2**20
_SPARE_LINES = 1000  # for titles, comments and empty rows


def read_requests(path: Path) -> Requests:
    """In order of arrival, without the requests that have no prompt or no answer."""
    texts = _texts(path)
    is_json = texts[0].lstrip().startswith("{")
    reader = JsonRows(path, texts[0]) if is_json else CsvRows(path, texts[0])
    texts[0] = lines_below(texts[0], reader.header_lines)
    batches, line = [], reader.header_lines + 1
    while texts:
        text = texts.pop(0)
        if not is_json and texts and text.count('"') % 2:  # a quoted cell goes on, as a prompt's text may
            cut = _rest_of_row(texts[0])
            text, texts[0] = text + texts[0][:cut], texts[0][cut:]
        if batch := reader.read(text, line):
            batches.append(batch)
        line += text.count("\n")
    if not batches:
        raise InputError(f"{path} holds no requests. {EXPECTED}")
    return _joined(path, reader.columns, batches)


def _rest_of_row(text: str) -> int:
    """The characters up to the end of the row whose quoted cell was opened before `text`."""
    end = quotes = 0
    for line in text.split("\n"):
        end += len(line) + 1
        if (quotes := quotes + line.count('"')) % 2:
            break
    return end


def _too_long(path: Path, limit: str) -> InputError:
    return InputError(f"{path} is over the limit of {limit}. Keep a part of it, as with `head -n 1000000`.")


def _texts(path: Path) -> list[str]:
    """Whole lines. All are counted before any is parsed, so that too long a file is refused quickly."""
    require_file(path, MAX_FILE_BYTES)
    texts, lines, characters = [], 0, 0
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            while text := file.read(BATCH_CHARACTERS) + file.readline(16 * BATCH_CHARACTERS):
                texts.append(text)
                if (lines := lines + text.count("\n")) > MAX_REQUESTS + _SPARE_LINES:
                    raise _too_long(path, f"{MAX_REQUESTS:,} requests")
                if (characters := characters + len(text)) > MAX_CHARACTERS:
                    raise _too_long(path, f"{MAX_CHARACTERS / 2**30:g} GiB of text")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, or end its name in .gz if gzipped.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error}). Check that the file is whole.") from None
    return texts or [""]


def _joined(path: Path, columns: Columns, batches: list[Batch]) -> Requests:
    input_lens = np.concatenate([batch.input_lens for batch in batches])
    output_lens = np.concatenate([batch.output_lens for batch in batches])
    if len(input_lens) > MAX_REQUESTS:
        raise _too_long(path, f"{MAX_REQUESTS:,} requests")
    kept, notes = np.flatnonzero((input_lens > 0) & (output_lens > 0)), []
    if not len(kept):
        raise InputError(f"{path}: every request has an empty prompt or answer. Check its columns.")
    if failed := len(input_lens) - len(kept):
        notes.append(f"Left out as failed, with no prompt or no answer: {failed:,} of {len(input_lens):,} requests.")
    blocks = list(chain.from_iterable(batch.blocks for batch in batches))
    block_tokens = block_tokens_of(path, columns, input_lens, blocks) if any(blocks) else 0
    arrivals_s = None
    if columns.time:
        if len({batch.times.dtype for batch in batches}) > 1:
            raise InputError(f"{path}: {columns.time} holds both dates and numbers. Write all times in one way.")
        times = np.concatenate([batch.times for batch in batches])
        if (times[1:] < times[:-1]).any():
            kept = kept[np.argsort(times[kept], kind="stable")]
            notes.append("The trace's requests were sorted by time.")
        since = times[kept] - times[kept[0]]
        is_dated = since.dtype.kind == "m"
        arrivals_s = since / np.timedelta64(1, "s") if is_dated else since * time_unit_s(path, columns, block_tokens)
    else:
        notes.append("The trace has no times of arrival.")
    kept_blocks = [blocks[row] for row in kept.tolist()] if block_tokens else None
    return Requests(input_lens[kept], output_lens[kept], arrivals_s, kept_blocks, block_tokens, tuple(notes))
