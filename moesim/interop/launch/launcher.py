"""Finds Megatron's command in a script, and how many GPUs torchrun, srun, mpirun or #SBATCH give it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from moesim.base.errors import InputError
from moesim.interop.discover import preset_of_gpu
from moesim.interop.launch.shell import read_commands
from moesim.interop.launch.variables import Variables, cause_of, without_marks

MAX_SHELLS = 4
MEGATRON_FLAG = re.compile(r"--(?:num-layers|hidden-size|tensor-model-parallel-size|global-batch-size)\b")
_SBATCH = re.compile(r"^[ \t]*#SBATCH[ \t]([^#\n]*)", re.MULTILINE)
_NOT_LAUNCHERS = ("echo", "printf", "cat", "tee", ":")


class Launch(NamedTuple):
    arguments: list[str]
    """Of the training program."""
    gpus: int | None
    gpus_per_node: int | None
    topology: str | None
    variables: Variables


def read_launch(text: str, fixed: Mapping[str, str]) -> Launch:
    slurm = " ".join(_SBATCH.findall(text))
    nodes, per_node = _count(slurm, "--nodes|-N"), _gpus_per_node(slurm)
    told = {
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), nodes),
        **dict.fromkeys(("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"), per_node),
        "SLURM_NTASKS": _count(slurm, "--ntasks|-n"),
        "SLURM_NTASKS_PER_NODE": _count(slurm, "--ntasks-per-node"),
    }
    variables = Variables({name: str(value) for name, value in told.items() if value}, fixed)
    commands = {tuple(command) for command in _megatron_commands(text.replace("\0", ""), variables, 0)}
    if not commands:
        raise InputError("no command in it passes Megatron's arguments, such as --num-layers. Give the launch script.")
    if len(commands) > 1:
        raise InputError(f"it holds {len(commands)} different Megatron commands. Keep the one to import.")
    words = list(commands.pop())
    first = next(at for at, word in enumerate(words) if MEGATRON_FLAG.match(without_marks(word)))
    programs = [at for at, word in enumerate(words[:first]) if word.endswith(".py")]
    launcher = " ".join(words[: programs[-1] if programs else first])
    arguments = words[programs[-1] + 1 :] if programs else words
    gpus, per_node = _gpus(launcher, slurm)
    hardware = " ".join(re.findall(r"(?:--gres|--gpus[a-z-]*|--constraint|-C)[= ](\S+)", f"{launcher} {slurm}"))
    return Launch(arguments, gpus, per_node, preset_of_gpu(hardware), variables)


def _megatron_commands(text: str, variables: Variables, depth: int) -> list[list[str]]:
    found = []
    for command in read_commands(text, variables):
        if command[0] in _NOT_LAUNCHERS:
            continue
        if command[0] == "eval":
            command = ["eval", " ".join(command[1:])]
        if any(MEGATRON_FLAG.match(without_marks(word)) and " " not in word for word in command):
            found.append(command)
            continue
        # `bash -c "..."`, eval and here-documents pass a whole script as one word.
        for at, word in enumerate(command):
            if at and depth < MAX_SHELLS and (MEGATRON_FLAG.search(word) or re.search(r"\.py\s[^\n]*\$", word)):
                variables.spend([word])
                found += [command[:at] + inner for inner in _megatron_commands(word, variables, depth + 1)]
    return found


def _option(line: str, names: str) -> str | None:
    found = re.findall(rf"(?:^| )(?:{names})(?:[= ]|(?<= -[A-Za-z])(?=[0-9]))(\S+)", " " + " ".join(line.split()))
    return found[-1] if found else None


def _count(line: str, names: str) -> int | None:
    """An option's value: `8`, `h100:8`, or an elastic range with one size, `8:8`."""
    value = _option(line, names) or ""
    count = re.fullmatch(r"(?:[A-Za-z][^:]*:){0,2}([0-9]{1,9})(?:[-:]\1)?", value)
    return int(count[1]) if count and not cause_of(value) else None


def _gpus_per_node(slurm: str) -> int | None:
    return _count(slurm, "--gpus-per-node") or _count(slurm, "--gres(?=[= ]gpu)")


def _gpus(launcher: str, sbatch: str) -> tuple[int | None, int | None]:
    """In the job, and on each node. The innermost launcher counts, and srun's options override #SBATCH's."""
    slurm = f"{sbatch} {launcher}" if re.search(r"\bsrun\b", launcher) else sbatch
    if re.search(r"\b(torchrun|torch\.distributed\.(run|launch))\b", launcher):
        processes = _option(launcher, "--nproc[-_]per[-_]node")
        per_node = _count(launcher, "--nproc[-_]per[-_]node") if processes else 1
        per_node = _gpus_per_node(slurm) if processes in ("gpu", "auto") else per_node
        nodes = _count(launcher, "--nnodes") if _option(launcher, "--nnodes") else 1
        return (nodes * per_node if nodes and per_node else None), per_node
    if re.search(r"\bmpi(run|exec)\b", launcher):
        return _count(launcher, "-np|--np|-n"), None
    nodes, per_node = _count(slurm, "--nodes|-N"), _count(slurm, "--ntasks-per-node") or _gpus_per_node(slurm)
    if _option(slurm, "--ntasks|-n"):
        return _count(slurm, "--ntasks|-n"), per_node
    return (nodes * per_node if nodes and per_node else _count(slurm, "--gpus|-G")), per_node
