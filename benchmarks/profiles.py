"""Times `moesim diagnose` on a large profile beside HolisticTraceAnalysis, as whole processes, and reads their memory.

Run `python benchmarks/profiles.py TRACE [--megabytes N ...] [--hta-up-to N]`. A real trace is repeated in time until it
has each size. HolisticTraceAnalysis must be importable; it holds the whole trace in memory, so it gets only small ones.
It exits 1 if moesim takes over half of that time, or 1 GB of memory.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path
from typing import NamedTuple

MOST_TIME_RATIO = 0.5
MOST_MEGABYTES = 1000
IDS = ("External id", "correlation")
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
"""


class Usage(NamedTuple):
    cpu_s: float
    megabytes: float


def write_repeated(source: Path, path: Path, size_bytes: float) -> None:
    """In the profiler's own layout, with an event on several lines."""
    document = json.loads(gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes())
    events = document.pop("traceEvents")
    timed = [event for event in events if event.get("ph") == "X"]
    period_us = max(event["ts"] + event["dur"] for event in timed) - min(event["ts"] for event in timed)
    ids = 1 + max(event.get("args", {}).get(name, 0) for event in timed for name in IDS)
    steps = count()
    with path.open("w") as file:
        file.write(json.dumps(document).removesuffix("}") + ', "traceEvents": [\n')
        for repeat in count():
            for event in events:
                args = event.get("args", {})
                moved = event | {"ts": event.get("ts", 0) + repeat * period_us}
                moved["args"] = args | {name: args[name] + repeat * ids for name in IDS if name in args}
                if event["name"].startswith("ProfilerStep#"):
                    moved["name"] = f"ProfilerStep#{next(steps)}"
                file.write(f"  {json.dumps(moved)},\n".replace(', "args": {', ',\n    "args": {\n      '))
            if file.tell() >= size_bytes:
                break
        file.write(json.dumps(events[-1]) + "]}")


def usage_of(*arguments: str | Path) -> Usage:
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    errors = process.stderr.read() if process.stderr else b""
    _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(errors.decode())
    return Usage(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[200, 1000])
    parser.add_argument("--hta-up-to", type=int, default=200, help="Megabytes.")
    asked, missed = parser.parse_args(), False
    print("| Trace, MB | moesim, s | moesim, MB | HTA, s | HTA, MB | Time ratio |\n" + "| --- " * 6 + "|")
    for megabytes in asked.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            write_repeated(asked.trace, path := Path(folder, "rank0.json"), megabytes * 1e6)
            own, theirs = usage_of("-m", "moesim", "diagnose", path, "--json"), " | | "
            missed |= own.megabytes > MOST_MEGABYTES
            if megabytes <= asked.hta_up_to:
                hta = usage_of("-c", HTA, folder)
                theirs = f"{hta.cpu_s:.1f} | {hta.megabytes:,.0f} | {own.cpu_s / hta.cpu_s:.2f}"
                missed |= own.cpu_s > MOST_TIME_RATIO * hta.cpu_s
            print(
                f"| {path.stat().st_size / 1e6:,.0f} | {own.cpu_s:.1f} | {own.megabytes:,.0f} | {theirs} |", flush=True
            )
    sys.exit(missed)


if __name__ == "__main__":
    main()
