"""Kernel times against closed forms, and properties that hold for any constants in range."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moesim.base.errors import InputError
from moesim.cost.gemm import expert_rows
from moesim.cost.kernels import Gpu
from moesim.cost.limits import US, power_speed
from moesim.hardware.constants import Constants, declared
from moesim.hardware.topology import constants_for, load_topology
from moesim.model.tasks import Attention, Gemm, GroupedGemm, Memory, Sequences

H100 = load_topology("h100")
ROUNDING = 1 + 1e-9
sizes = st.integers(1, 30_000)
dtypes = st.sampled_from(["bf16", "fp8", "fp8-blockwise"])
presets = st.sampled_from(["h100", "h20", "gb200-nvl72", "mi300x"]).map(load_topology)
written = st.sampled_from([2, 4, 8])
kernels = st.one_of(
    st.builds(Gemm, sizes, sizes, sizes, dtypes, st.sampled_from(["nt", "tn"]), written),
    st.builds(GroupedGemm, sizes, sizes, st.sampled_from(["fwd", "dgrad", "wgrad"]), dtypes, written),
    st.builds(
        lambda batch, length, back, name: Attention(
            Sequences(batch, length, length), 16, 2, 128, 128, back, kernel=name
        ),
        sizes,
        sizes,
        st.booleans(),
        st.sampled_from(["cudnn", "flash2", "flash3", "flash4", "flex", "efficient"]),
    ),
    st.builds(lambda *given: Memory(*given), st.floats(0, 1e10), sizes, st.sampled_from(["stream", "norm", "gather"])),
)
rows = st.lists(st.integers(0, 9000), min_size=1, max_size=8).map(lambda counts: np.array(counts, float))


def shipped_gpu(topology):
    return Gpu(topology, constants_for(topology))


def any_gpu(seed):
    rng = np.random.default_rng(seed)
    return Gpu(H100, Constants({name: float(rng.choice([*c.range, c.prior])) for name, c in declared().items()}))


def paper_gpu(**constants):
    """The GPU of docs/costs.md."""
    sheet = {"bf16_tflops": 1000, "sms": 128, "hbm_tb_per_s": 4}
    return Gpu(H100.model_copy(update=sheet), Constants(vars(constants_for(H100)) | constants))


PAPER_TILES = {"gemm_burst": 1, "gemm_epilogue_efficiency": 1, "gemm_wave_us": 0, "gemm_bf16_sustained": 0.8}


def test_gemm_worked_example():
    gpu = paper_gpu(
        **PAPER_TILES,
        gemm_tile_traffic=1,
        gemm_l2_energy=0,
        gemm_memory_energy=0.2,
        gemm_memory_efficiency=1,
        gemm_floor_us=2,
        gemm_overlap=5,
    )
    assert gpu.gemms_s([Gemm(4096, 4096, 4096)])[0] / US == pytest.approx(189.4, abs=0.2)


def test_grouped_worked_example():
    gpu = paper_gpu(
        **PAPER_TILES,
        grouped_sustained=1,
        grouped_padding_energy=0.5,
        grouped_memory_energy=0.2,
        grouped_overlap=3,
        grouped_floor_us=5,
        grouped_expert_us=0.125,
    )
    load = expert_rows(np.full(8, 1000.0), exact=True)
    assert gpu.grouped_gemm_s(GroupedGemm(4096, 2048, "fwd"), load) / US == pytest.approx(214.6, abs=0.2)


def test_attention_worked_example():
    gpu = paper_gpu(
        attention_efficiency=0.8,
        attention_softmax_ps=32,
        attention_tail=0.25,
        attention_passes=0.5,
        attention_floor_us=5,
        attention_tile_us=0,
    )
    assert gpu.attention_s(Attention(Sequences(1, 4096, 4096), 32, 32, 128, 128)) / US == pytest.approx(283.1, abs=0.2)


def test_memory_worked_example():
    gpu = paper_gpu(kernel_floor_us=1, stream_efficiency=0.8, l2_resident_mb=50)
    assert gpu.memory_s(Memory(100e6)) / US == pytest.approx(31.9, abs=0.05)


@given(presets, kernels, rows, st.sampled_from(["bf16_tflops", "fp8_tflops", "hbm_tb_per_s"]), st.floats(0.2, 1))
def test_slower_hardware_is_never_faster(topology, kernel, counts, field, share):
    slower, load = topology.model_copy(update={field: getattr(topology, field) * share}), expert_rows(counts, True)
    assert (
        shipped_gpu(topology).price(kernel, load).seconds <= shipped_gpu(slower).price(kernel, load).seconds * ROUNDING
    )


@given(st.integers(0, 999), kernels, rows, st.integers(1, 500), st.booleans())
def test_more_work_is_never_faster(seed, kernel, counts, more, exact):
    size = kernel[0]._replace(number=kernel[0].number + more) if isinstance(kernel, Attention) else kernel[0] + more
    gpu, larger = any_gpu(seed), type(kernel)(size, *kernel[1:])
    before = gpu.price(kernel, expert_rows(counts, exact)).seconds
    assert before <= gpu.price(larger, expert_rows(counts, exact)).seconds * ROUNDING
    assert before <= gpu.price(kernel, expert_rows(counts + more, exact)).seconds * ROUNDING


@given(st.integers(0, 999), sizes, sizes, sizes, dtypes)
def test_no_constants_beat_the_data_sheet(seed, m, n, k, dtype):
    gpu = any_gpu(seed)
    peak, width = (gpu.bf16_flops_per_s, 2) if dtype == "bf16" else (gpu.fp8_flops_per_s, 1)
    roofline_s = max(2 * m * n * k / peak, ((m + n) * k * width + 2 * m * n) / gpu.hbm_bytes_per_s) / ROUNDING
    assert gpu.gemms_s([Gemm(m, n, k, dtype)])[0] >= roofline_s
    assert gpu.grouped_gemm_s(GroupedGemm(k, n, "fwd", dtype), expert_rows(np.array([m], float), True)) >= roofline_s
    assert gpu.attention_s(Attention(Sequences(1, m, m), 64, 8, 128, 128)) >= 64 * m * m * 256 / gpu.bf16_flops_per_s
    assert gpu.memory_s(Memory(m * n, access="adam")) >= m * n / gpu.hbm_bytes_per_s


@given(kernels)
def test_arrays_match_single_ranks_even_with_no_rows(kernel):
    gpu, counts = shipped_gpu(H100), np.random.default_rng(0).integers(0, 3000, (2, 3, 4)).astype(float)
    counts[0, 0] = 0
    each = [[gpu.price(kernel, expert_rows(rank, True)).seconds for rank in sample] for sample in counts]
    assert np.isfinite(each).all()
    np.testing.assert_allclose(np.broadcast_to(gpu.price(kernel, expert_rows(counts, True)).seconds, (2, 3)), each)


def test_empty_kernels_take_their_floor():
    gpu = shipped_gpu(H100)
    assert gpu.memory_s(Memory(0)) == pytest.approx(gpu.constants.kernel_floor_us * US)
    assert gpu.gemms_s([Gemm(0, 0, 4096)])[0] == pytest.approx(gpu.constants.gemm_floor_us * US)


@pytest.mark.parametrize(("name", "measured_tflops"), [("a100", 271.2), ("mi300x", 668.4), ("b200", 1582)])
def test_large_gemms_come_near_the_best_published_rate(name, measured_tflops):
    seconds = shipped_gpu(load_topology(name)).gemms_s([Gemm(16384, 16384, 16384)])[0]
    assert 2 * 16384**3 / seconds / 1e12 == pytest.approx(measured_tflops, rel=0.05)


def slowdown(kernel, topology, against):
    load = expert_rows(np.full(8, 4096.0), exact=True)
    slow, fast = (shipped_gpu(load_topology(each)).price(kernel, load).seconds for each in (topology, against))
    return slow / fast


def test_a_b200_is_a_little_slower_than_a_gb200():
    assert 1.08 < slowdown(Gemm(8192, 8192, 8192), "b200", "gb200-nvl72") < 1.2


def test_power_worked_example():
    constants = Constants({"static_power_share": 0.2, "power_exponent": 2})
    assert power_speed(load_topology({"base": "h100", "power_limit_w": 500}), constants) == pytest.approx(
        0.802, abs=1e-3
    )


@pytest.mark.parametrize(("watts", "data_sheet_tflops"), [(700, 1750), (1200, 2500)], ids=["B100", "GB200"])
def test_the_power_rule_gives_the_data_sheets_of_one_chip_at_other_powers(watts, data_sheet_tflops):
    b200 = load_topology({"base": "b200", "power_limit_w": watts})
    assert b200.bf16_tflops * power_speed(b200, constants_for(b200)) == pytest.approx(data_sheet_tflops, rel=0.03)


def test_a_power_cap_slows_products_and_spares_memory_traffic():
    capped = {"base": "h100", "power_limit_w": 500}
    attention = Attention(Sequences(1, 8192, 8192), 32, 8, 128, 128)
    for kernel in (Gemm(8192, 8192, 8192), GroupedGemm(4096, 4096, "fwd"), attention):
        assert 1.1 < slowdown(kernel, capped, "h100") < 1.25
    for kernel in (Memory(1e9), Gemm(16, 8192, 8192)):
        assert slowdown(kernel, capped, "h100") < 1.02


@given(kernels, st.floats(250, 1000), st.floats(0, 50))
def test_more_power_is_never_slower(kernel, watts, more):
    less, greater = ({"base": "h100", "power_limit_w": each} for each in (watts, watts + more))
    assert slowdown(kernel, greater, less) <= ROUNDING


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"power_limit_w": 0.5}, "from 245 to 1050"),
        ({"power_limit_w": 5600}, "watts of one GPU"),
        ({"power_limit_w": 500, "rated_power_w": 0}, "needs rated_power_w"),
    ],
)
def test_an_implausible_power_limit_is_an_error(fields, message):
    with pytest.raises(InputError, match=message):
        load_topology({"base": "h100", **fields})


@pytest.mark.parametrize("backward", [False, True])
def test_older_attention_kernels_fall_further_behind_on_each_newer_gpu(backward):
    cudnn = Attention(Sequences(1, 16384, 16384), 16, 16, 128, 128, backward)
    gpus = [shipped_gpu(load_topology(name)) for name in ("a100", "h100", "b200")]
    lag = {
        name: [gpu.attention_s(cudnn._replace(kernel=name)) / gpu.attention_s(cudnn) for gpu in gpus]
        for name in ("flash2", "flash3", "flex", "efficient")
    }
    assert 1 < lag["flash2"][0] < 1.2
    assert 1.5 < lag["flash2"][1] / lag["flash3"][1] < 2  # the FlashAttention-3 paper's range
    assert lag["flash2"][2] > lag["flex"][2] > 1.5
    assert all(slower > faster for slower, faster in zip(lag["efficient"], lag["flash2"], strict=True))


def test_flash2_pads_narrow_values():
    gpu, latent = shipped_gpu(H100), Attention(Sequences(1, 4096, 4096), 128, 128, 192, 128)
    for name, pads in (("flash2", True), ("flash3", False)):
        kernel = latent._replace(kernel=name)
        assert (gpu.attention_s(kernel) == gpu.attention_s(kernel._replace(v_dim=192))) == pads


@pytest.mark.parametrize("backward", [False, True])
def test_a_ring_over_a_long_sequence_loses_little(backward):
    gpu = shipped_gpu(load_topology("gb200-nvl72"))
    whole = Attention(Sequences(1, 2**17, 2**17), 64, 4, 128, 128, backward)
    assert 1 < 8 * gpu.attention_s(whole._replace(ring=8)) / gpu.attention_s(whole) < 1.1


@given(st.integers(1, 300), st.integers(0, 300), st.sampled_from([0, 32, 100]), st.booleans())
def test_queries_see_the_keys_that_their_mask_allows(query_len, cached, window, chunked):
    key, query = np.arange(query_len + cached), np.arange(cached, query_len + cached)[:, None]
    in_window = (query // window == key // window if chunked else query - key < window) if window else True
    seen = ((key <= query) & in_window).sum() / query_len
    kernel = Attention(Sequences(1, query_len, query_len + cached), 1, 1, 8, 8, window=window, chunked=chunked)
    assert kernel.keys_per_query == pytest.approx(seen, abs=0.51)  # half of the diagonal


def test_one_query_still_reads_every_key():
    gpu = shipped_gpu(load_topology("h100"))
    assert gpu.attention_s(Attention(Sequences(64, 1, 2**17), 8, 8, 128, 128)) >= 64 * 2**17 * 8 * 512 / 3.35e12


def test_a_kernel_without_a_price_is_an_error():
    with pytest.raises(TypeError, match="Sequences has no price"):
        shipped_gpu(load_topology("h100")).price(Sequences(1, 1, 1))
