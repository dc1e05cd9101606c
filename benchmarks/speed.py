"""Times moesim on one core, in baselines. Run `python benchmarks/speed.py [WORD...]` for the cases that hold a word.

Each case runs in a fresh process. Its first call is cold: it imports libraries and builds the graph and the schedule.
Later calls keep that structure, but no cost and no result.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from baseline import baseline_s, cpu_s

EXAMPLES = Path(__file__).parents[1] / "examples"
EXAMPLE = EXAMPLES / "deepseek-v3.yaml"
TRACE_TOKENS = 262_144
TRACES = ("trace.npy", "trace.csv")
CSV_CASES = {f"read a per-token CSV, {layout}": layout for layout in ("expert_0", "topk_ids", "expert")}
ONE_CORE = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
Work = Callable[[], object]


def simulation(source: object, **changes: object) -> Callable[[Path], Work]:
    def prepare(folder: Path) -> Work:
        import moesim

        scenario = moesim.load(source, {name.replace("__", "."): value for name, value in changes.items()})
        return lambda: moesim.simulate(scenario)

    return prepare


def write_trace(folder: Path) -> None:
    """Ids that are distinct in each token, and even over the experts."""
    import numpy as np

    random = np.random.default_rng(0)
    first, stride = (random.integers(n, size=(TRACE_TOKENS, 58, 1), dtype=np.uint8) for n in (256, 8))
    np.save(folder / "trace.npy", first + (2 * stride + 1) * np.arange(8, dtype=np.uint8))


def write_csv(folder: Path, layout: str) -> None:
    """The same trace as a table whose ids stand under `expert_0`, `topk_ids` or `expert`."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv

    trace, step = np.load(folder / "trace.npy"), 4096
    with (folder / "trace.csv").open("wb") as file:
        for first in range(0, len(trace), step):
            ids = trace[first : first + step].reshape(-1, 1 if layout == "expert" else 8)
            token, row = np.indices((step, 58)).reshape(2, -1).repeat(8 // ids.shape[1], axis=1)
            columns = {"token": token + first, "layer": row + 3}
            if layout == "topk_ids":
                listed = pc.binary_join_element_wise(*(pa.array(each).cast("string") for each in ids.T), ", ")
                columns[layout] = pc.binary_join_element_wise("[", listed, "]", "")
            else:
                columns |= {layout.replace("0", str(at)): each for at, each in enumerate(ids.T)}
            pyarrow.csv.write_csv(pa.table(columns), file, pyarrow.csv.WriteOptions(include_header=not first))


def replay(folder: Path) -> Work:
    return simulation(EXAMPLE, routing=str(folder / "trace.npy"))(folder)


def timeline(folder: Path) -> Work:
    run = simulation(EXAMPLE)(folder)
    return lambda: run().write_timeline(folder / "timeline.json")


def search(routing: str, **fixed: object) -> Callable[[Path], Work]:
    def prepare(folder: Path) -> Work:
        import moesim

        plan = {"global_batch": 15360, "precision": "fp8-blockwise", "framework": "deepseek", **fixed}
        scenario = moesim.load(
            {"model": "deepseek-v3", "topology": "h800", "gpus": 2048, "plan": plan, "routing": routing}
        )
        return lambda: moesim.search_plans(scenario)

    return prepare


def call(name: str, *arguments: object) -> Callable[[Path], Work]:
    def prepare(folder: Path) -> Work:
        import moesim

        return lambda: getattr(moesim, name)(*(folder / each if each in TRACES else each for each in arguments))

    return prepare


def scenario_of(model: str, gpus: int, **plan: object) -> dict[str, object]:
    return {"model": model, "topology": "h100", "gpus": gpus, "plan": plan}


def serving_of(gpus: int, workload: dict[str, object], **serve: object) -> dict[str, object]:
    return {"model": "deepseek-v3", "topology": "h200", "gpus": gpus, "serve": serve, "workload": workload}


def request_trace(folder: Path) -> Callable[[], object]:
    """Chat-like lengths at 15 requests a second."""
    import numpy as np

    random, path = np.random.default_rng(0), folder / "requests.csv"
    lengths = np.clip(random.lognormal((7, 5.3), 0.8, (100_000, 2)), 2, 30_000)
    rows = np.column_stack([np.cumsum(random.exponential(1 / 15, len(lengths))), lengths])
    np.savetxt(path, rows, ["%.4f", "%d", "%d"], ",", header="arrival_s,input_len,output_len", comments="")
    return simulation(serving_of(48, {"trace": path}, dp=32, draft_tokens=1, prefill_gpus=16))(folder)


RUNS = tuple(EXAMPLES.with_name("validation") / name for name in ("runs.csv", "field_runs.csv"))
CLOSED_LOOP = {"input_len": 1024, "output_len": 1024, "concurrency": 32, "requests": 320}
MANY_CHUNKS = scenario_of("qwen3-235b-a22b", 256, global_batch=8192, tp=2, pp=8, vp=12, ep=32, a2a_overlap=True)
CASES = {
    "DeepSeek-V3, balanced": (0.29, simulation(EXAMPLE, routing="balanced")),
    "DeepSeek-V3, natural": (1.5, simulation(EXAMPLE)),
    "DeepSeek-V3, young": (None, simulation(EXAMPLE, routing="young")),
    "DeepSeek-V3, per-token trace": (20, replay),
    "DeepSeek-V3, kernel timeline": (25, timeline),
    "16,384 GPUs, balanced": (2.9, simulation(EXAMPLE, routing="balanced", gpus=16384, plan__global_batch=122880)),
    "16,384 GPUs, natural": (30, simulation(EXAMPLE, gpus=16384, plan__global_batch=122880)),
    "search, tp 1, balanced": (40, search("balanced", tp=1)),
    "search, tp 1, natural": (200, search("natural", tp=1)),
    "search, all open, balanced": (40, search("balanced")),
    "search, all open, natural": (200, search("natural")),
    "search, Qwen3-235B on Megatron": (None, call("search_plans", EXAMPLES / "qwen3-235b.yaml")),
    "Qwen3-235B, 96 stages, natural": (None, simulation(MANY_CHUNKS)),
    "Llama 3 405B, 64 stages": (
        None,
        simulation(scenario_of("llama3-405b", 1024, global_batch=1536, tp=8, pp=8, vp=8)),
    ),
    "Qwen3-30B, FSDP, natural": (None, simulation(scenario_of("qwen3-30b-a3b", 64, global_batch=512, ep=8, zero=3))),
    "Kimi K2, EP384, natural": (None, simulation(scenario_of("kimi-k2", 3072, global_batch=12288, pp=8, ep=384))),
    "DeepSeek-V3, one slow NIC": (None, simulation(EXAMPLE, topology__slow={"part": "nic", "rank": 3, "speed": 0.5})),
    "serving, 320 equal requests": (0.2, simulation(serving_of(8, CLOSED_LOOP))),
    "serving, 320 unequal requests": (0.2, simulation(serving_of(8, CLOSED_LOOP | {"length_spread": 0.11}))),
    "serving, 100,000 requests, two pools": (60, request_trace),
    "trace info, per-token trace": (None, call("trace_info", "trace.npy")),
    **dict.fromkeys(CSV_CASES, (None, call("read_trace", "trace.csv"))),
    "place, Granite": (None, call("place", EXAMPLES / "granite-trace.yaml")),
    "validate, training runs": (None, call("validate", RUNS)),
}


def run_case(name: str, folder: Path) -> None:
    work = CASES[name][1](folder)
    cold_s = cpu_s(work)
    warm_s = min(cpu_s(work) for _ in range(max(min(int(2 / cold_s), 15), 1)))
    unit_s, peak_mb = baseline_s(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([warm_s / unit_s, cold_s / unit_s, peak_mb]))


def child(*arguments: object, exits: tuple[int, ...] = (0,)) -> tuple[str, float]:
    """A Python process's output and CPU time."""
    before = os.times()
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=os.environ | ONE_CORE, stdout=subprocess.PIPE, check=False
    )
    if done.returncode not in exits:
        done.check_returncode()
    return done.stdout.decode(), sum(os.times()[2:4]) - sum(before[2:4])


def main(words: list[str]) -> None:
    print("| Work | Baselines | First call | Peak MB | Target |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        child(__file__, "--trace", folder)
        for name, (target, _) in CASES.items():
            if not words or any(word in name for word in words):
                if name in CSV_CASES:
                    child(__file__, "--csv", folder, CSV_CASES[name])
                warm, cold, peak_mb = json.loads(child(__file__, "--case", folder, name)[0])
                print(f"| {name} | {warm:.3g} | {cold:.3g} | {peak_mb:.0f} | {target or ''} |", flush=True)
    process_s = min(child("-m", "moesim", "simulate", EXAMPLE)[1] for _ in range(5))
    print(f"| the whole `moesim simulate` process | {process_s / baseline_s():.3g} | | | 12 |")
    print(f"\nOne baseline took {baseline_s():.3f} s.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--trace"]:
        write_trace(Path(sys.argv[2]))
    elif sys.argv[1:2] == ["--csv"]:
        write_csv(Path(sys.argv[2]), sys.argv[3])
    elif sys.argv[1:2] == ["--case"]:
        run_case(sys.argv[3], Path(sys.argv[2]))
    else:
        main(sys.argv[1:])
