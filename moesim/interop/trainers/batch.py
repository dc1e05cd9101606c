"""The GPU count and the batch, which depend on each other."""

from math import prod
from typing import Any

from moesim.base.errors import InputError
from moesim.interop.trainers.settings import Settings


def gpus_in_files(settings: Settings) -> int | None:
    """Accelerate counts them; or else they fill the mesh, or make DeepSpeed's three batch sizes agree."""
    origins, model_ranks = settings.origins, (settings["tp"] or 1) * (settings["cp"] or 1)
    mesh = model_ranks * prod(settings[name] or 1 for name in ("shards", "replicas", "ep"))
    if gpus := settings["gpus"]:
        if gpus % mesh and "gpus" in origins:
            degrees = [origins[name] for name in ("shards", "replicas", "ep", "tp", "cp") if name in origins]
            if degrees:
                raise InputError(
                    f"{origins['gpus']}, but {' and '.join(map(str, degrees))}, for a multiple of {mesh} GPUs. Make "
                    "them agree, or settle it with --gpus."
                )
        return int(gpus)
    if settings["shards"]:
        settings.notes.append(f"{origins['shards'].key} and the other degrees fill {mesh} GPUs; for more, give --gpus")
        return int(mesh)
    if {"global_batch", "micro_batch", "accumulation"} <= origins.keys() and "global_batch" not in settings.chosen:
        dp, rest = divmod(settings["global_batch"], settings["micro_batch"] * settings["accumulation"])
        return None if rest else int(dp * model_ranks)
    return None


def open_batch_fields(settings: Settings) -> list[str]:
    """Any two of DeepSpeed's three sizes give the third, and it accumulates nothing unless it is told to."""
    accumulation = settings["accumulation"] or settings["deepspeed_accumulation"]
    is_open = {
        "micro_batch": not settings["micro_batch"] and not (settings["global_batch"] and accumulation),
        "global_batch": not settings["global_batch"] and not accumulation,
    }
    return [name for name, value in is_open.items() if value]


def batch_fields(settings: Settings, dp: int) -> dict[str, Any]:
    micro_batch, total = settings["micro_batch"], settings["global_batch"]
    accumulation = settings["accumulation"] or settings["deepspeed_accumulation"]
    if not total:
        total = micro_batch * accumulation * dp
        settings.notes.append(f"global_batch is {micro_batch} per GPU x {accumulation} accumulated x dp of {dp}")
    micro_batch = micro_batch or max(total // (accumulation * dp), 1)
    is_stated = "global_batch" in settings.origins and not settings.chosen.keys() & {"global_batch", "micro_batch"}
    steps = settings["accumulation"] or max(total // (micro_batch * dp), 1)
    if is_stated and total != micro_batch * steps * dp:
        others = [settings.origins[name] for name in ("micro_batch", "accumulation") if name in settings.origins]
        raise InputError(
            f"{settings.origins['global_batch']}, but {micro_batch} per GPU x {steps} accumulated x dp of {dp} is "
            f"{micro_batch * steps * dp}{''.join(f'; {each}' for each in others)}. Make them agree, check --gpus, or "
            "settle it with --set plan.global_batch=VALUE."
        )
    return {"global_batch": total, "micro_batch": micro_batch}
