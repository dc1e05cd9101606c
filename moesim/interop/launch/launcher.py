"""How many GPUs, and of what kind, torchrun, deepspeed, mpirun, srun or #SBATCH give a command, and which cores."""

import re
from itertools import takewhile
from typing import NamedTuple

from moesim.interop.discover import preset_of_gpu
from moesim.interop.launch.shell.unknowns import marks, without_marks

_NODES, _TASKS, _TASKS_PER_NODE = ("--nodes", "-N"), ("--ntasks", "-n"), ("--ntasks-per-node",)
_PROCESSES = ("--nproc-per-node", "--num-gpus")
_TORCHRUN = re.compile(r"(.*/)?(torchrun|ft_launcher|deepspeed|torch\.distributed\.(run|launch))")
_MPIRUN = re.compile(r"(.*/)?mpi(run|exec)")
_SRUN, _NUMACTL, _BINDPCIE = (re.compile(f"(.*/)?{name}") for name in ("srun", "numactl", r"bindpcie(\.sh)?"))

Count = int | str | None
"""A number, the marks that it depends on, or None if nothing tells."""


class Allocation(NamedTuple):
    gpus: int | None
    gpus_per_node: int | None
    topology: str | None
    unknown: str
    """The marks that the GPU count depends on."""


def sbatch_options(script: str) -> list[str]:
    """Slurm reads #SBATCH lines up to the first command, and none after it."""
    header = takewhile(lambda line: line.startswith("#") or not line, map(str.strip, script.splitlines()))
    return [
        word.strip("'\"") for line in header if line.startswith("#SBATCH") for word in line.split("#")[1].split()[1:]
    ]


def slurm_variables(options: list[str]) -> dict[str, str]:
    nodes, gpus, tasks = _count(options, *_NODES), _gpus_per_node(options), _count(options, *_TASKS_PER_NODE)
    told = {
        "SLURM_JOB_ID": 1 if options else None,
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), nodes),
        **dict.fromkeys(("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"), gpus),
        "SLURM_NTASKS": _count(options, *_TASKS) or _product(nodes, tasks),
        "SLURM_NTASKS_PER_NODE": tasks,
    }
    return {name: str(value) for name, value in told.items() if value}


def allocation_of(launcher: list[str], sbatch: list[str]) -> Allocation:
    """The innermost launcher counts, and srun's options override #SBATCH's."""
    torchrun, mpirun = _words_from(_TORCHRUN, launcher), _words_from(_MPIRUN, launcher)
    srun = _words_from(_SRUN, launcher[: len(launcher) - len(torchrun or mpirun)])
    slurm = sbatch + srun[: len(srun) - len(_words_from(_NUMACTL, srun))]  # numactl has a -N of its own
    per_node: Count = None
    if torchrun:
        torchrun = _spelled_out(torchrun, launcher)
        # deepspeed takes what a host file offers where torchrun takes one.
        default = None if torchrun[0].endswith("deepspeed") else 1
        uses_all = _option(torchrun, *_PROCESSES) in ("gpu", "auto")
        per_node = _gpus_per_node(slurm) if uses_all else _count(torchrun, *_PROCESSES, default=default)
        nodes = _count(torchrun, "--nnodes", "--num-nodes", default=default)
        gpus = _product(nodes, per_node)
        if not (_option(torchrun, *_PROCESSES) and _option(torchrun, "--nnodes", "--num-nodes")):
            gpus = _hidden_options(torchrun) or gpus
    elif mpirun:
        gpus = _count(mpirun, "-np", "--np", "-n") or _hidden_options(mpirun)
    else:
        per_node = _count(slurm, *_TASKS_PER_NODE) or _gpus_per_node(slurm)
        gpus = _count(slurm, *_TASKS) or _product(_count(slurm, *_NODES), per_node) or _count(slurm, "--gpus", "-G")
        if per_node == 1 and _gpus_per_node(slurm) not in (None, 1):
            gpus = per_node = None  # each task is likely a launcher, which starts ranks of its own
        gpus = _hidden_options(launcher[:1]) or gpus
    kinds = [_option(slurm, name) or "" for name in ("--gres", "--gpus", "--gpus-per-node", "--constraint", "-C")]
    return Allocation(
        gpus if isinstance(gpus, int) else None,
        per_node if isinstance(per_node, int) else None,
        preset_of_gpu(" ".join(kind for kind in kinds if not marks(kind))),
        gpus if isinstance(gpus, str) else "",
    )


def binds_ranks(launcher: list[str]) -> bool:
    """Whether each rank gets cores of its own. Binding a launcher of several ranks does not count."""
    torchrun, mpirun = _words_from(_TORCHRUN, launcher), _words_from(_MPIRUN, launcher)
    innermost = torchrun or mpirun or _words_from(_SRUN, launcher)
    if _words_from(_BINDPCIE, innermost):
        return _option(innermost, "--cpu") != "off"
    if _option(_words_from(_NUMACTL, innermost), "--cpunodebind", "-N", "--physcpubind", "-C"):
        return True
    if torchrun:
        return bool(_option(torchrun, "--numa-binding")) or "--bind_cores_to_rank" in torchrun
    kinds = _option(innermost, "--cpu-bind", "--bind-to", "-bind-to") or ""
    return bool(set(without_marks(kinds).split(",")) - {"", "no", "none", "q", "quiet", "v", "verbose"})


def _spelled_out(torchrun: list[str], launcher: list[str]) -> list[str]:
    """torchrun takes the start of an option's name for the whole, and its defaults from PET_ variables."""
    defaults = [found for word in launcher if (found := re.fullmatch("PET_(NNODES|NPROC_PER_NODE)=(.*)", word))]
    words = [torchrun[0], *(f"--{found[1].lower()}={found[2]}" for found in defaults)]
    for word in torchrun[1:]:
        name, equals, value = word.partition("=")
        whole = [
            full for full in ("--nnodes", _PROCESSES[0]) if len(name) > 3 and full.startswith(name.replace("_", "-"))
        ]
        words.append(whole[0] + equals + value if whole else word)
    return words


def _words_from(program: re.Pattern[str], words: list[str]) -> list[str]:
    starts = [at for at, word in enumerate(words) if program.fullmatch(without_marks(word))]
    return words[starts[-1] :] if starts else []


def _hidden_options(words: list[str]) -> str:
    """The unknown words that are no option's value."""
    pairs = zip(["", *words], words, strict=False)
    return marks(*(word for before, word in pairs if not (without_marks(word) or re.fullmatch("-[^=]+", before))))


def _option(words: list[str], *names: str) -> str | None:
    values = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        short = re.fullmatch("(-[A-Za-z])([0-9]+)", word)
        name, equals, value = (short[1], "=", short[2]) if short else word.partition("=")
        if without_marks(name).replace("_", "-") in names:
            values.append(marks(name) + (value if equals else following))
    return values[-1] if values else None


def _count(words: list[str], *names: str, default: int | None = None) -> Count:
    """An option's value: `8`, `h100:8`, or an elastic range with one size, `8:8`."""
    if (value := _option(words, *names)) is None:
        return default
    count = re.fullmatch(r"(?:[A-Za-z][^:]*:){0,2}([0-9]{1,9})(?:[-:]\1)?", value)
    return marks(value) or (int(count[1]) if count else None)


def _product(first: Count, second: Count) -> Count:
    if first is None or second is None:
        return None
    return first * second if isinstance(first, int) and isinstance(second, int) else marks(str(first), str(second))


def _gpus_per_node(slurm: list[str]) -> Count:
    has_gpus = (_option(slurm, "--gres") or "").startswith("gpu")
    return _count(slurm, "--gpus-per-node") or (_count(slurm, "--gres") if has_gpus else None)
