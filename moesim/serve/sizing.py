"""The fewest GPUs in which a service fits."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from moesim.base.errors import InputError
from moesim.serve.fields import PREFILL_FIELDS
from moesim.serve.pools import splits_heads
from moesim.serve.service import Service

MOST_STAGE_GPUS = 1024
LAYOUT_FIELDS = ("tp", "dp", "ep", "etp", "pp", "replicas", "redundant_experts", "dispatcher", "two_batch_overlap")


class Smallest(NamedTuple):
    gpus: int
    layout: str
    """As fields of `serve`."""


def smallest_that_fits(service: Service) -> Smallest | None:
    """One replica for each pool, with the same precisions and limits."""
    setup, pools = service.setup, len(service.pools)
    cleared = dict.fromkeys((*LAYOUT_FIELDS, *PREFILL_FIELDS, "prefill_gpus"))
    for size in (2**power for power in range(MOST_STAGE_GPUS.bit_length())):
        tp = max(each for each in (2**power for power in range(size.bit_length())) if splits_heads(setup.model, each))
        node = min(tp, setup.topology.gpus_per_node)
        for fields in (
            {"tp": node, "dp": size // node},
            {"tp": tp, "dp": size // tp},
            {"tp": node, "pp": size // node},
        ):
            fields = {name: value for name, value in fields.items() if value > 1 or name == "tp"}
            serve = setup.serve.model_copy(update=cleared | fields)
            with suppress(InputError):
                if Service(replace(setup, gpus=size, serve=serve, placement="contiguous", prefill_placement=None)).fits:
                    layout = " and ".join(f"{name} = {value}" for name, value in fields.items())
                    return Smallest(pools * size, layout + (" in each pool" if pools > 1 else ""))
    return None
