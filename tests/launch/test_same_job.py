"""An import is the script's job, or says how it is not."""

import pytest

from moesim import InputError, export_launch
from moesim.interop.launch.importing import parse_launch
from moesim.interop.launch.spelling import megatron_flag_names

RUN = (
    "torchrun --nproc_per_node=8 train.py --num-layers 8 --hidden-size 512 --num-attention-heads 8 --vocab-size 999 "
    "--seq-length 64 --micro-batch-size 1 --global-batch-size 16 --num-experts 8 --pipeline-model-parallel-size 2"
)
VIRTUAL = "--num-layers-per-virtual-pipeline-stage"


def imported(flags, *changes):
    return parse_launch(f"{RUN} {flags}", topology="h100", overrides=changes)


def recomputing(method, layers, more=""):
    return f"--recompute-granularity full --recompute-method {method} --recompute-num-layers {layers} {more}"


@pytest.mark.parametrize(
    "flags", [("block", 4), ("block", 2, f"{VIRTUAL} 2"), ("uniform", 1), ("uniform", 2, f"{VIRTUAL} 1")]
)
def test_recomputing_each_layer_is_full(flags):
    assert imported(recomputing(*flags)).scenario.plan.recompute == ("full",)


@pytest.mark.parametrize("flags", [("block", 3), ("block", 1, f"{VIRTUAL} 2"), ("uniform", 2)])
def test_other_recomputation_is_an_error_until_it_is_set(flags):
    with pytest.raises(InputError, match=r"--set plan\.recompute=none"):
        imported(recomputing(*flags))
    assert imported(recomputing(*flags), "plan.recompute=none").scenario.plan.recompute == ()
    assert imported(recomputing(*flags), "plan.recompute=full").scenario.plan.recompute == ("full",)


def test_a_script_without_a_precision_warns_even_when_piped(cli, tmp_path):
    (tmp_path / "run.sh").write_text(RUN)
    result = cli("import", tmp_path / "run.sh", "--topology", "h100")
    assert result.out.startswith("# WARNING")
    assert "FP32" in result.err
    assert imported("--bf16").warnings == imported("--fp16").warnings == ()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("expert-model-paralel-size 4", "expert-model-parallel-size"),
        ("expert_model_parallel_size 4", "expert-model-parallel-size"),
        ("expert-model-parallel 4", "expert-model-parallel-size"),
        ("model-tensor-parallel-size 2", "tensor-model-parallel-size"),
        ("swigul", "swiglu"),
        ("BF16", "bf16"),
        ("moe-permute-fusoin", "moe-permute-fusion"),
    ],
)
def test_a_misspelt_flag_is_an_error(typed, meant):
    with pytest.raises(InputError, match=f"Did you mean --{meant}\\?"):
        imported(f"--{typed}")


def test_real_flags_are_never_taken_for_misspellings():
    errors = []
    for name in sorted(megatron_flag_names())[::7]:
        try:
            imported(f"--bf16 --{name} 1")
        except InputError as error:
            errors.append(str(error))
    assert not [error for error in errors if "Megatron has no" in error]


def test_unmodelled_flags_are_sorted_by_effect():
    found = imported(
        "--lr 1 --optimizer sgd --no-rope-fusion --fp32-residual-connection --hidden-dropout 0.0 --our-own-flag"
    )
    assert [note.partition(": ")[2] for note in found.flag_notes()] == [
        "--optimizer --fp32-residual-connection",
        "--our-own-flag",
        "--lr",
    ]


def test_the_rank_order_travels_as_megatrons_flag():
    scenario = imported("--use-tp-pp-dp-mapping").scenario
    assert scenario.plan.rank_order == "tp-cp-ep-pp-dp"
    assert "--use-tp-pp-dp-mapping" in export_launch(scenario).arguments
    assert "--use-tp-pp-dp-mapping" not in export_launch(imported("").scenario).arguments
