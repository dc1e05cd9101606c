"""MLPerf's `:::MLLOG` events, which tell the batch and the step times but seldom the plan."""

import re

from moesim.interop.logs.attempts import Log, rule

_CORE_NAMES = {
    "global_batch_size": "global_batch_size",
    "micro_batch_size": "micro_batch_size",
    "max_sequence_length": "seq_length",
    "tensor_parallelism": "tensor_model_parallel_size",
    "pipeline_parallelism": "pipeline_model_parallel_size",
    "context_parallelism": "context_parallel_size",
    "expert_parallelism": "expert_model_parallel_size",
}
_EVENT = ":::MLLOG {"


def _size(log: Log, found: re.Match[str]) -> None:
    log.printed.tell({f"core.{_CORE_NAMES[found[1]]}": int(found[2])})


RULES = (
    rule(_EVENT, r'"key": "init_start"', lambda log, found: log.begin()),
    rule(_EVENT, rf'"key": "({"|".join(_CORE_NAMES)})", "value": (INT)', _size),
    rule(_EVENT, r'"key": "submission_benchmark", "value": "(?P<model_name>[\w.-]{1,60})"'),
    rule(_EVENT, r'"train_step_time": (REAL)', lambda log, found: log.series("mlperf").append(float(found[1]))),
)
