import numpy as np
import pytest

import moesim


@pytest.fixture
def model():
    """Layer 0 is dense; layers 1 to 7 choose 2 of 16 experts."""
    return moesim.load_model({"base": "deepseek-v2-lite", "layers": 8, "experts": 16, "top_k": 2})


@pytest.fixture
def ids():
    """[256, 7, 2], where each layer has favourites of its own."""
    random = np.random.default_rng(0)
    scores = random.gumbel(size=(256, 7, 16)) + random.normal(size=(7, 16))
    return np.argsort(-scores)[..., :2].astype(np.int32)


@pytest.fixture
def counts(ids):
    return (ids[..., None] == np.arange(16)).sum((0, 2))
