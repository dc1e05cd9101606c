"""Profiles a measured training step on every rank, for `moesim diagnose`."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.profiler import profile, schedule

from moesim.base.documents import to_yaml
from moesim.base.files import atomic_output, write_text
from moesim.measure.bench import Bench, Run
from moesim.measure.folder import TOPOLOGY
from moesim.measure.suites.case import Case
from moesim.train.plan.fields import Plan

STEPS = 2
SCENARIO = "scenario.yaml"


def profile_folder(folder: Path, case: Case) -> Path:
    return folder / "profiles" / case.id


def profile_step(bench: Bench, case: Case, folder: Path) -> None:
    """Writes a trace for each rank, and last the scenario, which marks the folder as whole."""
    assert case.step
    traces, own = bench.ranks.gather_on_first(_trace(bench, case.step(bench))), profile_folder(folder, case)

    def write() -> None:
        own.mkdir(parents=True, exist_ok=True)
        for rank, trace in enumerate(traces):
            with atomic_output(own / f"rank-{rank}.json.gz") as scratch:
                scratch.write_bytes(trace)
        scenario = {
            "model": f"../../{case.cells['model']}",
            "topology": f"../../{TOPOLOGY}",
            **{name: case.cells[name] for name in ("gpus", "routing")},
            "plan": {name: cell for name, cell in case.cells.items() if name in Plan.model_fields},
        }
        write_text(own / SCENARIO, to_yaml(scenario))

    bench.ranks.on_first(write)


def _trace(bench: Bench, step: Run) -> bytes:
    with TemporaryDirectory() as scratch:
        path = Path(scratch, "trace.json.gz")
        steps = schedule(wait=1, warmup=1, active=STEPS, repeat=1)
        with profile(schedule=steps, on_trace_ready=lambda done: done.export_chrome_trace(str(path))) as profiler:
            for _ in range(2 + STEPS):
                step()
                if bench.on_gpu:  # so that a step's kernels fall within its marks
                    torch.cuda.synchronize()
                profiler.step()
        return path.read_bytes()
