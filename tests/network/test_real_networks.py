"""Scattered nodes, listed hosts, ECMP, rail-only fabrics, PCIe, other rank orders and slow nodes."""

from math import comb

import numpy as np
import pytest

import moesim
from moesim.hardware.ecmp import collision_factor
from moesim.hardware.fabric import wire
from moesim.hardware.routes import compile_routes
from moesim.hardware.slurm import expand_hosts
from moesim.search.sweeps import parse_axes
from moesim.train.plan.fields import Plan
from moesim.train.rank_groups import pipelines, replicas

JOB = {
    "model": {"base": "qwen3-30b-a3b", "layers": 8},
    "topology": {"base": "h100", "nodes_per_leaf": 4},
    "gpus": 64,
    "plan": {"global_batch": 256, "ep": 32},
    "routing": "balanced",
}
CONF = "SwitchName=top Switches=s[1-8]\n" + "".join(f"SwitchName=s{n} Nodes=r{n}-[01-04]\n" for n in range(1, 9))


def simulate(**changes):
    return moesim.simulate(moesim.load(JOB, {key.replace("__", "."): value for key, value in changes.items()}))


def test_a_thin_fabric_reports_packed_and_scattered_nodes(cli, tmp_path):
    packed, scattered = (
        simulate(topology__oversubscription=4, topology__allocation=how) for how in ("packed", "scattered")
    )
    both = {"packed": packed.step_time_s, "scattered": scattered.step_time_s}
    assert packed.step_time_by_network_s == scattered.step_time_by_network_s == both
    assert scattered.all_to_all_s / packed.all_to_all_s == pytest.approx(4, rel=0.1)
    assert f"{scattered.step_time_s / packed.step_time_s - 1:.0%} slower on scattered nodes" in packed.caveats
    assert scattered.bottleneck_link.kind == "uplink"
    assert scattered.limit.startswith("The uplinks limit")
    (tmp_path / "job.yaml").write_text(packed.scenario.to_yaml())
    assert "on scattered nodes" in " ".join(cli("simulate", tmp_path / "job.yaml").out.split())


def test_scattering_costs_nothing_on_a_non_blocking_fabric():
    assert simulate(topology__allocation="scattered").step_time_s == pytest.approx(simulate().step_time_s)
    assert simulate().step_time_by_network_s == {}


@pytest.mark.parametrize(
    ("hosts", "like"),
    [("r[1-2]-[01-04]", "packed"), ("r[1-8]-01", "scattered"), ([f"R{n}-02" for n in range(1, 9)], "scattered")],
)
def test_listed_hosts_sit_where_topology_conf_puts_them(tmp_path, hosts, like):
    (tmp_path / "topology.conf").write_text(CONF)
    thin = {"topology__oversubscription": 4}
    listed = simulate(**thin, topology__allocation=hosts, topology__topology_conf=str(tmp_path / "topology.conf"))
    assert listed.step_time_s == pytest.approx(simulate(**thin, topology__allocation=like).step_time_s)


def test_an_imported_topology_conf_takes_a_host_list(cli, tmp_path):
    (tmp_path / "topology.conf").write_text(CONF)
    assert cli("import", tmp_path / "topology.conf", "--topology", "h100", "-o", tmp_path / "ours.yaml").code == 0
    ours = {"topology": str(tmp_path / "ours.yaml"), "topology__oversubscription": 4}
    straddling = simulate(**ours, topology__allocation="r1-[02-04],r2-[01-04],r3-01")
    assert straddling.step_time_s > 1.5 * simulate(**ours).step_time_s


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"topology__allocation": "scatered"}, "not packed or scattered"),
        ({"topology__allocation": "a[1-8]", "topology__leaf_hosts": ["a[1-7]"]}, "host a8"),
        ({"topology__allocation": "a[1-7],a1", "topology__leaf_hosts": ["a[1-7]"]}, "a1 is listed 2 times"),
        ({"topology__allocation": "a[1-7]", "topology__leaf_hosts": ["a[1-7]"]}, "lists 7 hosts"),
        ({"topology__allocation": "a[1-999999999]", "topology__leaf_hosts": ["a1"]}, "over the limit"),
        (
            {
                "topology__allocation": "a[1-8]",
                "topology__leaf_hosts": ["a1", "a[2-8]"],
                "topology__nodes_per_domain": 2,
            },
            "a2 begins",
        ),
        ({"topology__fabric": "rail-only", "topology__pxn": False}, "pxn"),
        ({"topology__nvlink_kind": "pcie", "topology__nvlink_gb_per_s": 450}, "rate of a PCIe port"),
        ({"topology__nvlink_kind": "pcie", "plan__dispatcher": "deepep"}, "needs NVLink"),
        ({"plan__rank_order": "tp-dp-pp"}, "once each"),
        ({"plan__rank_order": "tp-cp-ep-pp-dp", "plan__pp": 2}, "pipelines differ"),
    ],
)
def test_a_network_that_cannot_be_is_an_error(changes, words):
    with pytest.raises(moesim.InputError, match=words):
        simulate(**changes)


def test_host_lists_expand_as_slurms_do():
    assert expand_hosts("r[1-2]c[09-10],login,n[8-10,012]") == [
        *("r1c09", "r1c10", "r2c09", "r2c10", "login", "n8", "n9", "n10", "n012")
    ]


@pytest.mark.parametrize("flows", [2, 8, 32])
def test_collisions_on_two_uplinks_follow_the_binomial(flows):
    """The busiest of four: two uplinks in each direction."""
    busiest = [(max(k, flows - k), comb(flows, k) / 2**flows) for k in range(flows + 1)]
    expected = sum(max(a, b) * p * q for a, p in busiest for b, q in busiest) / (flows / 2)
    assert collision_factor(flows, 2, 1, bad=False) == pytest.approx(expected, rel=0.04)


def test_ecmp_costs_more_in_a_bad_launch_and_less_with_more_queue_pairs():
    adaptive, ecmp = simulate(plan__ep=64), simulate(plan__ep=64, topology__load_balancing="ecmp")
    spread = simulate(plan__ep=64, topology__load_balancing="ecmp", topology__qps_per_connection=4)
    assert (
        adaptive.step_time_s <= spread.step_time_s < ecmp.step_time_s < ecmp.step_time_by_network_s["bad_ecmp_hashes"]
    )
    assert simulate(gpus=32, topology__load_balancing="ecmp").step_time_s == simulate(gpus=32).step_time_s  # one pod


def path(source, target, **fields):
    wiring = wire(moesim.load_topology({"base": "h100", "nodes_per_leaf": 2, **fields}), 32)
    routes, traffic = compile_routes(wiring, range(32), wiring.pxn), np.zeros((1, 32, 32), np.float32)
    traffic[0, source, target] = 1
    return {end for link, load in zip(routes.links, routes.loads(traffic)[0], strict=True) if load for end in link}


def test_rail_only_traffic_changes_rail_inside_its_node():
    expected = {"gpu 0", "nvswitch 0", "gpu 3", "nic 3", "leaf 3", "spines of rail 3", "leaf 11", "nic 27"}
    assert path(0, 27, fabric="rail-only") == expected
    thin = {"topology__nvlink_gb_per_s": 20, "plan__dispatcher": "deepep-low-latency"}
    assert simulate(**thin, topology__fabric="rail-only").all_to_all.nvlink_bytes == pytest.approx(
        4 * simulate(**thin).all_to_all.nvlink_bytes
    )


def test_a_pcie_port_carries_the_traffic_of_peers_and_of_the_nic():
    result = simulate(topology__nvlink_kind="pcie", topology__nic_gbps=800)
    sent_bytes = 4 * 8 * 4 * 4096 * 8 * 2048 * 2 * 31 / 32  # micro-batches, layers, all-to-alls, and the copies of each
    assert result.all_to_all.nvlink_s == pytest.approx(sent_bytes / 64e9)
    assert result.bottleneck_link.kind == "pcie"


def test_a_slow_node_slows_all_of_its_parts():
    parts = [{"part": part, "rank": rank, "speed": 0.5} for part in ("gpu", "nic", "nvlink") for rank in range(8, 16)]
    node = simulate(topology__slow={"part": "node", "rank": 11, "speed": 0.5})
    assert node.step_time_s == pytest.approx(simulate(topology__slow=parts).step_time_s)
    assert node.step_time_s > 1.5 * simulate().step_time_s


def test_pp_inside_dp_keeps_sends_in_a_node_and_takes_gradients_out_of_it():
    wiring, plan = wire(moesim.load_topology("h100"), 32), Plan(global_batch=1, tp=2, ep=2, pp=4)
    for order, first_ranks, domains in (("tp-cp-ep-dp-pp", [0, 8, 16, 24], 1), ("tp-cp-ep-pp-dp", [0, 2, 4, 6], 4)):
        grid = plan.replace(rank_order=order).grid(32)
        assert pipelines(wiring, grid)[0].gpus[:, 0].tolist() == first_ranks
        assert replicas(wiring, grid, (1,), False, 4).shards.domains == domains


def test_experts_outside_dp_cross_nodes_and_their_replicas_do_not():
    usual, outside = (simulate(plan__ep=8, plan__rank_order=order) for order in ("tp-cp-ep-dp-pp", "tp-cp-dp-ep-pp"))
    assert usual.all_to_all.nic_bytes == outside.all_to_all.nvlink_bytes == 0
    assert outside.all_to_all.nic_bytes == pytest.approx(usual.all_to_all.nvlink_bytes)
    assert outside.step.job.replicas(0)[1].shards.domains == 1
    assert any("cannot run" in caveat for caveat in outside.caveats)


def test_the_leaf_with_the_fewest_hosts_paces_a_ring():
    def step_time_s(hosts):
        plan = {"global_batch": 8, "tp": 8, "cp": 8, "seq_len": 2**17}
        topology = {"base": "h100", "oversubscription": 8, "allocation": hosts, "leaf_hosts": ["a[1-8]", "b[1-8]"]}
        return moesim.simulate({"model": "llama3-8b", "topology": topology, "gpus": 64, "plan": plan}).step_time_s

    assert step_time_s("a[1-7],b1") == pytest.approx(step_time_s("scattered"))
    assert step_time_s("a[1-7],b1") > 1.3 * step_time_s("a[1-4],b[1-4]")


@pytest.mark.parametrize(
    "topology",
    [
        {"base": "h100", "load_balancing": "ecmp", "oversubscription": 4, "nodes_per_leaf": 7},
        {"base": "gb200-nvl72", "oversubscription": 4, "nodes_per_leaf": 8},
    ],
)
def test_scattered_nodes_are_no_faster_than_packed_ones(topology):
    cases_s = simulate(topology=topology, gpus=128, plan__ep=64, plan__zero=3).step_time_by_network_s
    assert cases_s["scattered"] >= cases_s["packed"]


def test_topology_conf_sets_the_size_of_a_leaf(tmp_path):
    (tmp_path / "topology.conf").write_text(CONF)
    assert moesim.load_topology({"base": "h100", "topology_conf": "topology.conf"}, tmp_path).nodes_per_leaf == 4


def test_what_if_prices_a_better_fabric():
    scenario = simulate(topology__oversubscription=4, topology__allocation="scattered").scenario
    step_s = {change.name: change.step_time_s for change in moesim.what_if(scenario).changes}
    assert step_s["packed nodes"] == simulate(topology__oversubscription=4).step_time_s
    assert "adaptive routing" not in step_s


def test_a_sweep_takes_host_lists():
    assert parse_axes(["topology.allocation=packed,r[1-2]-[01,03],'a[1-2],b1'"]) == {
        "topology.allocation": ["packed", "r[1-2]-[01,03]", "a[1-2],b1"]
    }
