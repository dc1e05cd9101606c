"""A plan in a few words."""

from collections.abc import Mapping
from typing import Any

from moesim.base import units

_DEGREES = ("tp", "cp", "pp", "ep", "etp", "fsdp")


def degrees_and_schedule(plan: Mapping[str, Any]) -> tuple[str, str]:
    degrees = " ".join(f"{name.upper()}{plan[name]}" for name in _DEGREES if plan[name] > 1) or "DP only"
    return degrees, f"interleaved x{plan['vp']}" if plan["schedule"] == "interleaved" else plan["schedule"]


def describe_plan(plan: Mapping[str, Any]) -> str:
    """What a search chooses, from a plan with every field settled."""
    degrees, schedule = degrees_and_schedule(plan)
    words = {
        degrees: True,
        f"mb {plan['micro_batch']}": plan["micro_batch"] > 1,
        schedule: plan["pp"] > 1 or schedule != "1f1b",
        "even stages": plan["layout"] == "count-embedding-and-loss",
        plan["dispatcher"]: plan["ep"] > 1,
        "a2a overlap": plan["a2a_overlap"],
        "shared overlap": plan["shared_expert_overlap"],
        "a2a CP": plan["cp"] > 1 and plan["cp_comm"] == "a2a",
        f"ZeRO-{plan['zero']}": plan["zero"] in (0, 2),
        "weights kept": plan["fsdp"] and not plan["fsdp_reshard"],
        f"recompute {units.setting(plan['recompute'])}": plan["recompute"],
    }
    return ", ".join(word for word, applies in words.items() if applies)
