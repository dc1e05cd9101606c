"""One step and one GPU's memory, against closed forms and published sizes."""

import pytest

import moesim
from moesim.model.load import model_presets
from moesim.model.tasks import DecodeAttention, EngineGemm, Sequences
from moesim.serve.graph import step_graph
from moesim.serve.service import Service


def service(model="deepseek-v3", topology="h200", gpus=8, routing="balanced", **serve):
    workload = {"input_len": 1024, "output_len": 1024, "concurrency": 1}
    document = {"model": model, "topology": topology, "gpus": gpus, "serve": serve, "workload": workload}
    return Service(moesim.load(document | {"routing": routing}))


def decode(own, batch, context_len=1024):
    costs = own.costs(own.decode_pool)
    return costs.time(*costs.decode_shape(batch, batch * own.decode_pool.dp, context_len))


def memory(own):
    return own.memory(own.decode_pool)


@pytest.mark.parametrize(
    ("model", "serve", "checkpoint_gb"),
    [
        ("mixtral-8x7b", {"weights": "bf16"}, 93.4),
        ("deepseek-v3", {"weights": "fp8", "draft_tokens": 1}, 688.6),
        ("gpt-oss-120b", {"weights": "mxfp4"}, 65.2),
        ("kimi-k2", {"weights": "int4"}, 594),
    ],
)
def test_weights_take_what_the_published_checkpoint_does(model, serve, checkpoint_gb):
    assert memory(service(model, gpus=1, **serve)).weights_bytes / 1e9 == pytest.approx(checkpoint_gb, rel=0.015)


def test_tp_copies_mlas_cache_and_splits_gqas():
    assert memory(service(tp=8)).kv.token_bytes == 61 * 576 * 2
    assert memory(service(tp=8, kv_cache="fp8")).kv.token_bytes == 61 * 576
    whole = 94 * 4 * 128 * 2 * 2
    assert [memory(service("qwen3-235b-a22b", tp=tp)).kv.token_bytes for tp in (2, 4, 8)] == [
        whole / 2,
        whole / 4,
        whole / 4,
    ]


def test_a_hybrid_keeps_a_state_and_a_quarter_of_the_cache():
    sizes, kv = moesim.model_sizes("qwen3-next-80b-a3b"), memory(service("qwen3-next-80b-a3b", gpus=1)).kv
    assert kv == (sizes.cache_bytes_per_token, sizes.state_bytes_per_sequence)
    assert kv.token_bytes == 12 * 2 * 256 * 2 * 2


def test_windows_save_cache_only_where_the_engine_frees_them():
    token_bytes = {
        engine: memory(service("gpt-oss-120b", gpus=1, engine=engine, kv_cache="bf16")).kv.token_bytes
        for engine in ("vllm", "trtllm")
    }
    assert token_bytes == {"vllm": 18 * 8 * 64 * 4, "trtllm": 36 * 8 * 64 * 4}


def test_decode_absorbs_mla_and_multiplies_every_dense_weight_once():
    own = service(tp=1, dp=8)
    graph = step_graph(own.model, 1, own.precisions, Sequences(3, 1, 5000), True)
    assert graph.attention == ((DecodeAttention(3, 1, 5000, 128, 1, 576, 512, values_in_keys=True), 61),)
    gemms = [(task, n) for task, n in (*graph.dense, *graph.shared_experts) if isinstance(task, EngineGemm)]
    parts = moesim.model_sizes("deepseek-v3").parameters_by_part
    dense = sum(count for part, count in parts.items() if part not in ("embeddings", "routed_experts"))
    assert sum(n * task.m * task.n * task.k for task, n in gemms) / 3 == pytest.approx(dense, rel=1e-3)


@pytest.mark.parametrize("batch", [8, 32, 128])
def test_a_decode_step_reads_only_the_experts_that_got_a_token(batch):
    own = service("qwen3-235b-a22b", gpus=1, weights="bf16")
    active = 128 * (1 - (1 - 8 / 128) ** batch)
    read_s = 94 * active * 3 * 4096 * 1536 * 2 / 4.8e12
    assert read_s < decode(own, batch).experts_s < 1.35 * read_s


def test_gqa_attention_is_bound_by_bandwidth_and_drafts_add_little():
    plain, drafting = (decode(service("qwen3-235b-a22b", gpus=4, tp=4, draft_tokens=n), 128, 16384) for n in (0, 1))
    read_s = 94 * 128 * 16384 * 128 * 2 * 2 / 4.8e12
    assert read_s < plain.attention_s < 1.35 * read_s
    assert drafting.attention_s < 1.15 * plain.attention_s


def test_a_prompt_passes_the_draft_layer_once():
    def prefill(drafts):
        own = service(draft_tokens=drafts)
        costs = own.costs(own.decode_pool)
        return sum(costs.time(16384, 16384, 1, costs.chunk_attention_s(16384, 0, True), False))

    assert prefill(3) / prefill(0) == pytest.approx(62 / 61, abs=0.005)


def test_drafts_multiply_the_arithmetic_of_mla_with_all_its_heads():
    plain, drafting = (decode(service(topology="h20", dp=8, draft_tokens=n), 64, 8192) for n in (0, 1))
    assert drafting.attention_s / plain.attention_s == pytest.approx(2, rel=0.1)


def test_a_batch_is_padded_to_its_cuda_graph():
    own = service(engine="vllm")
    assert decode(own, 17).dense_s == decode(own, 24).dense_s < decode(own, 25).dense_s


def test_two_batch_overlap_hides_the_all_to_all_and_reads_the_weights_twice():
    plain, split = (service(topology="h100", gpus=64, dp=64, two_batch_overlap=on) for on in (False, True))
    assert decode(split, 128, 4096).all_to_all_s < 0.2 * decode(plain, 128, 4096).all_to_all_s
    assert sum(decode(split, 128, 4096)) < sum(decode(plain, 128, 4096))
    assert decode(split, 8).experts_s > 1.6 * decode(plain, 8).experts_s
    assert sum(decode(split, 8)) > sum(decode(plain, 8))


def test_pipeline_stages_share_the_weights_and_speed_up_no_lone_request():
    one, two = service("llama3-70b", gpus=2, tp=2), service("llama3-70b", gpus=4, tp=2, pp=2)
    assert memory(two).weights_bytes == pytest.approx(memory(one).weights_bytes / 2, rel=1e-3)
    assert 1 < sum(decode(two, 1)) / sum(decode(one, 1)) < 1.02
    assert sum(decode(two, 256)) == pytest.approx(sum(decode(one, 128)), rel=0.05)


def test_skew_costs_wide_ep_and_the_balancer_wins_most_of_it_back():
    def experts_s(routing, **serve):
        own = service(gpus=32, dp=32, routing=routing, **serve)
        return own.costs(own.decode_pool).time(4096, 32 * 4096, 1, 0, False).experts_s

    even_s, skewed_s, placed_s = experts_s("balanced"), experts_s("natural"), experts_s("eplb", redundant_experts=32)
    assert skewed_s > 1.3 * even_s
    assert even_s < placed_s < (even_s + skewed_s) / 2


@pytest.mark.parametrize("tokens", [3, 6, 12, 48, 96, 192, 750, 3000])
def test_interpolated_costs_are_close_to_priced_ones(tokens):
    own = service(routing="natural")
    costs = own.costs(own.decode_pool)
    time, prices = costs.time(tokens, tokens, 1, 0, False), costs.prices
    priced_s = sum(prices.dense(tokens, False).values()) + sum(prices.experts(tokens, False).values())
    assert time.dense_s + time.experts_s == pytest.approx(priced_s, rel=0.025)


@pytest.mark.parametrize("model", model_presets())
def test_every_preset_is_served(model):
    workload = {"input_len": 3000, "output_len": 40, "concurrency": 4, "requests": 4}
    result = moesim.simulate({"model": model, "topology": "b200", "gpus": 16, "workload": workload})
    assert 0.5 < result.tpot_ms < 1000
    for step in result.pools[0].mean_steps().values():
        assert min(step.breakdown_ms.values()) > 0
        assert sum(step.breakdown_ms.values()) == pytest.approx(step.time_ms)
