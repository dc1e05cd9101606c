"""The software switches, from a script's flags and launcher, and back."""

import re

import pytest

import moesim
from moesim.interop.launch.importing import parse_launch
from moesim.train.plan.fields import SWITCHES
from moesim.train.step import prepare

JOB = (
    "train.py --num-layers 8 --hidden-size 512 --num-attention-heads 8 --vocab-size 999 --seq-length 64 --bf16 "
    "--micro-batch-size 1 --num-experts 8 --moe-ffn-hidden-size 256 --swiglu --use-distributed-optimizer"
)
TORCHRUN = "torchrun --nproc_per_node=8"
MXFP8 = "--fp8-format e4m3 --fp8-recipe mxfp8"
FUSER = "--use-transformer-engine-op-fuser --moe-mlp-glu-interleave-size 32"


def imported(flags="", launcher=TORCHRUN):
    return parse_launch(f"{launcher} {JOB} {flags}", topology="b200")


def plan_of(scenario):
    return prepare(scenario).job.plan


@pytest.mark.parametrize(
    ("flags", "field", "value"),
    [
        ("", "permute_fusion", False),
        ("--moe-permute-fusion", "permute_fusion", True),
        ("", "loss_kernel", "plain"),
        ("--cross-entropy-fusion-impl te", "loss_kernel", "plain"),
        ("--cross-entropy-loss-fusion", "loss_kernel", "fused"),
        ("--cross-entropy-loss-fusion --moe-router-fusion", "unfused", ("upcast",)),
        ("--cross-entropy-loss-fusion --cross-entropy-fusion-impl te --moe-router-fusion", "unfused", ()),
        ("--no-rope-fusion --no-bias-swiglu-fusion", "unfused", ("activation", "rope", "router")),
        ("--moe-router-fusion --no-bias-swiglu-fusion --use-te-activation-func", "unfused", ()),
        ("--moe-router-fusion --multi-latent-attention", "unfused", ("mla_rope",)),
        ("--moe-router-fusion --multi-latent-attention --position-embedding-type rope", "unfused", ()),
        ("", "expert_kernel", "loop"),
        ("--moe-grouped-gemm", "expert_kernel", "grouped"),
        ("--recompute-granularity selective --recompute-modules moe_act", "expert_kernel", "grouped"),
        ("--moe-grouped-gemm --transformer-impl local", "expert_kernel", "loop"),
        (f"{FUSER} {MXFP8}", "expert_kernel", "fused"),
        (FUSER, "expert_kernel", "grouped"),
        (f"--use-transformer-engine-op-fuser {MXFP8}", "expert_kernel", "grouped"),
        ("--attention-backend unfused", "attention_kernel", "eager"),
        ("--use-flash-attn", "attention_kernel", "cudnn"),
        ("--use-flash-attn --transformer-impl local", "attention_kernel", "flash2"),
        ("--attention-backend flash --flash-attention-version 4", "attention_kernel", "flash4"),
        (MXFP8, "fp8_param_gather", False),
        (f"{MXFP8} --fp8-param-gather", "fp8_param_gather", True),
        ("--pipeline-model-parallel-size 2", "layout", "even"),
    ],
)
def test_flags_set_switches(flags, field, value):
    found = imported(flags)
    assert getattr(plan_of(found.scenario), field) == value
    assert not found.costly_flags


def test_the_environment_picks_the_attention_kernel():
    assert imported(launcher=f"export NVTE_FUSED_ATTN=0\n{TORCHRUN}").scenario.plan.attention_kernel == "flash2"


@pytest.mark.parametrize("flags", ["--attention-backend unfused", "--transformer-impl local"])
def test_unfused_attention_is_a_warning(flags):
    assert "without a fused kernel" in imported(flags).warnings[0]


@pytest.mark.parametrize(
    ("launcher", "binds"),
    [
        (TORCHRUN, False),
        (f"{TORCHRUN} --numa-binding node", True),
        (f"{TORCHRUN} --no-python bindpcie --cpu=node python", True),
        (f"srun --cpu-bind=cores {TORCHRUN}", False),
        (f"numactl --cpunodebind=0 {TORCHRUN}", False),
        ("srun -n 8 --cpu-bind=verbose,ldoms python", True),
        ("srun -n 8 --cpu_bind=verbose,none python", False),
        ("srun -N 1 --ntasks-per-node 8 numactl -N $((SLURM_LOCALID / 4)) python", True),
        ("srun -n 8 numactl --interleave=all python", False),
        ("mpirun -np 8 --bind-to numa python", True),
        ("mpirun -np 8 --bind-to none python", False),
    ],
)
def test_launchers_that_bind_each_rank(launcher, binds):
    scenario = imported(launcher=launcher).scenario
    assert (scenario.gpus, scenario.plan.cpu_binding) == (8, binds)


@pytest.mark.parametrize(
    "switches",
    [
        {},
        {"expert_kernel": "fused", "unfused": "none", "cpu_binding": True, "attention_kernel": "flash4"},
        {"expert_kernel": "loop", "loss_kernel": "plain", "permute_fusion": False, "fp8_param_gather": False},
        {"unfused": "activation+mla_rope+upcast", "layout": "count-embedding-and-loss", "vp": 5},
        {"zero": 0},
    ],
)
def test_flags_alone_carry_the_plan(switches):
    plan = {"global_batch": 32, "seq_len": 512, "ep": 4, "pp": 2, "precision": "mxfp8"} | switches
    model = {"base": "deepseek-v2-lite", "layers": 8}
    before = moesim.load({"model": model, "topology": "b200", "gpus": 8, "plan": plan, "routing": "natural"})
    script = moesim.export_launch(before).text
    assert "--pipeline-model-parallel-layout" not in script
    found = parse_launch(re.sub("(?m)^#.*", "", script), topology="b200")
    fields = {*SWITCHES, "layout", "vp"}
    assert plan_of(found.scenario).model_dump(include=fields) == plan_of(before).model_dump(include=fields)
    first, second = moesim.simulate(before), moesim.simulate(found.scenario)
    assert (second.step_time_s, second.peak_reserved_gib) == pytest.approx((first.step_time_s, first.peak_reserved_gib))
    assert not found.costly_flags


@pytest.mark.parametrize(
    ("switches", "message"),
    [
        ({"expert_kernel": "fused"}, "needs mxfp8"),
        ({"unfused": "norm"}, "always fuses"),
        ({"precision": "fp8", "zero": 0, "fp8_param_gather": True}, "sharded optimizer"),
        ({"framework": "torchtitan", "compile": True}, "graph trainer"),
        ({"framework": "torchtitan", "expert_kernel": "loop"}, "has dropped"),
        ({"framework": "torchtitan", "attention_kernel": "flash2"}, "attention_kernel: flash3"),
    ],
)
def test_a_switch_that_no_launch_can_set_is_an_error(switches, message):
    plan = {"global_batch": 8, "ep": 8} | switches
    scenario = moesim.load({"model": "qwen3-30b-a3b", "topology": "h100", "gpus": 8, "plan": plan})
    with pytest.raises(moesim.InputError, match=message):
        moesim.export_launch(scenario, allow_oom=True)
