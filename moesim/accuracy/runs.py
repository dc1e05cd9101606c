"""Turns a row of a table of runs into a scenario, with only what the row states."""

from pathlib import Path
from typing import Any

from pydantic import create_model

from moesim.base.schema import Record
from moesim.hardware.topology import Topology
from moesim.model.layout import is_layout_string, parse_layout
from moesim.scenario.scenario import Scenario, from_document
from moesim.train.plan.fields import Plan
from moesim.train.plan.legality import modules_lacking

MODEL_COLUMNS = ("layers", "dense_layers", "kv_heads", "vocab", "tied_embeddings", "mtp_layers")
_OPTIONAL = ("set", "routing", "placement", *MODEL_COLUMNS, *Plan.model_fields)
# Cells stay text here; the scenario checks them.
RunRow: type[Record] = create_model(  # type: ignore[call-overload]
    "RunRow",
    __base__=Record,
    **dict.fromkeys(_OPTIONAL, (str, "")) | dict.fromkeys(("model", "gpus", "global_batch"), (str, ...)),
)


def is_tuned(row: Any) -> bool:
    """A published benchmark. In any other row, an empty cell means the default."""
    return row.set.lower() == "cluster"


def written_scenario(row: Any, topology: Topology, folder: Path) -> Scenario:
    cells = {name: cell for name, cell in row.__dict__.items() if cell}
    document = {
        "model": {"base": cells["model"], **{name: cells[name] for name in MODEL_COLUMNS if name in cells}},
        "topology": topology,
        "plan": {name: cell for name, cell in cells.items() if name in Plan.model_fields},
        **{name: cells[name] for name in ("gpus", "routing", "placement") if name in cells},
    }
    if is_tuned(row) and cells.get("framework", "").lower() != "deepseek":
        # Benchmarks force balance, under a capacity too.
        routing = cells.get("routing", "balanced")
        document["routing"] = f"balanced-{routing}" if routing.lower().startswith("capacity") else routing
    scenario = from_document(document, folder)
    if "mtp_layers" not in cells and is_layout_string(scenario.plan.layout):
        document["model"]["mtp_layers"] = "".join(parse_layout(scenario.plan.layout)).count("m")
    elif "mtp_layers" not in cells and is_tuned(row) and not scenario.plan.software.trains_mtp:
        document["model"]["mtp_layers"] = 0
    # Launch presets often name modules that the model lacks, and frameworks pass over them.
    lacking = modules_lacking(scenario.model)
    for name in cells.keys() & {"recompute", "cuda_graphs"}:
        document["plan"][name] = [module for module in getattr(scenario.plan, name) if module not in lacking]
    return from_document(document, folder)
