"""Times the whole `moesim search` process on serving scenarios, in baselines of CPU time.

Run `python benchmarks/serving_search.py [WORD...] [--exhaustive]`. Words choose cases by their names.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from baseline import baseline_s
from speed import child

TRACE = Path(__file__).parents[1] / "examples/requests.csv"
LONG_TRACE_REQUESTS = 100_000
LIMITS = ("--ttft-ms", 2000, "--tpot-ms", 50)


def cases(long_trace: Path) -> dict[str, dict[str, Any]]:
    deepseek = {"model": "deepseek-v3", "topology": "h200", "gpus": 32, "serve": {}}
    chat = {"input_len": 4096, "output_len": 512, "length_spread": 0.5}
    return {
        "DeepSeek-V3, 32 H200, 1k/1k, no load stated": deepseek,
        "DeepSeek-V3, 32 H200, 1k/1k, vLLM": deepseek | {"serve": {"engine": "vllm"}},
        "DeepSeek-V3, 32 H200, 4k/512, 256 users": deepseek | {"workload": chat | {"concurrency": 256}},
        "DeepSeek-V3, 32 H200, 1k/1k, 20 requests/s": deepseek | {"workload": {"rate_per_s": 20}},
        "DeepSeek-V3, 64 H200, the example trace": deepseek | {"gpus": 64, "workload": {"trace": str(TRACE)}},
        "Qwen3-235B, 16 H100, 4k/512": deepseek
        | {"model": "qwen3-235b-a22b", "topology": "h100", "gpus": 16, "workload": chat},
        "gpt-oss-120b, 8 B200, 4k/512, 40 requests/s": deepseek
        | {"model": "gpt-oss-120b", "topology": "b200", "gpus": 8, "workload": chat | {"rate_per_s": 40}},
        "DeepSeek-V3, 72 GB200, 4k/512, TensorRT-LLM": deepseek
        | {"topology": "gb200-nvl72", "gpus": 72, "serve": {"engine": "trtllm", "weights": "nvfp4"}, "workload": chat},
        "DeepSeek-V3, 512 H200, 1k/1k, no load stated": deepseek | {"gpus": 512},
        "DeepSeek-V3, 32 H200, a long trace of 100,000": deepseek | {"workload": {"trace": str(long_trace)}},
    }


def write_long_trace(path: Path) -> None:
    """The example's gaps and lengths, over and over."""
    rows = np.loadtxt(TRACE, delimiter=",", skiprows=1)
    rows[:, 0] = np.diff(rows[:, 0], prepend=0)
    rows = np.resize(rows, (LONG_TRACE_REQUESTS, 3))
    rows[:, 0] = rows[:, 0].cumsum()
    np.savetxt(path, rows, ("%.3f", "%d", "%d"), ",", header="arrival_s,input_len,output_len", comments="")


def search(path: Path, *options: str) -> tuple[dict[str, Any], float]:
    """With the process's CPU time."""
    output, process_s = child("-m", "moesim", "search", path, "--json", *LIMITS, *options, exits=(0, 1))
    return json.loads(output), process_s


def least_usd(found: dict[str, Any]) -> float:
    return min((plan["usd_per_million_tokens"] for plan in found["plans"]), default=float("nan"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--exhaustive", action="store_true", help="Also compare with an exhaustive search.")
    asked = parser.parse_args()
    print("| Case | Baselines | Simulations | Dearer than exhaustive |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        path, long_trace = Path(folder, "run.json"), Path(folder, "requests.csv")
        write_long_trace(long_trace)
        for name, scenario in cases(long_trace).items():
            if asked.words and not any(word.lower() in name.lower() for word in asked.words):
                continue
            path.write_text(json.dumps(scenario))
            unit_s = baseline_s()
            found, process_s = search(path)
            baselines, over = process_s / ((unit_s + baseline_s()) / 2), ""
            if asked.exhaustive:
                best, _ = search(path, "--exhaustive")
                over = f"{least_usd(found) / least_usd(best) - 1:z.1%} ({best['plans_simulated']} simulations)"
            print(f"| {name} | {baselines:.0f} | {found['plans_simulated']} | {over} |", flush=True)


if __name__ == "__main__":
    main()
