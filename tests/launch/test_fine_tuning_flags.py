"""Muon, offload, packing and LoRA in Megatron's scripts and torchtitan's recipes."""

import pytest

import moesim
from moesim import InputError, export_launch
from moesim.interop.launch.importing import parse_launch
from moesim.train.step import prepare

RUN = (
    "torchrun --nproc_per_node=8 train.py --num-layers 8 --hidden-size 512 --num-attention-heads 8 --vocab-size 999 "
    "--seq-length 64 --micro-batch-size 1 --num-experts 8 --swiglu --bf16"
)
MODULES = "--fine-grained-activation-offloading --offload-modules"


def imported(flags):
    return parse_launch(f"{RUN} {flags}", topology="h100")


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("--optimizer dist_muon", {"optimizer": "muon", "zero": 1}),
        ("--optimizer-cpu-offload --optimizer-offload-fraction 0.4", {"offload": ("optimizer",), "offload_share": 0.4}),
        ("--optimizer-cpu-offload --optimizer-offload-fraction 0", {"offload": ()}),
        ("--use-precision-aware-optimizer --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8", {"optimizer_precision": "int8"}),
        (
            "--use-precision-aware-optimizer --exp-avg-dtype fp8 --exp-avg-sq-dtype fp16",
            {"optimizer_precision": "bf16"},
        ),
        ("--cpu-offloading-num-layers 2", {"offload": ("activations",), "activation_offload_share": 0.25}),
        ("--sft", {"packed": True}),
        ("--use-varlen-dataset --varlen-sbhd-validation", {"packed": False}),
    ],
)
def test_flags_set_their_fields(flags, fields):
    found = imported(flags)
    assert {name: getattr(found.scenario.plan, name) for name in fields} == fields
    assert not found.costly_flags


def test_the_shares_of_offloaded_modules_add_up():
    def share(modules):
        return imported(f"{MODULES} {modules}").scenario.plan.activation_offload_share

    assert share("expert_fc1") + share("moe_act") == pytest.approx(share("fused_group_mlp"), abs=2e-4)
    assert share("moe_act --activation-offload-fraction 0.5") == pytest.approx(share("moe_act") / 2, abs=2e-4)
    assert 0 < share("attn_norm") < share("core_attn") < 1
    with pytest.raises(InputError, match="Did you mean moe_act"):
        share("moe_ac")


def test_an_export_imports_as_the_same_job(exports):
    models = [{"base": name, "layers": 8} for name in ("deepseek-v2-lite", "qwen3-30b-a3b")]
    for scenario, launch in exports("megatron", models, 12, fine_tuning=("offload", "optimizer", "mean_document_len")):
        found = parse_launch(launch.text)
        ours, theirs = (prepare(each).job.plan for each in (scenario, found.scenario))
        for name in ("optimizer", "optimizer_precision", "offload", "host_share", "packed", "mean_document_len"):
            assert getattr(theirs, name) == getattr(ours, name)
        if "activations" in ours.offload:
            assert theirs.activation_offload_share == pytest.approx(ours.activation_offload_share, abs=2e-4)
        assert not found.costly_flags


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        ({"lora_rank": 8}, "Megatron-Bridge"),
        ({"offload": "activations", "activation_offload_share": 1}, "at most 0.[1-9]"),
        ({"offload": "activations", "recompute": "full"}, "full recomputation"),
        ({"optimizer": "muon", "optimizer_precision": "bf16"}, "FP32"),
        ({"framework": "torchtitan", "optimizer": "muon"}, "DistMuon"),
        ({"framework": "torchtitan", "offload": "optimizer"}, "with the parameters"),
        ({"framework": "torchtitan", "lora_rank": 8, "base_weights": "bf16"}, "one precision"),
        *(({"framework": name}, "--framework megatron") for name in ("transformers", "deepspeed", "fsdp2")),
    ],
)
def test_what_a_launch_cannot_say_is_an_error(small, plan, reason):
    with pytest.raises(InputError, match=reason):
        export_launch(small(**{f"plan__{name}": value for name, value in plan.items()}), allow_oom=True)


def unsupported(gpus, **plan):
    document = {"model": "granite-3.1-1b-a400m", "topology": "h100", "gpus": gpus, "plan": {"global_batch": 8, **plan}}
    scenario = moesim.load(document)
    return " ".join(scenario.unsupported(prepare(scenario).job.plan))


def test_what_sharding_cannot_offload():
    assert "under FSDP" in unsupported(8, framework="transformers", zero=0, offload="optimizer")
    assert "ZeRO stage" in unsupported(8, framework="deepspeed", zero=0, offload="optimizer")
    assert "offload_share" in unsupported(8, framework="deepspeed", zero=2, offload="optimizer", offload_share=0.5)
    assert not unsupported(8, framework="deepspeed", zero=2, offload="optimizer")
    assert not unsupported(8, framework="transformers", offload="parameters")


def test_one_gpu_has_nothing_to_shard():
    assert not unsupported(1, framework="automodel", fsdp=0)
    assert "sharding" in unsupported(2, framework="automodel", fsdp=0, ep=1)
    plan = {"global_batch": 8, "framework": "torchtitan", "fsdp": 0}
    launch = export_launch(moesim.load({"model": "granite-3.1-1b-a400m", "topology": "h100", "gpus": 1, "plan": plan}))
    assert launch.overrides["parallelism.data_parallel_shard_degree"] == 1
