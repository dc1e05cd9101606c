"""What `calibrate` gains on a service: each published set-up is fitted on every other run, and scored on the rest.

Run `python benchmarks/serving_calibration.py`.
"""

import tempfile
from pathlib import Path

import pandas as pd

import moesim

RUNS = Path(__file__).parents[1] / "validation/serving_runs.csv"
FEWEST_RUNS, MOST_RUNS, MOST_REQUESTS = 9, 20, 3000
FIGURES = {"tpot_ms": "TPOT", "tokens_per_s_per_gpu": "Throughput", "ttft_ms": "TTFT"}


def errors_of(table: Path, topology: Path | None) -> pd.DataFrame:
    return pd.DataFrame(row["error"] for row in moesim.validate([table], topology).rows).abs()


def main(folder: Path) -> None:
    runs = pd.read_csv(RUNS, dtype=str)
    runs = runs[runs.doubt.isna() & (runs.requests.astype(float) <= MOST_REQUESTS)]
    fitted, scored, before, after = folder / "fitted.csv", folder / "scored.csv", [], []
    for name, own in runs.groupby("document"):
        if FEWEST_RUNS <= len(own) <= MOST_RUNS:
            own[::2].to_csv(fitted, index=False)
            own[1::2].to_csv(scored, index=False)
            moesim.calibrate([fitted], topology := folder / f"{name}.yaml")
            before.append(errors_of(scored, None))
            after.append(errors_of(scored, topology))
            print(f"{name}: TPOT {before[-1].tpot_ms.mean():.1%} to {after[-1].tpot_ms.mean():.1%}", flush=True)
    print(f"\n{len(before)} set-ups\n\n| Mean error | Runs | Before | After |\n| --- | --- | --- | --- |")
    for column, name in FIGURES.items():
        old, new = (pd.concat(each)[column].dropna() for each in (before, after))
        print(f"| {name} | {len(old)} | {old.mean():.1%} | {new.mean():.1%} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
