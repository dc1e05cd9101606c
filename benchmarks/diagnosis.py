"""The blind test of `moesim diagnose`, on jobs that are drawn at random and differ from their scenarios.

Run `python benchmarks/diagnosis.py [--seed N] [--jobs N] [--model-error SHARE]`. It exits 1 if the planted cause comes
first in fewer than nine cases of ten.
"""

import argparse
import random
import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import moesim

TARGET = 0.9
MODELS = (
    "qwen3-30b-a3b",
    "qwen3-235b-a22b",
    "mixtral-8x7b",
    "mixtral-8x22b",
    "deepseek-v2-lite",
    "deepseek-v3",
    "gpt-oss-120b",
)
PLANS = (
    {},
    {"pp": 2},
    {"pp": 4},
    {"pp": 2, "vp": 2},
    {"pp": 2, "vp": 2, "a2a_overlap": True},
    {"tp": 2},
    {"tp": 2, "pp": 2},
    {"cp": 2, "seq_len": 8192},
    {"recompute": "full"},
    {"framework": "torchtitan"},
)
planting = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "tests/diagnosis/planting.py")))


def draw_job(rng: random.Random) -> dict[str, Any]:
    while True:
        plan = rng.choice(PLANS) | {"ep": rng.choice((4, 8, 16, 32)), "micro_batch": rng.choice((1, 2))}
        plan["dispatcher"] = rng.choice(("alltoall", "alltoall", "deepep", "hybridep"))
        model = {"base": rng.choice(MODELS), "layers": 8}
        document = planting.scenario_of(
            (model, rng.choice(("a100", "h100", "h200", "b200")), rng.choice((8, 16, 32)), plan)
        )
        try:
            if not any("cannot run" in caveat for caveat in moesim.simulate(document).caveats):
                return document
        except moesim.InputError:  # the degrees do not divide
            continue


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=30)
    parser.add_argument("--model-error", type=float, default=0.15, help="By how much each rate may differ.")
    asked = parser.parse_args()
    rng, cases, right, besides = random.Random(asked.seed), Counter[Any](), Counter[Any](), Counter[Any]()
    for _ in range(asked.jobs):
        document = draw_job(rng)
        for cause in (*planting.PLANTED, None):
            with tempfile.TemporaryDirectory() as folder:
                diagnosis = planting.diagnose_planted(document, cause, rng.random(), folder, asked.model_error)
            if diagnosis:
                # Every job's kernels do differ from the scenario's, so to say so is no mistake.
                found = [each.cause for each in diagnosis.findings if each.has_evidence and each.cause != "kernels"]
                is_right = diagnosis.cause == cause if cause else not found
                cases[cause], right[cause] = cases[cause] + 1, right[cause] + is_right
                besides[cause] += bool(set(found) - {cause})
                if not is_right:
                    said = [(each.cause, round(each.seconds, 3), each.has_evidence) for each in diagnosis.findings]
                    print(f"Missed {cause}: {said} in {document}", file=sys.stderr)
    print("| Planted | Cases | Right | Also finds another cause |\n| --- | --- | --- | --- |")
    for cause, count in cases.items():
        print(f"| {cause or 'nothing'} | {count} | {right[cause]} | {besides[cause]} |")
    hits, total = (sum(tally[cause] for cause in planting.PLANTED) for tally in (right, cases))
    print(f"\nThe planted cause came first in {hits} of {total}.")
    sys.exit(hits < TARGET * total)


if __name__ == "__main__":
    main()
