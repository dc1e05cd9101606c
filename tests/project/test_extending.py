"""The architecture page's promise: a new mechanism, kernel, schedule or framework takes at most two files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import moesim

ROOT = Path(moesim.__file__).parents[1]
MECHANISM = """
from moesim.model.layers.part import Part
from moesim.model.operators import Operator, norm
from moesim.model.tasks import Probe

class Scanner(Part):
    kind = "scanner"

    def operators(self, shard):
        scan = Probe(shard.tokens)
        return [norm(shard, "scan norm", shard.tokens, self.hidden), Operator("scan", (scan,), (scan,))]
"""
KERNEL = """class Probe(NamedTuple):
    tokens: int

    def nominal_flops(self, expert_rows):
        return 1e9 * self.tokens


Kernel = Probe | """
FRAMEWORK = (
    "runs: {schedules: [1f1b, flush], dispatchers: [alltoall], recompute: [full], precisions: [bf16], zero_stages: [1]}"
)
EDITS = {  # file: (a place, and what goes before it)
    "model/layers/__init__.py": [
        ("KINDS:", "from moesim.model.layers.scanner import Scanner\n"),
        ("        Mlp,", "        Scanner,\n"),
    ],
    "cost/kernels.py": [
        ("GEMM_LAUNCHES = 2", "from moesim.model.tasks import Probe\n"),
        (
            "            case Gemm():",
            '            case Probe():\n                return KernelPrice(0.01, 5, "attention")\n',
        ),
    ],
    "train/schedules.py": [('    "gpipe":', '    "flush": Schedule(gpipe),\n')],
}
USE = """
import json, moesim
plan = {"global_batch": 8, "pp": 2, "tp": 1, "cp": 1, "framework": "ours", "schedule": "flush"}
model = {"layers": 4, "hidden": 512, "vocab": 999, "dense_width": 64}
model |= {"pattern": "ours+mlp", "parts": {"ours": {"kind": "scanner"}}}
job = {"model": model, "topology": "h100", "gpus": 2, "plan": plan}
print(json.dumps([moesim.simulate(job).breakdown_s["attention"], moesim.search_plans(job).best.plan["schedule"]]))
"""


def test_additions_touch_only_the_files_that_the_page_names(tmp_path):
    for folder in ("moesim", "topologies"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    package = tmp_path / "moesim"
    (package / "model/layers/scanner.py").write_text(MECHANISM)
    (package / "software/ours.yaml").write_text(FRAMEWORK)
    tasks = package / "model/tasks.py"
    tasks.write_text(tasks.read_text().replace("\nKernel = ", f"\n{KERNEL}"))
    for name, edits in EDITS.items():
        for place, addition in edits:
            (package / name).write_text((package / name).read_text().replace(place, addition + place, 1))
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    scans_s, schedule = json.loads(done.stdout)
    assert (round(scans_s, 6), schedule) == (8 * 2 * 2 * 0.01, "flush")  # micro-batches, layers on a rank, and passes
