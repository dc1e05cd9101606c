"""LoRA against PEFT: what is trained, and what an adapted layer launches, moves and keeps."""

import pytest
import torch
import transformers

import moesim
from moesim.model.tasks import GroupedGemm
from moesim.train.lora import STORED_BYTES

from . import transformers_layers
from .sizes import Sizes
from .totals import assert_close, counted, job_of, model_of, needs, predicted, without

peft = pytest.importorskip("peft")

RANK = 4
SIZES = Sizes(tokens=256, hidden=256, heads=4, kv_heads=2, dense_width=512, expert_width=128, experts=8, top_k=2)
TARGETS = ["attention", "all-linear", "with-experts"]


def lora_config(module, targets):
    """By full names: given `all-linear` or `gate_proj`, PEFT adapts the routed experts of some families too."""
    linear = [name for name, each in module.named_modules() if isinstance(each, torch.nn.Linear)]
    linear = [name for name in linear if not name.endswith(("lm_head", ".gate"))]
    stacked = [name for name, each in module.named_parameters() if each.ndim == 3 and ".experts." in name]
    if targets != "with-experts":
        linear, stacked = [name for name in linear if ".experts." not in name], []
    if targets == "attention":
        linear = [name for name in linear if "self_attn" in name]
    return peft.LoraConfig(r=RANK, target_modules=linear, target_parameters=stacked or None)


@pytest.mark.parametrize("targets", TARGETS)
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("mixtral", {}),
        ("qwen3_moe", {}),
        ("gpt_oss", {}),
        ("glm4_moe", {"head_dim": 128}),
        ("deepseek_v3", {"first_k_dense_replace": 1}),
        ("deepseek_v3", {"first_k_dense_replace": 1, "q_lora_rank": None, "n_shared_experts": 2}),
    ],
)
def test_trainable_parameters_are_pefts(family, changes, targets, tmp_path):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, **changes)
    config.to_json_file(tmp_path / "config.json", use_diff=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        theirs = peft.get_peft_model(model, lora_config(model, targets)).get_nb_trainable_parameters()[0]
    plan = {"framework": "transformers", "global_batch": 8, "seq_len": 128, "lora_rank": RANK, "lora_targets": targets}
    ours = {"base": str(tmp_path / "config.json"), "mtp_layers": 0}  # transformers builds none
    document = {"model": ours, "topology": "h100", "gpus": 8, "plan": plan}
    assert moesim.simulate(moesim.load(document)).trainable_parameters == theirs


def adapting(targets, dtype):
    def adapt(layer):
        peft.inject_adapter_in_model(lora_config(layer, targets), layer)
        for parameter in layer.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(dtype)
        layer.forward = torch.autocast("cpu", torch.bfloat16)(layer.forward)

    return adapt


def lora_job(model, framework, release="latest", **plan):
    return job_of(model, SIZES, framework, release, lora_rank=RANK, recompute="none", **{"zero": 0} | plan)


@pytest.mark.parametrize(("framework", "dtype"), [("transformers", torch.float32), ("deepspeed", torch.bfloat16)])
@pytest.mark.parametrize(
    ("family", "targets", "experts", "release"),
    [
        ("qwen3", "all-linear", "grouped", "latest"),
        ("qwen3_moe", "attention", "grouped", "latest"),
        ("qwen3_moe", "attention", "loop", "latest"),
        ("qwen3_moe", "with-experts", "grouped", "latest"),
        ("qwen3_moe", "with-experts", "loop", "latest"),
        ("gpt_oss", "with-experts", "grouped", "latest"),
        ("glm4_moe", "all-linear", "grouped", "latest"),
        pytest.param("qwen3_moe", "with-experts", "loop", "2025-10", marks=needs("transformers", "4.5")),
    ],
)
def test_an_adapted_layer(family, targets, experts, release, framework, dtype):
    model = transformers_layers.model(family, SIZES)
    job = lora_job(model, framework, release, lora_targets=targets, expert_kernel=experts)
    kernel = {"grouped": "grouped_mm", "loop": "eager"}[experts]
    count = transformers_layers.block(family, SIZES, kernel, adapt=adapting(targets, dtype))
    theirs = counted(count) | {"backward flops": count.flops("backward")}  # with the adapters' batched products
    ours = predicted(without(job.blocks[1], "wait for tokens"), job.local_experts)
    # GLM's router works in FP32 and picks among groups, in more steps than the softmax routers that were counted.
    limits = (0.15, 0.12, 0.06) if family == "glm4_moe" else (0.03, 0.05, 0.03)
    assert_close(ours, theirs, flops=0.001, peak=0.2, **dict(zip(("launches", "bytes", "saved"), limits, strict=True)))


def expert_products(framework, **plan):
    job = lora_job(model_of(SIZES, "moe"), framework, lora_targets="with-experts", **plan)
    up = next(op for op in job.blocks[1].operators if op.name == "expert up")
    return [task[:2] for task in up.forward if isinstance(task, GroupedGemm)], up.parameters * job.local_experts


def test_other_frameworks_run_two_narrow_grouped_gemms_and_megatrons_experts_share_theirs():
    inputs, outputs = SIZES.hidden, 2 * SIZES.expert_width
    base, one = [(inputs, outputs)], RANK * (inputs + outputs)
    narrow = [*base, (inputs, RANK), (RANK, outputs)]
    assert expert_products("transformers") == (base, SIZES.experts * one)
    assert expert_products("fsdp2") == (narrow, SIZES.experts * one)
    assert expert_products("megatron") == (narrow, one)


@pytest.mark.parametrize("kernel", ["plain", "chunked"])
def test_a_frozen_head_needs_no_room_for_its_gradient(kernel):
    model = model_of(SIZES, "dense")
    trained = job_of(model, SIZES, "transformers", "latest", loss_kernel=kernel).blocks[-1]
    frozen = lora_job(model, "transformers", loss_kernel=kernel).blocks[-1]
    head, loss = (
        a.scratch_bytes - b.scratch_bytes for a, b in zip(trained.operators[-2:], frozen.operators[-2:], strict=True)
    )
    gradient = 2 * SIZES.vocab * SIZES.hidden
    assert (head, loss) == (gradient, gradient if kernel == "chunked" else 0)


def stored_bytes(module):
    tensors = [each for name, each in module.state_dict().items() if "bias" not in name]
    return sum(each.numel() * each.element_size() for each in tensors)


def test_fp8_weights_are_stored_as_transformers_stores_them():
    from transformers.integrations.finegrained_fp8 import FP8Linear

    assert stored_bytes(FP8Linear(256, 512, block_size=(128, 128))) == 256 * 512 * STORED_BYTES["fp8"]
