"""Memory reports. Each figure is the highest of any rank and report."""

import re

from moesim.interop.logs.attempts import Log, rule

MIB_PER_GIB = 2**10
GB_PER_GIB = 2**30 / 1e9


def _megatron(log: Log, found: re.Match[str]) -> None:
    log.current.reach("allocated_gib", float(found["allocated"]) / MIB_PER_GIB)
    log.current.reach("reserved_gib", float(found["reserved"]) / MIB_PER_GIB)


def _bridge(log: Log, found: re.Match[str]) -> None:
    log.current.reach(f"{found[1]}_gib", float(found[2]) / GB_PER_GIB)


def _retries(log: Log, found: re.Match[str]) -> None:
    log.current.reach("retries", int(found[1]))  # PyTorch counts from the start


_REPORT = " iterations) memory ("
RULES = (
    rule(
        _REPORT,
        r"max allocated: (?P<allocated>REAL) \| \w+: REAL \| max (?:reserved|cached): (?P<reserved>REAL)",
        _megatron,
    ),
    rule(_REPORT, r"mem-max-(allocated|reserved)-gigabytes: (REAL)", _bridge),
    rule(_REPORT, r"mem-alloc-ret(?:ires|ries): (INT)", _retries),
    rule(" memory allocation retries", r"\b(INT) [A-Z]+ memory allocation retries", _retries),
)
