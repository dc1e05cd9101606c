"""Figures and names as people read them."""

import re
from math import floor, log10

GIB = 2**30
# Control codes but tab and newline; marks that reorder or break a line; undecodable bytes of a file's name.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With whatever a terminal would obey spelled out, as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def seconds(value: float) -> str:
    for scale, unit in ((1, "s"), (1e-3, "ms")):
        if abs(value) >= scale:
            return f"{value / scale:,.{2 if abs(value) < 100 * scale else 0}f} {unit}"
    return f"{value * 1e6:.0f} us" if value else "0 s"


def milliseconds(value_ms: float | None) -> str:
    return "-" if value_ms is None else seconds(value_ms / 1e3)


def rounded(value: float) -> str:
    """To three digits or to the unit, and never with an exponent."""
    return f"{value:,.{max(2 - floor(log10(value)), 0) if value > 0 else 0}f}"


def days(value: float) -> str:
    return f"{value:,.1f} days" if value >= 1 else f"{value * 24:.1f} hours"


def _scaled(value: float, suffixes: tuple[str, ...]) -> str:
    power = 0
    while abs(value) >= 999.5 and power < len(suffixes) - 1:
        value, power = value / 1000, power + 1
    return f"{value:.3g}{suffixes[power]}"


def count(value: float) -> str:
    return _scaled(value, ("", "K", "M", "B", "T"))


def size(value_bytes: float) -> str:
    return _scaled(value_bytes, (" B", " kB", " MB", " GB", " TB", " PB"))


def setting(value: object) -> str:
    """A scenario's value as a user would type it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {setting(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "+".join(map(setting, value)) or "none"
    if isinstance(value, float):
        return f"{value:g}"
    return "-" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
