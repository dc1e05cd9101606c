"""The lines of Megatron-LM, which its forks and Megatron-Bridge print too."""

import re

from moesim.interop.logs.attempts import Log, TimerReport, rule
from moesim.interop.logs.dumps import ArgumentDump

MAX_TIMERS = 200
_OUTSIDE_STEPS = re.compile("eval|checkpoint|setup|interval-time")
_CAPACITY = re.compile(r"mem usage/free/total/usage_ratio: [\d.]+Gi?B/[\d.]+Gi?B/(\d+\.\d+)Gi?B")  # Primus's
_OLD_TIMER = re.compile(r"\| ([\w/-]+): (\d{1,12}\.\d\d)")


def _arguments(log: Log, found: re.Match[str]) -> None:
    if not (log.is_in_dump() and isinstance(log.dump, ArgumentDump)):  # else it is another rank's copy
        log.begin_dump("megatron", ArgumentDump())


def _iteration(log: Log, found: re.Match[str]) -> None:
    number, seconds = int(found["number"]), float(found["time"]) / (1000 if found["unit"] == "ms" else 1)
    if log.series("megatron").is_redone(number, seconds):
        log.restart(log.current.printed)
    series = log.current.series["megatron"]
    if len(series.values) < 2 and (capacity := _CAPACITY.search(found.string)):
        log.current.printed.facts["capacity_gib"] = float(capacity[1])
    series.add(number, seconds, int(found["batch"] or 0))


def _keep_timer(log: Log, name: str, milliseconds: str) -> None:
    attempt = log.current
    if not _OUTSIDE_STEPS.search(name) and (name in attempt.timers or len(attempt.timers) < MAX_TIMERS):
        attempt.timers[name].append(TimerReport(attempt.entries, float(milliseconds) / 1000))


def _old_timers(log: Log, found: re.Match[str]) -> None:
    for name, milliseconds in _OLD_TIMER.findall(found[0]):
        _keep_timer(log, name, milliseconds)


RULES = (
    rule("--- arguments ---", r"--- arguments -{5,99} *\n", _arguments),
    rule(
        "elapsed time per iteration (",
        r"iteration +(?P<number>INT)/ *INT \|(?:[^|]*\|){0,6}? elapsed time per iteration \((?P<unit>m?s)\): +"
        r"(?P<time>REAL)(?:(?:[^|]*\|){0,12}? global batch size: +(?P<batch>INT))?",
        _iteration,
    ),
    rule(
        "...: ",
        r"(?<!\S)([\w/-]{1,60}) \.{3,60}: (?:\(REAL, )?(REAL)",
        lambda log, found: _keep_timer(log, found[1], found[2]),
    ),
    rule("time (ms) | ", r"time \(ms\) \| .*", _old_timers),
    rule("> padded vocab (size: ", r"> padded vocab \(size: (?P<vocab_size>INT)\)"),
    rule("batches to constant ", r"setting number of micro-?batches to constant (?P<micro_batches>INT)"),
    rule("zero_optimization_stage ", r"zero_optimization_stage \.+ (?P<deepspeed_zero>INT)"),
)
