"""Reads a log in one pass."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moesim.base.errors import InputError
from moesim.interop.logs import bridge, gpu, megatron, memory, mlperf, nemo, torchtitan
from moesim.interop.logs.attempts import Attempt, Log, Rule
from moesim.interop.logs.importing import draft_of
from moesim.interop.logs.lines import blocks, marked_lines
from moesim.interop.logs.run import LoggedRun
from moesim.interop.logs.steps import Series, warmup_entries

_RULES: dict[bytes, list[Rule]] = defaultdict(list)
for _family in (megatron, nemo, bridge, torchtitan, mlperf, memory, gpu):
    for _rule in _family.RULES:
        _RULES[_rule.marker].append(_rule)

_SERIES = ("megatron", "torchtitan", "nemo", "mlperf", "bridge")  # where a log has several, the first counts
_DATE = re.compile(r"\b(20\d\d)-?(0[1-9]|1[0-2])-?[0-3]\d[ T]\d\d:\d\d")
_PROFILE_OR_BINARY = re.compile(rb'"traceEvents"|"schemaVersion"|"ph": ?"|\0[^\0]')
HEAD_BYTES = 1024
DIGITS = 6


class _Steps(NamedTuple):
    series: Series
    seconds: np.ndarray
    warmup: int


def is_training_log(path: str | Path) -> bool:
    """By content. It reads only as far as the first sign of a configuration or a step."""
    with suppress(InputError):
        return any(log.current.printed.has_begun or log.current.entries for log in _scan(Path(path)))
    return False


def read_log(path: str | Path) -> LoggedRun:
    """Of a log with restarts, the last attempt that has steady steps."""
    path, log = Path(path), None
    for log in _scan(path):  # noqa: B007 - the last state counts
        pass
    if log is None or not (log.current.printed.has_begun or log.best.entries):
        raise InputError(
            f"{path} holds no configuration or steps of Megatron-LM, NeMo, Megatron-Bridge, Primus, torchtitan or "
            "MLPerf. Give the job's whole output, as UTF-8 text or gzipped."
        )
    attempt, notes = log.best, list[str]()
    if not attempt.printed.has_begun and log.current.printed.has_begun:
        attempt.printed = log.current.printed
        notes.append("the configuration is printed only after the steps, and is taken to be theirs")
    elif log.current.number > 1:
        notes.append(f"the job was started {log.current.number} times; all figures are of start {attempt.number}")
    steps = _steps(attempt)
    steady = steps.seconds[steps.warmup :]
    if steps.series.batch:
        attempt.printed.facts["last_batch"] = steps.series.batch
    notes += _step_notes(attempt, steps)
    draft = draft_of(attempt.printed, {})
    timers = {
        name: [report.seconds for report in reports if report.entries_before > steps.warmup]
        for name, reports in attempt.timers.items()
    }
    return LoggedRun(
        path=path,
        document=draft.document,
        missing=tuple(draft.missing),
        step_time_s=round(float(np.median(steady)), DIGITS) if len(steady) else None,
        step_time_spread_s=float(np.ptp(np.quantile(steady, (0.25, 0.75)))) if len(steady) > 1 else None,
        steps_used=len(steady),
        warmup_steps=steps.warmup,
        step_times_s=tuple(map(float, steps.seconds)),
        peak_allocated_gib=attempt.peaks.get("allocated_gib"),
        peak_reserved_gib=attempt.peaks.get("reserved_gib"),
        allocator_retries=int(attempt.peaks.get("retries", 0)),
        timers_s={name: round(float(np.median(seconds)), DIGITS) for name, seconds in timers.items() if seconds},
        notes=(*notes, *draft.notes),
        measurement_notes=tuple(notes),
        printed=attempt.printed,
    )


def _scan(path: Path) -> Iterator[Log]:
    """The log as it stands after each block."""
    log = Log(_worth)
    for at, block in enumerate(blocks(path)):
        if not at and _PROFILE_OR_BINARY.search(block[:HEAD_BYTES].lstrip(b"\0")):
            return
        for line, markers in marked_lines(block, _RULES, log.is_in_dump):
            if log.dump and log.dump.is_open:
                log.dump.take(line)
            for marker in markers:
                for each in _RULES[marker]:
                    for found in each.pattern.finditer(line):
                        each.act(log, found)
            printed = log.current.printed
            if printed.has_begun and "month" not in printed.facts and (date := _DATE.search(line)):
                printed.facts["month"] = f"{date[1]}-{date[2]}"
        yield log


def _steps(attempt: Attempt) -> _Steps:
    kind = next((kind for kind in _SERIES if kind in attempt.series and attempt.series[kind].values), "")
    series = attempt.series.get(kind, Series())
    seconds = np.array(series.values)
    if kind == "torchtitan":
        tokens, gpus = torchtitan.step_tokens(attempt.printed.facts), torchtitan.gpus_of(attempt.printed.facts)
        if not (tokens and gpus):
            return _Steps(series, seconds[:0], 0)
        seconds = tokens / gpus / seconds
    window = nemo.timing_window(attempt.printed) if kind == "nemo" else 1
    return _Steps(series, seconds, warmup_entries(series, seconds, window, second_holds_first=kind == "megatron"))


def _worth(attempt: Attempt) -> int:
    if not attempt.entries:
        return 0
    steps = _steps(attempt)
    return 2 if len(steps.seconds) > steps.warmup else 1


def _step_notes(attempt: Attempt, steps: _Steps) -> Iterator[str]:
    if not attempt.entries:
        last_rank = ", which Megatron prints on its last rank" if "megatron" in attempt.printed.dumps else ""
        yield f"the log holds no step times{last_rank}"
    elif not len(steps.seconds):
        yield "torchtitan's step times follow from the batch and the mesh, which this log lacks; give it from its start"
    elif len(steps.seconds) == steps.warmup:
        yield "the log holds only warm-up steps; let the job run longer, or log more often"
    if steps.series.ramp_entries:
        yield f"the global batch changes; only the steps at the last, {steps.series.batch:,}, are used"
