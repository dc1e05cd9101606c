"""What the jobs of one scenario need compute only once."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
# The most entries of a topic. Routing samples and priced blocks take megabytes each.
KEPT = {"demand": 24, "traffic": 24, "kernels": 24, "exchanges": 4, "gpu": 4, "costs": 4}
KEPT_OF_OTHERS = 512


class Shared:
    """Values by a key whose first part is their topic. Those used longest ago are forgotten."""

    def __init__(self, **kept: int) -> None:
        self._kept = KEPT | kept
        self._topics: dict[str, OrderedDict[object, Any]] = defaultdict(OrderedDict)

    def get(self, key: tuple[Any, ...], compute: Callable[[], T]) -> T:
        known = self._topics[key[0]]
        known[key] = value = known.pop(key) if key in known else compute()
        if len(known) > self._kept.get(key[0], KEPT_OF_OTHERS):
            known.popitem(last=False)
        return value
