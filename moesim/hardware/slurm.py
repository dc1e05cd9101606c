"""Slurm's host lists, and the leaf switches of its topology.conf."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from pathlib import Path
from typing import NamedTuple

from moesim.base.errors import InputError
from moesim.base.files import read_text

MAX_HOSTS = 262_144
SLURM_ENTRY = re.compile(r"^[ \t]*(switch|block)name[ \t]*=", re.MULTILINE | re.IGNORECASE)
_HOSTS = re.compile(r"(?:[\w.-]|\[[0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*\])+")
_BRACKETS = re.compile(r"\[([^\]]*)\]")


class Switches(NamedTuple):
    leaves: list[str]
    """The hosts under each leaf switch, or in each block."""
    are_blocks: bool
    upper_switches: int

    @property
    def usual_nodes(self) -> int:
        """Under a leaf."""
        return max(Counter(map(count_hosts, self.leaves)).items(), key=lambda each: each[::-1])[0]


def _spans(brackets: str) -> list[tuple[range, int]]:
    """`01-04,07` as numbers, each with the width that it is padded to."""
    ends = [span.split("-") for span in brackets.split(",")]
    return [(range(int(each[0]), int(each[-1]) + 1), len(each[0])) for each in ends]


def count_hosts(hostlist: str) -> int:
    """The names in a Slurm list such as `rack[1-2]-c[01-04,07],login`."""
    names = _HOSTS.findall(hostlist)
    sizes = [[[len(numbers) for numbers, _ in _spans(each)] for each in _BRACKETS.findall(name)] for name in names]
    if not names or ",".join(names) != hostlist or any(len(name) > 8 or not all(map(all, name)) for name in sizes):
        raise InputError(f"{hostlist[:60]!r} is not a list of hosts, as node[01-04,07] is. It may be cut short.")
    return sum(prod(map(sum, name)) for name in sizes)


def expand_hosts(hostlist: str) -> list[str]:
    if count_hosts(hostlist) > MAX_HOSTS:
        raise InputError(f"{hostlist[:60]!r} is over the limit of {MAX_HOSTS:,} hosts. Check its ranges.")
    hosts: list[str] = []
    for name in _HOSTS.findall(hostlist):
        parts = [  # text and brackets alternate
            [f"{number:0{width}}" for numbers, width in _spans(part) for number in numbers] if at % 2 else [part]
            for at, part in enumerate(_BRACKETS.split(name))
        ]
        hosts += map("".join, product(*parts))
    return hosts


@lru_cache(maxsize=16)
def leaf_of_each_host(hostlist: str, leaves: Sequence[str]) -> list[int]:
    """On a rail fabric a host is under several leaves; the first stands for them all."""
    if sum(map(count_hosts, leaves)) > MAX_HOSTS:
        raise InputError(f"leaf_hosts is over the limit of {MAX_HOSTS:,} hosts. Check its ranges.")
    leaf_of = {host.lower(): at for at, leaf in reversed(list(enumerate(leaves))) for host in expand_hosts(leaf)}
    hosts = expand_hosts(hostlist)
    for host, times in Counter(map(str.lower, hosts)).items():
        if host not in leaf_of:
            raise InputError(f"allocation: no leaf switch has the host {host}. Check it against topology.conf.")
        if times > 1:
            raise InputError(f"allocation: {host} is listed {times} times. List each node once.")
    return [leaf_of[host.lower()] for host in hosts]


def parse_slurm(text: str) -> Switches | None:
    """What a topology.conf shows, or None if the text holds no switch or block."""
    leaves, kinds = [], set()
    switches = upper_switches = most_children = 0
    for line in re.sub(r"\\[ \t]*\n[ \t]*", "", text).splitlines():
        if not (entry := SLURM_ENTRY.match(line)):
            continue
        words = " ".join(line.partition("#")[0].split()).replace(" =", "=").replace("= ", "=").replace(", ", ",")
        keys = {key.lower(): value.strip('"') for key, _, value in (word.partition("=") for word in words.split())}
        kinds.add(entry[1].lower())
        switches += 1
        if "nodes" in keys:
            count_hosts(keys["nodes"])
            leaves.append(keys["nodes"])
        elif "switches" in keys:
            upper_switches += 1
            most_children = max(most_children, count_hosts(keys["switches"]))
        else:
            raise InputError(f"`{line.strip()[:60]}` has neither Nodes nor Switches. The file may be cut short.")
    if not kinds:
        return None
    if len(kinds) > 1:
        raise InputError("it mixes SwitchName and BlockName lines. Keep those of the plugin that Slurm uses.")
    if not leaves or most_children >= switches:
        raise InputError("it names switches that it does not define. The file may be cut short; give all of it.")
    return Switches(leaves, kinds == {"block"}, upper_switches)


def read_switches(path: Path) -> Switches:
    text = read_text(path)
    try:
        if switches := parse_slurm(text):
            return switches
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    raise InputError(f"{path} has no SwitchName or BlockName line. Give Slurm's topology.conf.")
