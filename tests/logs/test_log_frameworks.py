import pytest

import moesim
from moesim.base.files import confined_to, shipped
from moesim.interop.launch.importing import parse_launch

from . import log_texts as texts

H100 = {"topology": "h100"}
SCRIPT = """torchrun --nnodes 8 --nproc-per-node 8 pretrain_gpt.py --num-layers 32 --hidden-size 4096 \
--ffn-hidden-size 14336 --num-attention-heads 32 --group-query-attention --num-query-groups 8 --disable-bias-linear \
--swiglu --untie-embeddings-and-output-weights --position-embedding-type rope --vocab-size 32000 --num-experts 8 \
--moe-grouped-gemm --moe-token-dispatcher-type alltoall --tensor-model-parallel-size 2 --sequence-parallel \
--pipeline-model-parallel-size 4 --num-layers-per-virtual-pipeline-stage 4 --expert-model-parallel-size 8 \
--expert-tensor-parallel-size 1 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --bf16 \
--global-batch-size 256 --micro-batch-size 1 --seq-length 4096 --attention-backend fused"""


@pytest.mark.parametrize(
    ("text", "lacks"),
    [
        (texts.megatron, {}),
        (texts.bridge_yaml, {}),
        (texts.bridge_summary, {"plan.seq_len": 4096}),
        (texts.nemo, {"plan.attention_kernel": "cudnn"}),
    ],
)
def test_a_log_gives_the_scenario_of_its_script(read, text, lacks):
    run = read(text())
    logged = run.scenario(H100 | lacks | {"plan.release": None, "plan.cpu_binding": False})
    assert logged.document == parse_launch(SCRIPT, topology="h100").scenario.document
    assert logged.document["model"] == "mixtral-8x7b"
    assert run.step_time_s == 5.0


def test_megatrons_measurements(read):
    timers = "(min, max) time across ranks (ms):\n    forward-backward ..........: (4000.00, {:.2f})\n"
    text = texts.arguments() + "    model-and-optimizer-setup ......: (1.00, 2.00)\n"
    for number, ms in enumerate(texts.TIMES_MS, 1):
        text += texts.iteration(number, ms) + timers.format(ms - 100)
    run = read(text + texts.memory().rstrip() + texts.memory(8, 52224.0, 60000.0))
    assert (run.warmup_steps, run.steps_used, run.step_times_s[0]) == (2, 7, 30.0)
    assert run.step_time_spread_s == pytest.approx(5.075 - 4.975)
    assert (run.peak_allocated_gib, run.peak_reserved_gib) == (51, 60)
    assert run.timers_s == {"forward-backward": 4.9}


def test_bridge_reports_decimal_gigabytes(read):
    run = read(texts.bridge_yaml())
    assert (run.peak_allocated_gib, run.peak_reserved_gib) == pytest.approx((50, 60), abs=1e-3)
    assert run.allocator_retries == 3


def test_bridge_layouts_and_enums(read):
    stages = [["embedding", *["decoder"] * 7], ["decoder"] * 9, ["decoder"] * 9, [*["decoder"] * 7, "loss"]]
    scopes = [texts.enum("CudaGraphScope", 2), texts.enum("CudaGraphScope", 5)]
    text = texts.bridge_yaml(
        pipeline_model_parallel_layout=stages, cuda_graph_impl="transformer_engine", cuda_graph_scope=scopes
    )
    plan = read(text).document["plan"]
    assert plan["layout"] == "Et*7|t*9|t*9|t*7L"
    assert plan["cuda_graphs"] == ["attn", "moe_router"]


def test_nemo_2_tells_the_degrees_and_asks_for_the_model(read):
    run = read(texts.nemo2())
    assert [sentence.partition("--set ")[2].partition("=")[0] for sentence in run.missing] == [
        "model",
        "topology",
        "plan.seq_len",
    ]
    scenario = run.scenario(["model=mixtral-8x7b", "topology=h100", "plan.seq_len=4096"])
    plan = scenario.plan
    assert (scenario.gpus, plan.tp, plan.pp, plan.ep, plan.micro_batch, run.step_time_s) == (64, 2, 4, 4, 2, 5.0)


def test_megatron_deepspeed(read):
    fork = {"deepspeed": True, "expert_interval": 2, "topk": 1, "moe_expert_parallel_size": 4, "zero_stage": 1.0}
    zero = "[INFO] [config.py:991:print]   zero_optimization_stage ...... 0\n"
    scenario = read(texts.arguments(num_experts=[16], **fork) + zero).scenario(H100)
    assert (scenario.model.experts, scenario.model.top_k, scenario.plan.ep, scenario.plan.zero) == (16, 1, 4, 0)
    assert list(scenario.model.moe_layer_ids) == list(range(1, 32, 2))
    assert read(texts.arguments(num_experts=[1], **fork)).scenario(H100).model.experts == 0


def test_torchtitan(read):
    run = read(texts.torchtitan("Applied full activation checkpointing to the model"))
    scenario = run.scenario()
    plan = scenario.plan
    assert (run.document["model"], run.document["topology"], scenario.gpus) == ("llama3-8b", "h100", 16)
    assert (plan.pp, plan.vp, plan.fsdp, plan.micro_batch, plan.recompute) == (2, 2, 4, 2, ("full",))
    assert (run.step_time_s, run.peak_reserved_gib, run.peak_allocated_gib) == (64 * 2048 / 16 / 4096, 70.25, None)
    assert moesim.simulate(scenario).step_time_s > 0


def test_torchtitan_by_tokens(read):
    run = read(texts.torchtitan_by_tokens())
    plan = run.scenario(H100).plan
    assert (run.document["model"], run.step_time_s) == ("qwen3-30b-a3b", 4.0)
    assert (plan.global_batch, plan.micro_batch, plan.ep, plan.master_weights) == (32, 2, 8, False)


def test_a_model_of_another_size_is_not_taken_for_a_preset(read):
    run = read(texts.torchtitan_by_tokens().replace("30,532", "20,532"))
    assert "model" not in run.document
    assert "--set model=" in run.missing[0]


def test_a_model_outside_moesim_leaves_the_rest(read):
    run = read(texts.megatron(experimental_attention_variant="novel"))
    assert (run.document["model"]["layers"], run.document["plan"]["ep"], run.step_time_s) == (32, 8, 5.0)
    with pytest.raises(moesim.InputError, match=r"(?s)a step of 5 s.*novel.*--set model="):
        run.scenario(H100)
    assert run.scenario(H100 | {"model": "mixtral-8x7b"}).plan.vp == 2


def test_partial_recomputation_is_asked_about(read):
    run = read(texts.megatron(recompute_granularity="full", recompute_method="block", recompute_num_layers=2))
    assert "--set plan.recompute=full" in run.missing[0]
    assert run.scenario(H100 | {"plan.recompute": "none"}).plan.recompute == ()


def test_mlperf_asks_for_the_plan(read):
    run = read(texts.mlperf())
    assert (run.document["topology"], run.document["plan"]["global_batch"], run.step_time_s) == ("b200", 256, 5.0)
    assert "gpus" not in run.document
    assert run.scenario(["model=llama3-8b", "gpus=64", "plan.tp=1", "plan.micro_batch=1"]).plan.seq_len == 4096


def test_import_takes_a_log(log_file, cli):
    path = str(log_file(texts.megatron(moe_router_pre_softmax=True)))
    with pytest.raises(moesim.InputError, match="--set topology=h100"):
        moesim.import_launch(path)
    found = cli("import", path, "--topology", "h100", "--json").json
    assert (found["scenario"]["gpus"], found["measured"]["step_time_s"]) == (64, 5.0)
    assert found["unmodelled_flags"] == ["--moe-router-pre-softmax"]


def test_validate_takes_a_log(log_file, read):
    changes = {"topology.nic_gbps": 100}
    (row,) = moesim.validate(log_file(texts.megatron()), "h100", overrides=changes).rows
    assert row["measured"] == {"step_time_s": 5.0, "peak_allocated_gib": 50, "peak_reserved_gib": 60}
    expected = moesim.simulate(read(texts.megatron()).scenario(H100 | changes))
    assert row["predicted"]["step_time_s"] == pytest.approx(expected.step_time_s)


def test_overrides_need_a_log():
    with pytest.raises(moesim.InputError, match="--set changes"):
        moesim.validate(shipped("validation") / "runs.csv", overrides=["plan.tp=2"])


def test_an_uploaded_log_is_sent_to_the_command_line(log_file, tmp_path):
    with confined_to(tmp_path), pytest.raises(moesim.InputError, match="command line"):
        moesim.validate(log_file(texts.megatron()), "h100")
