"""What is measured. A suite lists cases, each of which becomes one row of a table."""

from collections.abc import Callable, Iterator

from moesim.measure.bench import Bench
from moesim.measure.suites import host, kernels, layers, network
from moesim.measure.suites.case import Case

SUITES: dict[str, Callable[[Bench], Iterator[Case]]] = {
    "gemm": kernels.gemms,
    "grouped_gemm": kernels.grouped_gemms,
    "attention": kernels.attentions,
    "memory_ops": kernels.memory_ops,
    "launch": host.launches,
    "alltoall": network.even_all_to_alls,
    "skewed_alltoall": network.skewed_all_to_alls,
    "collectives": network.other_collectives,
    "contention": network.contention,
    "moe_layer": layers.single_layers,
    "ep_layer": layers.parallel_layers,
    "step": layers.steps,
}
