"""A control for any field of the scenario, made from the field's own type and description."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

from moesim.base import units
from moesim.base.schema import Record
from moesim.dashboard import offers, text
from moesim.dashboard.editor import AnyEditor
from moesim.dashboard.text import messages
from moesim.dashboard.uploads import save, without_server_paths
from moesim.dashboard.visit import Visit
from moesim.train.plan.fields import Plan

LABELS = {
    **{name: name.upper() for name in ("tp", "cp", "pp", "vp", "ep", "etp", "fsdp", "dp")},
    **{f"prefill_{name}": f"Prefill {name.upper()}" for name in ("tp", "dp", "ep")},
    "global_batch": "Batch",
    "micro_batch": "Micro",
    "seq_len": "Sequence",
    "zero": "ZeRO stage",
    "a2a_overlap": "Overlap all-to-all with compute",
    "cp_comm": "CP exchange",
    "fsdp_reshard": "FSDP reshards",
    "tp_overlap": "Overlap TP",
    "dp_overlap": "Overlap DP",
    "shared_expert_overlap": "Overlap shared experts",
    "cuda_graphs": "CUDA graphs",
    "dispatcher_sms": "Dispatcher SMs",
    "grad_precision": "Gradients",
    "optimizer_precision": "Moments",
    "lora_rank": "LoRA rank",
    "lora_targets": "LoRA targets",
    "offload": "Offload to the host",
    "offload_share": "Optimizer share",
    "activation_offload_share": "Activation share",
    "packed": "Packed documents",
    "mean_document_len": "Mean document length",
    "host_memory_gib": "Host memory (GiB)",
    "host_link_gb_per_s": "Host link (GB/s)",
    "compile": "torch.compile",
    "attention_kernel": "Attention",
    "expert_kernel": "Experts",
    "loss_kernel": "Loss",
    "unfused": "Unfused operators",
    "master_weights": "FP32 master weights",
    "fp8_param_gather": "Gather weights in FP8",
    "cpu_binding": "Bind ranks to CPU cores",
    "power_limit_w": "Power cap (W)",
    "nic_gbps": "NIC (Gb/s)",
    "nvlink_gb_per_s": "NVLink (GB/s)",
    "memory_gib": "Memory (GiB)",
    "hbm_tb_per_s": "HBM (TB/s)",
    "bf16_tflops": "BF16 (TFLOPS)",
    "fp8_tflops": "FP8 (TFLOPS)",
    "usd_per_gpu_hour": "USD a GPU-hour",
    "gpus_per_node": "GPUs a node",
    "nics_per_node": "NICs a node",
    "nodes_per_domain": "Nodes a domain",
    "nodes_per_leaf": "Nodes a leaf",
    "mtp_layers": "MTP layers",
    "top_k": "Top-k",
    "adapt": "Adapt another model's trace",
    "failures_per_1000_node_days": "Failures per 1,000 node-days",
    "detection_s": "Detection (s)",
    "restart_s": "Restart (s)",
    "checkpoint_interval_s": "Checkpoint every (s)",
    "checkpoint_stall_s": "Checkpoint stall (s)",
    "async_save": "Save in the background",
    "save_gb_per_s": "Save (GB/s)",
    "load_gb_per_s": "Load (GB/s)",
    "repair_hours": "Repair (hours)",
    "pxn": "PXN",
    "qps_per_connection": "QPs a connection",
    "nvlink_kind": "Scale-up links",
    "quantized_experts": "Quantise the experts too",
    "kv_cache": "KV cache",
    "prefill_gpus": "Prefill GPUs",
    "draft_tokens": "Drafts",
    "two_batch_overlap": "Two-batch overlap",
    "max_step_tokens": "Tokens a step",
    "prefill_max_step_tokens": "Its tokens a step",
    "input_len": "Input tokens",
    "output_len": "Output tokens",
    "concurrency": "Users",
    "rate_per_s": "Requests/s",
}
# Text that a spreadsheet would run. A signed figure, such as +3.1%, is none.
_FORMULA = re.compile(r"(?![-+][\d.,]+%?\Z) *[-=+@\t\r']")
_UNDRAWN = object()
Setter = Callable[[Any], None]


def bound(name: str, value: Any, apply: Setter, options: Sequence[Any] | None = None) -> dict[str, Any]:
    """Arguments for a widget that shows `value`, whatever changed it, and hands what the user enters to `apply`.

    A value that the user did not enter gets a new widget, whose default it is. Were it set on the old one, the browser
    would send another value until it is drawn, as with each poll of a job, and that would pass for a change.
    """
    generations = st.session_state.setdefault("generations", Counter())
    if st.session_state.get(f"{name}__{generations[name]}", _UNDRAWN) != value:
        generations[name] += 1
    key = f"{name}__{generations[name]}"

    def changed() -> None:
        if st.session_state[key] != value:  # Streamlit also calls it for a widget that has just left the page
            apply(st.session_state[key])

    held = {"key": key, "on_change": changed}
    if options is None:
        return held | {"value": value}
    return (
        held
        | {"options": options}
        | ({"default": value} if isinstance(value, list) else {"index": options.index(value)})
    )


def bound_text(name: str, value: Any, apply: Setter) -> dict[str, Any]:
    """For a box in which a value is typed as in a file, so that 1e3 works. An empty one gives None."""
    shown = "" if value is None else f"{value:.10g}" if isinstance(value, float) else units.setting(value)
    return bound(name, shown, lambda typed: apply(typed.strip() or None))


def setting(visit: AnyEditor, key: str, default: Any, options: Sequence[Any] | None = None) -> dict[str, Any]:
    """Arguments for a widget outside the scenario, whose value lasts through other tabs, other pages and a reload."""
    settings = visit.store.settings
    value = settings.get(key, default)
    if options and isinstance(value, list):
        value = [each for each in value if each in options]
    elif options and value not in options:
        value = options[0]
    return bound(key, value, partial(settings.__setitem__, key), options)


def field_control(key: str, kind: type[Record], value: Any, options: Sequence[Any] | None, apply: Setter) -> None:
    name = key.rpartition(".")[2]
    field = kind.model_fields[name]
    label, about = LABELS.get(name, name.replace("_", " ").capitalize()), f"{field.description} (`{key}`)"
    if isinstance(value, bool):
        fixed = options is not None and (not value) not in options
        st.toggle(label, help=about, disabled=fixed, **bound(key, value, apply))
    elif isinstance(value, tuple):
        offered = list(dict.fromkeys([*(options or ()), *value]))
        st.multiselect(label, help=about, placeholder="none", wrap=True, **bound(key, list(value), apply, offered))
    elif options is not None:
        offered = list(options) if value in options else sorted([*options, value])
        st.selectbox(label, help=about, **bound(key, value, apply, offered))
    else:
        st.text_input(label, help=about, placeholder="default", **bound_text(key, value, apply))


def plan_control(visit: Visit, name: str) -> None:
    is_open = name not in visit.plan.model_fields_set
    value = getattr(visit.result.step.job.plan if visit.result and is_open else visit.plan, name)
    options = offers.plan_values(visit, name)

    def typed(entered: Any) -> None:
        plan = {key: value for key, value in (visit.plan.given() | {name: entered}).items() if value is not None}
        visit.change(f"plan.{name}", {"plan": plan})

    field_control(
        f"plan.{name}", Plan, value, options, typed if options is None else partial(offers.choose, visit, name)
    )


def record_control(visit: AnyEditor, section: str, name: str) -> None:
    """A field of the model, the topology, the routing, the budget or the workload."""
    record, key = getattr(visit.scenario, section), f"{section}.{name}"
    options = offers.record_values(visit, section, name)
    field_control(key, type(record), getattr(record, name), options, partial(offers.set_field, visit, key))


def control_rows(visit: Any, section: str, rows: Sequence[str], draw: Callable[[str], None] | None = None) -> None:
    """Each row names its fields, with spaces between them. A message goes under its row."""
    draw = draw or (partial(plan_control, visit) if section == "plan" else partial(record_control, visit, section))
    for names in map(str.split, rows):
        for name, column in zip(names, st.columns(len(names), gap="xsmall", vertical_alignment="bottom"), strict=True):
            with column:
                draw(name)
        messages(visit, *(f"{section}.{name}" for name in names))


def uploader(
    visit: AnyEditor, kind: str, label: str, about: str, use: Callable[[str], None], several: bool = False
) -> None:
    """`use` gets the name of what was saved."""
    file_box(visit, kind, label, about, lambda files: use(save(visit.folder, kind, files)), several)


def file_box(
    visit: AnyEditor,
    kind: str,
    label: str,
    about: str,
    use: Callable[[Mapping[str, bytes]], None],
    several: bool = False,
) -> None:
    """`use` gets the contents by name. The box then empties, so it never shows a file that is not in use."""
    control = f"upload-{kind}"
    generations = st.session_state.setdefault("generations", Counter())
    generation = generations[control]
    key = f"{control}-{generation}"

    def received() -> None:
        if generations[control] == generation and (entered := st.session_state[key]):
            generations[control] += 1
            files: Mapping[str, bytes] = {each.name: each.getvalue() for each in (entered if several else [entered])}
            with visit.attempt(control):
                use(files)

    with st.container(key=control):
        st.file_uploader(label, help=about, key=key, on_change=received, accept_multiple_files=several)  # type: ignore[call-overload]
        messages(visit, control)


def as_csv(data: pd.DataFrame) -> bytes:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return "" if value is pd.NA or value != value else value
        return f"'{without_server_paths(value)}" if _FORMULA.match(value) else without_server_paths(value)

    csv.writer(lines := io.StringIO()).writerows(map(cell, row) for row in (data.columns, *data.to_numpy(object)))
    return lines.getvalue().encode("utf-8-sig")  # without the mark, Excel takes it for another encoding


def download_table(name: str, data: pd.DataFrame, label: str = "CSV") -> None:
    """A button for `name`.csv. No two on a page may have one name."""
    content, icon = partial(as_csv, data), ":material/download:"
    st.download_button(label, content, f"{name}.csv", key=f"csv-{name}", icon=icon, type="tertiary", on_click="ignore")


def table(
    name: str,
    headers: Sequence[str],
    rows: Iterable[Sequence[object]],
    left: int = 1,
    bold: Sequence[str] = (),
    data: pd.DataFrame | None = None,
) -> None:
    """As `text.table`, with a download: of `data`, which has the unrounded figures, or else of the cells as shown."""
    rows = list(rows)
    with st.container(gap=None, horizontal_alignment="right"):
        text.table(headers, rows, left, bold)
        download_table(name, pd.DataFrame(rows, columns=list(headers)) if data is None else data)
