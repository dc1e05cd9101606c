"""How much of each prompt a prefix cache already holds."""

from collections import OrderedDict
from itertools import count

import numpy as np
from numpy.typing import NDArray

from moesim.serve.requests import Requests

_ROOT = 0


def cached_lens(requests: Requests, capacity_tokens: float) -> NDArray[np.int64]:
    """The leading tokens of each prompt that earlier prompts left in an LRU cache of blocks. The last never counts."""
    if requests.blocks is None:
        return np.zeros(len(requests), np.int64)
    # A radix tree, least recently used first. A hash need not cover the blocks before it, so a key holds the parent.
    nodes: OrderedDict[tuple[int, int], int] = OrderedDict()
    new_nodes = count(_ROOT + 1)
    capacity_blocks = max(capacity_tokens, 0) / requests.block_tokens
    found_blocks = []
    for hashes in requests.blocks:
        held, node, path = len(nodes), _ROOT, []
        for block in hashes:
            path.append(key := (node, block))
            node = nodes.setdefault(key, next(new_nodes))
        found_blocks.append(len(path) - (len(nodes) - held))
        for key in reversed(path):  # so a child is always older than its parent
            nodes.move_to_end(key)
        while len(nodes) > capacity_blocks:
            nodes.popitem(last=False)
    return np.minimum(np.array(found_blocks, np.int64) * requests.block_tokens, requests.input_lens - 1)
