"""Refits how a measured step carries over to other plans, and scores a calibration on one run.

python scripts/refit_transfer.py    about a minute; it rewrites its section of docs/accuracy.md
"""

import json
from collections import defaultdict
from pathlib import Path

from accuracy_page import ONE_RUN_FILE, write_one_run_section

from moesim.accuracy.rows import read_rows
from moesim.accuracy.steps import TimedStep, timed_step
from moesim.accuracy.transfer import evidence_of, fit_priors, from_the_first_run
from moesim.base.documents import to_yaml
from moesim.train.likeness import PRIORS_FILE

VALIDATION = Path(__file__).parents[1] / "validation"
# Every third in alphabetical order. No prior is learnt from them, but they were scored again after the method changed.
SET_ASIDE = (
    *("aws-q30", "bridge-offload", "bridge-tables", "card-nano4b", "dgxc-dsv3", "halo-bench", "prime-lora"),
    *("titan-pr1610", "torchao-dense"),
)


def field_documents() -> dict[str, list[TimedStep]]:
    """Each run's gap is the cross-validated one, since the shipped constants were fitted to these very runs."""
    errors = {row["id"]: row["error"] for row in json.loads((VALIDATION / "cross-validation.json").read_text())}
    documents = defaultdict(list)
    for row in read_rows([VALIDATION / "field_runs.csv"])[0]:
        if (error := errors[row.id].get("step_time_s")) is not None and "doubt" not in row.labels:
            run = timed_step(row, row.topology)
            documents[row.labels["document"]].append(run._replace(measured_s=run.step.simulated_s / (1 + error)))
    return {name: runs for name, runs in documents.items() if len(runs) > 1}


def refit_transfer() -> None:
    field = field_documents()
    evidence = [(name, evidence_of(runs)) for name, runs in field.items() if name not in SET_ASIDE]
    shipped = fit_priors([each for _, each in evidence])
    PRIORS_FILE.write_text("# Written by scripts/refit_transfer.py.\n" + to_yaml(shipped._asdict()))
    lines = []
    for name, runs in field.items():
        priors = shipped if name in SET_ASIDE else fit_priors([each for other, each in evidence if other != name])
        for row in from_the_first_run(runs, priors):
            figures = {key: value if key == "id" else round(float(value), 4) for key, value in row.items()}
            lines.append(json.dumps({"document": name, "set_aside": name in SET_ASIDE, **figures}))
    ONE_RUN_FILE.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    refit_transfer()
    write_one_run_section()
