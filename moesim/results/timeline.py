"""Views of a simulated step in time: pipeline actions, the tasks inside one, and a kernel-level Chrome trace."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moesim.base.files import atomic_output
from moesim.cost.kernels import Seconds
from moesim.sim.streams import COMPUTE
from moesim.train.chunks import ChunkTime
from moesim.train.schedules import Action
from moesim.train.step import Step

MAX_KERNEL_EVENTS = 3_000_000  # about 300 MB, near what Perfetto opens in a browser
THREADS = ("schedule", COMPUTE, "all-to-all", "data-parallel")


class Span(NamedTuple):
    name: str
    stream: str
    part: str
    start_s: float
    duration_s: float


def action_label(action: Action) -> str:
    names = [f"F{action.forward.micro_batch}"] if action.forward else []
    if chunk := action.backward or action.weight:
        names.append(f"{action.kind.replace('F&B', 'BW')}{chunk.micro_batch}")
    return " & ".join(names)


def action_rows(step: Step) -> list[dict[str, Any]]:
    rows = []
    for rank, (program, spans) in enumerate(zip(step.program.ranks, step.run.spans, strict=True)):
        for at, (action, (start_s, end_s)) in enumerate(zip(program.actions, spans, strict=True)):
            stage, micro_batch = next(chunk for chunk in action if chunk)
            row = {"pipeline_rank": rank, "action": at, "kind": action.kind, "label": action_label(action)}
            rows.append(row | {"stage": stage, "micro_batch": micro_batch, "start_s": start_s, "end_s": end_s})
    return rows


def _recorded(step: Step, rank: int, action: int) -> tuple[ChunkTime, int]:
    """An action's chunk with its spans kept, and the sample that the action took."""
    kind, micro_batch, _, _ = step.program.ranks[rank].steps[action]
    chunk = step.chunks.time(step.program.kinds[kind], step.run.pipeline.sites[rank], step.weights[rank], record=True)
    return chunk, (micro_batch + step.sample_offset(rank)) % len(chunk.seconds)


def _spans(chunk: ChunkTime, sample: int, ep_rank: int, kernels: bool) -> Iterator[Span]:
    """From the chunk's start, on one GPU."""

    def at(seconds: Seconds, row: int = sample) -> float:
        if not isinstance(seconds, np.ndarray):
            return seconds
        return seconds.item(row % seconds.shape[0], ep_rank % seconds.shape[1])

    for task, *times in chunk.streams.spans or ():
        ready_s, start_s, end_s = map(at, times)
        if task.stream != COMPUTE:
            if start_s > ready_s:
                yield Span(f"{task.name}: wait", task.stream, "waiting", ready_s, start_s - ready_s)
            yield Span(task.name, task.stream, task.part, start_s, end_s - start_s)
            continue
        work, draws = task.detail
        if not kernels:
            yield Span(f"{work.name} {work.phase}", COMPUTE, work.phase, start_s, end_s - start_s)
            continue
        draw = 0 if draws is None else int(draws[sample % len(draws)])
        # Contention stretches the kernels, and a slow host leaves gaps between them.
        stretch, pace = (seconds / at(work.seconds, draw) for seconds in (at(task.seconds), end_s - start_s))
        for name, part, seconds in work.kernels:
            kernel_s = at(seconds, draw)
            yield Span(f"{name} {work.phase}", COMPUTE, part, start_s, kernel_s * stretch)
            start_s += kernel_s * pace


def task_rows(step: Step, rank: int, action: int) -> list[dict[str, Any]]:
    return [span._asdict() for span in _spans(*_recorded(step, rank, action), step.memory[rank].ep_rank, kernels=False)]


def _opening(span: Span) -> str:
    """An event up to its process. Names are our own, so they need no escaping; times are whole nanoseconds."""
    duration_ns = max(int(span.duration_s * 1e9) - 1, 0)  # so that rounding never makes neighbours overlap
    tid = THREADS.index(span.stream)
    return f',\n{{"ph":"X","name":"{span.name}","cat":"{span.part}","tid":{tid},"dur":{duration_ns}e-3,"pid":'


def write_timeline(step: Step, path: Path, caveats: list[str]) -> None:
    """The fullest GPU of each pipeline rank. Past the size limit, later actions appear without their kernels."""
    run, templates = step.run, {}
    with atomic_output(path, step.job.scenario.input_files()) as scratch, scratch.open("w", encoding="utf-8") as file:
        names = []
        for rank, first in enumerate(run.pipeline.first_ranks):
            gpu = first + step.memory[rank].ep_rank * step.job.plan.etp
            labels = [
                ("process_name", 0, f"pipeline rank {rank} (GPU {gpu})" + "".join(f"; {each}" for each in caveats))
            ]
            labels += [("thread_name", tid, thread) for tid, thread in enumerate(THREADS)]
            names += [
                {"ph": "M", "name": what, "pid": rank, "tid": tid, "args": {"name": name}} for what, tid, name in labels
            ]
        head = {"displayTimeUnit": "ms", "otherData": {"caveats": caveats}, "traceEvents": names}
        file.write(json.dumps(head).removesuffix("]}"))
        for rank, (program, spans) in enumerate(zip(step.program.ranks, run.spans, strict=True)):
            budget, closing = MAX_KERNEL_EVENTS // len(run.spans), f'{rank},"ts":%de-3}}'
            for at, (action, (start_s, end_s)) in enumerate(zip(program.actions, spans, strict=True)):
                whole = Span(action_label(action), "schedule", action.kind, start_s, end_s - start_s)
                file.write(_opening(whole) + closing % (start_s * 1e9))
                if budget > 0:
                    key = (*_recorded(step, rank, at), step.memory[rank].ep_rank)
                    if key not in templates:
                        inside = list(_spans(*key, kernels=True))
                        templates[key] = ([*map(_opening, inside), ""], np.array([span.start_s for span in inside]))
                    openings, offsets_s = templates[key]
                    file.write(closing.join(openings) % tuple(((start_s + offsets_s) * 1e9).astype(int).tolist()))
                    budget -= len(offsets_s)
            for span in _ending(step, rank):
                file.write(_opening(span) + closing % (span.start_s * 1e9))
        file.write("]}\n")


def _ending(step: Step, rank: int) -> list[Span]:
    end_s, reduced_s = step.run.spans[rank][-1][1], max(step.run.reduced_s)
    spans = [
        Span("reduce gradients", "data-parallel", "dp", end_s, step.run.reduced_s[rank] - end_s),
        Span("optimizer", COMPUTE, "optimizer", reduced_s, step.optimizer_s),
        Span("gather weights", "data-parallel", "dp", reduced_s + step.optimizer_s, step.last_gather_s),
        Span("step overhead", "schedule", "host", step.seconds - step.overhead_s, step.overhead_s),
    ]
    return [span for span in spans if span.duration_s > 0]
