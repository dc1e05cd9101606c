"""A hint mends a typo, and never turns one real name into another."""

import pytest

from moesim.base.errors import suggest_name
from moesim.cost.dispatch import DISPATCHERS
from moesim.hardware.topology import topology_presets
from moesim.model.load import model_presets
from moesim.software.frameworks import FRAMEWORKS
from moesim.train.plan.fields import Plan


@pytest.mark.parametrize(
    ("words", "known"),
    [
        ("deepspeed", ["deepseek", "megatron"]),
        ("zero3 fsdp trl nemo axolotl unsloth torchtune megatron-deepspeed", FRAMEWORKS),
        ("h100-pcie h100-nvl v100 a10 b100 l40 gh100 mi325x aws-p5e gb200-nvl36", topology_presets()),
        ("deepseek-r1 deepseek-v3.1 llama2-70b qwen3-1.7b mistral-7b glm-4.5 kimi-k2.5", model_presets()),
        ("deepepv2 ncclep pplx", DISPATCHERS),
        ("dp sp top_p", [*Plan.model_fields, "top_k"]),
        ("fp16 fp4 nvfp4", ["bf16", "fp8", "mxfp8"]),
    ],
)
def test_another_real_name_gets_the_choices(words, known):
    for word in words.split():
        assert suggest_name(word, known) == f"Choose from: {', '.join(known)}."


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        ("megatorn", "megatron"),
        ("deepsped", "deepspeed"),
        ("Torch Titan", "torchtitan"),
        ("qwn3-30b-a3b", "qwen3-30b-a3b"),
        ("gb200_nvl72", "gb200-nvl72"),
        ("H-100", "h100"),
        ("seq_lne", "seq_len"),
        ("globel_bach", "global_batch"),
        ("hybriddep", "hybridep"),
    ],
)
def test_a_typo_gets_its_name(word, meant):
    known = [*FRAMEWORKS, *topology_presets(), *model_presets(), *DISPATCHERS, *Plan.model_fields]
    assert suggest_name(word, known) == f"Did you mean {meant}?"
