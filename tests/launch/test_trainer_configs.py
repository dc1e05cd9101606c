"""The configs of DeepSpeed, Accelerate, TRL, Axolotl and LLaMA-Factory."""

import json
import random
from itertools import count, permutations

import pytest
import yaml

import moesim
from moesim import InputError
from moesim.base.units import setting
from moesim.interop.trainers.hub_names import _PRESETS, checkpoint_of
from moesim.train.plan.defaults import complete_plan

QWEN, OSS = "Qwen/Qwen3-30B-A3B", "openai/gpt-oss-20b"
TRL = {"model_name_or_path": QWEN, "dtype": "bfloat16", "per_device_train_batch_size": 2, "max_length": 2048}
AXOLOTL = {"base_model": QWEN, "sequence_len": 2048, "micro_batch_size": 2}
FACTORY = {"model_name_or_path": QWEN, "finetuning_type": "full", "per_device_train_batch_size": 2, "bf16": True}
LORA, PEFT = AXOLOTL | {"adapter": "lora", "lora_r": 4}, TRL | {"use_peft": True}
AUTO = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
ON_HOST = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
LIGER = {"plugins": ["axolotl.integrations.liger.LigerPlugin"]}


def zero(stage, **more):
    return AUTO | {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": stage, **more}}


def accelerate(kind, gpus=16, **more):
    return {"compute_environment": "LOCAL_MACHINE", "distributed_type": kind, "num_processes": gpus, **more}


def fsdp(**keys):
    return accelerate("FSDP", fsdp_config={f"fsdp_{key}": value for key, value in keys.items()})


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(hub_id):
        raise InputError(f"{hub_id} could not be fetched.")

    monkeypatch.setattr("moesim.model.load._download_config", refuse)


@pytest.fixture
def saved(tmp_path):
    numbers = count()

    def save(document, name=None):
        (path := tmp_path / (name or f"file{next(numbers)}")).parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(document, indent="\t") if "zero_optimization" in document else yaml.dump(document))
        return path

    return save


@pytest.fixture
def imported(saved):
    def run(*documents, gpus=16, changes=()):
        return moesim.import_launch([saved(each) for each in documents], gpus, "h100", changes)

    return run


def resolved(found):
    scenario = found.scenario
    return complete_plan(scenario.plan, scenario.model, scenario.topology, scenario.gpus)


CASES = [
    ([{"model_name_or_path": QWEN}], "global_batch=128 seq_len=1024 zero=0 recompute=full master_weights=true"),
    ([TRL],
     "master_weights=false optimizer_precision=bf16 grad_precision=bf16 loss_kernel=chunked attention_kernel=sdpa"),
    ([TRL | {"torch_dtype": "bfloat16", "model_name_or_path": OSS}], "loss_kernel=plain attention_kernel=eager"),
    ([TRL | {"gradient_accumulation_steps": 3}, zero(2)],
     "framework=deepspeed zero=2 global_batch=96 dp_overlap=false"),
    ([TRL, zero(3, **ON_HOST)], "offload=optimizer+parameters master_weights=true"),
    ([TRL, zero(2, **ON_HOST)], "offload=optimizer"),
    ([TRL, zero(3, offload_optimizer={"device": "cpu", "ratio": 0.3})], "offload_share=0.3"),
    ([TRL | {"optim": "adamw_bnb_8bit"}, zero(3)], "optimizer_precision=int8"),
    ([TRL | {"optim": "adamw_bnb_8bit"}, zero(3, **ON_HOST)], "optimizer_precision=fp32"),
    ([TRL, zero(1) | {"optimizer": {"type": "Muon", "params": {"lr": "auto"}}}], "optimizer=muon"),
    ([TRL, accelerate("DEEPSPEED")], "framework=deepspeed zero=2"),
    ([TRL, accelerate("MULTI_GPU", mixed_precision="no")], "zero=0"),
    ([TRL, fsdp(version=2)], "zero=3 fsdp=16 master_weights=true"),
    ([TRL, fsdp(version=2, reshard_after_forward=False)], "zero=2 fsdp=16"),
    ([TRL, fsdp(sharding_strategy="HYBRID_SHARD", offload_params=True)], "fsdp=8 offload=optimizer+parameters"),
    ([TRL, fsdp(sharding_strategy=3)], "zero=0"),
    ([TRL | {"gradient_checkpointing": False}, fsdp(activation_checkpointing=True)], "recompute=full"),
    ([TRL | {"fsdp": "shard_grad_op auto_wrap"}], "zero=2"),
    ([TRL, fsdp() | {"parallelism_config": {"parallelism_config_cp_size": 2}}], "cp=2 global_batch=16"),
    ([TRL | {"packing": True, "attn_implementation": "kernels-community/flash-attn3"}],
     "packed=true attention_kernel=flash3"),
    ([TRL | {"packing": True, "packing_strategy": "wrapped"}], "packed=false"),
    ([TRL | {"use_liger_kernel": True}], "unfused=cast+mla_rope+router"),
    ([TRL | {"model_init_kwargs": {"experts_implementation": "eager"}}], "expert_kernel=loop"),
    ([PEFT | {"dtype": None}], "lora_rank=16 lora_targets=attention base_weights=fp32"),
    ([PEFT | {"load_in_4bit": True, "lora_target_modules": "all-linear"}],
     "base_weights=int4 quantized_experts=false lora_targets=with-experts"),
    ([PEFT | {"model_name_or_path": f"{QWEN}-FP8"}], "base_weights=fp8"),
    ([{"base_model": QWEN}], "global_batch=16 seq_len=512 recompute=none loss_kernel=plain zero=0"),
    ([AXOLOTL | {"batch_size": 8, "optimizer": "muon"}], "global_batch=128 optimizer=muon"),
    ([AXOLOTL | {"fsdp_config": {"reshard_after_forward": True}, "dp_shard_size": 8}], "fsdp=8 master_weights=false"),
    ([AXOLOTL | {"deepspeed": zero(3), "context_parallel_size": 4}], "zero=3 cp_comm=a2a global_batch=8"),
    ([AXOLOTL | {"expert_parallel_size": 8, "expert_parallel_backend": "deep_ep"}],
     "ep=8 dispatcher=deepep global_batch=32"),
    ([AXOLOTL | {"activation_offloading": True}], "offload=activations recompute=full"),
    ([LORA | {"activation_offloading": True, "gradient_checkpointing": True}], "offload=activations recompute=none"),
    ([AXOLOTL | {"plugins": ["axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"]}], "loss_kernel=chunked"),
    ([AXOLOTL | LIGER | {"liger_rope": True, "liger_cross_entropy": True}],
     "loss_kernel=fused unfused=activation+cast+mla_rope+norm+router"),
    ([LORA | {"adapter": "qlora", "lora_target_linear": True}], "base_weights=int4 lora_targets=all-linear"),
    ([LORA | {"adapter": "qlora", "quantize_moe_experts": True}], "base_weights=int4 quantized_experts=true"),
    ([{"model_name_or_path": QWEN, "dataset": "mine", "max_length": 8192, "bf16": True}], "seq_len=8192 lora_rank=0"),
    ([LORA | {"lora_target_parameters": ["mlp.experts.down_proj"]}], "lora_targets=with-experts"),
    ([LORA | {"base_model": OSS, "model_quantization_config": "Mxfp4Config"}], "base_weights=mxfp4"),
    ([{"model_name_or_path": OSS, "stage": "sft"}], "lora_rank=8 seq_len=2048 attention_kernel=flash3 recompute=full"),
    ([FACTORY | {"packing": True, "flash_attn": "fa2"}], "master_weights=true packed=false attention_kernel=flash2"),
    ([FACTORY | {"pure_bf16": True, "neat_packing": True, "use_muon": True}],
     "master_weights=false packed=true optimizer=muon"),
    (
        [FACTORY | {"pipeline_model_parallel_size": 4, "expert_model_parallel_size": 2, "apply_rope_fusion": False}],
        "framework=megatron global_batch=8 zero=0 permute_fusion=false loss_kernel=plain unfused=rope+router",
    ),
    (
        [FACTORY | {"recompute_granularity": "selective", "recompute_modules": "moe,layernorm", "neat_packing": True}],
        "recompute=layernorm+moe packed=true",
    ),
]  # fmt: skip


@pytest.mark.parametrize(("documents", "expected"), CASES)
def test_keys_and_defaults_give_the_plan(imported, documents, expected):
    found, fields = imported(*documents), dict(pair.split("=") for pair in expected.split())
    plan = resolved(found)
    assert {name: setting(getattr(plan, name)) for name in fields} == fields
    assert not found.costly_flags
    assert not found.scenario.unsupported(plan)


def test_the_order_of_files_does_not_matter(saved):
    files = [saved(each) for each in (TRL, accelerate("DEEPSPEED"), zero(3, **ON_HOST))]
    first, *others = (moesim.import_launch(order, topology="h100") for order in permutations(files))
    assert all(each.to_dict() == first.to_dict() for each in others)
    assert (first.scenario.gpus, first.scenario.plan.zero) == (16, 3)


def test_one_error_asks_for_all_that_is_open_and_the_answers_simulate(cli, saved, tmp_path):
    path, output = saved(zero(3)), tmp_path / "run.yaml"
    asked = cli("import", path)
    answers = {"model": "olmoe-1b-7b", "plan.seq_len": 512, "plan.micro_batch": 1, "plan.global_batch": 8}
    assert asked.code == 2
    assert all(word in asked.err for word in (*answers, "--gpus", "--topology"))
    options = [word for name, value in answers.items() for word in ("--set", f"{name}={value}")]
    assert cli("import", path, "--gpus", 8, "--topology", "h100", "-o", output, *options).code == 0
    assert moesim.simulate(moesim.load(output)).plan["framework"] == "deepspeed"


def test_no_truncation_leaves_the_length_open(imported):
    with pytest.raises(InputError, match=r"plan\.seq_len"):
        imported(TRL | {"max_length": None})


def test_the_gpu_count_comes_from_the_mesh_or_the_batch(imported):
    sharded = AXOLOTL | {"fsdp_config": {"offload_params": False}, "dp_shard_size": 8, "expert_parallel_size": 4}
    assert imported(sharded, gpus=None).scenario.gpus == 32
    assert "sharded over all" in " ".join(imported(sharded, gpus=8).warnings)
    sizes = {"train_batch_size": 48, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}
    assert imported(TRL, zero(2) | sizes, gpus=None).scenario.gpus == 8
    with pytest.raises(InputError, match=r"train_batch_size: 48, but .* is 96"):
        imported(TRL, zero(2) | sizes)


def test_overrides_enter_the_batch_and_the_sharding(imported):
    assert imported(TRL, changes=["plan.micro_batch=1", "plan.cp=2"]).scenario.plan.global_batch == 8
    assert resolved(imported(TRL, changes=["plan.zero=3"])).master_weights


@pytest.mark.parametrize(
    ("documents", "remedy"),
    [
        ([TRL, zero(3) | {"train_micro_batch_size_per_gpu": 4}], "plan.micro_batch=1"),
        ([TRL, zero(3), accelerate("DEEPSPEED", deepspeed_config={"zero_stage": 2})], "plan.zero=2"),
        ([TRL, zero(3), fsdp()], "plan.framework=deepspeed"),
        ([TRL | {"bf16": True}, zero(3) | {"bf16": {"enabled": False}}], "plan.precision=bf16"),
    ],
)
def test_a_conflict_names_both_files_and_can_be_settled(imported, documents, remedy):
    with pytest.raises(InputError, match=rf"file\d has .*, but .*file\d has .*--set {remedy.partition('=')[0]}="):
        imported(*documents)
    name, value = remedy.removeprefix("plan.").split("=")
    assert setting(getattr(imported(*documents, changes=[remedy]).scenario.plan, name)) == value


@pytest.mark.parametrize("place", ["configs/ds.json", "ds.json", None])
def test_a_named_deepspeed_file_is_found_or_given(saved, place):
    files = [saved(AXOLOTL | {"deepspeed": "configs/ds.json"})]
    with pytest.raises(InputError, match=r"configs/ds\.json, but there is no such file"):
        moesim.import_launch(files, 8, "h100")
    path = saved(zero(1), place)
    assert moesim.import_launch(files if place else [path, *files], 8, "h100").scenario.plan.zero == 1


@pytest.mark.parametrize(
    ("documents", "words"),
    [
        ([AXOLOTL | {"unfrozen_parameters": ["lm_head"]}], ("unfrozen_parameters", "faster")),
        ([AXOLOTL | {"rl": "dpo"}], ("rl: dpo", "slower")),
        ([TRL | {"num_generations": 8}], ("num_generations", "slower")),
        ([FACTORY | {"stage": "kto"}], ("stage: kto", "slower")),
        ([TRL, zero(2, offload_optimizer={"device": "nvme"})], ("NVMe", "slower")),
        ([TRL], ("not packed", "faster")),
        ([FACTORY | {"bf16": False}], ("FP32", "too fast")),
    ],
)
def test_what_cannot_be_said_is_in_the_file_and_on_the_terminal(cli, saved, documents, words):
    result = cli("import", *map(saved, documents), "--gpus", 8, "--topology", "h100")
    for text in (result.out, result.err):
        warnings = " ".join(text.replace("#", "").split()).split("WARNING")[1:]
        assert any(all(word in warning for word in words) for warning in warnings)


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([TRL, AXOLOTL], "only one of them"),
        ([AXOLOTL | {"gradient_acumulation_steps": 4}], "Did you mean gradient_accumulation_steps"),
        ([AXOLOTL | {"micro_batch_size": 0}], "file0: micro_batch_size is 0"),
        ([TRL, accelerate(None)], "has no distributed_type"),
        ([TRL, accelerate("MEGATRON_LM")], "cannot cost"),
        ([AXOLOTL | {"base_model": "someone/Qwen3-30B-A3B"}], "--set model="),
    ],
)
def test_bad_configs_are_errors(imported, documents, message):
    with pytest.raises(InputError, match=message):
        imported(*documents)


def test_unknown_keys_are_listed(imported):
    found = imported(TRL | {"our_own": 0, "learning_rate": 1}, zero(3, sub_group_size=0))
    assert found.costly_flags == ["our_own", "zero_optimization.sub_group_size"]


def test_a_local_checkpoint_tells_its_family_and_its_form(imported, tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"intermediate_size": 512, "vocab_size": 999, "num_local_experts": 4, "num_experts_per_tok": 2}
    config = sizes | {"model_type": "mixtral", "quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours" / "config.json").write_text(json.dumps(config))
    scenario = imported(PEFT | {"model_name_or_path": "ours", "lora_target_modules": "all-linear"}).scenario
    assert (scenario.model.experts, scenario.plan.base_weights, scenario.plan.lora_targets) == (
        4,
        "fp8",
        "with-experts",
    )


def test_only_known_names_give_presets():
    assert checkpoint_of("Qwen/Qwen3-30B-A3B-Instruct-2507") == ("qwen3-30b-a3b", None)
    assert checkpoint_of("axolotl-ai-co/gpt-oss-120b-dequantized") == ("gpt-oss-120b", None)
    assert checkpoint_of("mistral-community/Mixtral-8x22B-v0.1").preset == "mixtral-8x22b"
    others = ("Qwen/Qwen3-VL-30B-A3B-Instruct", "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", "tiny/gpt-oss-20b")
    assert not any(checkpoint_of(name).preset for name in (*others, "unsloth/gpt-oss-20b-pruned"))
    assert all(moesim.load_model(preset).name == preset for table in _PRESETS.values() for preset in table.values())


def test_damaged_values_end_in_a_plan_or_an_input_error(imported):
    rng, outcomes = random.Random(0), set()
    for _ in range(200):
        documents = json.loads(json.dumps(rng.choice(CASES)[0]))
        section = rng.choice(documents)
        while isinstance(section[key := rng.choice(list(section))], dict) and section[key] and rng.random() < 0.7:
            section = section[key]
        section[key] = rng.choice([None, "auto", "", "x", -1, 0, 3, 10**12, 0.5, True, [], [1], {"a": 1}])
        try:
            outcomes.add(imported(*documents, gpus=rng.choice([None, 1, 6, 16])).scenario.plan.framework)
        except InputError:
            outcomes.add("error")
    assert outcomes >= {"error", "transformers", "deepspeed"}


@pytest.mark.parametrize(
    ("family", "hub_id", "modules"),
    [
        ("qwen3_moe", QWEN, "all-linear"),
        ("qwen3_moe", QWEN, ["q_proj", "down_proj"]),
        ("mixtral", "mistralai/Mixtral-8x7B-v0.1", "all-linear"),
        ("gpt_oss", OSS, "all-linear"),
    ],
)
def test_experts_have_adapters_where_peft_gives_them_some(imported, family, hub_id, modules):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2)
    with pytest.importorskip("torch").device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=modules))
    on_experts = any("experts" in name for name, weight in model.named_parameters() if weight.requires_grad)
    found = imported(PEFT | {"model_name_or_path": hub_id, "lora_target_modules": modules})
    assert (found.scenario.plan.lora_targets == "with-experts") == on_experts
