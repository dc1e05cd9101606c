import numpy as np
import pytest

import moesim
from moesim.placement.moves import Origin
from moesim.placement.serving.pause import pause_of, transfers
from moesim.serve.service import Service

LAYERS, EXPERTS = 4, 64
EXPERT_BYTES = 3 * 2048 * 1408 * 2
IN_ORDER = np.tile(np.arange(EXPERTS), (LAYERS, 1))


def pause(one, other, gpus=16, constants=(), **serve):
    """Of swapping two slots in every layer."""
    model = {"base": "deepseek-v2-lite", "layers": LAYERS + 1}
    serve = {"dp": 16, "ep": 16, "weights": "bf16"} | serve
    topology = {"base": "h100", "constants": {"nic_efficiency": 0.8, **dict(constants)}}
    service = Service(moesim.load({"model": model, "topology": topology, "gpus": gpus, "serve": serve}))
    slots = IN_ORDER.copy()
    slots[:, [one, other]] = other, one
    return pause_of(service, service.decode_pool, Origin(IN_ORDER, EXPERTS, serve["ep"]), slots)


def test_a_swap_between_nodes_takes_one_expert_through_a_nic_in_each_layer():
    found = pause(0, 32)
    assert (found.moved_bytes, found.busiest_gpu_bytes) == (2 * LAYERS * EXPERT_BYTES, LAYERS * EXPERT_BYTES)
    assert found.busiest_link == "nic"
    assert found.wire_s == pytest.approx(LAYERS * EXPERT_BYTES / (0.8 * 50e9))


def test_nearer_swaps_cost_less():
    assert pause(0, 1) is None
    assert pause(0, 4).busiest_link == "nvlink"
    assert pause(0, 4).wire_s < pause(0, 32).wire_s / 4


def test_replicas_stages_and_shards_move_at_the_same_time():
    one, replicas = pause(0, 32), pause(0, 32, gpus=32)
    assert (replicas.moved_bytes, replicas.wire_s) == (2 * one.moved_bytes, one.wire_s)
    for split in (pause(0, 32, gpus=32, pp=2), pause(0, 32, ep=8, etp=2)):
        assert (split.moved_bytes, split.wire_s) == pytest.approx((one.moved_bytes, one.wire_s / 2))


def test_the_host_adds_its_time_in_every_layer():
    quick, slow = (pause(0, 32, constants={"rearrange_layer_us": each}) for each in (1e6, 2e6))
    assert slow.estimate_s - quick.estimate_s == pytest.approx(LAYERS)


@pytest.mark.parametrize("seed", range(10))
def test_each_missing_expert_comes_once_and_from_its_node_if_it_can(seed):
    random, node_of = np.random.default_rng(seed), np.arange(8) // 4
    old, new = (random.permutation(np.append(np.arange(16), random.integers(16, size=16)))[None] for _ in range(2))
    had, wants = ([set(rank) for rank in each.reshape(8, -1)] for each in (old, new))
    (sent,) = transfers(Origin(old, 16, 8), new, node_of)
    for rank in range(8):
        missing, near = wants[rank] - had[rank], node_of == node_of[rank]
        assert sent[:, rank].sum() == len(missing)
        assert sent[near, rank].sum() == len(missing & set(old.reshape(8, -1)[near].ravel()))
        assert all(sent[sender, rank] <= len(missing & had[sender]) for sender in range(8))
