"""All traffic shares the links that it crosses. Bytes are counted here from the model's sizes, pair by pair."""

import json
import random
from itertools import product

import numpy as np
import pytest

import moesim
from moesim.model.layout import parse_layout
from moesim.results.exposed import exposed_spans
from moesim.search.advice import advise
from moesim.sim.links import LinkUse, fair_rates
from moesim.train.schedules import SCHEDULES

THIN_LINK = {
    "model": "llama3-8b",
    "topology": {"base": "h100", "nic_gbps": 25, "nics_per_node": 1},
    "gpus": 16,
    "plan": {"global_batch": 128, "tp": 8, "pp": 2, "vp": 16, "schedule": "interleaved"},
}
HIDDEN, KV_WIDTH, WIDTH, EXPERTS, TOP_K = 2048, 1024, 1024, 16, 4
MODEL = {"layers": 8, "hidden": HIDDEN, "vocab": 256, "heads": 16, "kv_heads": 8}
MODEL |= {"experts": EXPERTS, "top_k": TOP_K, "expert_width": WIDTH}
NODE, POD = 4, 8


def random_job(seed):
    chance = random.Random(seed)
    while True:
        schedule = chance.choice([name for name, each in SCHEDULES.items() if not each.mirrored])
        plan = {name: chance.choice([1, 1, 2, 4]) for name in ("tp", "cp", "pp")} | {"ep": chance.choice([1, 4, 8, 16])}
        plan |= {"global_batch": 32, "seq_len": chance.choice([2048, 16384]), "schedule": schedule}
        plan |= {name: chance.random() < 0.7 for name in ("a2a_overlap", "dp_overlap", "tp_overlap")}
        plan |= {"zero": chance.choice([1, 1, 2, 3]), "cuda_graphs": "full_iteration"}
        topology = {"base": "h100", "gpus_per_node": NODE, "nodes_per_leaf": POD // NODE, "fabric": "fat-tree"}
        topology |= {"nics_per_node": chance.choice([1, 4]), "nic_gbps": chance.choice([10, 100])}
        topology |= {"nvlink_gb_per_s": chance.choice([2, 50]), "oversubscription": chance.choice([1, 4])}
        if chance.random() < 0.4:  # any eight of the hosts of six leaves
            hosts = sorted(chance.sample([f"n{leaf:02}-{node}" for leaf in range(6) for node in range(2)], 8))
            topology |= {"allocation": hosts, "leaf_hosts": [f"n{leaf:02}-[0-1]" for leaf in range(6)]}
        try:
            return moesim.simulate(
                {"model": MODEL, "topology": topology, "gpus": 32, "plan": plan, "routing": "balanced"}
            )
        except moesim.InputError:
            continue


def sent_bytes(result):
    """[from GPU, to GPU] in a step, with rings in rank order. The embedding and the norms are left out."""
    plan, gpus = result.scenario.plan.model_copy(update=result.plan), result.gpus
    tp, cp, pp, ep, micro_batches = plan.tp, plan.cp, plan.pp, plan.ep, plan.micro_batches(gpus)
    sent, ranks = np.zeros((gpus, gpus)), np.arange(gpus).reshape(pp, -1)
    activation, keys = 2 * plan.seq_len * HIDDEN / (tp * cp), 2 * plan.seq_len * 2 * KV_WIDTH / (tp * cp)
    layers = [stage.count("t") for stage in parse_layout(result.layout)]
    down_and_up = plan.schedule in ("zbv", "dualpipev")
    rank_of = [min(stage, 2 * pp - 1 - stage) if down_and_up else stage % pp for stage in range(len(layers))]

    def ring(groups, size):
        for group in groups:
            sent[group, np.roll(group, -1)] += size

    for stage, (count, rank) in enumerate(zip(layers, rank_of, strict=True)):
        own, passes = ranks[rank], count * micro_batches
        for neighbour in rank_of[max(stage - 1, 0) : stage] + rank_of[stage + 1 : stage + 2]:
            sent[own, ranks[neighbour]] += micro_batches * activation
        ring(own.reshape(-1, tp), passes * 5 * (tp - 1) * activation)
        ring(own.reshape(-1, cp, tp).swapaxes(1, 2).reshape(-1, cp), passes * (3 * cp - 2) * keys)
        for group in own.reshape(-1, ep):
            sent[np.ix_(group, group)] += passes * 4 * activation * TOP_K / ep
        gathers, scatters = {1: (1, 1), 2: (1, micro_batches), 3: (2 * micro_batches, micro_batches)}[plan.zero]
        if plan.zero == 3 and not plan.fsdp_reshard:
            gathers = scatters = 1
        weights = ((tp, HIDDEN * (2 * HIDDEN + 2 * KV_WIDTH) / tp), (ep, 3 * HIDDEN * WIDTH * EXPERTS / ep))
        for stride, parameters in weights:
            groups = own.reshape(-1, stride).T
            ring(groups, count * parameters * (2 * gathers + 4 * scatters) * (1 - 1 / groups.shape[1]))
    np.fill_diagonal(sent, 0)
    return sent


def busiest_link_s(result):
    topology, sent, rank = result.scenario.topology, sent_bytes(result), np.arange(result.gpus)
    node_rate = topology.nics_per_node * topology.nic_gbps * 1e9 / 8
    node = rank // NODE
    pod = (
        np.array([int(host[1:3]) for host in topology.allocation.split(",")])[node]
        if topology.leaf_hosts
        else rank // POD
    )
    links = (  # what crosses it, the link of each GPU, and the rate that each GPU adds to that link
        (node[:, None] == node, rank, topology.nvlink_gb_per_s * 1e9),
        (node[:, None] != node, node, node_rate / NODE),
        (pod[:, None] != pod, pod, node_rate / NODE / topology.oversubscription),
    )
    return max(
        (np.bincount(link, (sent * crosses).sum(direction))[link] / np.bincount(link)[link]).max() / rate
        for (crosses, link, rate), direction in product(links, (0, 1))
    )


def test_no_step_beats_bytes_over_rate_on_any_link():
    results = [random_job(seed) for seed in range(150)]
    shares = [busiest_link_s(result) / result.step_time_s for result in results]
    assert max(shares) <= 1, results[np.argmax(shares)].scenario.document
    assert np.quantile(shares, 0.75) > 0.7  # so that links are what limits these steps
    assert max(result.bottleneck_link.busy_share for result in results) <= 1 + 1e-9


def test_shares_are_max_min_fair():
    """One flow crosses two links. It shares the first with one other and the second with two."""
    long, first, second = LinkUse((1, 1)), LinkUse((1, 0)), LinkUse((0, 1))
    assert fair_rates([long, first, second, second]) == pytest.approx([1 / 3, 2 / 3, 1 / 3, 1 / 3])
    assert fair_rates([LinkUse((0.2,)), LinkUse((1,))]) == pytest.approx([1, 0.8])


def test_compute_that_waits_for_its_bursts_slows_on_a_link_with_room():
    assert fair_rates([LinkUse((0.2,), blocking=1), LinkUse((1,))]) == pytest.approx([1 / 1.2, 1 - 0.2 / 1.2])


def test_a_thin_link_takes_its_time_and_is_blamed():
    result = moesim.simulate(THIN_LINK)
    wire_s = 128 * 31 * 4096 * 4096 * 2 / (25e9 / 8)
    assert wire_s < result.step_time_s < 1.2 * wire_s
    assert (result.bottleneck_link.kind, *result.bottleneck_link.traffic_s) == ("nic", "pp")
    assert max(result.breakdown_s, key=result.breakdown_s.get) == "pp"
    assert result.limit.startswith("The NICs limit")
    assert advise(result)[0].changes == {"plan.vp": 8}
    assert moesim.simulate(moesim.load(THIN_LINK, {"plan.vp": 2})).step_time_s < result.step_time_s / 2


def test_an_all_to_all_does_not_hide_behind_cp_traffic_on_its_nic():
    plan = {"global_batch": 32, "seq_len": 32768, "tp": 8, "cp": 4, "ep": 16, "a2a_overlap": True}
    topology = {"base": "h100", "nic_gbps": 10}
    result = moesim.simulate({"model": MODEL, "topology": topology, "gpus": 32, "plan": plan, "routing": "balanced"})
    traffic_s = result.bottleneck_link.traffic_s
    assert min(traffic_s["all_to_all"], traffic_s["cp"]) > 0.2 * result.step_time_s
    assert result.step_time_s > traffic_s["all_to_all"] + traffic_s["cp"]
    assert result.step_time_s > busiest_link_s_of_whole_nodes(result)


def busiest_link_s_of_whole_nodes(result):
    node = np.arange(result.gpus) // 8
    return (sent_bytes(result) * (node[:, None] != node)).sum(1).reshape(-1, 8).sum(1).max() / (8 * 10e9 / 8)


def test_pipeline_sends_slow_an_all_to_all_only_on_a_link_that_they_share():
    def all_to_all_s(ep, vp):
        plan = {"global_batch": 256, "ep": ep, "pp": 2, "vp": vp, "layout": "Et*4|t*4L" if vp == 1 else "Et|(t|)*6tL"}
        plan, topology = plan | {"dp_overlap": False}, {"base": "h100", "nic_gbps": 50}
        job = {"model": MODEL, "topology": topology, "gpus": 32, "plan": plan, "routing": "balanced"}
        return moesim.simulate(job).all_to_all_s

    assert all_to_all_s(16, 4) > 1.03 * all_to_all_s(16, 1)
    assert all_to_all_s(8, 4) == pytest.approx(all_to_all_s(8, 1), rel=0.005)


def test_every_kind_of_traffic_is_communication_in_the_timeline(tmp_path):
    plan = {"global_batch": 16, "tp": 2, "cp": 2, "pp": 2, "vp": 2, "ep": 4}
    moesim.simulate({"model": MODEL, "topology": "h100", "gpus": 16, "plan": plan}).write_timeline(
        tmp_path / "step.json"
    )
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    threads = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    found = {(event["cat"], threads[event["tid"]]) for event in events if event["ph"] == "X"}
    for traffic in ("tp", "cp", "all_to_all", "pp", "dp"):
        own = {thread for part, thread in found if part == traffic}
        assert own and "compute" not in own


def test_exposed_tp_traffic_in_the_timeline_is_that_of_the_breakdown():
    plan = {"global_batch": 1, "tp": 8, "seq_len": 8192, "cuda_graphs": "full_iteration"}
    result = moesim.simulate({"model": "llama3-70b", "topology": "h100", "gpus": 8, "plan": plan})
    exposed_s = sum(exposed_spans(result.tasks(0, action))["duration_s"].sum() for action in (0, 1))
    assert exposed_s == pytest.approx(result.breakdown_s["tp"], rel=0.01)
    assert exposed_s > 0.05 * result.step_time_s


def test_no_link_is_left_idle_or_overfilled():
    assert fair_rates([LinkUse((1, 0.01)), LinkUse((0.01, 1))]) == pytest.approx([1 / 1.01] * 2)
    rng = np.random.default_rng(0)
    for _ in range(300):
        shares = rng.random((rng.integers(1, 6), 3)) * (rng.random(3) < 0.8)
        rates = np.array(fair_rates([LinkUse(tuple(row)) for row in shares]))
        busy = rates @ shares
        assert busy.max() <= 1 + 1e-9
        used = rates[:, None] * shares  # a flow that is slowed has the most of some full link
        assert ((rates > 1 - 1e-6) | ((used > used.max(0) - 1e-6) & (busy > 1 - 1e-6)).any(1)).all()
