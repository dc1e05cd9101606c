"""Times the reading of long training logs, beside a plain loop over their decoded lines.

python benchmarks/logs.py [MIB]    the size of each log; 1024 by default
"""

import resource
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from baseline import cpu_s

from moesim.interop.logs import read_log

NOISE = "node07:4242:4311 [3] NCCL INFO AllGather: opCount 1f sendbuff 0x7f00 count 4194304 datatype 9 [nranks=8]\n"
ITERATION = (
    " [2026-02-03 10:00:00] iteration {0:8d}/ 9000000 | consumed samples: {0:12d} | elapsed time per iteration (ms): "
    "5000.0 | throughput per GPU (TFLOP/s/GPU): 400.0 | learning rate: 1.000000E-05 | global batch size:   256 | "
    "lm loss: 2.000000E+00 | loss scale: 1.0 | grad norm: 0.300 | number of skipped iterations:   0 |\n"
)
NOISE_LINES_PER_STEP = {"mostly NCCL's messages": 200, "nothing but steps": 0}


def write_log(path: Path, size_bytes: int, noise_lines: int) -> None:
    noise = NOISE * noise_lines
    with path.open("w") as file:
        for number in range(1, size_bytes // len(ITERATION.format(1) + noise)):
            file.write(ITERATION.format(number) + noise)


def count_lines(path: Path) -> int:
    with path.open() as file:
        return sum(1 for _ in file)


def main() -> None:
    size_mib = int(sys.argv[1]) if sys.argv[1:] else 1024
    for name, noise_lines in NOISE_LINES_PER_STEP.items():
        with TemporaryDirectory() as folder:
            write_log(path := Path(folder, "train.log"), size_mib * 2**20, noise_lines)
            read_s, loop_s = cpu_s(partial(read_log, path)), cpu_s(partial(count_lines, path))
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        print(f"{size_mib} MiB, {name}: {read_s:.1f} s, {read_s / loop_s:.1f} x the loop, peak {peak_mib:.0f} MiB")


if __name__ == "__main__":
    main()
