"""Options that the searches of both kinds of scenario share."""

from typing import Any, TypeVar

from moesim.base.errors import InputError
from moesim.scenario.written import Written

MAX_TOP = 200
MAX_CLUSTERS = 32
PROGRESS_STEPS = 100
WrittenT = TypeVar("WrittenT", bound=Written)


def check_top(top: int) -> None:
    if not 1 <= top <= MAX_TOP:
        raise InputError(f"top = {top}. Give a number from 1 to {MAX_TOP}.")


def clusters_of(scenario: WrittenT, gpus: list[int], topologies: list[Any]) -> list[WrittenT]:
    if max(len(gpus), 1) * max(len(topologies), 1) > MAX_CLUSTERS:
        raise InputError(f"the GPU counts and topologies make over {MAX_CLUSTERS} clusters. Name fewer.")
    clusters: list[Any] = [scenario.override({"topology": each}) for each in topologies] or [scenario]
    clusters = [each.override({"gpus": count}) for each in clusters for count in gpus] or clusters
    return list({(each.topology, each.gpus): each for each in clusters}.values())
