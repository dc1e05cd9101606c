"""Collectives and dispatchers against closed forms, and properties that hold for any constants in range."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moesim
from moesim.accuracy.rows import read_rows
from moesim.base.files import shipped
from moesim.cost.collectives import Network
from moesim.cost.dispatch import DISPATCHERS, Dispatcher, Load, exchanges
from moesim.cost.dispatch_buffers import MIB, Group
from moesim.cost.extrapolation import extrapolations
from moesim.cost.limits import US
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
    ("name", "sms", "us"), [("deepep", 20, 1130.7), ("hybridep", 16, 1168), ("deepep-low-latency", 0, 1025)]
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


def even_load(domain_ranks, domains, copies, returns=False):
    """`copies` cross the busiest NVLink port, and a quarter as many the NIC."""
    links = np.array([[copies], [copies / 4 if domains > 1 else 0], [0]], float)
    return Load(links, np.array([copies], float), returns, domain_ranks * domains, domains)


@given(
    st.sampled_from(list(DISPATCHERS)),
    st.sampled_from([2, 8, 24, 72, 576, 4096]),
    st.sampled_from([1, 2, 64]),
    st.floats(1e7, 1e9),
    st.sampled_from([512, 7168, 65536]),
    st.sampled_from([1, 16, 64]),
    st.booleans(),
)
def test_no_dispatcher_outgrows_its_bytes(name, domain_ranks, domains, copies, width, sms, returns):
    load, size = even_load(domain_ranks, domains, copies, returns), 2 * width
    links_s = size * max(load.link_copies[0, 0] / 450e9, load.link_copies[1, 0] / 50e9)
    sms_s = copies * size / (sms * 20e9) if DISPATCHERS[name].sms else 0
    latency_s = 2 * US * load.ranks
    seconds = DISPATCHERS[name].transfer(network(), load, size, width, sms).seconds[0]
    assert links_s <= seconds <= latency_s + max(2 * links_s, 5 * sms_s)


@given(ops, st.sampled_from([2, 8, 40, 512, 16384]), st.floats(1e9, 1e13))
def test_no_collective_outgrows_its_bytes(op, gpus, size):
    slowest_link = 450e9 if gpus <= 8 else 50e9 * (1 if op in ("alltoall", "sendrecv") else 8)
    passes = 2 if op == "all_reduce" else 1
    assert network().collective(op, ring(gpus), size).seconds <= 2 * US * gpus + 1.5 * passes * size / slowest_link


def test_on_a_rack_hybridep_beats_nccl_and_deepep_combines_as_it_was_measured_to():
    plan = {"global_batch": 2048, "pp": 4, "vp": 4, "ep": 64, "precision": "mxfp8"}
    rack = {"model": "deepseek-v3", "topology": "gb200-nvl72", "gpus": 256, "routing": "balanced"}
    nccl, deepep, hybridep = (
        moesim.layer(rack | {"plan": plan | {"dispatcher": name}}) for name in ("alltoall", "deepep", "hybridep")
    )
    assert hybridep.dispatch_s < nccl.dispatch_s and hybridep.combine_s < nccl.combine_s
    assert 2 < deepep.combine_s / deepep.dispatch_s < 4.2  # 2.4 to 4.2 on 24 GPUs


def test_no_measured_call_is_an_extrapolation(monkeypatch):
    calls, transfer = [], Dispatcher.transfer
    monkeypatch.setattr(Dispatcher, "transfer", lambda *call: calls.append(call) or transfer(*call))
    rows, _ = read_rows([shipped("validation") / "dispatch.csv"])
    assert len(rows) > 200
    for row in rows:
        row.predict()
        _, _, load, _, width, sms = calls[-1]
        assert not extrapolations(row.inputs.dispatcher, [load], row.topology, sms, width), row.id


@pytest.mark.parametrize(
    ("name", "load", "topology", "sms", "width", "phrase"),
    [
        ("deepep", even_load(64, 1, 3e4), "gb200-nvl72", 20, 7168, "on so many GPUs of a domain"),
        ("deepep", even_load(8, 16, 3e4), "h100", 20, 7168, "across so many domains"),
        ("deepep", even_load(8, 4, 3e4), "aws-p5", 20, 7168, "over efa"),
        ("deepep", even_load(8, 1, 3e4), "aws-p5", 2, 7168, "on so few SMs"),
        ("deepep", even_load(8, 1, 3e4), "h100", 20, 2048, "with tokens of this width"),
        ("deepep-low-latency", even_load(8, 1, 3e4), "h100", 0, 7168, "with so many tokens"),
        ("hybridep", even_load(8, 1, 3e3), "h100", 16, 7168, "with so few tokens"),
        ("hybridep", even_load(8, 1, 3e4), "h100", 64, 7168, "on so many SMs"),
        ("hybridep", even_load(32, 2, 3e4), "gb200-nvl72", 16, 7168, "across domains of more than a node"),
        ("alltoall", even_load(8, 1, 1), "l40s", 16, 64, "without an NVSwitch"),
    ],
)
def test_an_extrapolation_is_named(name, load, topology, sms, width, phrase):
    assert extrapolations(name, [load], load_topology(topology), sms, width) == [f"{name} {phrase}"]


def alltoall_gb_per_s(preset, gpus, size):
    topology = load_topology(preset)
    group = ring_of(wire(topology, gpus), np.arange(gpus)[None])
    return size / network(topology).collective("alltoall", group, size).seconds / 1e9


def test_alltoalls_match_published_rates_on_efa_and_pcie():
    assert [alltoall_gb_per_s("aws-p5", 32, mib * MIB) for mib in (64, 4096)] == pytest.approx([45, 54], rel=0.05)
    assert 74 < alltoall_gb_per_s("aws-p6-b300", 64, 512 * MIB) < 103
    assert 55 < alltoall_gb_per_s("aws-p6-b300", 256, 512 * MIB) < 74
    bus_rates = [alltoall_gb_per_s("l40s", gpus, 512 * MIB) * (1 - 1 / gpus) for gpus in (2, 4, 8)]
    assert bus_rates == pytest.approx([22, 4.5, 2.0], rel=0.1)


def test_a_pcie_host_is_shared_by_every_group_of_the_node():
    l40s = load_topology("l40s")
    alone, beside_another = (
        exchanges(DISPATCHERS["alltoall"], np.ones((1, 4, 4), np.float32), wire(l40s, gpus), range(4))[0].load()
        for gpus in (4, 8)
    )
    assert beside_another.link_copies[0] == pytest.approx(2 * alone.link_copies[0])
    with pytest.raises(moesim.InputError, match="only with nvlink_kind: pcie"):
        load_topology({"base": "h100", "pcie_host_gb_per_s": 20})


def test_only_a_switch_reduces():
    mesh = H100.model_copy(update={"nvlink_kind": "mesh"})
    ring_s = 1e10 * 2 * (7 / 8) / (450e9 * constants_for(H100).nvlink_efficiency)
    seconds = [network(each).collective("all_reduce", ring(8), 1e10).seconds for each in (H100, mesh)]
    assert seconds[0] < ring_s < seconds[1]


@pytest.mark.parametrize("name", DISPATCHERS)
@pytest.mark.parametrize("transport", ["roce", "efa", "slingshot"])
def test_a_transport_matters_only_between_domains(name, transport):
    other = network(load_topology({"base": "h100", "transport": transport, "load_balancing": "ecmp"}))
    assert exchange_s(name, other, 8, 4096, 20) == exchange_s(name, network(), 8, 4096, 20)
    assert exchange_s(name, other, 32, 4096, 20) > exchange_s(name, network(), 32, 4096, 20)


def test_deepep_on_roce_without_adaptive_routing_matches_the_reported_rates():
    pinned = network(load_topology({"base": "h100", "transport": "roce", "load_balancing": "ecmp"}))
    shares = [
        exchange_s("deepep", network(), 32, 14336, 24, combine=combine)
        / exchange_s("deepep", pinned, 32, 14336, 24, combine=combine)
        for combine in (False, True)
    ]
    assert shares == pytest.approx([30 / 60, 14 / 60], rel=0.1)


def test_on_efa_deepep_wins_only_with_many_wide_tokens():
    def over_nccl(model, topology, micro_batch):
        plan = {"global_batch": 256, "seq_len": 512, "micro_batch": micro_batch, "ep": 32}
        job = {"model": model, "topology": topology, "gpus": 32, "routing": "balanced"}
        deepep, nccl = (moesim.layer(job | {"plan": plan | {"dispatcher": name}}) for name in ("deepep", "alltoall"))
        return (deepep.dispatch_s + deepep.combine_s) / (nccl.dispatch_s + nccl.combine_s)

    assert over_nccl("qwen3-30b-a3b", "h100", 4) < 1 < over_nccl("qwen3-30b-a3b", "aws-p5", 4)
    assert over_nccl("deepseek-v3", "aws-p5", 4) < min(over_nccl("deepseek-v3", "aws-p5", 1), 1)


def test_hybridep_stays_inside_a_domain_on_efa():
    job = {"model": "qwen3-30b-a3b", "topology": "aws-p5", "gpus": 16}
    assert moesim.layer(job | {"plan": {"global_batch": 16, "dispatcher": "hybridep", "ep": 8}}).nic_bytes == 0
    with pytest.raises(moesim.InputError, match="needs InfiniBand or RoCE"):
        moesim.layer(job | {"plan": {"global_batch": 16, "dispatcher": "hybridep", "ep": 16}})


@pytest.mark.parametrize(
    ("name", "group", "mib"),
    [
        ("alltoall", Group(8, 1, 4096, 7168, 32, 16), 7 * 32 * 12),
        ("alltoall", Group(64, 8, 4096, 7168, 4, 16), 7 * 2 * 12 + 128),
        ("deepep", Group(8, 1, 4096, 7168, 32, 20), 32 + 320.2),
        ("deepep", Group(64, 8, 4096, 7168, 4, 20), 32 + 360.2 + 512),
        ("deepep-low-latency", Group(64, 8, 128, 7168, 4, 0), 32 + 2048),
        ("hybridep", Group(64, 1, 4096, 7168, 4, 16), 3584 + 256),
    ],
)
def test_own_buffer_worked_examples(name, group, mib):
    assert DISPATCHERS[name].own_buffer_bytes(group) / MIB == pytest.approx(mib, abs=0.1)
