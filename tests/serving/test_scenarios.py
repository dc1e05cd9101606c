"""Serving scenarios as users write and run them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moesim
from moesim.scenario.serving import ServingFile
from moesim.serve.fields import Deployment, Workload

BASE = {
    "model": {"base": "deepseek-v2-lite", "layers": 6},
    "topology": "h100",
    "gpus": 8,
    "serve": {},
    "workload": {"input_len": 600, "output_len": 40, "length_spread": 0.5, "concurrency": 48, "requests": 96},
}
WIDE, POOLS = {"serve.dp": 8}, {"serve.prefill_gpus": 4}
OPEN = {"workload.concurrency": None}
CASES = {
    "serve.engine": ("vllm", {}),
    "serve.release": ("2025-03", {}),
    "serve.weights": ("bf16", {}),
    "serve.kv_cache": ("fp8", {}),
    "serve.tp": (2, {}),
    "serve.dp": (2, {}),
    "serve.ep": (4, {"serve.tp": 4}),
    "serve.etp": (2, WIDE),
    "serve.pp": (2, {}),
    "serve.replicas": (2, {}),
    "serve.redundant_experts": (8, WIDE),
    "serve.dispatcher": ("deepep", WIDE),
    "serve.draft_tokens": (1, {}),
    "serve.max_batch": (2, {}),
    "serve.two_batch_overlap": (True, WIDE | {"serve.dispatcher": "deepep-low-latency"}),
    "serve.accepted_tokens": (1.2, {"serve.draft_tokens": 1}),
    "serve.memory_share": (0.12, {"topology.memory_gib": 40, "workload.output_len": 40_000}),
    "serve.max_step_tokens": (300, {}),
    "serve.prefill_gpus": (4, {}),
    "serve.prefill_replicas": (2, POOLS),
    "serve.prefill_tp": (2, POOLS),
    "serve.prefill_dp": (2, POOLS),
    "serve.prefill_ep": (2, POOLS),
    "serve.prefill_max_step_tokens": (300, POOLS),
    "serve.phase": ("decode", {}),
    "workload.input_len": (99, {}),
    "workload.output_len": (9, {}),
    "workload.length_spread": (0, {}),
    "workload.concurrency": (3, {}),
    "workload.warmed_up": (True, {}),
    "workload.rate_per_s": (5, OPEN),
    "workload.requests": (50, {}),
    "workload.prefix_hit_share": (0.5, {}),
    "workload.seed": (1, {}),
    "workload.trace": (
        "examples/requests.csv",
        dict.fromkeys(f"workload.{n}" for n in ("input_len", "output_len", "length_spread")),
    ),
    "model": ("olmoe-1b-7b", {}),
    "topology": ("h200", {}),
    "gpus": (4, {}),
    "routing": ("balanced", WIDE),
    "placement": ("eplb", WIDE),
    "prefill_placement": ("eplb", POOLS | {"serve.prefill_dp": 4}),
    "topology.fp4_tflops": (500, {"topology.base": "b200", "serve.weights": "nvfp4"}),
    "topology.slow": ({"part": "gpu", "rank": 7, "speed": 0.2}, {}),
}


def simulate(changes=()):
    return moesim.simulate(moesim.load(BASE, changes))


def test_every_field_has_a_case():
    fields = {
        f"{key}.{name}"
        for key, each in {"serve": Deployment, "workload": Workload}.items()
        for name in each.model_fields
    }
    assert fields | (ServingFile.model_fields.keys() - {"serve", "workload", "name", "version"}) <= CASES.keys()


@pytest.mark.parametrize("field", CASES)
def test_a_field_changes_the_latency_or_the_throughput(field):
    value, context = CASES[field]
    changed, plain = simulate(context | {field: value}), simulate(context)
    assert (changed.tokens_per_s, changed.e2e_ms) != (plain.tokens_per_s, plain.e2e_ms)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"serve.tp": 3}, "whole replicas"),
        ({"serve.tp": 4, "serve.dp": 2, "serve.ep": 4, "serve.etp": 1}, "must equal tp x dp"),
        ({"serve.tp": 32, "gpus": 32}, "does not divide the heads"),
        ({"serve.dp": 8, "serve.redundant_experts": 3}, "0, 8 or a further step"),
        ({"serve.dp": 8, "serve.dispatcher": "allreduce"}, "needs dp = 1"),
        ({"serve.dp": 16, "gpus": 16, "serve.dispatcher": "nvlink"}, "one NVLink domain"),
        ({"serve.two_batch_overlap": True}, "hides an all-to-all"),
        ({"serve.prefill_gpus": 8}, "none of gpus"),
        ({"serve.prefill_tp": 2}, "needs a prefill pool"),
        ({"serve.accepted_tokens": 2}, "draft_tokens"),
        ({"serve.engine": "sglnag"}, "Did you mean sglang"),
        ({"workload.rate_per_s": 3}, "Keep one"),
        ({"workload.requests": 10**9}, "2000000"),
        ({"workload.requests": 10**6, "workload.input_len": 10**6}, "chunks of 8,192 tokens, over the limit"),
        ({"serve.phase": "decode", "workload": {"output_len": 1}}, "nothing to do"),
        ({"workload": {"trace": "none.csv"}}, "there is no file"),
        ({"routing": "capacity-1.0"}, "drop no tokens"),
        ({"plan.global_batch": 8}, "Keep one of them"),
        ({"concurrency": 8}, "workload.concurrency"),
    ],
)
def test_bad_input_names_its_cause(changes, words):
    with pytest.raises(moesim.InputError, match=words):
        simulate(changes)


degree = st.sampled_from([None, 1, 2, 3, 4, 8])


@given(st.fixed_dictionaries(dict.fromkeys(("tp", "dp", "ep", "etp", "pp", "replicas", "prefill_gpus"), degree)))
def test_any_degrees_resolve_to_the_gpus_and_to_themselves_or_are_an_error(serve):
    try:
        result = simulate({"serve": serve, "gpus": 24})
    except moesim.InputError:
        return
    own = result.serve
    assert own["tp"] * own["dp"] == own["ep"] * own["etp"]
    assert own["tp"] * own["dp"] * own["pp"] * own["replicas"] + (own["prefill_gpus"] or 0) == 24
    assert all(own[name] == value for name, value in serve.items() if value)
    assert simulate({"serve": own, "gpus": 24}).e2e_ms == result.e2e_ms


def test_open_degrees_fill_whole_nodes_so_that_they_can_be_launched():
    loaded = {"model": "deepseek-v3", "topology": "gb200-nvl72", "gpus": 48, "workload": {"concurrency": 8}}
    assert moesim.export_launch(loaded).text and moesim.simulate(loaded).serve["replicas"] == 6


@pytest.mark.parametrize(("model", "topology"), [("deepseek-v3", "h100"), ("llama3-405b", "a100"), ("kimi-k2", "h20")])
def test_a_model_that_does_not_fit_says_how_many_gpus_would_do(model, topology):
    changes = {"model": model, "topology": topology, "gpus": 4}
    result = simulate(changes)
    assert not result.fits
    assert f"{result.gpus_needed} GPUs would do" in result.limit
    assert simulate(changes | {"gpus": result.gpus_needed}).fits
    assert not simulate(changes | {"gpus": result.gpus_needed // 2}).fits


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "gpt-oss-120b", "gpus": 1},
        {"model": "qwen3-235b-a22b", "topology": "a100-40gb", "gpus": 16},
        {"model": "llama3-8b", "workload": {"input_len": 1_000_000, "output_len": 2, "requests": 1}},
    ],
)
def test_open_fields_are_filled_so_that_a_model_fits_where_it_can(changes):
    assert simulate(changes).fits


def test_redundant_experts_cost_kv_cache_where_the_memory_share_is_raised():
    def pool(redundant):
        changes = {"model": "kimi-k2", "topology": "h200", "gpus": 12, "serve.dp": 12}
        result = simulate(changes | {"serve.redundant_experts": redundant, "topology.memory_gib": 124})
        assert result.serve["memory_share"] > 0.9
        return result.pools[0].memory_gib

    lean, more = pool(0), pool(12)
    assert lean["kv_cache"] - more["kv_cache"] == pytest.approx(more["weights"] - lean["weights"])


def test_an_offline_batch_lasts_as_long_as_its_longest_answer_at_least():
    result = simulate(OPEN | {"workload.output_len": 2000, "workload.length_spread": 1})
    requests = result.latencies()
    assert result.duration_s == pytest.approx(requests.e2e_ms.max() / 1e3)
    assert result.tokens_per_s == pytest.approx(requests.output_len.sum() / result.duration_s)


def test_the_commands_report_and_write_a_timeline(cli, tmp_path):
    path, timeline = tmp_path / "serve.yaml", tmp_path / "timeline.json"
    path.write_text(moesim.load(BASE, POOLS).to_yaml())
    found = cli("simulate", path, "--json", "--timeline", timeline).json
    price = moesim.load_topology("h100").usd_per_gpu_hour
    assert {"tokens_per_s_per_gpu", "ttft_ms", "tpot_ms", "e2e_ms", "ttft_p99_ms", "tpot_p99_ms", "fits"} < found.keys()
    assert found["usd_per_million_tokens"] == pytest.approx(price * 8 / 3600 / found["tokens_per_s"] * 1e6)
    assert "serve.engine = sglang" in found["assumptions"]
    slices = [event for event in json.loads(timeline.read_text())["traceEvents"] if event["ph"] == "X"]
    assert sum(each["args"]["tokens"] for each in slices if each["name"] == "prefill") == 96 * 600
    assert max(each["ts"] + each["dur"] for each in slices) / 1e6 == pytest.approx(found["duration_s"], rel=0.1)
    assert "TTFT" in cli("simulate", path).out
    assert "per million tokens" in cli("compare", path, "examples/serve-deepseek-v3.yaml").out
    for command in (["budget", path], ["layer", path], ["compare", path, "examples/mixtral.yaml"]):
        refused = cli(*command)
        assert refused.code == 2
        assert "serving" in refused.err
    assert cli("model", path, "--json").json["architecture"]["layers"] == 6


def test_a_timeline_of_too_many_requests_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr("moesim.results.serving.timeline.MOST_REQUESTS", 95)
    with pytest.raises(moesim.InputError, match="96 requests is over the limit"):
        simulate().write_timeline(tmp_path / "timeline.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "changes",
    [OPEN, OPEN | {"workload.rate_per_s": 5}, OPEN | {"workload.rate_per_s": 1e5, "serve.max_batch": 4}]
    + [{"serve.phase": phase, "workload.requests": None} for phase in ("prefill", "decode")]
    + [{"workload.output_len": 1, "workload.length_spread": 0}, {"topology.memory_gib": 2}],
)
def test_every_kind_of_result_is_plain_json(cli, tmp_path, changes):
    path = tmp_path / "serve.yaml"
    path.write_text(moesim.load(BASE, changes).to_yaml())
    assert cli("simulate", path, "--json").json["tokens_per_s_per_gpu"] > 0
    assert "Throughput" in cli("simulate", path).out
