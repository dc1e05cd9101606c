"""Every export passes Megatron's own checks, and reads back as the job that was priced. Skipped without Megatron."""

import argparse
import os
import random
import re
import sys
import typing
import warnings
from functools import cache
from itertools import cycle, islice
from math import gcd
from types import ModuleType

import pytest

import moesim
from moesim.base.schema import parse
from moesim.interop.export import UnsupportedModel
from moesim.interop.launch.importing import DOCUMENT_FIELDS, parse_launch
from moesim.model.load import model_presets
from moesim.train.plan.defaults import complete_plan
from moesim.train.plan.libraries import has_indexers
from moesim.train.plan.support import unsupported
from moesim.train.step import prepare

PLANS = int(os.environ.get("MOESIM_PRICED_PLANS", "300"))
SEED = int(os.environ.get("MOESIM_PRICED_SEED", "0"))
CAPABILITIES = {"ampere": (8, 0), "hopper": (9, 0), "blackwell": (10, 0), "cdna3": (9, 4)}
TOPOLOGIES = ("h100", "b200", "gb200-nvl72", "h800", "a100", "mi300x")
GPUS = 16
DEGREES = {"tp": [1, 1, 2], "pp": [1, 2], "ep": [2, 4, 8, 16]}
OPTIONS = {
    "cp": [2], "etp": [2], "vp": [2], "micro_batch": [2], "zero": [0, 2, 3], "fsdp": [8], "cp_comm": ["a2a"],
    "rank_order": ["tp-cp-ep-pp-dp"], "layout": ["auto"], "dp_overlap": [False], "tp_overlap": [True, False],
    "precision": ["fp8", "fp8-blockwise", "mxfp8"], "fp8_param_gather": [False], "grad_precision": ["bf16"],
    "optimizer": ["muon"], "optimizer_precision": ["bf16", "int8"], "offload": ["optimizer", "activations"],
    "dispatcher": ["allgather", "deepep", "hybridep"], "dispatcher_sms": [8, 24], "a2a_overlap": [True],
    "shared_expert_overlap": [True], "packed": [True], "cpu_binding": [True], "sequence_parallel": [False],
    "recompute": ["full", "selective", "core_attn", "layernorm+moe_act", "mlp", "moe", "mla_up_proj", "shared_experts"],
    "cuda_graphs": ["on", "attn", "moe_router+moe_preprocess", "moe", "mlp", "full_iteration"],
    "attention_kernel": ["flash2", "flash3", "flash4", "eager"], "expert_kernel": ["fused", "loop"],
    "loss_kernel": ["plain"], "permute_fusion": [False], "unfused": ["none", "activation+rope+mla_rope"],
}  # fmt: skip
ROUTINGS = ("balanced", "balanced", "capacity-1.0", "capacity-1.0-padded")
HELD = {"seq_len": 1024, "micro_batch": 1, "cp": 1, "etp": 1, "zero": 1, "vp": 1, "layout": "auto", "recompute": "none"}
GRAPHED = {"dispatcher": "hybridep", "cuda_graphs": "full_iteration"}


@cache
def parser_of(arguments):
    return arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))


@pytest.fixture
def validate(monkeypatch):
    """Megatron's parser and its checks of the arguments and of the model's, optimizer's and data parallel configs."""
    monkeypatch.setattr(typing, "override", lambda method: method, raising=False)  # new in Python 3.12
    arguments = pytest.importorskip("megatron.training.arguments")
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer import transformer_config
    from megatron.core.transformer.moe import moe_utils
    from megatron.training import argument_utils

    # There is no GPU or Transformer Engine here: answer as the scenario's GPU with a recent one would.
    for module in (arguments, transformer_config):
        monkeypatch.setattr(module, "is_te_min_version", lambda *_, **__: True)
    for module in (rope_utils, moe_utils):
        for name in [name for name, kernel in vars(module).items() if name.startswith("fused_") and kernel is None]:
            monkeypatch.setattr(module, name, object())
    monkeypatch.setattr(transformer_config, "_validate_dsa_kernel_backend_dependencies", lambda backend: None)
    optimizers = ModuleType("transformer_engine.pytorch.optimizers")  # only its signature is looked at
    optimizers.FusedAdam = lambda master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad: None
    monkeypatch.setitem(sys.modules, optimizers.__name__, optimizers)

    def check(scenario, launch):
        major, minor = CAPABILITIES[scenario.topology.generation]
        with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
            patch.setattr("torch.cuda.get_device_properties", lambda *_: argparse.Namespace(major=major, minor=minor))
            patch.setattr("torch.cuda.get_device_capability", lambda *_: (major, minor))
            patch.setattr(arguments, "_print_args", lambda *_: None)
            for name, value in launch.environment.items():
                patch.setenv(name, value)
            args = parser_of(arguments).parse_args([*launch.arguments, "--mock-data"])
            args.rank, args.world_size = 0, scenario.gpus
            config = argument_utils.core_transformer_config_from_args(arguments.validate_args(args))
            optimizer = argument_utils._default_config_from_args(OptimizerConfig, args)
            optimizer.validate()
            ddp = argument_utils.get_megatron_ddp_config(args, use_torch_fsdp2=False)
            optimizer.validate_run(ddp_config=ddp, use_torch_fsdp2=False, ckpt_format=args.ckpt_format)
        return config

    return check


def faults_of(scenario, launch, validate):
    try:
        config = validate(scenario, launch)
    except (AssertionError, ValueError, NotImplementedError) as error:
        yield f"Megatron refuses it: {error}"
        return
    priced = prepare(scenario)
    job, plan = priced.job, priced.job.plan
    switched_on = {
        "fp8_param": plan.gathers_fp8,
        "tp_comm_overlap": plan.tp_overlap and plan.tp > 1,
        "overlap_moe_expert_parallel_comm": plan.a2a_overlap,
        "moe_shared_expert_overlap": plan.shared_expert_overlap,
        "use_transformer_engine_op_fuser": plan.expert_kernel == "fused" and job.model.experts > 0,
        "moe_flex_dispatcher_num_sms": job.dispatcher_sms if plan.dispatcher in ("deepep", "hybridep") else None,
    }
    yield from (f"Megatron has another {name}" for name, value in switched_on.items() if getattr(config, name) != value)
    if config.delay_wgrad_compute and config.tp_comm_overlap and config.tp_comm_bulk_wgrad:
        yield "Transformer Engine cannot delay a weight gradient that overlaps a transfer"

    # No flag names the cluster, the routing of the data or the lengths of its documents.
    bare, removed = re.subn(r"(?m)^# moesim:.*\n", "", launch.text)
    assert removed == 1
    untold = {f"plan.{name}": value for name, value in scenario.plan.given().items() if name in DOCUMENT_FIELDS}
    if job.model.experts:
        untold["routing.policy"] = scenario.routing.policy
    read = prepare(parse_launch(bare, topology=scenario.topology, overrides=untold).scenario)
    for name in ("seconds", "peak_memory_gib", "peak_reserved_gib"):
        if getattr(read, name) != pytest.approx(getattr(priced, name), rel=1e-4 if plan.offload else 1e-9):
            yield f"{name} reads back as {getattr(read, name)}, not {getattr(priced, name)}"


def assert_all_launch_as_priced(launches, validate):
    faults = [
        f"{each.model.name} on {each.topology.name}, {each.plan.given()}, {each.routing.given()}: {fault}"
        for each, launch in launches
        for fault in faults_of(each, launch, validate)
    ]
    assert not faults, "\n".join(faults)


def exportable_presets():
    """The others have layers that Megatron lacks, and export says so whatever the plan."""
    for name in model_presets():
        plan = {"global_batch": GPUS, "seq_len": 1024, "tp": 1}
        try:
            moesim.export_launch(moesim.load({"model": name, "topology": "h100", "gpus": GPUS, "plan": plan}))
        except UnsupportedModel:
            continue
        except moesim.InputError:
            pass
        yield name


def draw_launch(rng, model, topologies, field):
    """Of a legal plan that sets `field`, if the model can, and some other options."""
    for attempt in range(2000):
        fields = [*([field] if attempt < 300 else []), *rng.sample(list(OPTIONS), rng.randint(2, 7))]
        plan = {name: rng.choice((DEGREES | OPTIONS)[name]) for name in (*DEGREES, *fields)}
        plan |= {"global_batch": 2 * GPUS, "seq_len": 1024} | ({} if model.experts else {"ep": 1})
        topology, routing = rng.choice(topologies), rng.choice(ROUTINGS) if model.experts else "balanced"
        try:
            complete = complete_plan(parse(moesim.Plan, plan), model, topology, GPUS)
            if not unsupported(complete, model, topology, GPUS, routing != "balanced", routing.endswith("padded")):
                document = {"model": model, "topology": topology, "gpus": GPUS, "plan": plan, "routing": routing}
                return (scenario := moesim.load(document)), moesim.export_launch(scenario, allow_oom=True)
        except moesim.InputError:
            continue
    raise AssertionError(f"Megatron accepts no plan of {model.name}")


def test_seeded_plans(validate):
    rng, models, fields = random.Random(SEED), list(map(moesim.load_model, exportable_presets())), list(OPTIONS)
    assert len(models) >= 40
    topologies = list(map(moesim.load_topology, TOPOLOGIES))
    turns = islice(cycle(models), PLANS)
    launches = (draw_launch(rng, model, topologies, rng.choice(fields)) for model in turns)
    assert_all_launch_as_priced(launches, validate)


def winner_of(name, topology, precision):
    """Of a search over tp, the dispatcher and the overlaps, in the shortest pipeline that holds the model."""
    model = moesim.load_model(name)
    topology = "h200" if topology == "a100" and has_indexers(model) else topology
    ep = gcd(model.experts or 1, 32)
    for pp in (1, 4, 16):
        gpus = pp * max(ep, 8)
        plan = HELD | {"precision": precision, "ep": ep, "pp": pp, "global_batch": gpus}
        document = {"model": model, "topology": topology, "gpus": gpus, "plan": plan, "routing": "balanced"}
        if winners := moesim.search_plans(document, top=1).plans:
            return winners[0].scenario, moesim.export_launch(winners[0].scenario)
    raise AssertionError(f"the search finds no plan of {name} on {topology}")


def test_the_winner_for_every_preset(validate):
    clusters = cycle([("h200", "fp8-blockwise"), ("gb200-nvl72", "mxfp8"), ("a100", "bf16"), ("b200", "fp8")])
    assert_all_launch_as_priced((winner_of(name, *next(clusters)) for name in exportable_presets()), validate)


@pytest.mark.parametrize(
    ("model", "topology", "plan", "routing"),
    [
        ("mixtral-8x7b", "h100", {"ep": 2, "zero": 2, "fsdp": 8}, "balanced"),
        ("switch", "h100", {}, "balanced"),
        ("gshard", "h100", GRAPHED, "capacity-1.0-padded"),
        ("gpt-oss-20b", "h100", {"a2a_overlap": True, "cuda_graphs": "moe_router"}, "balanced"),
        ("gpt-oss-20b", "a100", {}, "balanced"),
        ("qwen3-30b-a3b", "h100", {"tp": 2, "tp_overlap": True, "a2a_overlap": True}, "balanced"),
        ("qwen3-30b-a3b", "gb200-nvl72", GRAPHED | {"precision": "mxfp8", "expert_kernel": "fused"}, "natural"),
    ],
)
def test_rare_combinations(validate, model, topology, plan, routing):
    plan = {"global_batch": 2 * GPUS, "ep": 8} | plan
    scenario = moesim.load({"model": model, "topology": topology, "gpus": GPUS, "plan": plan, "routing": routing})
    assert_all_launch_as_priced([(scenario, moesim.export_launch(scenario, allow_oom=True))], validate)
