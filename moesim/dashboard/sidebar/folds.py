"""The controls that are folded away until they are needed."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import streamlit as st

from moesim.base import units
from moesim.base.documents import parse_yaml
from moesim.dashboard.controls import bound, control_rows, uploader
from moesim.dashboard.link import to_link
from moesim.dashboard.text import messages, plain
from moesim.dashboard.visit import Visit, choices_of
from moesim.scenario.overrides import apply_changes
from moesim.search.wording import describe_setting
from moesim.train.plan.defaults import complete_plan
from moesim.train.plan.documents import read_lengths
from moesim.train.plan.fields import SWITCHES

SOFTWARE = "Software"
HARDWARE = ("Change the model", "Change the cluster", "Fabric")
"""The folds that a serving scenario has too."""


class Fold(NamedTuple):
    section: str
    rows: tuple[str, ...]
    """As `control_rows` takes them."""
    more: Callable[[Visit], None] | None = None
    """Draws what follows them."""


def fold(visit: Any, title: str) -> None:
    """It opens by itself when one of its fields is at fault."""
    section, rows, more = FOLDED[title]
    if visit.error and visit.error.control in {f"{section}.{name}" for row in rows for name in row.split()}:
        st.session_state[title] = True
    with (folded := st.expander(title, key=title, on_change="rerun")):
        if folded.open:
            control_rows(visit, section, rows)
            if more:
                more(visit)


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


def _whole_run(visit: Visit) -> None:
    """Fields that no single figure or list can hold are typed as in a file."""

    def use(field: str, text: str) -> None:
        with visit.attempt(field):
            value: Any = parse_yaml(text, field) if text.strip() else None
            visit.adopt(apply_changes(visit.scenario.document, {field: value}))

    if visit.scenario.budget.spare_nodes is not None:
        control_rows(visit, "budget", ["repair_hours"])
    written = to_link(visit.scenario.document)
    if "train_tokens" in written:
        written["train_tokens"] = f"{visit.scenario.train_tokens:.10g}"
    for field, label, example in (
        ("train_tokens", "Tokens to train on", "1e12"),
        ("budget.ramp", "Batch ramp", "{start_batch: 2048, tokens: 1e11}"),
        ("budget.phases", "Phases", "[{tokens: 9e11}, {tokens: 1e11, plan: {seq_len: 32768}}]"),
    ):
        typed = bound(field, written.get(field, ""), partial(use, field))
        st.text_input(label, placeholder=example, help=f"Such as `{example}`. (`{field}`)", **typed)
        messages(visit, field)


FOLDED = {
    "Fine-tuning": Fold(
        "plan",
        (
            *("lora_rank base_weights", "lora_targets", "quantized_experts", "optimizer optimizer_precision"),
            *("offload", "offload_share activation_offload_share", "packed"),
        ),
        _documents,
    ),
    SOFTWARE: Fold(
        "plan",
        (
            *("release attention_kernel", "expert_kernel loss_kernel", "unfused", "compile", "permute_fusion"),
            *("fp8_param_gather", "master_weights", "cpu_binding"),
        ),
        _software_defaults,
    ),
    "More of the plan": Fold(
        "plan",
        (
            *("vp cp etp", "zero fsdp", "layout", "grad_precision", "cuda_graphs"),
            *("dispatcher_sms cp_comm", "shared_expert_overlap", "dp_overlap", "tp_overlap"),
            *("sequence_parallel", "fsdp_reshard"),
        ),
    ),
    "Budget": Fold(
        "budget",
        (
            *("failures_per_1000_node_days", "detection_s restart_s", "checkpoint_interval_s", "checkpoint_stall_s"),
            *("save_gb_per_s load_gb_per_s", "async_save", "spare_nodes"),
        ),
        _whole_run,
    ),
    "Change the model": Fold(
        "model", ("layers hidden", "experts top_k", "expert_width shared_experts", "dense_layers mtp_layers")
    ),
    "Change the cluster": Fold(
        "topology",
        (
            *("nic_gbps nics_per_node", "nvlink_gb_per_s gpus_per_node", "nodes_per_domain nvlink_kind"),
            *("bf16_tflops fp8_tflops", "memory_gib hbm_tb_per_s", "host_memory_gib host_link_gb_per_s"),
            "power_limit_w usd_per_gpu_hour",
        ),
    ),
    "Fabric": Fold(
        "topology",
        (
            *("transport fabric", "nodes_per_leaf oversubscription", "load_balancing qps_per_connection"),
            *("allocation", "pxn"),
        ),
    ),
}
