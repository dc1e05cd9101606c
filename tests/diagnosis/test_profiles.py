import json
import random

import numpy as np
import pytest

from moesim.base.errors import InputError
from moesim.interop.profiles import read_profile, stream
from moesim.interop.profiles.names import kind_of

GEMM, ADD = "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", "void at::native::vectorized_elementwise_kernel<4>(int)"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
NAMES = {
    "dense_gemm": [
        GEMM,
        "ampere_bf16_s16816gemm_bf16_256x128_ldg8_f2f_stages_64x3_tn",
        "void cutlass::Kernel2<cutlass_80_tensorop_bf16_s16816gemm_relu_bf16_64x64_32x6_tn_align8>(Params)",
        "void deep_gemm::sm90_fp8_gemm_1d2d_impl<0u, 4096u, 132u, (deep_gemm::GemmType)0>(float*, int*)",
        "Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT256x256x64_MI16x16x1_SN",
        "triton_tem_fused_mm_3",
        "aten::addmm",
    ],
    "expert_gemm": [
        "void deep_gemm::sm90_fp8_gemm_1d2d_impl<0u, 4096u, 132u, (deep_gemm::GemmType)1>(float*, int*)",
        "_ZN7cutlass13device_kernelIN2at4cuda6detail25enable_3x_kernel_for_sm9xINS_4gemm17GroupProblemShapeI",
        "void ck::kernel_grouped_gemm_xdl_splitk<ck::GridwiseGemm>(void const*)",
        "aten::_grouped_mm",
    ],
    "attention": [
        "void pytorch_flash::flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel<Flash_bwd_kernel_traits<128>>(Params)",
        "void cutlass::device_kernel<flash::enable_sm90<flash::FlashAttnFwdSm90<cutlass::gemm::Shape>>>(Params)",
        "cudnn_generated_fort_native_sdpa_sm100_flash_bprop_f16_knob_31_128x128x128_1x4x1_cga1x1x1_kernel0_0",
        "fmha_cutlassF_bf16_aligned_64x128_rf_sm80(PyTorchMemEffAttention::AttentionKernel<cutlass::bfloat16_t>)",
        "triton_tem_fused_flex_attention_0",
        "aiter::fmha_bwd_hd128_bf16_causal_a32_rtna",
        "_chunk_scan_fwd_kernel",
    ],
    "elementwise": [
        ADD,
        "triton_poi_fused__scaled_dot_product_flash_attention_all_gather_mm_5",
        "void transformer_engine::normalization::rmsnorm_fwd_tuned_kernel<Kernel_traits<float>>(ForwardKernelParams)",
        "void transformer_engine::hadamard_transform_kernel<float>(float*)",
        "void deep_ep::layout::get_dispatch_layout<256, 32, 8>(long const*)",
        "void split_embedding_codegen_forward_kernel<float>(fbgemm_gpu::FixedDivisor)",
        "void fbgemm_gpu::(anonymous namespace)::_compute_FP8_quantize_cuda_kernel<float>(float const*)",
        "_unpermute_kernel",
        "Memset (Device)",
    ],
    "optimizer": ["void multi_tensor_apply_kernel<TensorListMetadata<4>, AdamFunctor<float>>(long)"],
    "all_to_all": [
        "void deep_ep::intranode::notify_dispatch<8>(int const*)",
        "void hybrid_ep::combine_kernel<2, 10>(hybrid_ep::combine_kernel_param_t)",
        "gloo:all_to_all",
    ],
    "tp": ["void userbuffers_fp16_sum_inplace_gpu_mc_rs<8>(int)"],
    "collective": [ALL_REDUCE, "rccl_main_kernel(ncclDevComm*)", "_Z42ncclKernel_AllGather_RING_LL_Sum_int8_tP11nccl"],
    "send_receive": ["ncclDevKernel_SendRecv(ncclDevComm*, unsigned long, ncclWork*)"],
    "offload": ["Memcpy DtoH (Device -> Pinned)"],
    "unsorted": ["my_own_kernel", "sm80_xmma_fprop_implicit_gemm_tf32f32"],
}


@pytest.mark.parametrize("kind", NAMES)
def test_kernels_are_sorted_by_name(kind):
    assert {name: kind_of(name) for name in NAMES[kind]} == dict.fromkeys(NAMES[kind], kind)


@pytest.mark.parametrize(
    ("role", "collective", "kind"),
    [
        ("EXPERT_DATA_PARALLEL_GROUP", "allreduce", "dp"),
        ("DATA_PARALLEL_GROUP_WITH_CP", "allreduce", "dp"),
        ("EXPERT_TENSOR_PARALLEL_GROUP", "_allgather_base", "tp"),
        ("EXPERT_MODEL_PARALLEL_GROUP", "all_to_allv", "all_to_all"),
        ("CONTEXT_PARALLEL_GROUP", "all_to_all", "cp"),
        ("mesh_dp_shard_cp", "_allgather_base", "dp"),
        ("mesh_pp", "coalesced", "pp"),
        ("undefined", "all_to_allv", "all_to_all"),
        ("default_pg", "recv", "pp"),
    ],
)
def test_a_collective_is_sorted_by_its_group(role, collective, kind):
    assert kind_of("ncclDevKernel_Generic", role, collective) == kind


def test_totals_agree_with_counting_every_millisecond(trace):
    for seed in range(20):
        rng = random.Random(seed)
        kernels = [(rng.choice([GEMM, ADD, ALL_REDUCE]), rng.randrange(300), rng.randrange(1, 20)) for _ in range(30)]
        runs = {name: np.zeros(320, bool) for name in (GEMM, ADD, ALL_REDUCE)}
        for name, start, length in kernels:
            runs[name][start : start + length] = True
        works = runs[GEMM] | runs[ADD]
        busy = np.flatnonzero(works | runs[ALL_REDUCE])
        found = read_profile(trace(kernels)).mean
        assert 1e3 * found.span_s == pytest.approx(np.ptp(busy) + 1)
        assert 1e3 * found.idle_s == pytest.approx(np.ptp(busy) + 1 - len(busy), abs=1e-6)
        assert 1e3 * found.exposed_communication_s == pytest.approx((runs[ALL_REDUCE] & ~works).sum(), abs=1e-6)
        assert 1e3 * found.gemm_s == pytest.approx(sum(length for name, _, length in kernels if name == GEMM))
        assert sum(found.breakdown_s.values()) == pytest.approx(found.span_s)


@pytest.mark.parametrize("chunk_bytes", [150, 333, 4096])
def test_where_the_file_is_cut_into_chunks_does_not_matter(trace, monkeypatch, chunk_bytes):
    tricky = {"shapes": [{"a": 1}, {"b": '}, {"ph": "X"}]'}] * 6}
    path = trace([('gemm<{}, {"é"}>', at, 0.5, tricky) for at in range(60)], rank=3, ranks=8, name="trace.json.gz")
    whole = read_profile(path).to_dict()
    monkeypatch.setattr(stream, "CHUNK_BYTES", chunk_bytes)
    assert read_profile(path).to_dict() == whole
    assert (whole["gpu_events"], whole["world_size"], whole["ranks"][0]["rank"]) == (60, 8, 3)


def test_a_long_file_is_never_decoded_at_once(trace, monkeypatch):
    monkeypatch.setattr(stream, "CHUNK_BYTES", 4096)
    sizes = [len(chunk.trace_events) for chunk in stream.read_chunks(trace([(GEMM, at, 1) for at in range(2000)]))]
    assert sum(sizes) == 2000 and max(sizes) < 100


def test_a_byte_order_mark_a_bare_list_and_old_categories_are_read(trace, tmp_path):
    text = trace([(GEMM, 0, 2), (ADD, 3, 1)]).read_text()
    variants = ["\ufeff" + text.replace("\n", "\r\n"), json.dumps(json.loads(text)["traceEvents"])]
    for variant in (*variants, text.replace('"kernel"', '"Kernel"')):
        (path := tmp_path / "variant.json").write_text(variant, encoding="utf-8")
        assert read_profile(path).mean.idle_s == pytest.approx(1e-3)


def test_unsorted_kernels_are_listed_with_their_share(trace):
    found = read_profile(trace([(GEMM, 0, 6), ("void mystery<3>(int)", 6, 3), ("other", 9, 1)])).to_dict()
    assert [(each["name"], round(each["share"], 6)) for each in found["unsorted"]] == [
        ("mystery<3>", 0.3),
        ("other", 0.1),
    ]


def test_a_gemm_that_a_grouped_operator_launched_is_an_experts(trace):
    kernels = [(GEMM, 0, 2, {"External id": 5}), (GEMM, 2, 3, {"External id": 6}), (ADD, 5, 1, {"External id": 6})]
    calls = [("aten::mm", 0, 1, {"External id": 5}), ("_GroupedLinearBackward", 1, 1, {"External id": 6})]
    parts_s = read_profile(trace(kernels, calls)).mean.breakdown_s
    assert [parts_s[part] for part in ("dense_gemm", "expert_gemm", "elementwise")] == pytest.approx([2e-3, 3e-3, 1e-3])


def layers(work_ms, slowest_ms, transfer_ms, count=8):
    period_ms = slowest_ms + transfer_ms
    return [
        kernel
        for at in range(count)
        for kernel in ((GEMM, at * period_ms, work_ms), (ALL_REDUCE, at * period_ms + work_ms, period_ms - work_ms))
    ]


def test_waiting_is_told_from_transfer_though_clocks_differ(trace, tmp_path):
    alone = read_profile(trace(layers(6, 10, 2), ranks=2)).to_dict()
    assert alone["waiting_s"] is alone["transfer_s"] is None
    trace(layers(10, 10, 2), rank=1, ranks=2, origin_us=5e9, name="other.json.gz")
    (tmp_path / "config.json").write_text("{}")
    both = read_profile(tmp_path).to_dict()
    assert [rank["breakdown_s"]["waiting"] for rank in both["ranks"]] == pytest.approx([0.032, 0])
    assert (both["transfer_s"], both["waiting_s"]) == pytest.approx((0.016, 0.016))


def test_a_collective_that_one_profile_lost_at_its_edge_shifts_nothing(trace, tmp_path):
    starts_ms = np.cumsum([0, 20, 31, 25, 40, 22, 35, 28, 50]).tolist()
    trace([(ALL_REDUCE, start, 3 + at) for at, start in enumerate(starts_ms)], ranks=2)
    trace([(ALL_REDUCE, start + 2, 1 + at) for at, start in enumerate(starts_ms)][1:], rank=1, ranks=2)
    assert [own.breakdown_s["waiting"] for own in read_profile(tmp_path).ranks.values()] == pytest.approx([0.016, 0])


def test_ranks_of_other_groups_are_not_matched(trace, tmp_path):
    for rank, transfer_ms in enumerate((2, 2, 7, 7)):
        trace(layers(10, 10, transfer_ms), rank=rank, ranks=4)
    profile = read_profile(tmp_path)
    assert [[each.rank for each in series.rows] for series in profile.collectives] == [[0, 1], [2, 3]]
    assert profile.mean.breakdown_s["waiting"] == pytest.approx(0)


def test_bad_profiles_are_refused_with_the_cause(trace, tmp_path):
    def refusal(*paths):
        with pytest.raises(InputError) as error:
            read_profile(paths)
        return str(error.value)

    assert "holds no PyTorch profile" in refusal(tmp_path)
    good = trace([(GEMM, 0, 1)], ranks=2)
    assert "both of rank 0" in refusal(good, trace([(GEMM, 0, 1)], ranks=2, name="again.json"))
    assert "one job" in refusal(good, trace([(GEMM, 0, 1)], rank=1, ranks=4))
    assert "no kernel" in refusal(trace([], name="empty.json"))
    for name, cause in (("cut.json", "cut short"), ("cut.json.gz", "whole")):
        path = trace(layers(1, 1, 1), name=name)
        path.write_bytes(path.read_bytes()[:-40])
        assert cause in refusal(path)
