"""Sorts the names in a profile by the rules in names.yaml."""

import re
from functools import cache, lru_cache
from pathlib import Path

from moesim.base.documents import read_document

COMPUTE = ("attention", "dense_gemm", "expert_gemm", "elementwise", "optimizer", "unsorted")
COMMUNICATION = ("all_to_all", "tp", "cp", "dp", "pp", "collective", "send_receive")
"""The last two are NCCL's kernels where the profile does not say what their group is for."""
KINDS = (*COMPUTE, "offload", *COMMUNICATION)
LONGEST_NAME = 2000


@cache
def _rules() -> dict[str, list[tuple[str, re.Pattern[str]]]]:
    return {
        section: [(part, re.compile("|".join(patterns))) for rule in rules for part, patterns in rule.items()]
        for section, rules in read_document(Path(__file__).with_suffix(".yaml")).items()
    }


@lru_cache(maxsize=2**14)
def match(section: str, name: str) -> str:
    """Empty if no rule does."""
    text = name[:LONGEST_NAME].lower()
    return next((part for part, pattern in _rules()[section] if pattern.search(text)), "")


def without_parameters(name: str) -> str:
    """Their types come from any library: an embedding's kernel may take an `fbgemm_gpu::FixedDivisor`."""
    name, depth = name.removeprefix("void ").replace("(anonymous namespace)::", ""), 0
    for bracket in re.finditer(r"[<>]|(?<! )\(", name):
        if bracket[0] == "(" and not depth:
            return name[: bracket.start()]
        depth += {"<": 1, ">": -1, "(": 0}[bracket[0]]
    return name


def kind_of(kernel: str, group_role: str = "", collective: str = "") -> str:
    """One of `KINDS`."""
    kind = match("kernels", without_parameters(kernel)) or "unsorted"
    if kind in ("collective", "send_receive"):
        return match("groups", group_role) or match("collectives", collective) or kind
    return kind
