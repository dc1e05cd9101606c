"""Asks, in one error, for all that a script leaves open."""

from moesim.base.errors import InputError
from moesim.interop.launch.shell.unknowns import Unknown

MAX_NAMED = 60


def require_answers(unknowns: list[Unknown], lacks_gpus: bool, lacks_topology: bool) -> None:
    origins = {unknown.name: unknown.origin for unknown in unknowns}
    origins |= {unknown.name: unknown.origin for unknown in unknowns if unknown.origin}
    names = list(origins)[:MAX_NAMED]
    missing = [f"{name} ({origins[name]})" if origins[name] else name for name in names]
    options = [f"--var {name}=VALUE" for name in names]
    if lacks_gpus:
        missing.append("how many GPUs it runs on")
        options.append("--gpus")
    if lacks_topology:
        missing.append("which cluster it runs on")
        options.append("--topology")
    if not missing:
        return
    message = f"the script does not tell {', '.join(missing)}. Give {' '.join(options)}."
    if names:
        message += " A value may be empty."
    if any(unknown.is_argument for unknown in unknowns):
        message += " Or give the script's arguments together, with --args 'A B ...'."
    if unread := sorted({unknown.unread for unknown in unknowns if unknown.unread}):
        message += (
            f" {' and '.join(unread[:3])} cannot be read, and may set any variable. Put a missing file beside the "
            "script, or give --skip-unread if it sets none of these."
        )
    raise InputError(message)
