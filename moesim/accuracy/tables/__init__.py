"""The kinds of measured table, in the order that calibration fits them: kernels, links, and last whole runs."""

from moesim.accuracy.tables import (
    engine_collectives,
    engine_kernels,
    engines,
    fused_moe,
    kernels,
    network,
    overheads,
    parallel,
    profile,
    runs,
    serving,
)

_SERVING = (engine_kernels, fused_moe, engine_collectives)

KINDS = {
    kind.name: kind
    for module in (kernels, engines, network, *_SERVING, overheads, parallel, profile, runs, serving)
    for kind in module.KINDS
}
