"""Collectives and dispatchers against closed forms, and properties that hold for any constants in range."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moesim.cost.collectives import Network
from moesim.cost.dispatch import DISPATCHERS, Load, exchanges
from moesim.cost.kernels import US
from moesim.hardware.constants import Constants, declared
from moesim.hardware.fabric import wire
from moesim.hardware.routes import ring_of
from moesim.hardware.topology import constants_for, load_topology

H100 = load_topology("h100")
ROUNDING = 1 + 1e-9
OPS = ["alltoall", "all_reduce", "all_gather", "reduce_scatter", "sendrecv"]
ops, counts, seeds = st.sampled_from(OPS), st.sampled_from([2, 4, 8, 16, 64, 512]), st.integers(0, 999)
links, sizes = st.sampled_from(["nvlink_gb_per_s", "nic_gbps"]), st.floats(0, 1e10)


def network(topology=H100, **constants):
    return Network(topology, Constants(vars(constants_for(topology)) | constants))


def any_constants(seed):
    rng = np.random.default_rng(seed)
    return {name: float(rng.choice([*each.range, each.prior])) for name, each in declared().items()}


def ring(gpus):
    return ring_of(wire(H100, gpus), np.arange(gpus)[None])


def exchange_s(name, network, gpus, token_bytes, sms, copies=512, combine=False):
    """Every rank sends `copies` to every rank."""
    hops = np.full((1, gpus, gpus), copies, np.float32)
    load = exchanges(DISPATCHERS[name], hops, wire(H100, gpus), range(gpus))[combine].load()
    return DISPATCHERS[name].transfer(network, load, token_bytes, sms=sms).seconds[0]


@pytest.fixture
def paper():
    """The cluster of docs/costs.md."""
    links = {"nvlink_efficiency": 0.8, "nic_efficiency": 0.8, "nic_latency_us": 30}
    nccl = {"latency_us": 10, "peer_us": 0.25, "proxy_us": 20, "ramp_us": 10, "copy_gb_per_s": 1000}
    rings = {"bulk_us": 10, "hop_us": 2, "ring_ramp": 0.4, "ll_hop_us": 1, "ll_gb_per_s": 200}
    deepep = {"nvlink_speed": 1, "nic_speed": 1, "latency_us": 20, "nic_latency_us": 10, "overlap": 10, "few_peers": 0}
    deepep |= {"dispatch_ramp_us": 10, "dispatch_gb_per_sm_s": 50, "dispatch_forwarding": 1, "value_bytes": 2}
    hybrid = {"nvlink_speed": 1, "nic_speed": 1, "latency_us": 50, "peer_fs": 200 / 3, "overlap": 2}
    hybrid |= {"gb_per_sm_s": 100, "value_bytes": 1.2}
    low = {"us": 15, "nic_us": 10, "nvlink_speed": 1, "nic_speed": 1}
    families = {"nccl": nccl | rings, "deepep": deepep, "hybridep": hybrid, "low_latency": low}
    named = {f"{family}_{name}": value for family, values in families.items() for name, value in values.items()}
    return network(H100.model_copy(update={"nvlink_gb_per_s": 500}), **links, **named)


def test_collective_worked_examples(paper):
    assert paper.collective("alltoall", ring(16), 80e6).seconds / US == pytest.approx(1164, abs=0.5)
    assert paper.collective("all_gather", ring(8), 80e6).seconds / US == pytest.approx(235.5, abs=0.1)
    assert paper.collective("all_gather", ring(8), 0.8e6).seconds / US == pytest.approx(20.5, abs=0.1)


@pytest.mark.parametrize(
    ("name", "sms", "us"), [("deepep", 20, 1130.7), ("hybridep", 16, 1328), ("deepep-low-latency", 0, 1025)]
)
def test_dispatcher_worked_examples(paper, name, sms, us):
    load = Load(np.array([[20e3], [4e3], [0]]), np.array([30e3]), False, 16, 2)
    assert DISPATCHERS[name].transfer(paper, load, 10e3, 5000, sms).seconds[0] / US == pytest.approx(us, abs=0.1)


@pytest.mark.parametrize("gpus", [2, 8, 16, 64])
def test_even_alltoall_is_the_same_as_a_collective_and_as_a_dispatcher(gpus):
    as_collective = network().collective("alltoall", ring(gpus), gpus * 512 * 4096).seconds
    assert exchange_s("alltoall", network(), gpus, 4096, 16) == pytest.approx(as_collective, rel=1e-6)


@given(seeds, ops, counts, sizes, sizes, links)
def test_collectives_are_monotonic(seed, op, gpus, size, more, link):
    constants, slower = any_constants(seed), H100.model_copy(update={link: 100})
    before = network(**constants).collective(op, ring(gpus), size).seconds
    assert before <= network(**constants).collective(op, ring(gpus), size + more).seconds * ROUNDING
    assert before <= network(slower, **constants).collective(op, ring(gpus), size).seconds * ROUNDING


@given(seeds, ops, counts)
def test_no_collective_beats_its_links(seed, op, gpus):
    size, domains = 1e12, -(-gpus // 8)
    nvlink_s, nic_s = size * (1 - 1 / min(gpus, 8)) / 450e9, size * (1 - 1 / domains) / 50e9
    least_s = max(nvlink_s, nic_s * {"alltoall": 1, "sendrecv": 1, "all_reduce": 2 / 8}.get(op, 1 / 8))
    assert network(**any_constants(seed)).collective(op, ring(gpus), size).seconds >= least_s


@given(seeds, st.sampled_from(list(DISPATCHERS)), st.sampled_from([4, 16]), st.booleans(), links)
def test_dispatchers_are_monotonic_and_never_beat_their_links(seed, name, gpus, combine, link):
    constants, slower = any_constants(seed), H100.model_copy(update={link: 100})
    times = [exchange_s(name, network(**constants), gpus, 8192, 20, n, combine) for n in (0, 1, 10**6)]
    assert 0 < times[0] <= times[1] <= times[2]
    assert times[2] >= 8192e6 * (8 / 50e9 if gpus == 16 else 3 / 450e9)
    assert times[2] <= exchange_s(name, network(slower, **constants), gpus, 8192, 20, 10**6, combine)


@pytest.mark.parametrize("name", DISPATCHERS)
def test_a_fabric_calibrated_to_half_speed_slows_every_dispatcher(name):
    usual, slow = network(), network(nic_efficiency=constants_for(H100).nic_efficiency / 2)
    assert exchange_s(name, slow, 32, 14336, 24) / exchange_s(name, usual, 32, 14336, 24) == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("op", OPS)
def test_arrays_match_floats_even_with_no_bytes(op):
    table = np.array([[0, 1e3], [1e6, 1e9]])
    each = [[network().collective(op, ring(16), float(size)).seconds for size in row] for row in table]
    assert np.isfinite(each).all()
    np.testing.assert_allclose(network().collective(op, ring(16), table).seconds, each)
    assert network().collective(op, ring(1), 1e9).seconds == 0
