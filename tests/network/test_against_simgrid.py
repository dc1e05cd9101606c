"""Flows on random small fabrics, here and in SimGrid (Debian's python3-simgrid)."""

import json
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest

from moesim import load_topology
from moesim.hardware.fabric import LINKS, wire
from moesim.hardware.routes import compile_routes
from moesim.sim.events import Activity, Send, Simulation, Step, Worker
from moesim.sim.links import Flow, Links, LinkUse

SYSTEM_PYTHON = "/usr/bin/python3"
FABRICS = 40


@pytest.fixture(scope="module")
def simgrid():
    if (
        not Path(SYSTEM_PYTHON).exists()
        or subprocess.run([SYSTEM_PYTHON, "-Ic", "import simgrid"], capture_output=True).returncode
    ):
        pytest.skip("python3-simgrid is not installed")

    def ends_s(fabrics):
        script = Path(__file__).with_name("simgrid_flows.py")
        done = subprocess.run([SYSTEM_PYTHON, "-I", script], input=json.dumps(fabrics), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return ends_s


class Fabric:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        node = chance.choice([2, 4])
        fields = {"gpus_per_node": node, "nics_per_node": chance.choice([1, node]), "nodes_per_leaf": 2}
        fields |= {
            "fabric": chance.choice(["rail", "rail-only", "fat-tree"]),
            "oversubscription": chance.choice([1, 4]),
        }
        fields |= {
            "nvlink_kind": chance.choice(["switch", "mesh", "pcie"]),
            "nvlink_gb_per_s": chance.choice([30, 120]),
        }
        topology, self.gpus = load_topology({"base": "h100", **fields}), node * chance.choice([2, 4])
        wiring = wire(topology, self.gpus)
        self.routes = compile_routes(wiring, range(self.gpus), wiring.pxn or wiring.rail_only)
        self.rates = self.routes.lanes * np.where(self.routes.kinds == "nvlink", topology.nvlink_gb_per_s * 1e9, 50e9)

    def link_s(self, sent_bytes):
        return self.routes.loads(sent_bytes[None].astype(np.float32))[0] / self.rates

    def pair(self, source, target, size, start_s=0.0):
        sent = np.zeros((self.gpus, self.gpus))
        sent[source, target] = 1
        return {"links": np.flatnonzero(self.link_s(sent)).tolist(), "bytes": size, "start_s": start_s}

    def with_flows(self, flows):
        return {"bytes_per_s": self.rates.tolist(), "flows": flows}


def flow_of(stream, link_s):
    return Flow(stream, link_s.max(), LinkUse(tuple(link_s / link_s.max())))


def test_every_flow_ends_when_it_does_in_simgrid(simgrid):
    fabrics, ours = [], []
    for fabric in map(Fabric, range(FABRICS)):
        chance, links, started = fabric.chance, Links(), []
        flows = [
            fabric.pair(*chance.sample(range(fabric.gpus), 2), chance.randrange(10**9, 10**11), chance.random())
            for _ in range(16)
        ]
        for at, flow in enumerate(flows):
            link_s = np.isin(np.arange(len(fabric.rates)), flow["links"]) * flow["bytes"] / fabric.rates
            started.append(links.start(flow_of(at, link_s), flow["start_s"]))
        fabrics.append(fabric.with_flows(flows))
        ours.append([links.finish(each) for each in started])
    np.testing.assert_allclose(ours, simgrid(fabrics), rtol=1e-4)


@pytest.mark.parametrize("skew", [0, 0.5])
def test_folded_collectives_end_about_when_their_flows_do(simgrid, skew):
    """A step is simulated with one flow for each collective, on its busiest link of each kind. Here an all-to-all and a
    shift between nodes start together, and SimGrid runs each pair of GPUs by itself."""
    fabrics, ours = [], []
    for seed in range(FABRICS):
        fabric, links, rng = Fabric(seed), Links(), np.random.default_rng(seed)
        gpus, everyone = fabric.gpus, np.eye(fabric.gpus)
        all_to_all = (1 - everyone) * rng.lognormal(0, skew, gpus) * 1e10 / gpus
        shift = np.roll(everyone, gpus // 2, 1) * rng.uniform(1e9, 2e10)
        started, flows = [], []
        for stream, sent in enumerate((all_to_all, shift)):
            by_kind = [fabric.link_s(sent)[fabric.routes.kinds == kind].max(initial=0) for kind in LINKS]
            started.append(links.start(flow_of(stream, np.array(by_kind)), 0))
            flows += [fabric.pair(*ends, int(sent[tuple(ends)])) for ends in np.argwhere(sent)]
        fabrics.append(fabric.with_flows(flows))
        ours.append(max(map(links.finish, started)))
    errors = np.abs(np.array(ours) / list(map(max, simgrid(fabrics))) - 1)
    assert errors.mean() < 0.01
    assert np.quantile(errors, 0.9) < 0.02
    assert errors.max() < 0.14


def test_sends_that_outlast_a_wait_land_about_when_they_do_in_simgrid(simgrid):
    """A worker starts two sends, waits, and then runs a transfer. The outcome is interpolated in the wait."""
    fabrics, ours = [], []
    for seed in range(FABRICS):
        chance = random.Random(seed)
        first_s, second_s, work_s = chance.uniform(0.2, 1), chance.uniform(0.2, 1), chance.uniform(2, 4)
        wait_s, whole = chance.uniform(0, first_s + second_s), LinkUse((1.0,))
        sends = (Send(Flow("forward", first_s, whole)), Send(Flow("backward", second_s, whole)))
        activities = [
            Activity([0], sends=sends),
            Activity([work_s], whole),
            Activity([wait_s], sends=(Send(Flow("", 0)),)),
        ]
        workers = [[Step(0, 0, (), (0, 1)), Step(1, 0, (2,), ())], [Step(2, 0, (), (2,))]]
        _, ends_s, arrivals_s = Simulation().run([Worker(steps, activities) for steps in workers])
        ours.append([arrivals_s[0], arrivals_s[1], ends_s[0][1]])
        flows = zip((first_s, second_s, work_s), (0, 0, wait_s), strict=True)
        flows = [{"links": [0], "bytes": int(seconds * 1e9), "start_s": start_s} for seconds, start_s in flows]
        fabrics.append({"bytes_per_s": [1e9], "flows": flows})
    errors = np.abs(np.array(ours) / simgrid(fabrics) - 1)
    assert errors[:, 2].max() < 1e-6  # the worker's own end
    assert errors[:, :2].mean() < 0.02
    assert errors[:, :2].max() < 0.09
