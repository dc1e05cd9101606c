"""The model, the cluster and the number of GPUs, which every kind of scenario has."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import streamlit as st

from moesim.dashboard.controls import bound
from moesim.dashboard.editor import AnyEditor
from moesim.dashboard.text import messages
from moesim.hardware.topology import topology_presets
from moesim.model.load import model_presets
from moesim.scenario.scenario import ScenarioFile

Change = Callable[[Any, str, Any, str], None]
"""Gives `model`, `topology` or `gpus` a value, and leaves any message beside the control that is named last."""


def show(visit: AnyEditor, change: Change) -> None:
    _picker(visit, "model", "Model", model_presets(), change)
    messages(visit, "model")
    cluster, size = st.columns([3, 2], gap="xsmall")
    with cluster:
        _picker(visit, "topology", "Cluster", topology_presets(), change)
    typed = bound("gpus", str(visit.scenario.gpus), lambda text: change(visit, "gpus", text, "gpus"))
    size.text_input("GPUs", help=ScenarioFile.model_fields["gpus"].description, **typed)
    messages(visit, "topology", "gpus")


def own_entries(visit: AnyEditor, field: str) -> dict[str, Any]:
    """The models, clusters or traces that the visitor uploaded or changed, by their labels in the list."""
    return visit.kept.setdefault("own", {}).setdefault(field, {})


def free_label(name: str, is_free: Callable[[str], bool]) -> str:
    return next(filter(is_free, (name if number == 1 else f"{name} ({number})" for number in count(1))))


def own_file(visit: AnyEditor, field: str, name: str) -> str:
    """Keeps an upload in the list of `field`, and gives its label there."""
    own = own_entries(visit, field)
    label = free_label(f"file {Path(name).name}", lambda label: own.get(label, name) == name)
    own[label] = name
    return label


def _picker(visit: AnyEditor, field: str, label: str, presets: Sequence[str], change: Change) -> None:
    entry, own = visit.scenario.document[field], own_entries(visit, field)
    current = entry
    if not isinstance(entry, str):
        name = getattr(visit.scenario, field).name
        current = f"{name} (modified)" if name in presets else name
        own[current] = entry
    picked = bound(field, current, partial(_pick, visit, field, change), [*own, *presets])
    about = "A preset, or one of your own. Change its fields, or upload another, in the folds below."
    st.selectbox(label, help=about, **picked)


def _pick(visit: AnyEditor, field: str, change: Change, label: str) -> None:
    change(visit, field, own_entries(visit, field).get(label, label), field)
