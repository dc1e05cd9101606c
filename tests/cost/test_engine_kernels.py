"""Inference engines' kernels against the examples of docs/serving-costs.md, the data sheets, and brute force."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moesim
from moesim.accuracy.tables.fused_moe import busiest_rank
from moesim.cost.collectives import Network
from moesim.cost.dispatch import DISPATCHERS, SERVING_DISPATCHERS, Load, token_bytes
from moesim.cost.fused_experts import fused_load
from moesim.cost.gemm import ExpertRows
from moesim.cost.kernels import Gpu
from moesim.cost.limits import US
from moesim.cost.price import Dispatch, Pricer
from moesim.hardware.constants import resolve_constants
from moesim.hardware.routes import Ring
from moesim.hardware.topology import load_topology
from moesim.model.tasks import (
    WEIGHT_BYTES,
    Attention,
    Collective,
    DecodeAttention,
    EngineGemm,
    FusedExperts,
    PrefillAttention,
    Sequences,
    TokenExchange,
)
from moesim.routing.active import active_rows

presets = st.sampled_from(["a100", "h200", "h20", "b200", "gb300-nvl72", "mi300x"]).map(load_topology)
engines = st.sampled_from(["sglang", "vllm", "trtllm"])
dtypes = st.sampled_from(list(WEIGHT_BYTES))
sizes = st.integers(1, 30_000)


def pricer(topology, engine="sglang", **place):
    constants = resolve_constants((*topology.scopes, engine), topology.constants)
    return Pricer(Gpu(topology, constants), Network(topology, constants), **place)


def paper(**constants):
    sheet = {"bf16_tflops": 1000, "fp8_tflops": 2000, "sms": 128, "hbm_tb_per_s": 4, "nvlink_gb_per_s": 500}
    constants |= {"gemm_fp8_sustained": 0.8, "nvlink_efficiency": 0.8}
    return load_topology({"base": "h100", **sheet, "constants": constants})


def microseconds(topology, task, **place):
    return pricer(topology, **place).price(task).seconds / US


def test_the_gemm_example():
    floors = {"engine_gemm_floor_us": 2, "engine_gemm_depth_us": 1, "quantise_floor_us": 2}
    rates = {"engine_gemm_speed": 1, "engine_gemm_memory_efficiency": 0.8, "quantise_efficiency": 0.5}
    gpu = paper(**floors, **rates, engine_gemm_padding_rows=32, engine_gemm_overlap=2)
    assert microseconds(gpu, EngineGemm(32, 4096, 4096, "fp8")) == pytest.approx(11.7, abs=0.05)


def test_the_experts_example():
    traffic = {"row_bytes": 4, "activation_bytes": 8, "token_bytes": 4, "pick_bytes": 1}
    constants = traffic | {"floor_us": 20, "memory_efficiency": 0.8, "speed": 1, "padding_rows": 32, "overlap": 2}
    gpu = paper(**{f"experts_{name}": value for name, value in constants.items()})
    kernel = FusedExperts(7168, 2048, True, "fp8", 256, 8)
    assert microseconds(gpu, kernel, experts=ExpertRows(8, 256, 0, 0)) == pytest.approx(142.0, abs=0.05)


def test_the_attention_examples():
    constants = {"latent_floor_us": 12, "split_us": 1.5, "wave_us": 2, "query_passes": 1, "overlap": 2}
    constants |= {"memory_efficiency": 0.8, "efficiency": 0.5}
    gpu = paper(**{f"decode_{name}": value for name, value in constants.items()})
    assert microseconds(gpu, DecodeAttention(64, 1, 4096, 128, 1, 576, 512, True)) == pytest.approx(193.3, abs=0.05)
    gpu, kernel = paper(prefill_call_us=7, prefill_wave_us=0.5), Attention(Sequences(1, 4096, 4096), 32, 32, 128, 128)
    assert microseconds(gpu, PrefillAttention(kernel)) - microseconds(gpu, kernel) == pytest.approx(11)


@pytest.mark.parametrize(("size", "us"), [(1e5, 5.75), (1e6, 13.375)])
def test_the_all_reduce_example(size, us):
    gpu = paper(one_shot_us=3, one_shot_peer_us=0.125, two_shot_us=5, one_shot_speed=1, two_shot_speed=1)
    task = Collective("all_reduce", "tp", size, custom=True)
    assert microseconds(gpu, task, groups={"tp": Ring(8, 1, 1)}) == pytest.approx(us)


@pytest.mark.parametrize(("ring", "size"), [(Ring(16, 2, 1, 8), 1e5), (Ring(8, 1, 1), 1e9)])
def test_nccl_reduces_between_domains_and_what_is_large(ring, size):
    priced, task = pricer(load_topology("h200"), groups={"tp": ring}), Collective("all_reduce", "tp", size)
    assert priced.price(task._replace(custom=True)).seconds == priced.price(task).seconds


def test_the_all_to_all_example():
    load = Load(np.array([[1000.0], [0], [0]]), np.array([1000.0]), False, 16, 1)
    gpu = paper(one_sided_us=10, one_sided_doubling_us=2, one_sided_nvlink_speed=1)
    dispatch = Dispatch(SERVING_DISPATCHERS["nvlink"], 0, [load])
    assert microseconds(gpu, TokenExchange(7168, fp4=True), dispatch=dispatch) == pytest.approx(28.08)
    assert token_bytes(7168, False, True) == 7168 / 2 + 7168 / 16
    assert "nvlink" not in DISPATCHERS


@given(presets, engines, dtypes, sizes, sizes, sizes, st.booleans())
def test_nothing_beats_the_data_sheet(topology, engine, dtype, rows, width, depth, flag):
    gpu, hbm = pricer(topology, engine).gpu, topology.hbm_tb_per_s * 1e12
    peaks = {"bf16": 0, "int4": 0, "nvfp4": topology.fp4_tflops, "mxfp4": min(topology.fp4_tflops, topology.fp8_tflops)}
    peak = (peaks.get(dtype, topology.fp8_tflops) or topology.bf16_tflops) * 1e12
    least_s = max(2 * rows * width * depth / peak, width * depth * WEIGHT_BYTES[dtype] / hbm)
    assert gpu.price(EngineGemm(rows, width, depth, dtype)).seconds > least_s
    experts = FusedExperts(width, depth, True, dtype, rows, 2, flag)
    assert gpu.price(experts, ExpertRows(4, 4 * rows, 0, 0)).seconds > 12 * least_s
    decode = DecodeAttention(rows, 1, depth, 16, 2, 128, 128, False, "fp8" if flag else "bf16")
    assert gpu.price(decode).seconds > rows * depth * 2 * 256 * (1 if flag else 2) / hbm


def test_a_stored_blackwell_topology_without_an_fp4_rate_still_multiplies_in_fp4():
    gemm, stored = EngineGemm(8192, 8192, 8192, "nvfp4"), load_topology({"base": "b200", "fp4_tflops": 0})
    assert microseconds(stored, gemm) == microseconds(load_topology("b200"), gemm)


def test_drafts_add_arithmetic_but_no_traffic():
    h200, grouped = load_topology("h200"), DecodeAttention(64, 1, 8192, 8, 1, 128, 128)
    assert microseconds(h200, grouped._replace(query_len=3)) < 1.05 * microseconds(h200, grouped)
    latent = DecodeAttention(64, 1, 8192, 128, 1, 576, 512, True)
    assert microseconds(h200, latent._replace(query_len=3)) > 2.5 * microseconds(h200, latent)


def skewed_rates(ranks):
    weights = np.exp(0.7 * np.random.default_rng(0).normal(size=(16, 256)))
    return (8 * weights / weights.sum(1, keepdims=True)).reshape(16, ranks, -1)


@pytest.mark.parametrize("ranks", [1, 8, 32])
@pytest.mark.parametrize(("tokens", "variance"), [(4, 0), (32, 0), (32, 0.3), (4096, 0), (4096, 0.3)])
def test_active_rows_match_drawn_tokens(ranks, tokens, variance):
    rng, rates = np.random.default_rng(1), skewed_rates(ranks)
    factors = rng.gamma(1 / variance, variance, (60, *rates.shape)) if variance else np.ones((60, *rates.shape))
    weights = (rates * factors).reshape(60, 16, -1)
    drawn = rng.multinomial(8 * tokens, weights / weights.sum(-1, keepdims=True)).reshape(factors.shape)
    active = active_rows(rates, tokens, variance)
    for found, counts in ((active.experts, (drawn > 0).sum(-1)), (active.rows, drawn.sum(-1))):
        assert found.mean() == pytest.approx(counts.mean(), rel=0.06)
        assert found.max(-1).mean() == pytest.approx(counts.max(-1).mean(), rel=0.08)


def test_experts_take_longer_with_every_step_in_tokens_and_never_jump():
    gpu, rates = pricer(load_topology("b200")).gpu, skewed_rates(8)
    seconds = [
        gpu.price(FusedExperts(7168, 2048, True, "nvfp4", tokens, 8), fused_load(active_rows(rates, tokens))).seconds
        for tokens in np.geomspace(1, 1e6, 300)
    ]
    growth = np.diff(np.log(np.array(seconds).max(-1).mean(-1)))
    assert 0 < growth.min() < growth.max() < 1.1 * np.log(1e6) / 299


def test_slots_that_no_token_can_pick_stay_idle():
    active = active_rows(np.array([[[1.0, 1.0, 0.0], [0.0, 0.0, 0.0]]]), 100)
    assert active.experts[0] == pytest.approx([2, 0], abs=0.01)
    assert active.rows[0] == pytest.approx([200, 0], abs=0.01)


@given(st.sampled_from(["balanced", "power_law_1.01", "power_law_1.2"]), st.integers(1, 2**20), st.integers(1, 8))
def test_a_benchmarks_routing_keeps_every_pick(routing, tokens, top_k):
    assert busiest_rank(routing, tokens, top_k, 8, 1).rows == tokens * top_k


def test_a_row_that_cannot_be_is_refused_with_its_reason(tmp_path):
    table = tmp_path / "experts.csv"
    table.write_text(
        "topology,engine,hidden,expert_width,experts,top_k,etp,ep,routing,tokens,time_us\n"
        "h200,vllm,4096,1536,128,8,1,8,balanced,64,150\nh200,vllm,4096,1536,128,8,1,7,balanced,64,150\n"
    )
    (refused,) = moesim.validate([table]).unpredicted
    assert "multiple of ep" in str(refused)
