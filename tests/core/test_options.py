"""Every field of a scenario changes some result, or is refused where it cannot apply."""

import pytest

import moesim
from moesim.base.files import shipped
from moesim.hardware.topology import Slowdown, Topology
from moesim.model.architecture import Model
from moesim.model.load import Derivation
from moesim.routing.spec import Routing
from moesim.scenario.scenario import ScenarioFile
from moesim.train.budget.fields import Budget
from moesim.train.plan.fields import Plan

BASE = {
    "model": {"base": "deepseek-v2-lite", "layers": 6, "groups": 4, "top_groups": 2},
    "topology": {"base": "h100", "nodes_per_leaf": 2},
    "gpus": 32,
    "plan": {"global_batch": 64, "seq_len": 512, "ep": 16, "tp": 2},
}
GQA = {"model": {"base": "qwen3-30b-a3b", "layers": 4, "qk_norm": False}}
DENSE = {"model": {"base": "llama3-8b", "layers": 4}, "plan.ep": 1}
WINDOW = {"model.window": 128}
THIN = {"topology.oversubscription": 16, "plan.ep": 32}
SLOW = {"topology.slow": {"part": "nic", "rank": 0, "speed": 0.5}}
TRACE = str(shipped("examples") / "granite-trace.npz")
HOSTS = {"topology.allocation": "n[1-4]", "topology.leaf_hosts": ["n[1-2]", "n[3-4]"]}
TWO_MLPS = {"model.pattern": "attention+extra+moe", "model.parts": {"extra": {"kind": "mlp", "width": 128}}}
LORA = {"plan.lora_rank": 8}
OFFLOAD = {"plan.offload": "optimizer"}
MEASURED_RUN = {"name": "a", "step_time_s": 2, "predicted_s": 1, "traits": {"job": "", "settings": "", "shares": {}}}
REFUSED = "refused"

# Field: (a new value, and what the scenario needs for it to matter).
CASES = {
    "name": ("other", {}), "gpus": (64, {}), "placement": ("round-robin", {}), "train_tokens": (5e12, {}),
    "version": (2, REFUSED), "topology.version": (2, REFUSED),

    "plan.global_batch": (128, {}), "plan.micro_batch": (2, {}), "plan.seq_len": (1024, {}), "plan.tp": (1, {}),
    "plan.cp": (2, {}), "plan.pp": (2, {}), "plan.vp": (2, {"plan.pp": 2}), "plan.ep": (8, {}), "plan.etp": (2, {}),
    "plan.sequence_parallel": (False, DENSE), "plan.cp_comm": ("a2a", {"plan.cp": 2}), "plan.zero": (2, {}),
    "plan.fsdp": (8, {}), "plan.fsdp_reshard": (False, {"plan.fsdp": 8}), "plan.schedule": ("zb1p", {"plan.pp": 2}),
    "plan.layout": ("Et|t*5L", {"plan.pp": 2}), "plan.precision": ("fp8", {}), "plan.grad_precision": ("bf16", {}),
    "plan.optimizer_precision": ("bf16", {}), "plan.recompute": ("full", {}), "plan.cuda_graphs": ("attn", {}),
    "plan.dispatcher": ("deepep", {}), "plan.dispatcher_sms": (4, {"plan.dispatcher": "deepep"}),
    "plan.a2a_overlap": (True, {}), "plan.shared_expert_overlap": (True, {}), "plan.dp_overlap": (False, {}),
    "plan.tp_overlap": (True, {"plan.cuda_graphs": "full_iteration"}), "plan.framework": ("torchtitan", {}),
    "plan.compile": (True, {}), "plan.attention_kernel": ("flash2", {"plan.cuda_graphs": "full_iteration"}),
    "plan.expert_kernel": ("loop", {}), "plan.loss_kernel": ("plain", {}), "plan.permute_fusion": (False, {}),
    "plan.unfused": ("none", {}), "plan.master_weights": (False, {}), "plan.cpu_binding": (True, {}),
    "plan.fp8_param_gather": (False, {"plan.precision": "fp8"}),
    "plan.lora_rank": (8, {}), "plan.lora_targets": ("attention", LORA), "plan.base_weights": ("int4", LORA),
    "plan.quantized_experts": (False, LORA | {"plan.base_weights": "int4"}),
    "plan.offload": ("optimizer", {}), "plan.offload_share": (0.5, OFFLOAD), "plan.optimizer": ("muon", {}),
    "plan.activation_offload_share": (0.5, {"plan.offload": "activations"}), "plan.packed": (True, {}),
    "plan.mean_document_len": (50, {}), "plan.document_lens": ([50, 300], {}),
    "topology.host_link_gb_per_s": (8, OFFLOAD), "topology.host_memory_gib": (1, OFFLOAD),
    "plan.release": ("2024", {}), "plan.rank_order": ("tp-cp-dp-ep-pp", {"plan.ep": 8}),

    "model.pattern": ("attention+moe, moe", {}), "model.mtp_pattern": ("attention", {"model.mtp_layers": 1}),
    "model.parts": ({"extra": {"kind": "mlp", "width": 64}}, TWO_MLPS),
    "model.tied_mtp": (True, {"model.mtp_layers": 2}),
    "model.extra_embedding_parameters": (10**8, {}), "model.output_gate": (True, {}), "model.sinks": (True, {}),
    "model.head_gate": (True, {}), "model.notes": (["a note"], {}),
    "model.latent_width": (512, {}), "model.zero_experts": (32, {}),
    "model.name": ("mine", {}), "model.layers": (8, {}), "model.hidden": (1024, {}), "model.vocab": (1000, {}),
    "model.residual_streams": (4, {}), "model.stream_rank": (64, {"model.residual_streams": 4}),
    "model.tied_embeddings": (True, {}), "model.mtp_layers": (1, {}), "model.heads": (32, {}),
    "model.kv_heads": (8, GQA), "model.head_dim": (256, {}), "model.v_head_dim": (64, {}), "model.qk_norm": (True, GQA),
    "model.kv_lora_rank": (256, {}), "model.q_lora_rank": (256, {}), "model.rope_dim": (32, {}),
    "model.window": (128, {}), "model.window_kind": ("chunked", WINDOW), "model.window_pattern": ("wf", WINDOW),
    "model.gated": (False, {}), "model.dense_width": (512, {}), "model.experts": (128, {}), "model.top_k": (4, {}),
    "model.expert_width": (512, {}), "model.expert_bias": (True, {}), "model.shared_experts": (1, {}),
    "model.shared_width": (512, {}), "model.dense_layers": (2, {}), "model.moe_every": (2, {}),
    "model.dense_layer_ids": ([3], {}), "model.groups": (8, {"plan.dispatcher": "deepep"}),
    "model.top_groups": (1, {"plan.dispatcher": "deepep"}), "model.score": ("sigmoid", {}),
    "model.assumptions": (["a note"], {}), "model.upcycle": ({"experts": 4}, DENSE), "model.split_experts": (2, {}),

    "topology.name": ("mine", {}), "topology.preset": ("h20", {}), "topology.generation": ("blackwell", {}),
    "topology.bf16_tflops": (500, {}), "topology.fp8_tflops": (100, {"plan.precision": "fp8"}),
    "topology.sms": (64, {}), "topology.memory_gib": (40, {}), "topology.hbm_tb_per_s": (2, {}),
    "topology.exp_per_sm_clock": (32, {}), "topology.host": ("grace", {}), "topology.gpus_per_node": (4, {}),
    "topology.nodes_per_domain": (2, {}), "topology.nvlink_gb_per_s": (100, {}), "topology.nvlink_kind": ("mesh", {}),
    "topology.nics_per_node": (2, {}), "topology.nic_gbps": (100, {}), "topology.fabric": ("fat-tree", {}),
    "topology.nodes_per_leaf": (4, THIN), "topology.oversubscription": (16, {"plan.ep": 32}),
    "topology.pxn": (False, {}), "topology.usd_per_gpu_hour": (9, {}), "topology.slow": (SLOW["topology.slow"], {}),
    "topology.allocation": ("scattered", THIN), "topology.load_balancing": ("ecmp", {"plan.ep": 32}),
    "topology.qps_per_connection": (8, {"topology.load_balancing": "ecmp", "plan.ep": 32}),
    "topology.power_limit_w": (500, {}), "topology.rated_power_w": (600, {"topology.power_limit_w": 500}),
    "topology.transport": ("efa", {"plan.ep": 32, "plan.dispatcher": "deepep"}),
    "topology.pcie_host_gb_per_s": (20, {"topology.nvlink_kind": "pcie"}),
    "topology.leaf_hosts": (["n[1-4]"], THIN | HOSTS),
    "topology.constants": ({"nic_efficiency": 0.5}, {}), "topology.slow.part": ("gpu", SLOW),
    "topology.unexplained": ({"runs": [MEASURED_RUN]}, {}),
    "topology.slow.rank": (5, SLOW), "topology.slow.speed": (0.25, SLOW),

    "routing.policy": ("zipf", {}), "routing.trace": (TRACE, {"model": "granite-3.1-1b-a400m"}),
    "routing.drop_repeats": (False, REFUSED),
    "routing.adapt": (True, REFUSED), "routing.seed": (1, {}), "routing.skew": (2, {}),
    "routing.lasting_skew": (2, {"routing": "softmax"}), "routing.noise": (3, {"routing": "noisy"}),
    "routing.temperature": (3, {"routing": "sampled"}), "routing.groups": (8, {"routing": "deepseek-v2"}),
    "routing.top_groups": (1, {"routing": "deepseek-v2"}), "routing.exponent": (2, {"routing": "zipf"}),
    "routing.hot_experts": (20, {"routing": "collapsed"}), "routing.hot_share": (0.5, {"routing": "collapsed"}),
    "routing.capacity_factor": (1, {}), "routing.overflow": ("spill", {"routing.capacity_factor": 1}),
    "routing.pad_to_capacity": (True, {"routing.capacity_factor": 1}),

    "budget.failures_per_1000_node_days": (10, {}), "budget.detection_s": (10, {}), "budget.restart_s": (10, {}),
    "budget.checkpoint_interval_s": (60, {}), "budget.checkpoint_stall_s": (30, {}), "budget.async_save": (False, {}),
    "budget.save_gb_per_s": (1, {}), "budget.load_gb_per_s": (1, {}), "budget.spare_nodes": (1, {}),
    "budget.repair_hours": (100, {"budget.spare_nodes": 0}), "budget.seed": (1, {}),
    "budget.ramp": ({"start_batch": 32, "tokens": 1e11}, {}), "budget.phases": ([{"tokens": 1e9}], {}),
}  # fmt: skip


def outcome(changes):
    """What a user can see, without the echo of the plan."""
    scenario = moesim.load(BASE, changes)
    result = moesim.simulate(scenario)
    seen = {name: value for name, value in result.to_dict().items() if name not in ("plan", "assumptions")}
    return seen, scenario.topology.name, scenario.model.assumptions


def test_every_field_has_a_case():
    sections = {"plan": [Plan], "model": [Model, Derivation], "topology": [Topology], "routing": [Routing]}
    sections |= {"topology.slow": [Slowdown], "budget": [Budget]}
    fields = {f"{key}.{name}" for key, records in sections.items() for each in records for name in each.model_fields}
    fields -= {"topology.fp4_tflops"}  # only a serving scenario uses it
    assert CASES.keys() == fields | (ScenarioFile.model_fields.keys() - sections.keys())


@pytest.mark.parametrize("field", [field for field in CASES if field != "model.score"])
def test_a_field_changes_a_result_or_is_refused(field):
    value, context = CASES[field]
    if context == REFUSED:
        with pytest.raises(moesim.InputError, match=field.rpartition(".")[2]):
            outcome({field: value})
    else:
        assert outcome(context | {field: value}) != outcome(context)


def test_the_score_function_reaches_the_launch_arguments():
    assert "sigmoid" in moesim.export_launch(moesim.load(BASE, {"model.score": "sigmoid"})).text
    assert "sigmoid" not in moesim.export_launch(moesim.load(BASE)).text


@pytest.mark.parametrize(
    "changes",
    [
        {"plan.tp": 1, "plan.tp_overlap": True},
        {"plan.cp_comm": "a2a"},
        {"plan.ep": 1, "plan.dispatcher": "deepep"},
        {"model": {"base": "glm-5", "layers": 4}, "plan.cp": 2, "plan.cp_comm": "a2a"},
        {"model": {"base": "deepseek-v4-flash", "layers": 4}, "plan.attention_kernel": "flash2"},
    ],
)
def test_a_moot_choice_is_named(changes):
    field = list(changes)[-1]
    assert any(
        note.startswith(f"{field} has no effect") for note in moesim.simulate(moesim.load(BASE, changes)).assumptions
    )
