"""Whole scripts: the job is the one that bash would start, or all that is unknown is asked for."""

import re
from pathlib import Path

import pytest

from moesim import InputError, import_launch
from moesim.base.files import shipped
from moesim.interop.launch.importing import parse_launch

SCRIPTS = Path(__file__).parents[1] / "fixtures" / "scripts"
MODEL = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --vocab-size 999 --seq-length 64 --micro-batch-size 1"
RUN = f"torchrun --nproc_per_node=8 train.py {MODEL} --tensor-model-parallel-size"


def imported(name, **options):
    return import_launch(SCRIPTS / name, **{"topology": "h100"} | options).scenario


def asked(action, *arguments, **options):
    with pytest.raises(InputError, match="does not tell") as error:
        action(*arguments, **{"topology": "h100"} | options)
    assert str(error.value).isprintable()
    return set(re.findall(r"--var (\w+)=VALUE", str(error.value)))


@pytest.mark.parametrize(
    ("name", "options", "gpus", "pp", "ep"),
    [
        ("heredoc.sh", {"gpus": 64}, 64, 1, 8),
        ("backtick-eval.sh", {"variables": {"N": "8"}}, 64, 1, 8),
        ("submitter.sh", {"topology": None}, 16, 4, 4),
        ("submitter.sh", {"arguments": ["--tp=2", "--nodes", "8"]}, 64, 4, 4),
    ],
)
def test_sizes(name, options, gpus, pp, ep):
    scenario = imported(name, **options)
    assert (scenario.gpus, scenario.plan.pp, scenario.plan.ep) == (gpus, pp, ep)


@pytest.mark.parametrize(
    ("before", "line", "pp", "ep"),
    [
        ("SEQ_LEN=", "((EP*=2))", 2, 16),
        ("SEQ_LEN=", "(EP=2; echo x)", 2, 8),
        ("PP=", "source ./job.env", 4, 4),
        ("SEQ_LEN=", "#SBATCH --nodes=16", 2, 8),
        ("export", "##SBATCH --nodes=8", 2, 8),
    ],
)
def test_a_line_added_to_the_example(before, line, pp, ep):
    text = (shipped("examples") / "megatron-launch.sh").read_text().replace(before, f"{line}\n{before}", 1)
    scenario = parse_launch(text, path=SCRIPTS / "example.sh").scenario
    assert (scenario.gpus, scenario.plan.pp, scenario.plan.ep) == (32, pp, ep)


def test_older_flags_mean_what_they_do_to_megatron():
    assert imported("recompute-both.sh").plan.recompute == ("core_attn",)
    model = imported("limited-devices.sh").model
    assert (model.groups, model.top_groups) == (64, 4)
    plan = parse_launch(f"{RUN} 1 --num-experts 8 --moe-layer-recompute", topology="h100").scenario.plan
    assert set(plan.recompute) == {"core_attn", "moe"}


def test_all_unknowns_are_asked_for_at_once_and_the_answers_suffice(cli):
    answers = {"PLACE": "cluster", "SIZE": "small", "BATCH": "64", "TP": "2", "EP": "4", "PRECISION": "fp8"}
    answers |= {"RECOMPUTE": "sel", "GPUS_PER_NODE": "8"}
    assert asked(imported, "positional.sh") == set(answers)
    scenario = imported("positional.sh", variables=answers)
    assert (scenario.gpus, scenario.plan.tp, scenario.plan.ep, scenario.plan.precision) == (16, 2, 4, "fp8")
    result = cli(
        "import", SCRIPTS / "positional.sh", "--topology=h100", "--args=cluster small 64 2 4 fp8 sel", "--json"
    )
    assert result.json["scenario"]["plan"] == scenario.document["plan"]
    with pytest.raises(InputError, match="exits at line 34"):
        imported("positional.sh", variables=answers | {"SIZE": "huge"})


@pytest.mark.parametrize(
    ("script", "answers"),
    [
        (f"{RUN} $(nproc)", {"output_of_nproc": "4"}),
        (f"{RUN} $1", {"1": "4"}),
        (f"TP=1; read TP < file; {RUN} $TP", {"TP": "4"}),
        (f"TP=1; for f in *.bin; do ((TP++)); done; {RUN} $TP", {"TP": "4"}),
        (f"TP=1; f() {{ [ -d x ] && return; TP=2; }}; f; {RUN} $TP", {"TP": "4"}),
        (f"[ -f x ] && A=(--swiglu); {RUN} 4 ${{A[@]}}", {"result_of_f_x": "true"}),
        (f"if [ $BIG = 1 ]; then {RUN} 4; else {RUN} 2; fi", {"BIG": "1"}),
        (f"{RUN} 4 --log-throughput $MORE --save $OUT", {"MORE": ""}),
        (f"source mamba_sizes.sh; . ~/.bashrc; {RUN} ${{TP:-2}}", {"TP": "4"}),
        (f"export $(xargs < .env); {RUN} ${{TP:-2}}", {"TP": "4"}),
        (f"TP=1; read -r A TP <<< '1 2 3'; {RUN} $TP", {"TP": "4"}),
        (f"echo TP=2 > a.env; sed -i s/2/4/ ./a.env; . a.env; {RUN} $TP", {"TP": "4"}),
        (f"TP=1; [ -f a.env ] || echo TP=2 > a.env; . a.env; {RUN} $TP", {"TP": "4"}),
        (f"TP=1; echo $SETTING > a.env; . a.env; {RUN} $TP", {"TP": "4"}),
        (f"torchrun $WHERE train.py {MODEL} --tensor-model-parallel-size 4", {"WHERE": "--nproc-per-node 8"}),
        ("torchrun --nproc-per-node 8 pretrain_gpt.py $ALL", {"ALL": f"{MODEL} --tensor-model-parallel-size 4"}),
    ],
)
def test_what_is_not_followed_is_asked_for(script, answers):
    assert asked(parse_launch, script) == set(answers)
    assert parse_launch(script, topology="h100", variables=answers).scenario.plan.tp == 4


@pytest.mark.parametrize(
    "script",
    [
        f"TP=2; bash -c '{RUN} ${{TP:-4}}'",
        f'. ~/.bashrc; source activate x; source "$V/bin/activate"; {RUN} ${{TP:-4}}',
        f"TP=4 bash -c '{RUN} ${{TP:-2}}'",
        f"for sizes in '1 4'; do read -r PP TP <<< $sizes; done; {RUN} $TP",
        f"IFS=, read -ra SIZES <<< 1,4; {RUN} ${{SIZES[1]}}",
        f"A=(1 2); printf -v 'A[1]' 4; {RUN} ${{A[1]}}",
        f'TP=1; run() {{ "$@"; }}; run export TP=4; {RUN} $TP',
        f"TP=1; command unset TP; {RUN} ${{TP:-4}}",
        f"TP=1; f() {{ TP=$((TP * 4)); }}; time f; unset -f f; f; {RUN} $TP",
        f"TP=1; set -euo pipefail; false | true || TP=4; set +o pipefail; false | true || TP=2; {RUN} $TP",
        f"exec {RUN} 4\n{RUN} 2",
        f"echo TP=2 > a.env; echo TP=4 > b.env; mv b.env a.env; . a.env; {RUN} $TP",
        f"{RUN} 4 --data-path 0.3 $CODE 0.7 $WEB",
        f"cat <<END | sbatch\n{RUN} $((2 * 2))\nEND",
        f"while true; do {RUN} 4 && break; sleep 1; done",
        f'[ -z "$DATA" ] && {{ echo no data; exit 1; }}\n{RUN} > log 4 --data-path $DATA',
        f'set -- -t 4; while getopts "t:" o; do case $o in t) TP=$OPTARG;; esac; done; {RUN} $TP',
        f'unused() {{ {RUN} 2; }}\nA="$A --swiglu"\n{RUN} 4 $A\nexit\n{RUN} 1',
        f"TP=4\r\n{RUN} \\\r\n  $TP # é\r\n",
    ],
)
def test_forms(script):
    assert parse_launch(script, topology="h100").scenario.plan.tp == 4


def test_what_a_script_writes_replaces_the_file_of_an_earlier_run(tmp_path):
    (tmp_path / "job.sh").write_text(f"{RUN} 2")
    (tmp_path / "site.env").write_text("TP=2\n")

    def tp(text):
        return parse_launch(text, topology="h100", path=tmp_path / "run.sh").scenario.plan.tp

    assert tp(f"cat > job.sh <<END\n{RUN} 4\nEND\n./job.sh") == 4
    assert tp(f"rm job.sh; echo {RUN} 4 >> job.sh; bash $PWD/job.sh") == 4
    assert tp(f"echo '((TP *= 2))' >> site.env; . site.env; {RUN} $TP") == 4
    for change in ("python sizes.py > site.env", "cp /site/big.env site.env", "rm site.env; python sizes.py"):
        with pytest.raises(InputError, match="--var TP="):
            tp(f"{change}; . site.env; {RUN} $TP")


def test_a_missing_sourced_file_may_set_anything(cli, tmp_path):
    (path := tmp_path / "run.sh").write_text(f"PP=2\n. ./site.env\n{RUN} ${{TP:-4}} --pipeline-model-parallel-size $PP")
    assert asked(import_launch, path) == {"TP", "PP"}
    assert cli("import", path, "--topology=h100", "--skip-unread", "--json").json["scenario"]["plan"]["tp"] == 4
    (settings := tmp_path / "site.env").write_text("PP=4 TP=2")
    assert import_launch(path, topology="h100").scenario.plan.pp == 4
    assert cli("import", path, "--topology=h100", "-o", settings, "--overwrite").code == 2


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"{RUN} 1".replace("train.py", "pretrain_bert.py"), "not BERT"),
        (f"{RUN} 1".replace("train.py", "$ROOT/pretrain_t5.py"), "not BERT"),
        (f"{RUN} 1 \\\n  # --swiglu \\\n  --bf16", "line 3 starts with --bf16"),
        (f"for TP in 1 2; do {RUN} $TP; done", "2 different"),
        (f'if true; then\n{RUN} "1', "syntax"),
        ("f() { f; }; f", "nested"),
        (
            f"echo {RUN} 1 > job.sh; sed -i 's/size 1/size 4/' job.sh; bash job.sh",
            "job.sh, which is missing or is changed",
        ),
        (f"shopt -s nocasematch; {RUN} 1", "nocasematch"),
        (f"[ -f .env ] && . .env; {RUN} ${{TP:-4}}", "--skip-unread"),
        (f"TP=4; [ -f .env ] && . .env; {RUN} $TP", "--skip-unread"),
        pytest.param(")" * 20_000, "too tangled", id="brackets"),
        pytest.param("a\n" * 40_000, "too many words", id="words"),
        pytest.param("a|" * 8_000, "expand past", id="pipes"),
        ("echo {1..999999999}", "expand past"),
    ],
)
def test_errors(script, message):
    with pytest.raises(InputError, match=message):
        parse_launch(script, topology="h100")


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --nnode 4 --nproc_per_node 8",
        "torchrun --nnodes=4 --nproc=8",
        "export PET_NNODES=4 PET_NPROC_PER_NODE=2; torchrun --nproc-per-node 8",
    ],
)
def test_the_ways_in_which_torchrun_takes_its_sizes(launcher):
    assert parse_launch(f"{launcher} train.py {MODEL}", topology="h100").scenario.gpus == 32


@pytest.mark.parametrize("launcher", ["accelerate launch", "$LAUNCHER", "bash inside.sh"])
def test_one_task_for_a_node_of_gpus_does_not_tell_the_ranks(launcher):
    with pytest.raises(InputError, match="--gpus"):
        parse_launch(f"#SBATCH -N 4 --gres=gpu:8 --ntasks-per-node=1\nsrun {launcher} a.py {MODEL}", topology="h100")
