"""Uploads of a model, a cluster or a whole scenario, and the scenario as text."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import streamlit as st

from moesim.base.documents import parse_yaml, read_document
from moesim.base.errors import InputError
from moesim.dashboard.archives import add_uploads, unpacked
from moesim.dashboard.controls import bound, file_box, uploader
from moesim.dashboard.editor import AnyEditor
from moesim.dashboard.portable import SCENARIO_FILE, model_entry, portable_document, topology_entry
from moesim.dashboard.sidebar.pickers import Change, free_label, own_entries
from moesim.dashboard.text import messages
from moesim.dashboard.uploads import save
from moesim.dashboard.work_file import NAME as WORK
from moesim.hardware.topology import Topology, load_topology
from moesim.model.architecture import Model
from moesim.model.families.read import model_from_config
from moesim.scenario.either import load

Named = TypeVar("Named", Model, Topology)


def show(visit: AnyEditor, change: Change) -> None:
    with (folded := st.expander("Upload or edit", key="files", on_change="rerun")):
        if folded.open:
            _controls(visit, change)


def _controls(visit: AnyEditor, change: Change) -> None:
    def use_text(text: str) -> None:
        visit.kept["draft"] = text
        with visit.attempt("yaml"):
            visit.adopt(_parsed(text))

    uploaders(visit, change)
    about = "A scenario together with the files that it names, or a ZIP file that Scenario wrote."
    file_box(visit, "scenario", "Scenario", about, partial(open_scenario, visit), several=True)
    rejected = visit.message and visit.message.control == "yaml"
    text = visit.kept["draft"] if rejected else visit.scenario.to_yaml()
    about = "Every field can be set here, such as `topology.slow`."
    st.text_area("Scenario as YAML", height=320, help=about, **bound("yaml", text, use_text))
    messages(visit, "yaml")


def _parsed(text: str) -> dict[str, Any]:
    if not isinstance(document := parse_yaml(text, "the scenario"), dict):
        raise InputError("the scenario needs `key: value` lines.")
    return document


def open_scenario(visit: AnyEditor, files: Mapping[str, bytes]) -> None:
    """Call it inside `attempt`."""
    (name, content), *others = files.items()
    if not others and name.lower().endswith(".zip"):
        refusal = f"this is no ZIP file that Scenario wrote. Unpack it and choose its files; a {WORK} opens under Work."
        text, named = unpacked(content, SCENARIO_FILE, refusal)
        add_uploads(visit.folder, named)
        visit.adopt(_parsed(text))
    else:
        saved = visit.folder / save(visit.folder, "scenario", files)
        visit.adopt(portable_document(load(_scenario_in(saved) if others else saved), visit.folder))


def _scenario_in(folder: Path) -> Path:
    found = [path for path in folder.glob("*.y*ml") if "topology" in read_document(path)]
    if len(found) != 1:
        raise InputError(
            f"{len(found)} of these files are scenarios in YAML. Choose one, with the files that it names."
        )
    return found[0]


def uploaders(visit: AnyEditor, change: Change) -> None:
    """Of a model and of a cluster."""

    def use(field: str, record: Named, entry_of: Callable[[Named], Any]) -> None:
        own = own_entries(visit, field)

        def named(name: str) -> Any:
            return entry_of(record.model_copy(update={"name": name}))

        def is_free(name: str) -> bool:
            return all(own[label] == named(name) for label in own.keys() & {name, f"{name} (modified)"})

        change(visit, field, named(free_label(record.name, is_free)), f"upload-{field}")

    def use_model(name: str) -> None:
        path = visit.folder / name
        model = model_from_config(read_document(path), "uploaded model" if path.stem == "config" else path.stem)
        use("model", model, model_entry)

    def use_topology(name: str) -> None:
        use("topology", load_topology(name, visit.folder), topology_entry)

    uploader(visit, "model", "Model", "A Hugging Face `config.json`.", use_model)
    uploader(visit, "topology", "Cluster", "A topology file, such as a calibration gives.", use_topology)
