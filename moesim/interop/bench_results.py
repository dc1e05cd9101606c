"""The runs of `vllm bench serve` and `sglang.bench_serving`, as workloads and what was measured."""

from dataclasses import dataclass, replace
from math import inf, sqrt
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, Field

from moesim.base.errors import InputError
from moesim.base.schema import CountOrZero, NonNegative, Positive, parse
from moesim.interop.bench_files import bench_records, is_bench_result
from moesim.interop.server_info import Server, ServerInfo, server_of
from moesim.interop.trainers.hub_names import checkpoint_of
from moesim.serve.fields import Deployment, Workload

__all__ = ["BenchRun", "is_bench_result", "read_bench_results"]

_ENGINES = {"sglang": "sglang", "vllm": "vllm", "trt": "trtllm", "tensorrt": "trtllm"}  # by a backend's first word
_Latency = float | None  # NaN where no answer has a second token


@dataclass(frozen=True)
class BenchRun:
    workload: dict[str, Any]
    """Fields of `Workload`."""
    measured: dict[str, float]
    """`tokens_per_s` of output over all GPUs, and whichever it has of the mean latencies and `ttft_median_ms`."""
    document: dict[str, Any]
    """What the file tells of a scenario: `model`, `gpus` and `serve`, or less."""
    notes: tuple[str, ...]
    open_notes: dict[str, str]
    """The dotted fields that the file leaves open or only suggests, each with its note, if it has one."""
    accepted_tokens: float | None
    """By a request in a step, where the server drafted."""


class _Result(BaseModel):
    """The totals count the completed requests."""

    completed: CountOrZero
    failed: CountOrZero = 0
    num_prompts: CountOrZero = 0
    duration: Positive
    total_input_tokens: NonNegative
    total_output_tokens: NonNegative = 0
    total_output_tokens_retokenized: NonNegative | None = None
    output_throughput: NonNegative | None = None
    mean_ttft_ms: _Latency = None
    median_ttft_ms: _Latency = None
    mean_tpot_ms: _Latency = None
    mean_e2e_ms: _Latency = Field(None, validation_alias=AliasChoices("mean_e2e_latency_ms", "mean_e2el_ms"))

    request_rate: Annotated[float, Field(gt=0)] | Literal["trace"] | None = None
    max_concurrency: CountOrZero | None = None
    burstiness: float = 1
    ramp_up_strategy: str | None = None
    dataset_name: str | None = None
    random_range_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    input_lens: list[CountOrZero] = []
    output_lens: list[CountOrZero] = []

    backend: str = ""
    model_id: str | None = None
    server_info: ServerInfo | None = None
    accept_length: float | None = Field(
        None, validation_alias=AliasChoices("accept_length", "spec_decode_acceptance_length")
    )
    spec_decode_num_drafts: CountOrZero = 0
    spec_decode_draft_tokens: CountOrZero = 0

    @property
    def accepted_tokens(self) -> float | None:
        return self.accept_length if self.accept_length and 1 <= self.accept_length < inf else None

    @property
    def is_from_sglang(self) -> bool:
        """Of the client. Either can measure any server."""
        return self.total_output_tokens_retokenized is not None


def read_bench_results(path: Path) -> list[BenchRun]:
    """Runs that cannot be simulated are left out, and named in the notes of the first that can."""
    runs, left_out = [], []
    for number, record in enumerate(bench_records(path), 1):
        try:
            result = parse(_Result, record)
            if fault := _fault(result):
                left_out.append(f"Run {number} is left out: {fault}")
            else:
                runs.append(_run(result))
        except InputError as error:
            raise InputError(f"{path}, run {number}: {error}") from None
    if not runs:
        advice = "Give the result file or the printed table of `vllm bench serve` or `sglang.bench_serving`."
        raise InputError(f"{path} holds no run to simulate. {left_out[0] if left_out else advice}")
    return [replace(runs[0], notes=(*runs[0].notes, *left_out)), *runs[1:]]


def _fault(result: _Result) -> str | None:
    if not (result.completed and result.total_input_tokens and result.total_output_tokens):
        return "no request was answered with tokens. Check the server, and run the benchmark again."
    if result.request_rate == "trace" or result.ramp_up_strategy:
        return "its rate followed a trace or a ramp. Run the benchmark at one rate or concurrency."
    if result.request_rate is None and not result.max_concurrency:
        return "it does not say how requests were sent. Include the line `Traffic request rate`, or give the JSON."
    return None


def _run(result: _Result) -> BenchRun:
    notes: list[str] = []
    latencies = {"ttft_ms": result.mean_ttft_ms, "ttft_median_ms": result.median_ttft_ms}
    latencies |= {"tpot_ms": result.mean_tpot_ms, "e2e_ms": result.mean_e2e_ms}
    measured = {"tokens_per_s": result.output_throughput or result.total_output_tokens / result.duration}
    measured |= {name: each for name, each in latencies.items() if each and 0 < each < inf}
    if failed := max(result.failed, result.num_prompts - result.completed):
        notes.append(f"Left out as failed: {failed:,} of {failed + result.completed:,} requests.")
    workload = _lengths(result, notes) | _arrivals(result, measured, notes) | {"requests": result.completed}
    open_notes: dict[str, str] = {}
    document = _document(result, notes, open_notes)
    notes += filter(None, open_notes.values())
    parse(Workload, workload, "workload")
    parse(Deployment, document.get("serve", {}), "serve")
    return BenchRun(workload, measured, document, tuple(notes), open_notes, result.accepted_tokens)


def _lengths(result: _Result, notes: list[str]) -> dict[str, Any]:
    totals = {"input_len": result.total_input_tokens, "output_len": result.total_output_tokens}
    lengths: dict[str, Any] = {name: max(round(total / result.completed), 1) for name, total in totals.items()}
    answered = [pair for pair in zip(result.input_lens, result.output_lens, strict=False) if all(pair)]
    ratio = result.random_range_ratio
    if result.is_from_sglang and result.dataset_name in ("random", "random-ids") and ratio is not None:
        spread = (1 - ratio) / (1 + ratio)  # it draws between ratio x length and length
    elif answered:  # the uniform lengths that deviate as much
        spread = min(sqrt(3) * float(np.mean(np.std(answered, axis=0) / np.mean(answered, axis=0))), 1)
    else:
        notes.append("The file does not tell how lengths vary. All requests are taken to have the mean lengths.")
        return lengths
    return lengths | {"length_spread": round(spread, 3)}


def _arrivals(result: _Result, measured: dict[str, float], notes: list[str]) -> dict[str, Any]:
    rate_per_s, limit = float(result.request_rate or inf), result.max_concurrency
    if rate_per_s == inf:
        return {"concurrency": limit} if limit else {}
    if limit:
        later_tokens = result.total_output_tokens / result.completed - 1
        e2e_ms = measured.get("e2e_ms") or measured.get("ttft_ms", 0) + measured.get("tpot_ms", 0) * later_tokens
        is_held_back = rate_per_s * e2e_ms / 1000 >= limit  # Little's law
        notes.append(
            f"The run had both a rate of {rate_per_s:g} a second and a limit of {limit:,} requests at once. By its "
            f"latency, the {'limit' if is_held_back else 'rate'} set the pace, and it alone is simulated."
        )
        if is_held_back:
            return {"concurrency": limit}
    if result.burstiness != 1:
        notes.append(f"Arrivals had a burstiness of {result.burstiness:g}, and are simulated as Poisson.")
    return {"rate_per_s": rate_per_s}


def _document(result: _Result, notes: list[str], open_notes: dict[str, str]) -> dict[str, Any]:
    server = server_of(result.server_info) if result.server_info else Server()
    serve, document = dict(server.serve), {}
    notes += server.notes
    if "engine" not in serve and (engine := _engine(result)):
        serve["engine"] = engine
        open_notes["serve.engine"] = (
            f"The file does not describe the server. Its engine is taken to be {engine}, from the client."
        )
    if model_id := server.model_id or result.model_id:
        checkpoint = checkpoint_of("/".join(model_id.rstrip("/").split("/")[-2:]))
        if checkpoint.preset:
            document["model"] = checkpoint.preset
            if "weights" not in serve:  # a server may quantise what it loads
                serve["weights"], open_notes["serve.weights"] = checkpoint.form or "bf16", ""
        else:
            open_notes["model"] = f"No preset is known for {model_id[-100:]!r}. Give the model."
    if result.spec_decode_num_drafts:
        serve["draft_tokens"] = round(result.spec_decode_draft_tokens / result.spec_decode_num_drafts)
    if accepted := result.accepted_tokens:
        if drafts := serve.get("draft_tokens"):
            serve["accepted_tokens"] = min(accepted, drafts + 1)
        else:
            open_notes["serve.draft_tokens"] = f"A step gained {accepted:g} tokens. Give serve.draft_tokens."
    return document | {name: value for name, value in {"gpus": server.gpus, "serve": serve}.items() if value}


def _engine(result: _Result) -> str | None:
    backend = result.backend.partition("-")[0]
    if not result.is_from_sglang and backend in ("", "openai"):  # the default of vLLM's client
        return "vllm"
    return _ENGINES.get(backend)
