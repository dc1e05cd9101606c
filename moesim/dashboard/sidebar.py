"""The scenario's controls, which stand beside every page."""

from functools import partial
from typing import Any

import streamlit as st

from moesim.base import units
from moesim.base.documents import parse_yaml, read_document
from moesim.base.errors import InputError
from moesim.dashboard.controls import bound, control_rows, uploader
from moesim.dashboard.portable import model_entry, named_files, topology_entry
from moesim.dashboard.text import messages, plain
from moesim.dashboard.visit import Visit, choices_of
from moesim.hardware.topology import load_topology, topology_presets
from moesim.model.families.read import model_from_config
from moesim.model.load import load_model, model_presets
from moesim.scenario.scenario import ScenarioFile
from moesim.search.wording import describe_setting
from moesim.train.plan.defaults import complete_plan
from moesim.train.plan.documents import read_lengths
from moesim.train.plan.fields import SWITCHES

USUAL = (
    *("tp pp ep", "schedule dispatcher", "precision framework", "global_batch micro_batch seq_len"),
    *("recompute", "a2a_overlap"),
)
SOFTWARE, FINE_TUNING = "Software", "Fine-tuning"
FOLDED = {
    FINE_TUNING: (
        "plan",
        (
            *("lora_rank base_weights", "lora_targets", "optimizer optimizer_precision", "offload"),
            *("offload_share activation_offload_share", "packed"),
        ),
    ),
    SOFTWARE: (
        "plan",
        (
            *("release attention_kernel", "expert_kernel loss_kernel", "unfused", "compile", "permute_fusion"),
            *("fp8_param_gather", "master_weights", "cpu_binding"),
        ),
    ),
    "More of the plan": (
        "plan",
        (
            *("vp cp etp", "zero fsdp", "layout", "grad_precision", "cuda_graphs"),
            *("dispatcher_sms cp_comm", "shared_expert_overlap", "dp_overlap", "tp_overlap"),
            *("sequence_parallel", "fsdp_reshard"),
        ),
    ),
    "Change the model": (
        "model",
        ("layers hidden", "experts top_k", "expert_width shared_experts", "dense_layers mtp_layers"),
    ),
    "Change the cluster": (
        "topology",
        (
            *("nic_gbps nics_per_node", "nvlink_gb_per_s gpus_per_node", "nodes_per_domain nodes_per_leaf"),
            *("fabric oversubscription", "bf16_tflops fp8_tflops", "memory_gib hbm_tb_per_s"),
            *("host_memory_gib host_link_gb_per_s", "transport power_limit_w", "usd_per_gpu_hour"),
        ),
    ),
}
_NO_FILES = {"routing": "natural", "placement": "contiguous"}


def show(visit: Visit) -> None:
    scenario = visit.scenario
    _picker(visit, "model", "Model", model_presets())
    messages(visit, "model")
    cluster, size = st.columns([3, 2], gap="xsmall")
    with cluster:
        _picker(visit, "topology", "Cluster", list(topology_presets()))
    size.text_input("GPUs", help=_about("gpus"), **bound("gpus", str(scenario.gpus), partial(_set, visit, "gpus")))
    messages(visit, "topology", "gpus")
    control_rows(visit, "plan", USUAL)
    for title, (section, rows) in FOLDED.items():
        at_fault = visit.error and visit.error.control in {f"{section}.{n}" for row in rows for n in row.split()}
        if at_fault:
            st.session_state[title] = True
        with (folded := st.expander(title, key=title, on_change="rerun")):
            if folded.open:
                control_rows(visit, section, rows)
                if title == SOFTWARE:
                    _software_defaults(visit)
                elif title == FINE_TUNING:
                    _documents(visit)
    with (folded := st.expander("Upload or edit", key="files", on_change="rerun")):
        if folded.open:
            _files(visit)


def _software_defaults(visit: Visit) -> None:
    """Open switches show the framework's default, so only those that the user set need theirs named."""
    framework, chosen = visit.plan.framework, [name for name in SWITCHES if name in visit.plan.model_fields_set]
    if not chosen:
        st.caption(f"These are the defaults of {framework}.")
        return
    if visit.result and not visit.error:
        job = visit.result.step.job
        opened = job.plan.replace(**dict.fromkeys(chosen))
        usual = complete_plan(opened, job.model, job.topology, job.gpus, choices_of(visit.scenario).slots)
        defaults = ", ".join(f"{name}: {units.setting(getattr(usual, name))}" for name in chosen)
        st.caption(plain(f"By default, {framework} has {defaults}."))
    plan = {name: value for name, value in visit.scenario.plan.given().items() if name not in chosen}
    st.button("Use the defaults", on_click=partial(visit.change, "plan.compile", {"plan": plan}))


def _documents(visit: Visit) -> None:
    """Their lengths come from a mean or from a file, so only the one in use is shown."""

    def use(lengths: dict[int, int] | None) -> None:
        changes = {"plan.document_lens": lengths, "plan.mean_document_len": None, "plan.packed": True}
        visit.change("upload-lengths", changes)

    if histogram := visit.scenario.plan.document_lens:
        st.caption(plain(f"Documents: {describe_setting('document_lens', dict(histogram))}."))
        st.button("Use a mean instead", on_click=partial(use, None))
    else:
        control_rows(visit, "plan", ["mean_document_len"])
    about = "One number of tokens on each line, a JSON list, or a table with a column named `length`."
    uploader(visit, "lengths", "Document lengths", about, lambda name: use(read_lengths(visit.folder / name)))


def _about(field: str) -> str | None:
    return ScenarioFile.model_fields[field].description


def _set(visit: Visit, field: str, value: Any, control: str = "") -> None:
    control, before = control or field, visit.scenario
    with visit.attempt(control):
        changes, left_out = {field: value}, []
        if field == "model":
            left_out = list(named_files(before))  # they were made for the last model
            if not load_model(value, visit.folder).experts:
                left_out = [name for name, usual in _NO_FILES.items() if before.document[name] != usual]
        visit.change_and_repair(control, changes | {name: _NO_FILES[name] for name in left_out})
        if left_out:
            visit.remark(control, f"The last model's {' and '.join(left_out)} was reset; Undo brings it back.")


def _picker(visit: Visit, field: str, label: str, presets: list[str]) -> None:
    entry, name = visit.scenario.document[field], getattr(visit.scenario, field).name
    current = entry if isinstance(entry, str) else f"{name} (modified)" if name in presets else name
    options = presets if current in presets else [current, *presets]
    about = "A preset. Change its fields, or upload your own, in the folds below."
    st.selectbox(label, options, help=about, **bound(field, current, partial(_set, visit, field)))


def _files(visit: Visit) -> None:
    def use_model(name: str) -> None:
        path = visit.folder / name
        model = model_from_config(read_document(path), "uploaded model" if path.stem == "config" else path.stem)
        _set(visit, "model", model_entry(model), "upload-model")

    def use_topology(name: str) -> None:
        _set(visit, "topology", topology_entry(load_topology(name, visit.folder)), "upload-topology")

    def use_text(text: str) -> None:
        visit.kept["draft"] = text
        with visit.attempt("yaml"):
            if not isinstance(document := parse_yaml(text, "the scenario"), dict):
                raise InputError("the scenario needs `key: value` lines.")
            visit.adopt(document)

    uploader(visit, "model", "Model", "A Hugging Face `config.json`.", use_model)
    uploader(visit, "topology", "Cluster", "A topology file, such as `moesim calibrate` writes.", use_topology)
    about = "A scenario file. Its model and cluster must be presets or written out in it."
    uploader(visit, "scenario", "Scenario", about, lambda name: visit.adopt(read_document(visit.folder / name)))
    rejected = visit.message and visit.message.control == "yaml"
    text = visit.kept["draft"] if rejected else visit.scenario.to_yaml()
    about = "Every field can be set here, such as `train_tokens` and `topology.slow`."
    st.text_area("Scenario as YAML", height=320, help=about, **bound("yaml", text, use_text))
    messages(visit, "yaml")
