import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from moesim.serve.prefix_cache import cached_lens
from moesim.serve.requests import Requests


def prompts(blocks, short_by=0):
    lens = np.array([4 * len(hashes) - short_by for hashes in blocks])
    return Requests(lens, np.ones_like(lens), None, blocks, 4)


def naive(requests, capacity_tokens):
    """Holds whole prefixes, and searches for the leaf that was used longest ago."""
    used, found = {}, []
    for now, (hashes, length) in enumerate(zip(requests.blocks, requests.input_lens, strict=True)):
        prefixes = [tuple(hashes[: end + 1]) for end in range(len(hashes))]
        found.append(min(4 * max((len(each) for each in prefixes if each in used), default=0), length - 1))
        used |= dict.fromkeys(prefixes, now)
        while 4 * len(used) > capacity_tokens:
            del used[min(used.keys() - {each[:-1] for each in used}, key=used.get)]
    return found


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=20, max_size=50),
    st.integers(0, 120),
    st.integers(0, 3),
)
def test_it_agrees_with_a_naive_tree(blocks, capacity_tokens, short_by):
    requests = prompts(blocks, short_by)
    assert cached_lens(requests, capacity_tokens).tolist() == naive(requests, capacity_tokens)


def test_a_repeated_prompt_still_computes_its_last_token():
    assert cached_lens(prompts([[1, 2], [1, 2], [1, 3]]), 100).tolist() == [0, 7, 4]


def test_a_block_counts_only_after_the_same_prefix():
    assert cached_lens(prompts([[1, 2], [3, 4], [3, 2, 5]]), 100).tolist() == [0, 0, 4]


def test_a_prompt_is_evicted_from_its_end():
    assert cached_lens(prompts([[1, 2, 3], [4, 5], [1, 2, 3]]), 16).tolist() == [0, 0, 8]


def test_without_hashes_nothing_is_found():
    assert cached_lens(Requests(np.array([9, 9]), np.array([1, 1])), 100).tolist() == [0, 0]
