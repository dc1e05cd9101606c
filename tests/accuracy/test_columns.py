import random
from pathlib import Path

import pytest

import moesim
from moesim.accuracy.rows import read_rows
from moesim.accuracy.runs import written_scenario
from moesim.train.plan.fields import Plan

LONG_NAMES = Path(__file__).parents[1] / "fixtures/tables/long-column-names.csv"
RUN = {"model": "qwen3-30b-a3b", "topology": "h100", "gpus": 64, "global_batch": 512}
GEMM = {"gpu": "h100", "m": 8, "n": 8, "k": 8}
ATTENTION = {"gpu": "h100", **dict.fromkeys(("batch", "seq_len", "heads", "kv_heads", "qk_dim", "v_dim"), 8)}
COLLECTIVE = {"topology": "h100", "gpus": 8, "op": "alltoall", "bytes_per_rank": 1024}
SIZES = {"gpus": 64, "global_batch": 512, "micro_batch": 7, "seq_len": 2048, "tp": 2, "cp": 3, "pp": 4, "ep": 8}
HEADERS = {
    "megatron": "world-size --global-batch-size --micro-batch-size --seq-length --tensor-model-parallel-size "
    "--context-parallel-size --pipeline-model-parallel-size --expert-model-parallel-size",
    "nemo": "num_gpus model.global_batch_size data.micro_batch_size model.encoder_seq_length "
    "trainer.strategy.tensor_model_parallel_size model.context_parallel_size model.pipeline_model_parallel_size "
    "model.expert_model_parallel_size",
    "torchtitan": "ngpus training.global_batch_size parallelism.pipeline_parallel_microbatch_size training.seq_len "
    "parallelism.tensor_parallel_degree context_parallel_degree pipeline_parallel_degree expert_parallel_degree",
    "short": "#GPUs GBS MBS SeqLen TP cp_size plan.pp EP-degree",
}


@pytest.fixture
def read(tmp_path):
    def read(cells):
        (tmp_path / "t.csv").write_text(f"{','.join(cells)}\n{','.join(map(str, cells.values()))}\n")
        return read_rows([tmp_path / "t.csv"])[0][0]

    return read


def test_long_names_are_predicted_as_the_short_ones(tmp_path):
    text = LONG_NAMES.read_text()
    for word in ("tensor", "pipeline", "expert"):
        text = text.replace(f"{word}_model_parallel_size", f"{word[0]}p")
    (tmp_path / "short.csv").write_text(text)
    rows = moesim.validate(LONG_NAMES).rows
    assert [[row["plan"][name] for name in ("tp", "pp", "ep")] for row in rows] == [[1, 2, 8], [2, 1, 16]]
    assert rows == moesim.validate(tmp_path / "short.csv").rows


@pytest.mark.parametrize("style", HEADERS)
def test_each_framework_s_spellings_are_read(read, style):
    labels = {"model": "qwen3-30b-a3b", "topology": "h100"}
    assert read(labels | dict(zip(HEADERS[style].split(), SIZES.values(), strict=True))).inputs == (
        read(labels | SIZES).inputs
    )


@pytest.mark.parametrize(
    ("column", "cell", "field", "value"),
    [
        ("expert_tensor_parallel_size", "2", "etp", 2),
        ("virtual_pipeline_model_parallel_size", "3", "vp", 3),
        ("virtual_pipeline_model_parallel_size", "None", "vp", 1),
        ("recompute_granularity", "selective", "recompute", ("core_attn",)),
        ("activation_checkpoint.mode", "selective", "recompute", ("selective",)),
        ("pipeline_parallel_schedule", "Interleaved1F1B", "schedule", "interleaved"),
        ("moe_token_dispatcher_type", "allgather", "dispatcher", "allgather"),
        ("micro_bsz", "2", "micro_batch", 2),
        ("overlap_grad_reduce", "False", "dp_overlap", False),
    ],
)
def test_a_framework_s_values_keep_their_meaning(read, tmp_path, column, cell, field, value):
    row = read(RUN | {column: cell})
    plan = written_scenario(row.inputs, row.topology, tmp_path).plan
    assert (getattr(plan, field), field in plan.model_fields_set) == (value, True)


def test_other_tables_read_their_usual_spellings(read):
    assert read(GEMM | {"Precision": "fp8"}).inputs.dtype == "fp8"
    layer = {"gpu": "h100", "hidden_size": 8, "moe_intermediate_size": 8, "num_experts": 2, "topk": 1, "tokens": 2}
    row = read(layer | {"tokens_per_expert": "1 1", "expert_parallel_size": 2})
    assert (row.kind.name, row.inputs.ep) == ("ep_layer", 2)


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        (RUN, "dp data_parallel_shard_degree local_batch_size grad_accum_steps numMicroBatches num_nodes fp8"),
        (RUN, "num_layers_per_virtual_pipeline_stage recompute_num_layers sequence_parallel_size rollout.tp_size"),
        (RUN, "moe_expert_capacity_factor use_distributed_optimizer optimizer_cpu_offload hidden_size nic_gbps"),
        (RUN, "expert_model_paralel_size step_time_ms"),
        (
            RUN,
            "exprt_paralel bsz maxlen block_size tokens_per_step num_devices hosts dist_opt dualpipe d_model 专家并行",
        ),
        (GEMM, "batch trans_a out_dtype"),
        (ATTENTION, "dtype causal sliding_window"),
        (COLLECTIVE, "gpus_per_node nnodes"),
    ],
)
def test_a_setting_that_is_not_read_is_an_error_and_all_are_named(read, table, columns):
    with pytest.raises(moesim.InputError, match="note_") as error:
        read(table | dict.fromkeys(columns.split(), 2))
    assert [line.strip().partition(":")[0] for line in str(error.value).splitlines()[1:-1]] == columns.lower().split()
    assert read(table | {f"note_{name}": 2 for name in columns.split()}).inputs == read(table).inputs
    assert read(table | dict.fromkeys(columns.split(), "")).inputs == read(table).inputs


def test_no_plan_field_is_ignored_with_a_word_added(read):
    rng = random.Random(0)
    for name in Plan.model_fields:
        column = rng.choice(["use_{}", "{}_setting", "my.{}"]).format(name)
        with pytest.raises(moesim.InputError, match=column):
            read(RUN | {column: 2})


def test_columns_that_only_describe_a_run_are_ignored(read):
    columns = (
        "notes source date author commit job_id url cluster seed lr lr_schedule loss grad_norm mfu tps steps status "
        "tokens_per_s_per_gpu tflops_per_gpu cuda_version a2a_time_s experiment node_list "
        "moe_aux_loss activation_memory expert_load_std"
    )
    assert read(RUN | dict.fromkeys(columns.split(), 2)).inputs == read(RUN).inputs


def test_two_spellings_of_one_field_must_agree(read):
    assert read(RUN | {"tp": 2, "tp_size": 2}).inputs.tp == "2"
    with pytest.raises(moesim.InputError, match="line 2: the columns tp and tp_size"):
        read(RUN | {"tp": 2, "tp_size": 4})
