"""The sizes of a model, whether it is named alone or in a scenario."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moesim.base.documents import read_document
from moesim.base.files import locate
from moesim.base.schema import tidy_keys
from moesim.model import sizes
from moesim.model.load import ModelSource, load_model, model_presets
from moesim.scenario.overrides import Overrides, apply_changes, changes_of, merged
from moesim.scenario.scenario import SECTION_FIELDS, Scenario, ScenarioFile, load

USUAL_SEQ_LEN = 4096


def model_sizes(
    source: ModelSource | Scenario, seq_len: int | None = None, overrides: Overrides = ()
) -> sizes.ModelSizes:
    """Of a model, or of a scenario's. `seq_len` is by default the scenario's, or 4,096. Override as in `layers=8`."""
    changes = merged((_dotted(name), value) for name, value in changes_of(overrides).items())
    if isinstance(source, Scenario):
        scenario = source.override(changes) if changes else source
        return sizes.model_sizes(scenario.model, scenario.plan.seq_len if seq_len is None else seq_len)
    document, path = _scenario_in(source)
    if "plan" in document:
        return model_sizes(load(path or document, changes), seq_len)
    changes = {name if name.startswith("model.") else f"model.{name}": value for name, value in changes.items()}
    model = load_model(apply_changes(document, changes)["model"], path.parent if path else Path())
    return sizes.model_sizes(model, USUAL_SEQ_LEN if seq_len is None else seq_len)


def _dotted(name: str) -> str:
    section = name.partition(".")[0]
    return name if section in ScenarioFile.model_fields and section not in SECTION_FIELDS["model"] else f"model.{name}"


def _scenario_in(source: ModelSource) -> tuple[dict[str, Any], Path | None]:
    """The scenario that `source` is, and its file; or one that holds only that model."""
    document, path = source, None
    is_name = isinstance(source, str | Path) and str(source).strip().lower() not in model_presets()
    if is_name and os.path.isfile(file := locate(str(source).strip(), Path())):
        document, path = read_document(file), file
    if isinstance(document, Mapping):
        keys = tidy_keys(document).keys()
        if "model" in keys and not keys & {"model_type", "architectures", "hidden_size"}:
            return tidy_keys(document), path
    return {"model": source}, None
