import json
import sys
from typing import NamedTuple

import pytest
from hypothesis import settings

import moesim
from moesim.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


class Output(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs `moesim ARGS...` in this process."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["moesim", *map(str, args)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return Output(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def small():
    """A small MoE on two nodes. Keywords are dotted fields with __ for the dot: small(plan__ep=4)."""

    def load(**changes):
        document = {
            "model": {"base": "deepseek-v2-lite", "layers": 8},
            "topology": "h100",
            "gpus": 16,
            "plan": {"global_batch": 128, "seq_len": 2048, "ep": 16},
        }
        return moesim.load(document, {key.replace("__", "."): value for key, value in changes.items()})

    return load
