"""Every replica's steps over time, as a table or for Perfetto. The run is repeated, since it kept none."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moesim.base.errors import InputError
from moesim.base.files import atomic_output
from moesim.cost.limits import US
from moesim.serve.outcome import Outcome
from moesim.serve.records import Span
from moesim.serve.replica import Replica
from moesim.serve.server import Server
from moesim.serve.service import Service

if TYPE_CHECKING:
    import pandas as pd

STEPS, PARTS = 0, 1  # a replica's threads
MOST_REQUESTS = 250_000  # each takes about 2 kB


def _replicas(service: Service, outcome: Outcome) -> Iterator[tuple[str, int, Replica]]:
    server = Server(service, records=True, parts=outcome.run.parts)
    run = server.run(outcome.run.requests, outcome.concurrency, outcome.run.cached_lens)
    for pool, replicas in run.replicas.items():
        for number, replica in enumerate(replicas):
            yield pool.role, number, replica


def _figures(span: Span) -> dict[str, Any]:
    return {"steps": span.steps, "tokens": span.shape.group_tokens, "running": span.running, "kv_share": span.kv_share}


def _kind(span: Span) -> str:
    return "decode" if span.shape.decodes else "prefill"


def steps_table(service: Service, outcome: Outcome) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(
        {"pool": role, "replica": number, "step": _kind(span), "start_s": span.start_s, "end_s": span.end_s}
        | _figures(span)
        for role, number, replica in _replicas(service, outcome)
        for span in replica.spans or ()
    )


def write_timeline(service: Service, outcome: Outcome, path: Path, inputs: list[Path]) -> None:
    """A run of decode steps is one slice. Below a slice, its first step's parts are each summed over the layers."""
    if (requests := len(outcome.run.requests)) > MOST_REQUESTS:
        raise InputError(
            f"a timeline of {requests:,} requests is over the limit of {MOST_REQUESTS:,}. Set workload.requests to "
            "fewer."
        )
    with atomic_output(path, inputs) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [')
        for at, event in enumerate(_events(service, outcome)):
            file.write(("," if at else "") + json.dumps(event) + "\n")
        file.write("]}\n")


def _events(service: Service, outcome: Outcome) -> Iterator[dict[str, Any]]:
    for pid, (role, number, replica) in enumerate(_replicas(service, outcome)):
        title = f"replica {number}" if role == "both" else f"{role} replica {number}"
        names = (("process_name", STEPS, title), ("thread_name", STEPS, "steps"), ("thread_name", PARTS, "first step"))
        for what, tid, name in names:
            yield {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}}
        for span in replica.spans or ():
            start_us, end_us = round(span.start_s / US), round(span.end_s / US)
            place = {"pid": pid, "ts": start_us}
            yield {
                "ph": "X",
                "name": _kind(span),
                "tid": STEPS,
                **place,
                "dur": end_us - start_us,
                "args": _figures(span),
            }
            yield {"ph": "C", "name": "running requests", **place, "args": {"requests": span.running}}
            yield {"ph": "C", "name": "KV cache", **place, "args": {"share": span.kv_share}}
            for part, seconds in replica.costs.time(*span.shape)._asdict().items():
                if length_us := min(round(seconds / US), end_us - start_us):
                    name = part.removesuffix("_s")
                    yield {"ph": "X", "name": name, "pid": pid, "tid": PARTS, "ts": start_us, "dur": length_us}
                    start_us += length_us
