import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")


@pytest.fixture(scope="session")
def checks():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("layer_checks.py"))))


@pytest.fixture
def start_ranks():
    """Starts `python ARGS...` once for each rank, as torchrun would, but with nobody to clean up after a dead one."""
    started = []

    def start(count, *args):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "OMP_NUM_THREADS": 1}
        for rank in range(count):
            own = job | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
            environment = os.environ | {name: str(value) for name, value in own.items()}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            started.append(subprocess.Popen([sys.executable, *map(str, args)], env=environment, **pipes))
        return started[-count:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def run_ranks(start_ranks):
    """Returns rank 0's output, once all have succeeded."""

    def run(count, *args):
        processes = start_ranks(count, *args)
        outputs = [process.communicate(timeout=600) for process in processes]
        assert [process.returncode for process in processes] == [0] * count, "\n".join(err for _, err in outputs)
        return outputs[0][0]

    return run
