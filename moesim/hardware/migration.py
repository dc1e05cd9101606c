"""Carries the constants of stored calibrations over to those that replaced them."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import geometric_mean
from typing import Any

from moesim.base.errors import InputError
from moesim.hardware.constants import declared, resolve_constants

_PROFILES = ("megatron-2025", "megatron-2026", "megatron-fused")
# What was shipped under each retired name, by scope. Other scopes had the value under "".
_SHIPPED = {
    "elementwise_passes": {"": 0.9, "megatron-2025": 2.295, "deepseek": 2.531, "torchtitan": 1.5, "automodel": 1.2},
    "permute_passes": {"": 1.65, "megatron-fused": 1.427, "deepseek": 1.457, "torchtitan": 1.2, "automodel": 1.2},
    "cast_passes": {"": 0.8897, "deepseek": 1.2, "torchtitan": 3, "automodel": 1.2},
    "expert_cast_passes": {"": 1.25, "megatron-2025": 2.991, "megatron-fused": 0.8168},
    "bias_passes": {"": 6.682, "megatron-fused": 3, "deepseek": 1, "torchtitan": 1, "automodel": 1},
    "loss_passes": {"": 1.5, "deepseek": 1, "torchtitan": 1, "automodel": 1},
    "attention_speed": {"": 1, "deepseek": 1.211, "torchtitan": 0.5145},
}


def migrated(constants: Mapping[Any, Any]) -> dict[Any, Any]:
    """A retired constant made some kernels so many times slower than shipped, and its successor does the same.

    Several that become one are averaged. Megatron's profiles become its one scope, where the general value wins.
    """
    current, of_profiles, speeds = {}, {}, defaultdict(list)
    for key, value in constants.items():
        scope, _, name = str(key).strip().lower().rpartition(".")
        new_scope = "megatron" if scope in _PROFILES else scope
        if name in _SHIPPED:
            ratio = _positive(key, value) / (1 if scope == "pytorch" else _SHIPPED[name].get(scope, _SHIPPED[name][""]))
            if name == "attention_speed":
                speeds[new_scope, "attention_kernel_speed"].append(ratio)
            else:
                speeds[new_scope, "cast_kernel_speed" if "cast" in name else "fused_kernel_speed"].append(1 / ratio)
        elif (scope, name) == ("megatron-fused", "expert_gemm_speed"):
            of_profiles["fused_expert_speed"] = value
        elif scope in _PROFILES:
            of_profiles[f"megatron.{name}"] = value
        else:
            current[key] = value
    for (scope, name), ratios in speeds.items():
        low, high = declared()[name].range
        value = getattr(resolve_constants((scope,)), name) * geometric_mean(ratios)
        of_profiles[f"{scope}.{name}".lstrip(".")] = round(min(max(value, low), high), 4)
    return of_profiles | current


def _positive(key: object, value: Any) -> float:
    if isinstance(value, int | float) and 0 < value < 100:
        return value
    raise InputError(f"{key} = {value!r}. Give a positive ratio.")
