"""Views of a simulated step in time: pipeline actions, the tasks inside one, and a kernel-level Chrome trace."""

import json
from collections import defaultdict
from collections.abc import Iterator
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moesim.base import units
from moesim.base.files import atomic_output
from moesim.cost.limits import Seconds
from moesim.cost.price import TRANSFERS
from moesim.model.tasks import Straggler
from moesim.sim.links import Flow
from moesim.sim.streams import COMPUTE, slowest
from moesim.train.chunks import ALL_TO_ALL_STREAM, FSDP_STREAM
from moesim.train.order import ACTIVATION_COPIES
from moesim.train.run import DP_STREAM, SEND_STREAMS
from moesim.train.schedules import Action
from moesim.train.step import Step

MAX_KERNEL_EVENTS = 3_000_000  # about 300 MB, near what Perfetto opens in a browser
THREADS = (
    "schedule",
    COMPUTE,
    ALL_TO_ALL_STREAM,
    "tp",
    "cp",
    FSDP_STREAM,
    *SEND_STREAMS,
    DP_STREAM,
    *ACTIVATION_COPIES,
)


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
    for rank, (program, *times) in enumerate(zip(step.program.ranks, *step.run.events[:2], strict=True)):
        for at, (action, start_s, end_s) in enumerate(zip(program.actions, *times, strict=True)):
            stage, micro_batch = next(chunk for chunk in action if chunk)
            row = {"pipeline_rank": rank, "action": at, "kind": action.kind, "label": action_label(action)}
            rows.append(row | {"stage": stage, "micro_batch": micro_batch, "start_s": start_s, "end_s": end_s})
    return rows


def _chunk_spans(step: Step, rank: int, ep_rank: int, kind: int, sample: int, kernels: bool) -> Iterator[Span]:
    """From the chunk's start."""
    group = step.run.pipeline.groups[rank]
    chunk = step.chunks.time(step.program.kinds[kind], group, step.weights[rank], explain=True)
    free_s: dict[str, float] = defaultdict(float)

    def at(seconds: Seconds, row: int = sample) -> float:
        if not isinstance(seconds, np.ndarray):
            return seconds
        return seconds.item(row % seconds.shape[0], ep_rank % seconds.shape[1])

    def transfer(name: str, stream: str, part: str, start_s: float, end_s: float) -> Iterator[Span]:
        """The transfers of one stream run in turn."""
        if end_s > (start_s := max(start_s, free_s[stream])):
            free_s[stream] = end_s
            yield Span(name, stream, part, start_s, end_s - start_s)

    for launch, *times in sorted(chunk.spans or (), key=lambda span: at(span.start_s)):
        ready_s, start_s, end_s = map(at, times)
        if launch.stream != COMPUTE:
            joined_s = min(max(ready_s, at(slowest(times[0]))), start_s)
            yield from transfer(f"{launch.name}: wait", launch.stream, "waiting", ready_s, joined_s)
            yield from transfer(f"{launch.name}: wait for the host", launch.stream, "waiting", joined_s, start_s)
            yield from transfer(launch.name, launch.stream, launch.traffic, start_s, end_s)
            continue
        work, samples = launch.detail.work, launch.detail.samples
        row, whole = 0 if samples is None else int(samples[sample % len(samples)]), f"{work.name} {work.phase}"
        # Lost SMs stretch the kernels; a slow host and shared links leave gaps between them.
        stretch, pace = (seconds / at(work.seconds, row) for seconds in (at(launch.seconds), end_s - start_s))
        computing_from_s, before = start_s, ""
        tasks = (task for _, own in work.steps for task in own)
        for name, part, seconds, hidden_s in step.job.costs(group).pieces(work):
            own_s, label = at(seconds, row), f"{name} {work.phase}"
            next_s = start_s + own_s * pace
            waits = isinstance(next(tasks, None), Straggler)
            if waits:
                yield Span(f"wait for longer documents {work.phase}", COMPUTE, "waiting", start_s, next_s - start_s)
            elif part in TRANSFERS:  # its hidden part overlaps with its operator's kernel, before or after it
                early_s, late_s = (hidden_s, 0.0) if before == name.rpartition(" ")[0] else (0.0, hidden_s)
                yield from transfer(label, part, part, start_s - early_s, min(next_s + late_s, end_s))
            elif kernels:
                yield Span(label, COMPUTE, part, start_s, own_s * stretch)
            if waits or part in TRANSFERS:
                if not kernels and start_s > computing_from_s:
                    yield Span(whole, COMPUTE, work.phase, computing_from_s, start_s - computing_from_s)
                computing_from_s = next_s
            start_s, before = next_s, name
        if not kernels and end_s - computing_from_s > 1e-12:
            yield Span(whole, COMPUTE, work.phase, computing_from_s, end_s - computing_from_s)


def _sample(step: Step, rank: int, action: int) -> tuple[int, int]:
    """An action's kind, and which of its chunk's samples it took."""
    kind, micro_batch, _, _ = step.program.ranks[rank].steps[action]
    return kind, (micro_batch + step.run.workers[rank].first_sample) % len(step.run.chunks[kind].seconds)


def _flows(step: Step, rank: int) -> Iterator[Span]:
    """The rank's pipeline sends, and its weight and gradient traffic of once a step."""
    worker, events = step.run.workers[rank], step.run.events
    free_s: dict[Any, float] = defaultdict(float)

    def span(name: str, flow: Flow, start_s: float, end_s: float) -> Iterator[Span]:
        start_s, free_s[flow.stream] = max(start_s, free_s[flow.stream]), end_s
        if flow.seconds:
            yield Span(name, str(flow.stream), "dp" if flow.stream == DP_STREAM else "pp", start_s, end_s - start_s)

    for message, flow in worker.opening:
        yield from span("gather weights", flow, 0.0, events.arrivals_s[message])
    for (number, _, _, gives), end_s in zip(worker.steps, events.ends_s[rank], strict=True):
        activity = worker.activities[number]
        held_from_s = worked_s = end_s - activity.held_s
        for (flow, lead_s, blocks), message in zip(activity.sends, gives, strict=True):
            name = "reduce gradients" if flow.stream == DP_STREAM else "send"
            if blocks:
                yield from span(name, flow, held_from_s, held_from_s := held_from_s + flow.seconds)
            else:
                yield from span(name, flow, worked_s - lead_s, events.arrivals_s[message])


def task_rows(step: Step, rank: int, action: int) -> list[dict[str, Any]]:
    """On the most loaded GPU, with the part of the rank's other traffic that runs during the action."""
    start_s, end_s = step.run.events.starts_s[rank][action], step.run.events.ends_s[rank][action]
    spans = list(_chunk_spans(step, rank, step.memory[rank].ep_rank, *_sample(step, rank, action), kernels=False))
    for flow in _flows(step, rank):
        from_s, to_s = max(flow.start_s, start_s), min(flow.start_s + flow.duration_s, end_s)
        if to_s > from_s:
            spans.append(flow._replace(start_s=from_s - start_s, duration_s=to_s - from_s))
    return [span._asdict() for span in spans]


def gpu_spans(step: Step, rank: int, ep_rank: int) -> Iterator[Span]:
    """Every kernel and transfer of the step on one GPU, by its pipeline rank and its expert-parallel position."""
    for action, start_s in enumerate(step.run.events.starts_s[rank]):
        for span in _chunk_spans(step, rank, ep_rank, *_sample(step, rank, action), kernels=True):
            yield span._replace(start_s=start_s + span.start_s)
    yield from _flows(step, rank)
    yield from _ending(step, rank)


def transfers_s(step: Step, rank: int) -> dict[str, float]:
    """By kind of traffic: for how long a pipeline rank's transfers run in a step, hidden or not."""
    totals_s, program = dict.fromkeys(TRANSFERS, 0.0), step.program
    spans = [(1, span) for span in (*_flows(step, rank), *_ending(step, rank))]
    for number, (kind, count) in enumerate(zip(program.kinds, program.counts, strict=True)):
        if kind.rank == rank:
            spans += [(count, span) for span in _chunk_spans(step, rank, 0, number, 0, kernels=False)]
    for count, span in spans:
        if span.part in totals_s:
            totals_s[span.part] += count * span.duration_s
    return totals_s


def _opening(span: Span) -> str:
    """An event up to its process. Names are our own, so they need no escaping; times are whole nanoseconds."""
    duration_ns = max(int(span.duration_s * 1e9) - 1, 0)  # so that rounding never makes neighbours overlap
    tid = THREADS.index(span.stream)
    return f',\n{{"ph":"X","name":"{span.name}","cat":"{span.part}","tid":{tid},"dur":{duration_ns}e-3,"pid":'


class _Kernels:
    """The events inside each action, worked out once for all the actions that are alike."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._known: dict[object, tuple[list[str], np.ndarray]] = {}

    def of(self, rank: int, action: int) -> tuple[list[str], np.ndarray]:
        """Their openings, and their starts from the action's."""
        step, (kind, sample) = self._step, _sample(self._step, rank, action)
        if (key := (step.run.chunks[kind], sample, step.memory[rank].ep_rank)) not in self._known:
            inside = list(_chunk_spans(step, rank, step.memory[rank].ep_rank, kind, sample, kernels=True))
            self._known[key] = ([*map(_opening, inside), ""], np.array([span.start_s for span in inside]))
        return self._known[key]

    def until_s(self, from_s: float) -> float:
        step, sizes = self._step, dict[object, int]()
        starts_s, counts = [], []
        for rank, (program, *times) in enumerate(zip(step.program.ranks, *step.run.events[:2], strict=True)):
            for action, ((kind, *_), start_s, end_s) in enumerate(zip(program.steps, *times, strict=True)):
                if end_s > from_s:
                    if (chunk := step.run.chunks[kind]) not in sizes:
                        sizes[chunk] = len(self.of(rank, action)[1])
                    starts_s.append(start_s)
                    counts.append(sizes[chunk])
        order = np.argsort(starts_s)
        past = order[np.cumsum(np.array(counts)[order]) > MAX_KERNEL_EVENTS]
        return starts_s[past[0]] if len(past) else inf


def kernels_until_s(step: Step, from_s: float = 0.0) -> float:
    """Where a timeline whose kernels begin at `from_s` meets its size limit; infinite if it holds all the rest."""
    return _Kernels(step).until_s(from_s)


def describe_kernels_kept(step: Step, from_s: float, until_s: float) -> str:
    """Empty if they are those of the whole step."""
    if not from_s and until_s == inf:
        return ""
    start, end, whole = map(units.seconds, (from_s, min(until_s, step.simulated_s), step.simulated_s))
    return (
        f"kernels are written from {start} to {end} of the step's {whole}, as a file holds at most "
        f"{MAX_KERNEL_EVENTS:,}; the other actions appear without theirs"
    )


def write_timeline(step: Step, path: Path, caveats: list[str], inputs: list[Path], from_s: float = 0.0) -> None:
    """The most loaded GPU of each pipeline rank. Kernels run from `from_s` to the size limit, which a caveat says."""
    run, kernels = step.run, _Kernels(step)
    until_s = kernels.until_s(from_s)
    if kept := describe_kernels_kept(step, from_s, until_s):
        caveats = [kept, *caveats]
    with atomic_output(path, inputs) as scratch, scratch.open("w", encoding="utf-8") as file:
        names = []
        for rank, gpus in enumerate(run.pipeline.gpus):
            gpu = gpus[step.memory[rank].ep_rank * step.job.grid.ep_stride]
            labels = [
                ("process_name", 0, f"pipeline rank {rank} (GPU {gpu})" + "".join(f"; {each}" for each in caveats))
            ]
            labels += [("thread_name", tid, thread) for tid, thread in enumerate(THREADS)]
            names += [
                {"ph": "M", "name": what, "pid": rank, "tid": tid, "args": {"name": name}} for what, tid, name in labels
            ]
        head = {"displayTimeUnit": "ms", "otherData": {"caveats": caveats}, "traceEvents": names}
        file.write(json.dumps(head).removesuffix("]}"))
        for rank, (program, *times) in enumerate(zip(step.program.ranks, *run.events[:2], strict=True)):
            closing = f'{rank},"ts":%de-3}}'
            for at, (action, start_s, end_s) in enumerate(zip(program.actions, *times, strict=True)):
                whole = Span(action_label(action), "schedule", action.kind, start_s, end_s - start_s)
                file.write(_opening(whole) + closing % (start_s * 1e9))
                if end_s > from_s and start_s < until_s:
                    openings, offsets_s = kernels.of(rank, at)
                    file.write(closing.join(openings) % tuple(((start_s + offsets_s) * 1e9).astype(int).tolist()))
            for span in (*_flows(step, rank), *_ending(step, rank)):
                file.write(_opening(span) + closing % (span.start_s * 1e9))
        file.write("]}\n")


def _ending(step: Step, rank: int) -> list[Span]:
    end_s, reduced_s = step.run.own_reduced_s[rank], max(step.run.reduced_s)
    update = "optimizer on the CPU" if step.job.plan.host_share else "optimizer"
    spans = [
        Span("sum embeddings", DP_STREAM, "dp", end_s, step.run.reduced_s[rank] - end_s),
        Span(update, COMPUTE, "optimizer", reduced_s, step.optimizer_s),
        Span("gather weights", DP_STREAM, "dp", reduced_s + step.optimizer_s, step.last_gather_s),
        Span("step overhead", "schedule", "host", step.simulated_s - step.overhead_s, step.overhead_s),
    ]
    return [span for span in spans if span.duration_s > 0]
