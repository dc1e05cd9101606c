import shlex
import subprocess

import pytest

import moesim
from moesim.base.files import shipped
from moesim.interop.launch.importing import parse_launch
from moesim.model.load import model_presets

DENSE = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --vocab-size 999 --seq-length 64 --micro-batch-size 1"
RUN = f"torchrun --nproc_per_node=8 train.py {DENSE} --tensor-model-parallel-size"

BEYOND_MEGATRON = {
    "gemma-4-26b-a4b": "k_equals_v",
    "longcat-flash": "zero_experts",
    "mimo-v2-flash": "v_head_dim",
    "kimi-linear-48b-a3b": "decay_rank",
    "nemotron-3-nano-4b": "chunk_size",
}


def assert_round_trip(scenario, launch):
    before, after = moesim.simulate(scenario), moesim.simulate(parse_launch(launch.text).scenario)
    assert (after.step_time_s, after.peak_memory_gib) == pytest.approx((before.step_time_s, before.peak_memory_gib))


def test_random_plans_survive_export_and_import(exports):
    models = [{"base": name, "layers": 8} for name in ("deepseek-v3", "gpt-oss-20b", "llama4-maverick", "gshard")]
    for scenario, launch in exports("megatron", models, 16, ["balanced", "natural", "capacity-1.0-padded"]):
        assert_round_trip(scenario, launch)


@pytest.mark.parametrize("model", model_presets())
def test_presets_survive_export_and_import(small, model):
    scenario = small(model=model, plan__ep=None, plan__pp=2, routing="balanced", topology__nic_gbps=100)
    if model in BEYOND_MEGATRON:
        with pytest.raises(moesim.InputError, match=BEYOND_MEGATRON[model]):
            moesim.export_launch(scenario, allow_oom=True)
        return
    assert_round_trip(scenario, moesim.export_launch(scenario, allow_oom=True))


def test_bash_passes_the_exported_arguments_unchanged(small):
    launch = moesim.export_launch(small(plan__pp=2, plan__vp=2, plan__ep=8, topology__name="a\n$(exit 1)'"))
    script = 'NODE_RANK=0 MASTER_ADDR=x; torchrun() { printf "%q " "$@"; }\n' + launch.text
    words = shlex.split(subprocess.check_output(["bash", "-ec", script], text=True))
    assert words[words.index("pretrain_gpt.py") + 1 :] == launch.arguments


@pytest.mark.parametrize(
    "script",
    [
        f"A=2; TP=$((A * 2))\n{RUN} ${{TP:-1}} 2>&1 | tee log",
        f'S=big\ncase $S in\n small|tiny) TP=1;;\n big) TP=4;;\n *) TP=2;;\nesac\n{RUN} "$TP"',
        f'if [ -n "$X" ]; then TP=1; elif [[ 2 -gt 1 ]]; then TP=4; else TP=2; fi\n{RUN} $TP',
        f'CMD="{RUN} 4"\necho $CMD\nsrun bash -c "$CMD"',
        f"TP=4\nsrun bash <<END\n{RUN} $TP\nEND\n",
        f"#SBATCH -N 2\n#SBATCH --ntasks-per-node=4\nsrun python t.py {DENSE}\n  --tensor-model-parallel-size=4",
    ],
)
def test_shell_forms(script):
    scenario = parse_launch(script, topology="h100").scenario
    assert (scenario.gpus, scenario.plan.tp) == (8, 4)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"{RUN} $TP", "--var TP="),
        (f"TP=1; if grep -q a b; then TP=2; fi; {RUN} $TP", "--var TP="),
        (f"{RUN} 1 --lr 1 $MORE_ARGS", "--var MORE_ARGS="),
        (f"{RUN} 1 \\\n", "cut short"),
        (f"python t.py {DENSE}", "--gpus"),
        ("A=x\n" + "A=$A$A\n" * 60, "expand past"),
    ],
)
def test_what_the_script_does_not_settle_is_asked_for(script, message):
    with pytest.raises(moesim.InputError, match=message):
        parse_launch(script, topology="h100")


def test_nothing_is_executed(tmp_path):
    parse_launch(f"touch {tmp_path}/a; X=$(touch {tmp_path}/b)\n{RUN} 1", topology="h100")
    assert not list(tmp_path.iterdir())


def test_commands(cli, tmp_path):
    path = tmp_path / "run.yaml"
    found = cli("import", shipped("examples") / "megatron-launch.sh", "--var", "PP=4", "-o", path, "--json").json
    assert (found["scenario"]["model"], found["scenario"]["plan"]["vp"]) == ("qwen3-30b-a3b", 2)
    assert "--lr" in found["unmodelled_flags"]
    assert cli("export", path, "-o", path).code == 2
    assert "megatron has no dualpipe schedule" in cli("export", shipped("examples") / "deepseek-v3.yaml").err
