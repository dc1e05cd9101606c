"""The kinds of measured table, in the order that calibration fits them: kernels, links, and last whole runs."""

from moesim.accuracy.tables import engines, kernels, network, overheads, parallel, profile, runs

KINDS = {
    kind.name: kind
    for module in (kernels, engines, network, overheads, parallel, profile, runs)
    for kind in module.KINDS
}
