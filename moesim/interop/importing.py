"""Turns the files that launch a job into a scenario: a Megatron script, a trainer's configs, or a log."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from moesim.base.errors import InputError
from moesim.base.files import read_text
from moesim.hardware.topology import TopologySource
from moesim.interop.launch import ImportedLaunch
from moesim.interop.launch import import_launch as import_script
from moesim.interop.logs import is_training_log, read_log, with_cluster
from moesim.interop.trainers import import_configs, is_trainer_config
from moesim.scenario.overrides import Overrides


def import_launch(
    path: str | Path | Sequence[str | Path],
    gpus: int | None = None,
    topology: TopologySource | None = None,
    overrides: Overrides = (),
    variables: Mapping[str, str] | None = None,
    arguments: Sequence[str] | None = None,
    skip_unread: bool = False,
) -> ImportedLaunch:
    """`path` is a script, a training log, a config, or several configs. `gpus` and `topology` replace what they tell,
    and `overrides` any field.

    For a script, `variables` replace its shell variables and `arguments` are its own. With `skip_unread`, a sourced
    file that is missing is taken to set nothing.
    """
    paths = [Path(each) for each in ([path] if isinstance(path, str | Path) else path)]
    if not paths:
        raise InputError("there is no file to import. Give a launch script or a trainer's config.")
    logs = [each for each in paths if is_training_log(each)]
    if logs and len(paths) > 1:
        raise InputError(f"{logs[0]} is a training log. Give it alone; join the logs of one job's nodes with `cat`.")
    scripts = [] if logs else [each for each in paths if not is_trainer_config(each, read_text(each))]
    if not scripts:
        if variables or arguments is not None or skip_unread:
            raise InputError(
                f"--var, --args and --skip-unread apply to a launch script, not to {'a log' if logs else 'configs'}. "
                "Leave them out."
            )
        if logs:
            run = read_log(logs[0])
            found = run.imported(with_cluster(overrides, gpus, topology))
            return replace(found, notes=(f"the log measured {run.measurements()}", *found.notes))
        return import_configs(paths, gpus, topology, overrides)
    if len(scripts) < len(paths):
        raise InputError(f"{scripts[0]} is not a trainer's config. Give the configs alone, or one launch script.")
    if len(scripts) > 1:
        raise InputError("a scenario comes from one launch script. Give one; the files it sources are read.")
    return import_script(scripts[0], gpus, topology, overrides, variables, arguments, skip_unread)
