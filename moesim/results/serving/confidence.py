"""How far a served figure can be trusted: its 90% interval, and what no measured run covers."""

from functools import cache
from typing import Any

import yaml

from moesim.hardware.constants import FOLDER
from moesim.serve.service import Service

CONFIDENCE_FILE = FOLDER / "serving_confidence.yaml"


@cache
def published() -> dict[str, Any]:
    return yaml.load(CONFIDENCE_FILE.read_text(encoding="utf-8"), yaml.CSafeLoader)


def intervals_of(service: Service, figures: dict[str, float]) -> dict[str, tuple[float, float]]:
    """From the ratios of measured to cross-validated figures, in runs with as many pools."""
    ratios = published()["ratios"][interval_class(service)]
    return {name: (value * ratios[name][0], value * ratios[name][1]) for name, value in figures.items()}


def interval_class(service: Service) -> str:
    return "two pools" if service.prefill_pool else "one pool"


def traits_of(service: Service) -> list[str]:
    serve, topology = service.serve, service.topology
    traits = [f"{serve.engine} on {topology.generation}", f"{serve.weights} weights on {topology.generation}"]
    traits += [f"{pool.dispatcher} on {topology.generation}" for pool in service.pools if pool.stage_gpus > 1]
    traits += [f"layers of the kind {part.kind}" for part in service.model.used_parts]
    options = {
        "pipeline stages": serve.pp != 1,
        "prefix-cache hits": service.setup.workload.prefix_hit_share or service.requests.blocks,
        "GPUs without NVLink": not topology.has_nvlink,
        f"the transport {topology.transport}": service.gpus > topology.gpus_per_domain,
    }
    return list(dict.fromkeys([*traits, *(name for name, applies in options.items() if applies)]))


def unmeasured_of(service: Service) -> list[str]:
    return [trait for trait in traits_of(service) if trait not in published()["measured"]]
