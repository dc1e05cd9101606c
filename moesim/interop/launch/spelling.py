"""Tells a misspelt flag from one that Megatron has and moesim does not model."""

from difflib import SequenceMatcher, get_close_matches
from functools import cache
from pathlib import Path

LETTERS_PER_SLIP = 6
MOST_SLIPS = 2  # `no-` and `rl-` make another flag, and take three


@cache
def megatron_flag_names() -> frozenset[str]:
    lines = Path(__file__).with_name("megatron_flags.txt").read_text("utf-8").splitlines()
    return frozenset(name for line in lines if not line.startswith("#") for name in line.split())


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
