"""Reads a log."""

from pathlib import Path

from moesim.interop.logs.run import LoggedRun


def is_training_log(path: str | Path) -> bool:
    return False


def read_log(path: str | Path) -> LoggedRun:
    raise NotImplementedError
