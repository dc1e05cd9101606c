"""Megatron's flags by name: which exist, which are harmless, and which a misspelling means."""

from difflib import SequenceMatcher, get_close_matches
from functools import cache
from pathlib import Path

LETTERS_PER_SLIP = 6
MOST_SLIPS = 2  # `no-` and `rl-` make another flag, and take three


def _listed(file: str) -> list[str]:
    lines = Path(__file__).with_name(file).read_text("utf-8").splitlines()
    return [name for line in lines if not line.startswith("#") for name in line.split()]


@cache
def megatron_flag_names() -> frozenset[str]:
    return frozenset(_listed("megatron_flags.txt"))


@cache
def harmless_flags() -> dict[str, bool]:
    """Whether each takes a value."""
    return {name.rstrip("="): name.endswith("=") for name in _listed("harmless_flags.txt")}


def misspells(given: str, name: str) -> bool:
    """Whether `given`, which Megatron lacks, is a slip away from `name` and closer to no other of its flags."""
    given = given.lower().replace("_", "-")
    if name == f"{given}-size":
        return True
    allowed = min(max(len(name) // LETTERS_PER_SLIP, 1), MOST_SLIPS)
    if abs(len(given) - len(name)) > allowed:
        return False
    if sorted(given) == sorted(name):  # letters or words out of order
        return True
    matcher = SequenceMatcher(None, given, name)
    if matcher.quick_ratio() < 1 - allowed / min(len(given), len(name)):
        return False
    slips = sum(max(end - start, to - at) for kind, start, end, at, to in matcher.get_opcodes() if kind != "equal")
    return slips <= allowed and get_close_matches(given, megatron_flag_names(), 1) == [name]
