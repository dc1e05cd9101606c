import gzip
import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def planting():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("planting.py"))))


@pytest.fixture
def trace(tmp_path):
    """Writes a profile of (name, start in ms, length in ms[, args]) kernels, and of the host's calls likewise."""

    def event(category, origin_us, name, start_ms, length_ms, args=None):
        times = {"ts": origin_us + 1e3 * start_ms, "dur": 1e3 * length_ms}
        return {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": 7, **times, "args": args or {}}

    def write(kernels, calls=(), rank=0, ranks=1, name=None, origin_us=1.7e12, gpu="NVIDIA H100 80GB HBM3"):
        events = [event("cpu_op", origin_us, *each) for each in calls]
        events += [event("kernel", origin_us, *each) for each in kernels]
        job = {"backend": "nccl", "rank": rank, "world_size": ranks}
        document = {"deviceProperties": [{"id": 0, "name": gpu}], "traceEvents": events, "distributedInfo": job}
        path, text = tmp_path / (name or f"rank{rank}.json"), json.dumps(document, indent=1).encode()
        path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
        return path

    return write
