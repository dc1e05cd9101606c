"""What would each router do to the step? Usage: python compare_policies.py [SCENARIO]"""

import sys
from pathlib import Path

import moesim
from moesim.routing.spec import FIXED_TOP_K, POLICIES

scenario = moesim.load(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("deepseek-v3.yaml"))
routings = {policy: {"policy": policy} for policy in POLICIES}
for policy in ("softmax", "switch", "deepseek-v3"):
    for overflow in ("drop", "spill"):
        routings[f"{policy}, 1.25 {overflow}"] = {"policy": policy, "capacity_factor": 1.25, "overflow": overflow}

print(f"{'':24}{'':>6}{'max/mean load':>16}{'':>9}{'cross-node':>12}")
print(f"{'policy, capacity':24}{'top_k':>6}{'expert':>9}{'rank':>7}{'dropped':>9}{'GB a GPU':>12}{'step s':>9}")
for label, routing in routings.items():
    top_k = FIXED_TOP_K.get(routing["policy"], scenario.model.top_k)
    result = moesim.simulate(scenario.override({"routing": routing, "model.top_k": top_k}))
    load = result.imbalance
    print(
        f"{label:24}{top_k:6}{load.expert_imbalance:9.2f}{load.rank_imbalance:7.2f}{load.dropped_share:9.1%}"
        f"{result.all_to_all.nic_bytes / 1e9:12.1f}{result.step_time_s:9.2f}{'' if result.fits else ' *'}"
    )
print("* does not fit in memory. Fewer picks and dropped picks save time by doing less work.")
