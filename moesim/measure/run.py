"""`measure`: runs the suites, and writes each row as soon as it is known."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from moesim.base.errors import InputError, suggest_name
from moesim.base.schema import field_name
from moesim.hardware.topology import Topology, TopologySource, load_topology
from moesim.measure.bench import Bench
from moesim.measure.folder import TOPOLOGY, Folder
from moesim.measure.fused import fusing
from moesim.measure.hardware import describe, draft_topology
from moesim.measure.profiling import SCENARIO, profile_folder, profile_step
from moesim.measure.ranks import PeerOutOfMemoryError, choose_device, deadline, joined
from moesim.measure.suites import SUITES
from moesim.measure.suites.case import Case
from moesim.measure.suites.kernels import time_gemm

OUT_OF_MEMORY = "out of memory"
MAX_TIMEOUT_S = 86_400
HEAT_ROUNDS = 8

Progress = Callable[[int, int, str], None]
"""Takes the rows done, their total, and the table of the next."""


@dataclass(frozen=True)
class Measurement:
    folder: str
    environment: dict[str, Any]
    rows: dict[str, int]
    """For each table: those that were asked for, whether timed now or before."""
    resumed: int
    out_of_memory: list[str]
    notes: list[str]
    profiles: list[str]
    """With `profile`: a folder for each training step, with its scenario and the trace of each rank."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def measure(
    output: str | Path,
    quick: bool = False,
    only: Iterable[str] = (),
    device: str | None = None,
    topology: TopologySource | None = None,
    fuse: bool | None = None,
    timeout_s: float = 300,
    progress: Progress | None = None,
    overwrite: bool = False,
    profile: bool = False,
) -> Measurement:
    """Call it alone, or in every process under torchrun. `fuse` is on for GPUs. `timeout_s` limits each row.

    Rows that the folder holds are kept, or with `overwrite` timed again. `profile` also traces the training steps.
    """
    names = [field_name(name) for name in only] or list(SUITES)
    for name in set(names) - set(SUITES):
        raise InputError(f"there is no suite {name!r}. {suggest_name(name, SUITES)}")
    if not 0 < timeout_s <= MAX_TIMEOUT_S:
        raise InputError(f"timeout = {timeout_s:g}. Give seconds above 0, up to {MAX_TIMEOUT_S:,}.")
    if profile and "step" not in names:
        raise InputError("--profile traces the training step. Add step to --only, or leave the option out.")
    folder, chosen = Folder(Path(output)), choose_device(device)
    fuse = chosen.type == "cuda" if fuse is None else fuse
    with joined(chosen, timeout_s) as ranks, fusing(fuse):
        bench = Bench(ranks, quick)
        suites = {name: list(suite(bench)) for name, suite in SUITES.items() if name in names}
        cases = {case.id: case for suite in suites.values() for case in suite}
        tables = Counter(case.table for case in cases.values())
        with deadline("the start", timeout_s):
            given = None if topology is None else ranks.on_first(lambda: load_topology(topology))
            environment = describe(ranks, fuse)
            _prepare(bench, folder, environment, given)
            ranks.on_first(lambda: folder.check_writable(tables))
            notes = ranks.on_first(lambda: {row["id"]: row.get("note") for each in tables for row in folder.rows(each)})
            waiting = [case for case in cases.values() if overwrite or case.id not in notes]
            for _ in range(HEAT_ROUNDS if waiting and bench.on_gpu else 0):  # a cold GPU holds a higher clock
                time_gemm(bench, "bf16", "nt", 8192, 8192, 8192)
        for done, case in enumerate(waiting, len(cases) - len(waiting)):
            if progress:
                progress(done, len(cases), case.table)
            with deadline(case.id, timeout_s):
                row = {"id": case.id, "topology": TOPOLOGY, "device": environment["device"], **case.cells}
                row |= _outcome(bench, case)
                ranks.on_first(partial(folder.add, case.table, row, case.files))
                notes[case.id] = row.get("note")
        profiled = [case for case in cases.values() if profile and case.step and notes[case.id] != OUT_OF_MEMORY]
        for case in profiled:
            with deadline(f"the profile of {case.id}", timeout_s):
                if overwrite or not ranks.on_first((profile_folder(folder.path, case) / SCENARIO).exists):
                    profile_step(bench, case, folder.path)
    return Measurement(
        folder=str(output),
        environment=environment,
        rows=dict(tables),
        resumed=len(cases) - len(waiting),
        out_of_memory=[name for name in cases if notes[name] == OUT_OF_MEMORY],
        notes=[f"{name} needs at least two ranks, and was left out" for name, suite in suites.items() if not suite],
        profiles=[str(profile_folder(folder.path, case)) for case in profiled],
    )


def _prepare(bench: Bench, folder: Folder, environment: dict[str, Any], given: Topology | None) -> None:
    drafted = bench.ranks.on_first(lambda: folder.open(environment))
    if drafted is None:
        draft = draft_topology(bench, environment, given)
        bench.ranks.on_first(lambda: folder.start(environment, draft))
    elif given and drafted != draft_topology(bench, environment, given):
        raise InputError(
            f"{folder.path / TOPOLOGY} differs from --topology. Remove that file, or leave the option out."
        )


def _outcome(bench: Bench, case: Case) -> dict[str, Any]:
    try:
        return dict(case.run(bench))
    except PeerOutOfMemoryError:
        pass
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        bench.ranks.largest(out_of_memory=True)
    finally:
        if bench.on_gpu:  # NCCL and CUDA graphs allocate outside PyTorch's cache
            gc.collect()
            torch.cuda.empty_cache()
    return {"note": OUT_OF_MEMORY}
