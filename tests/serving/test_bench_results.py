import json

import numpy as np
import pytest

from moesim.base.errors import InputError
from moesim.base.files import shipped
from moesim.interop.bench_results import is_bench_result, read_bench_results

TOTALS = {"duration": 50.0, "completed": 100, "total_input_tokens": 90_000, "total_output_tokens": 20_000}
TOTALS |= {"output_throughput": 400.0, "mean_ttft_ms": 100.0, "median_ttft_ms": 70.0, "mean_tpot_ms": 10.0}
VLLM = {"backend": "openai", "model_id": "Qwen/Qwen3-30B-A3B", "num_prompts": 100, "request_rate": "inf"}
VLLM |= {"burstiness": 1.0, "max_concurrency": 8, "mean_e2el_ms": 2090.0} | TOTALS
SGLANG = {"backend": "sglang", "dataset_name": "sharegpt", "request_rate": float("inf"), "max_concurrency": 8}
SGLANG |= {"random_input_len": 1024, "random_range_ratio": 0.0, "total_output_tokens_retokenized": 19_000}
SGLANG |= {"mean_e2e_latency_ms": 2090.0, "accept_length": None} | TOTALS
SERVER = {"model_path": "/models/deepseek-ai/DeepSeek-R1/", "tp_size": 16, "ep_size": 16, "moe_a2a_backend": "deepep"}
TABLE = """============ Serving Benchmark Result ============
{}Successful requests:                     100
Benchmark duration (s):                  50.00
Total input tokens:                      90000
Total generated tokens:                  20000
Output token throughput (tok/s):         400.00
Peak output token throughput (tok/s):    900.00
---------------Time to First Token----------------
Mean TTFT (ms):                          100.00
Median TTFT (ms):                        70.00
Mean TPOT (ms):                          10.00
{}
==================================================
"""
E2EL = "Mean E2EL (ms):   2090.00"
SGLANG_TABLE = TABLE.format(
    "Backend:  sglang\nTraffic request rate:  inf\nMax request concurrency:  8\n",
    "Total generated tokens (retokenized): 19000\nMean E2E Latency (ms):  2090.00",
)
FORMS = {
    "vllm": json.dumps(VLLM),
    "vllm-indented": "\ufeff" + json.dumps(VLLM, indent=2),
    "vllm-table": TABLE.format("Failed requests:  0\nMaximum request concurrency:  8\n", E2EL),
    "vllm-older-table": "Traffic request rate: inf\nMaximum request concurrency: 8\n" + TABLE.format("", E2EL),
    "sglang": json.dumps(SGLANG) + "\n",
    "sglang-table": "100%|##|\r" * 50_000 + SGLANG_TABLE.replace("\n", "\r\n"),
    "sglang-older-table": SGLANG_TABLE.replace("Max request", "Max reqeuest"),
}


@pytest.fixture
def read(tmp_path):
    def run(*parts):
        path = tmp_path / "result"
        path.write_bytes("\n".join(each if isinstance(each, str) else json.dumps(each) for each in parts).encode())
        runs = read_bench_results(path)
        assert is_bench_result(path)
        return runs

    return run


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_run(read, form):
    (run,) = read(FORMS[form])
    assert run.workload == {"input_len": 900, "output_len": 200, "concurrency": 8, "requests": 100}
    assert run.measured == {"tokens_per_s": 400, "ttft_ms": 100, "ttft_median_ms": 70, "tpot_ms": 10, "e2e_ms": 2090}
    assert run.document["serve"]["engine"] == form.partition("-")[0]


def test_other_files_are_not_results(tmp_path):
    paths = [tmp_path, tmp_path / "absent", *shipped("examples").glob("*.*")]
    assert not any(map(is_bench_result, paths))


def test_a_table_takes_nothing_from_the_one_before(read):
    runs = read(SGLANG_TABLE, TABLE.format("Failed requests: 0\n", ""), SGLANG_TABLE.replace(":  8", ": not set"))
    assert [run.workload.get("concurrency") for run in runs] == [8, None, None]


@pytest.mark.parametrize(
    ("rate", "limit", "expected"),
    [("inf", None, {}), (2, None, {"rate_per_s": 2}), (2, 8, {"rate_per_s": 2}), (5, 8, {"concurrency": 8})],
)
def test_the_pace_is_set_by_the_rate_or_the_limit(read, rate, limit, expected):
    for e2e_ms in (2090, None):
        (run,) = read(VLLM | {"request_rate": rate, "max_concurrency": limit, "mean_e2el_ms": e2e_ms})
        assert run.workload == {"input_len": 900, "output_len": 200, "requests": 100} | expected


def test_the_spread_is_that_of_the_lengths_drawn(read):
    lens = np.arange(800, 1001).tolist()
    stated, listed = read(
        SGLANG | {"dataset_name": "random", "random_range_ratio": 0.8},
        VLLM | {"input_lens": [*lens, 5], "output_lens": [*lens, 0]},
    )
    assert [run.workload["length_spread"] for run in (stated, listed)] == pytest.approx([1 / 9] * 2, abs=0.002)


def test_failures_are_noted(read):
    (run,) = read(VLLM | {"completed": 0}, VLLM | {"num_prompts": 103, "mean_tpot_ms": float("nan")})
    assert "3 of 103" in run.notes[0] and "Run 1 is left out" in run.notes[-1]
    assert "tpot_ms" not in run.measured


def test_the_model_and_drafts_of_a_vllm_run(read):
    drafts = {"spec_decode_num_drafts": 50, "spec_decode_draft_tokens": 100, "spec_decode_acceptance_length": 2.2}
    known, unknown = read(VLLM | drafts, VLLM | {"model_id": "./mine"})
    serve = {"engine": "vllm", "weights": "bf16", "draft_tokens": 2, "accepted_tokens": 2.2}
    assert known.document == {"model": "qwen3-30b-a3b", "serve": serve}
    assert "model" not in unknown.document and "./mine" in unknown.notes[-1]


@pytest.mark.parametrize("ranks", [{"dp_size": 8}, {"dp_size": 1, "attn_dp_size": 8}])
def test_server_info_gives_the_deployment(read, ranks):
    info = SERVER | ranks | {"enable_dp_attention": True, "deepep_mode": "auto", "kv_cache_dtype": "fp8_e4m3"}
    info |= {"speculative_algorithm": "EAGLE", "speculative_num_draft_tokens": 3, "enable_two_batch_overlap": True}
    info |= {"max_running_requests": 512, "chunked_prefill_size": 4096, "ep_num_redundant_experts": 32}
    (run,) = read(SGLANG | {"server_info": info, "accept_length": 2.4})
    serve = {"engine": "sglang", "weights": "fp8", "kv_cache": "fp8", "tp": 2, "dp": 8, "ep": 16, "etp": 1, "pp": 1}
    serve |= {"replicas": 1, "redundant_experts": 32, "dispatcher": "deepep-low-latency", "two_batch_overlap": True}
    serve |= {"draft_tokens": 2, "accepted_tokens": 2.4, "max_batch": 64, "max_step_tokens": 4096}
    assert run.document == {"model": "deepseek-v3", "gpus": 16, "serve": serve}


def test_plain_data_parallelism_makes_replicas(read):
    (run,) = read(SGLANG | {"server_info": {"tp_size": 4, "dp_size": 2, "pp_size": 2, "dcp_size": 2}})
    assert run.document["gpus"] == 16 and "dcp_size = 2 is not modelled" in run.notes[-1]
    assert {"tp": 4, "dp": 1, "etp": 4, "replicas": 2}.items() <= run.document["serve"].items()


def test_a_router_lists_both_pools(read):
    pools = {"prefill": [SERVER | {"tp_size": 4, "ep_size": 1}] * 3, "decode": [SERVER]}
    both, one = read(*(SGLANG | {"server_info": info} for info in (pools, SERVER | {"disaggregation_mode": "decode"})))
    assert both.document["gpus"] == 28 and "gpus" not in one.document
    assert {"prefill_gpus": 12, "prefill_replicas": 3, "prefill_tp": 4}.items() <= both.document["serve"].items()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("hello", "no run to simulate. Give"),
        (json.dumps(VLLM)[:-9], "not valid JSON"),
        (SGLANG_TABLE[:-80], "cut short"),
        (TABLE.format("", ""), "how requests were sent"),
        (SGLANG | {"request_rate": "trace"}, "followed a trace"),
        (VLLM | {"ramp_up_strategy": "linear"}, "ramp"),
        (VLLM | {"duration": "long"}, "run 1: duration"),
        (VLLM | {"total_input_tokens": 1e15}, "workload.input_len"),
        (SGLANG | {"server_info": SERVER | {"ep_size": 3}}, "do not divide"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_names_its_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)
