"""Times the whole `moesim search` process for model presets at three cluster sizes, in baselines of CPU time.

Run `python benchmarks/search.py [PRESET...] [--sample N] [--exhaustive]`. It exits 1 if a search misses the target.
"""

import argparse
import json
import random
import sys
import tempfile
from math import ceil, log2
from pathlib import Path

from baseline import baseline_s
from speed import child

from moesim.model.load import model_presets
from moesim.model.sizes import model_sizes

TARGET = 100
PARAMETERS_PER_GPU = 1.5e9  # at most, on the smallest cluster: a third of an H100 for weights and optimizer state
GROWTH = (1, 4, 16)
SEQUENCES_PER_GPU = 4
MOST_SEQUENCES = 16_384


def cases(presets: list[str]) -> list[tuple[str, int]]:
    def least_gpus(preset: str) -> int:
        return max(2 ** ceil(log2(model_sizes(preset).parameters / PARAMETERS_PER_GPU)), 8)

    return [(preset, least_gpus(preset) * factor) for preset in presets for factor in GROWTH]


def search(path: Path, *options: str) -> tuple[float, float]:
    """The fastest listed step, or NaN if nothing fits, and the process's CPU time."""
    output, process_s = child("-m", "moesim", "search", path, "--json", *options, exits=(0, 1))
    return min((plan["step_time_s"] for plan in json.loads(output)["plans"]), default=float("nan")), process_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=list(model_presets()))
    parser.add_argument("--sample", type=int, help="Run only so many of the cases.")
    parser.add_argument("--seed", type=int, default=0, help="Of the sample.")
    parser.add_argument("--exhaustive", action="store_true", help="Also compare with an exhaustive search.")
    asked = parser.parse_args()
    chosen = cases(asked.presets)
    chosen = random.Random(asked.seed).sample(chosen, min(asked.sample, len(chosen))) if asked.sample else chosen
    print("| Model | H100 | Baselines | Step, s | Over exhaustive |\n| --- | --- | --- | --- | --- |")
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.json")
        for preset, gpus in chosen:
            plan = {"global_batch": min(SEQUENCES_PER_GPU * gpus, MOST_SEQUENCES)}
            path.write_text(json.dumps({"model": preset, "topology": "h100", "gpus": gpus, "plan": plan}))
            unit_s = baseline_s()
            step_s, process_s = search(path)
            baselines = process_s / ((unit_s + baseline_s()) / 2)
            over = f"{step_s / search(path, '--exhaustive')[0] - 1:.1%}" if asked.exhaustive else ""
            print(f"| {preset} | {gpus} | {baselines:.0f} | {step_s:.3f} | {over} |", flush=True)
            missed += baselines >= TARGET
    print(f"\n{len(chosen) - missed} of {len(chosen)} took under {TARGET} baselines.")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
