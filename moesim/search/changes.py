"""The changes that `what_if` tries on either kind of scenario."""

from collections.abc import Iterable, Mapping
from typing import Any

from moesim.base import units
from moesim.base.errors import InputError

MAX_CHANGES = 100
RATES = {
    "2x NIC rate": ("nic_gbps",),
    "2x NVLink rate": ("nvlink_gb_per_s",),
    "2x FLOPS": ("bf16_tflops", "fp8_tflops"),
    "2x HBM rate": ("hbm_tb_per_s",),
}


def listed_changes(changes: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    asked = [changes] if isinstance(changes, Mapping) else list(changes)
    if len(asked) > MAX_CHANGES:
        raise InputError(f"{len(asked)} changes are over the limit of {MAX_CHANGES}. Use `moesim sweep`.")
    return asked


def name_of(changes: Mapping[str, Any]) -> str:
    return ", ".join(f"{field}={units.setting(value)}" for field, value in changes.items())
