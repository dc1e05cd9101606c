"""Linear attention, Mamba and short convolutions, against transformers' modules and closed forms."""

import json

import pytest

import moesim
from moesim.accuracy.tables.kernels import gpu_of
from moesim.hardware.topology import load_topology
from moesim.model.families.read import model_from_config
from moesim.model.load import load_model
from moesim.model.operators import Shard, whole_sequences
from moesim.model.scans import ScanShape
from moesim.model.tasks import Collective, Scan, Sequences
from moesim.search.switches import switched_plan

PARTS = {
    "gdn": {"heads": 32, "key_heads": 16},
    "kda": {"heads": 16, "decay_rank": 128},
    "lightning": {"heads": 16},
    "mamba2": {"heads": 64, "groups": 8},
    "mamba1": {"width": 4096, "time_step_rank": 128},
    "short_conv": {},
}
SMALL = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 2}
LINEAR_FIRST = {"layer_types": ["linear_attention", "full_attention"]}
CONFIGS = {
    "qwen3_next": LINEAR_FIRST | {"linear_value_head_dim": 64},
    "qwen3_5_text": LINEAR_FIRST,
    "olmo_hybrid": LINEAR_FIRST,
    "kimi_linear": LINEAR_FIRST,
    "bailing_hybrid": LINEAR_FIRST | {"first_k_dense_replace": 1},
    "minimax": {"layer_types": ["linear_attention", "full_attention"]},
    "nemotron_h": {"layers_block_type": ["linear_attention", "mlp"]},
    "granitemoehybrid": LINEAR_FIRST | {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 8},
    "bamba": {"mamba_n_heads": 8, "attn_layer_indices": [1]},
    "jamba": {},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm3": {"layer_types": ["conv", "conv"], "use_sandwich_norm": False},
}


def model_of(kind):
    sizes = {"layers": 4, "hidden": 2048, "vocab": 32000, "dense_width": 4096, "pattern": "mixer+mlp"}
    return sizes | {"parts": {"mixer": {"kind": kind, **PARTS[kind]}}}


def operators(kind, **degrees):
    return load_model(model_of(kind)).used_parts[0].operators(Shard(whole_sequences(2, 4096), **degrees))


def simulate(kind, **plan):
    plan = {"global_batch": 16, "seq_len": 4096, **plan}
    return moesim.simulate(moesim.load({"model": model_of(kind), "topology": "h100", "gpus": 16, "plan": plan}))


def built(family):
    """Our model, and transformers' on the meta device."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **SMALL | CONFIGS[family])
    with torch.device("meta"):
        theirs = transformers.AutoModel.from_config(config)
    return model_from_config(json.loads(config.to_json_string(use_diff=False)), family), theirs


def mixer_of(theirs):
    names = ("linear_attn", "self_attn", "mixer", "mamba", "conv")
    return next(mixer for name in names if (mixer := getattr(theirs.layers[0], name, None)) is not None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", CONFIGS)
def test_a_mixer_has_exactly_the_parameters_of_its_module(family):
    ours, theirs = built(family)
    _, *mixing = ours.decoder_layers()[0][0].operators(Shard(whole_sequences(1, 128)))
    assert sum(op.parameters for op in mixing) == sum(each.numel() for each in mixer_of(theirs).parameters())
    counted = sum(each.numel() for each in theirs.parameters())
    counted += 0 if theirs.config.tie_word_embeddings else ours.vocab * ours.hidden
    assert moesim.model_sizes(ours).parameters == pytest.approx(counted, rel=1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "difference"),
    [
        ("qwen3_next", -32 * 64 * (128 + 64)),  # two products are triangular solves, which the counter skips
        ("kimi_linear", -32 * 64 * 2 * 128),  # two products are not matrix products there either
        ("nemotron_h", (128 - 8) * 128 * 128),  # scores are made for each head, and not once for each group
        ("minimax", 0),
        ("jamba", 0),
        ("lfm2", 0),
    ],
)
def test_a_mixer_has_the_flops_that_pytorch_counts(family, difference):
    """`difference` is how many more multiply-adds a token has in transformers' plain PyTorch than in the kernels."""
    ours, theirs = built(family)
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    tokens, mixer = 128, mixer_of(theirs)
    mixer.block_size = 64
    extra = {"position_embeddings": None, "attention_mask": None} if family == "minimax" else {}
    with FlopCounterMode(display=False) as counter:
        mixer(torch.empty(1, tokens, ours.hidden, device="meta"), **extra)
    own = ours.decoder_layers()[0][0].operators(Shard(whole_sequences(1, tokens)))
    products = sum(op.products + (op.parameters * tokens if op.weight else 0) for op in own)
    assert 2 * (products + tokens * difference) == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.parametrize(
    ("preset", "layers", "state", "convolved", "token_bytes"),
    [
        ("qwen3-next-80b-a3b", 36, 32 * 128 * 128, 8192, 12 * 2 * 2 * 256 * 2),
        ("kimi-linear-48b-a3b", 20, 32 * 128 * 128, 3 * 4096, 7 * 576 * 2),
        ("nemotron-3-nano", 23, 64 * 64 * 128, 4096 + 2 * 8 * 128, 6 * 2 * 2 * 128 * 2),
    ],
)
def test_only_attention_grows_with_the_sequence(preset, layers, state, convolved, token_bytes):
    sizes = moesim.model_sizes(preset)
    assert sizes.state_bytes_per_sequence == layers * (4 * state + 2 * 3 * convolved)
    assert sizes.cache_bytes_per_token == token_bytes


@pytest.mark.parametrize(
    ("preset", "billions"),
    [
        *(("qwen3-next-80b-a3b", 80), ("qwen3.5-35b-a3b", 35), ("qwen3.5-122b-a10b", 122), ("qwen3.5-397b-a17b", 397)),
        *(("nemotron-3-nano-4b", 4), ("nemotron-3-nano", 31.6), ("nemotron-3-super", 120), ("nemotron-3-ultra", 550)),
        ("kimi-linear-48b-a3b", 48),
    ],
)
def test_a_preset_has_its_published_size(preset, billions):
    assert moesim.model_sizes(preset).parameters == pytest.approx(billions * 1e9, rel=0.025)


@pytest.mark.parametrize("kind", PARTS)
@pytest.mark.parametrize("degree", ["tp", "cp"])
def test_two_ranks_halve_the_work_and_what_is_saved(kind, degree):
    whole, half = operators(kind), operators(kind, **{degree: 2})
    assert sum(op.products for op in half) * 2 == sum(op.products for op in whole)
    assert sum(op.saved_bytes for op in half) * 2 == pytest.approx(sum(op.saved_bytes for op in whole), rel=0.02)
    share = sum(op.parameters for op in half) / sum(op.parameters for op in whole)
    assert share == (1 if degree == "cp" else pytest.approx(0.5, abs=0.01))


def test_cp_swaps_tokens_for_heads_and_copies_the_groups_that_ranks_share():
    def swapped(kind, cp):
        tasks = [task for op in operators(kind, cp=cp) for task in op.forward]
        assert [task.walk_chunks for task in tasks if isinstance(task, Scan)] == [64 if kind == "gdn" else 32]
        return [task.bytes * cp / (2 * 4096 * 2) for task in tasks if isinstance(task, Collective)]

    assert swapped("gdn", 4) == [2 * 2048 + 2 * 4096 + 2 * 32, 4096]
    assert swapped("mamba2", 8) == [2 * 4096 + 2 * 8 * 128 + 64, 4096]
    assert swapped("mamba2", 16) == [2 * 4096 + 2 * 16 * 128 + 64, 4096]


@pytest.mark.parametrize(
    ("kind", "sizes", "plan", "named"),
    [("mamba2", {"groups": 2}, {"tp": 4}, "Mamba groups"), ("gdn", {"key_heads": 4}, {"tp": 2, "cp": 4}, "key heads")],
)
def test_degrees_must_divide_what_they_split(kind, sizes, plan, named, monkeypatch):
    monkeypatch.setitem(PARTS, kind, PARTS[kind] | sizes)
    with pytest.raises(moesim.InputError, match=named):
        simulate(kind, **plan)


def test_recomputing_gdn_trades_time_for_memory():
    plain, again = (simulate("gdn", recompute=modules) for modules in ("none", "gdn"))
    assert again.step_time_s > plain.step_time_s
    assert again.peak_memory_gib < plain.peak_memory_gib
    with pytest.raises(moesim.InputError, match="gdn"):
        simulate("mamba2", recompute="gdn")


def test_the_mamba_graph_spares_the_host():
    plain, graphed = (simulate("mamba2", seq_len=128, cuda_graphs=scopes) for scopes in ("none", "mamba"))
    assert graphed.step_time_s < plain.step_time_s


@pytest.mark.parametrize("rule", ["gdn", "kda", "lightning", "ssd"])
def test_one_long_sequence_of_few_heads_cannot_fill_the_gpu(rule):
    gpu = gpu_of(load_topology("h100"))

    def seconds(heads, number, length):
        return gpu.scan_s(ScanShape(rule, heads, heads, 128, 128).kernels(Sequences(number, length, length)))

    assert seconds(2, 1, 65536) > 2 * seconds(2, 32, 2048)
    assert seconds(128, 1, 65536) == pytest.approx(seconds(128, 32, 2048))


def test_kimi_k3_lists_what_is_approximated():
    linear = {"full_attn_layers": [2], "head_dim": 64, "num_heads": 4, "use_full_rank_gate": True}
    text = SMALL | {"model_type": "kimi_linear", "vocab_size": 1000, "kv_lora_rank": 64, "linear_attn_config": linear}
    text |= {"num_experts": 8, "num_experts_per_token": 2, "moe_intermediate_size": 64, "top_k": 50}
    text |= {"routed_expert_hidden_size": 128, "attn_res_block_size": 12}
    model = model_from_config({"model_type": "kimi_k3", "text_config": text}, "k3")
    assert (model.pattern, model.top_k, model.latent_width) == (("kda+moe", "attention+moe"), 2, 128)
    assert (model.used_parts[0].decay_rank, model.used_parts[0].gate_rank) == (64, 0)
    assert any("attention residuals" in note for note in model.assumptions)


def test_upcycling_turns_a_hybrids_mlps_into_experts():
    dense = moesim.load_model("nemotron-3-nano-4b")
    routed = moesim.load_model({"base": "nemotron-3-nano-4b", "upcycle": {"experts": 8}})
    mlps = tuple(at for at, layer in enumerate(dense.decoder_layers()) if layer[-1].kind == "mlp")
    assert routed.moe_layer_ids == mlps != ()
    assert routed.expert_width == dense.dense_width


@pytest.mark.parametrize(("base", "advised"), [("nemotron-3-nano", False), ("qwen3.5-35b-a3b", True)])
def test_overlap_is_advised_only_where_megatron_has_it(base, advised):
    scenario = {"model": {"base": base, "layers": 8}, "topology": {"base": "h100", "nic_gbps": 10}, "gpus": 16}
    job = moesim.simulate(scenario | {"plan": {"global_batch": 64, "ep": 16}}).step.job
    assert bool(switched_plan(job, a2a_overlap=True)) == advised
