import networkx as nx
import numpy as np
import pytest

from moesim import load_topology
from moesim.hardware.fabric import build_graph, wire
from moesim.hardware.routes import compile_routes
from moesim.hardware.topology import topology_presets
from moesim.train.plan.fields import Plan
from moesim.train.rank_groups import pipelines


def routes_of(gpus, pxn=False, **changes):
    wiring = wire(load_topology({"base": "h100", **changes}), gpus)
    return wiring, compile_routes(wiring, range(gpus), pxn)


def path(routes, gpus, source, target):
    traffic = np.zeros((1, gpus, gpus), np.float32)
    traffic[0, source, target] = 1
    return {link for link, load in zip(routes.links, routes.loads(traffic)[0], strict=True) if load}


@pytest.mark.parametrize("name", topology_presets())
def test_every_preset_is_a_connected_graph(name):
    assert nx.is_strongly_connected(build_graph(wire(load_topology(name), 288), range(288)))


@pytest.mark.parametrize("changes", [{}, {"fabric": "fat-tree"}, {"nics_per_node": 2}, {"nvlink_kind": "mesh"}])
def test_routes_are_the_shortest_paths_of_the_graph(changes):
    wiring, routes = routes_of(32, nodes_per_leaf=2, **changes)
    graph = build_graph(wiring, range(32))
    for source, target in np.random.default_rng(0).integers(32, size=(60, 2)).tolist():
        ends = (f"gpu {source}", f"gpu {target}")
        local = source // 8 == target // 8
        kinds = ("gpu", "nvswitch") if local else ("nic", "leaf", "spines")
        allowed = nx.DiGraph(graph.subgraph([node for node in graph if node in ends or node.startswith(kinds)]))
        hops = nx.utils.pairwise(nx.shortest_path(allowed, *ends))
        assert path(routes, 32, source, target) == {hop for hop in hops if graph.edges[hop]["kind"] != "pcie"}


def test_pxn_changes_rail_over_nvlink_and_avoids_the_spines():
    assert path(routes_of(16, pxn=True)[1], 16, 0, 11) == {
        ("gpu 0", "nvswitch 0"),
        ("nvswitch 0", "gpu 3"),
        ("nic 3", "leaf 3"),
        ("leaf 3", "nic 11"),
    }
    assert ("leaf 0", "spines") in path(routes_of(16)[1], 16, 0, 11)


def test_a_rack_is_used_in_equal_parts_that_keep_groups_whole():
    rack = load_topology("gb200-nvl72")
    assert [wire(rack, gpus, group).gpus_per_domain for gpus, group in ((256, 64), (144, 8), (72, 72))] == [64, 72, 72]


def test_groups_follow_megatrons_rank_order():
    # rank = t + tp * (c + cp * (d + dp * p)) for attention, and t' + etp * (e + ep * (d' + edp * p)) for experts.
    grid = Plan(global_batch=1, tp=4, cp=4, etp=2, ep=4, pp=2).grid(64)
    found = pipelines(wire(load_topology("h100"), 64), grid, fold=False)
    assert [each.gpus[:, 0].tolist() for each in found] == [[0, 32], [16, 48]]
    group = found[1].groups[1]
    assert group.ep_groups[0] == range(48, 56, 2)
    assert (group.tp.domains, group.cp.domains, group.etp.domains) == (1, 2, 1)
