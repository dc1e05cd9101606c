"""Measures the placement optimiser on real traces.

python benchmarks/placement.py balance TRACE...    every row of validation/eplb.csv that names one of them
python benchmarks/placement.py locality TRACE...   per-token traces, on their unseen part
python benchmarks/placement.py drift OLD NEW       a budget of moves against a fresh placement
python benchmarks/placement.py serving TRACE...    a decode or a prefill pool, as the trace's name says
"""

import argparse
import time
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd
from baseline import baseline_s, cpu_s

import moesim
from moesim.base.files import shipped
from moesim.model.load import model_presets
from moesim.routing.balancer import balance, eplb_style, imbalance

EPLB_GROUPS = 8
DRIFT_BUDGET = 0.15
POOLS = {256: ((8, 0), (32, 0), (32, 32), (72, 32), (144, 32)), 0: ((8, 0), (16, 0), (16, 16))}
"""EP and redundant experts, by the least experts of a model."""
USERS = {"decode": (2, 64), "prefill": (4,)}  # for each GPU


def model_of(path: Path) -> str:
    """The first preset of the trace's shape."""
    trace = moesim.read_trace(path)
    shapes = {name: moesim.load_model(name) for name in model_presets()}
    return next(
        name
        for name, each in shapes.items()
        if (len(each.moe_layer_ids), each.experts) == (trace.layers, trace.experts)
    )


def scenario(path: Path, ep: int) -> moesim.Scenario:
    """One expert-parallel group on H100 and DeepEP."""
    model = model_of(path)
    plan = {"global_batch": 16 * ep, "ep": ep, "dispatcher": "deepep"}
    return moesim.load({"model": model, "topology": "h100", "gpus": ep, "plan": plan, "routing": str(path)})


def balance_rows(paths: list[Path]) -> list[dict]:
    rows, unit_s = [], baseline_s()
    table = pd.read_csv(shipped("validation") / "eplb.csv")
    for path in paths:
        loads = moesim.read_trace(path).counts.sum(0)
        for row in table[table.file == path.name].itertuples():
            grouping = (EPLB_GROUPS, row.nodes) if row.policy == "hierarchical" else ()
            problem = (loads, loads.shape[1] + row.redundant, row.gpus, *grouping)
            rows.append(
                {name: getattr(row, name) for name in ("file", "gpus", "policy", "redundant", "eplb_mean")}
                | {
                    "eplb_style": imbalance(loads, eplb_style(*problem), row.gpus).mean(),
                    "moesim": imbalance(loads, balance(*problem), row.gpus).mean(),
                    "bound": row.lower_bound,
                    "baselines": cpu_s(partial(balance, *problem)) / unit_s,
                }
            )
    return rows


def locality_rows(paths: list[Path]) -> list[dict]:
    rows = []
    for path, ep in ((path, ep) for path in paths for ep in (16, 32)):
        for redundant in (0, ep):
            # Without them, the host sets the pace of these small models, and no placement shortens a step.
            tuned = scenario(path, ep).override({"plan.cpu_binding": True, "plan.unfused": "none"})
            result = moesim.place(tuned, redundant=redundant)
            ours, eplb = result.score(), result.score("EPLB-style")
            rows.append(
                {
                    "file": path.name,
                    "ep": ep,
                    "redundant": redundant,
                    "layer_time": ours.layer_time_s / eplb.layer_time_s,
                    "cross_node_bytes": ours.cross_node_bytes / eplb.cross_node_bytes,
                    "imbalance": ours.rank_imbalance,
                    "eplb_imbalance": eplb.rank_imbalance,
                }
            )
    return rows


def drift_rows(paths: list[Path]) -> list[dict]:
    old, new = paths
    running = moesim.place(scenario(old, 32), redundant=32).scenario.override({"routing": str(new)})
    fresh, budgeted = moesim.place(running), moesim.place(running, max_moved=DRIFT_BUDGET)
    scores = {"unchanged": fresh.score("current"), "EPLB-style": fresh.score("EPLB-style global")}
    scores |= {"fresh": fresh.score(), "budgeted": budgeted.score()}
    return [
        {
            "placement": name,
            "moved_share": score.moved_share,
            "layer_time": score.layer_time_s / fresh.score().layer_time_s,
            "step_time": score.step_time_s / fresh.score().step_time_s,
        }
        for name, score in scores.items()
    ]


def serving_rows(paths: list[Path]) -> list[dict]:
    rows, unit_s = [], baseline_s()
    for path in paths:
        model, phase = model_of(path), "prefill" if "prefill" in path.name else "decode"
        pools = next(each for least, each in POOLS.items() if moesim.load_model(model).experts >= least)
        for (ep, redundant), users in product(pools, USERS[phase]):
            serve = {"dp": ep, "ep": ep, "dispatcher": "deepep-low-latency", "phase": phase}
            workload = {"input_len": 4096 if phase == "prefill" else 256, "output_len": 256, "concurrency": users * ep}
            document = {"model": model, "topology": "h200", "gpus": ep, "serve": serve, "workload": workload}
            start_s = time.process_time()
            result = moesim.place(document | {"routing": str(path)}, redundant=redundant)
            spent_s, rate = time.process_time() - start_s, result.scores[0].tokens_per_s_per_gpu
            rows.append(
                {"file": path.name, "ep": ep, "redundant": redundant, "users": users, "contiguous": rate}
                | {score.placement: score.tokens_per_s_per_gpu / rate for score in result.scores[1:]}
                | {"recommended": result.recommended, "pause_s": result.pause and result.pause.estimate_s}
                | {"cpu_s": spent_s, "baselines": spent_s / unit_s}
            )
    return rows


if __name__ == "__main__":
    benchmarks = {"balance": balance_rows, "locality": locality_rows, "drift": drift_rows, "serving": serving_rows}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("traces", nargs="+", type=Path)
    arguments = parser.parse_args()
    print(pd.DataFrame(benchmarks[arguments.benchmark](arguments.traces)).round(3).to_string(index=False))
