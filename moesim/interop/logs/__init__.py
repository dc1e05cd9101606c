"""Training logs as they are: the printed configuration as a scenario, with the step times and memory reports."""

from moesim.interop.logs.reading import is_training_log, read_log
from moesim.interop.logs.run import LoggedRun, with_cluster

__all__ = ["LoggedRun", "is_training_log", "read_log", "with_cluster"]
