"""Sparse and compressed attention and hyper-connections, against transformers' modules and closed forms."""

import json
from importlib import import_module

import pytest

from moesim import InputError, model_sizes, simulate
from moesim.accuracy.tables.kernels import gpu_of
from moesim.hardware.topology import load_topology
from moesim.model.blocks import model_blocks
from moesim.model.families.read import model_from_config
from moesim.model.load import load_model
from moesim.model.operators import Shard, whole_sequences
from moesim.model.tasks import Collective, IndexScores, SparseAttention
from moesim.train.recompute import recomputation

pytestmark = pytest.mark.filterwarnings("ignore")

TINY = {
    "num_hidden_layers": 3, "hidden_size": 32, "vocab_size": 64, "num_attention_heads": 4, "num_experts_per_tok": 2,
    "pad_token_id": None, "bos_token_id": None, "eos_token_id": None, "index_head_dim": 16, "index_n_heads": 2,
}  # fmt: skip
EXPERTS = {"n_routed_experts": 4, "moe_intermediate_size": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8}
FAMILIES = {
    "glm_moe_dsa": EXPERTS | {
        "num_key_value_heads": 4, "kv_lora_rank": 20, "qk_nope_head_dim": 12, "v_head_dim": 10, "index_topk": 16,
        "intermediate_size": 16, "first_k_dense_replace": 1, "indexer_types": ["full", "shared", "full"],
    },
    "deepseek_v4": EXPERTS | {
        "head_dim": 16, "o_groups": 2, "o_lora_rank": 12, "index_topk": 6, "sliding_window": 8,
        "compress_ratios": [0, 4, 128], "compress_rate_hca": 16, "num_hash_layers": 0,
    },
    "minimax_m3_vl_text": {
        "num_key_value_heads": 2, "head_dim": 16, "rotary_dim": 8, "num_local_experts": 4, "intermediate_size": 16,
        "shared_intermediate_size": 16, "index_block_size": 2, "index_topk_blocks": 8,
        "layer_types": ["indexed_attention"] * 3,
    },
}  # fmt: skip


def tiny(family):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("torch").manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY, **FAMILIES[family])
    ours = model_from_config(json.loads(config.to_json_string(use_diff=False)), family)
    return ours, transformers.AutoModel.from_config(config, attn_implementation="eager").eval()


def layer(model, at, seq_len=4096, **shard):
    return model_blocks(load_model(model), Shard(whole_sequences(1, seq_len), **shard))[1 + at]


def tasks(block, kind, phase="forward"):
    return [task for op in block.operators for task in getattr(op, phase) if isinstance(task, kind)]


@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_are_those_of_the_real_modules(family):
    ours, real = tiny(family)
    counted = sum(weight.numel() for name, weight in real.named_parameters() if not name.endswith("norm.bias"))
    assert model_sizes(ours).parameters == counted + ours.vocab * ours.hidden


@pytest.mark.parametrize("seq_len", [12, 96])
@pytest.mark.parametrize("family", FAMILIES)
def test_keys_and_projections_are_those_of_the_real_modules(family, seq_len, monkeypatch):
    ours, real = tiny(family)
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    module, seen = import_module(type(real).__module__), []
    attend = module.eager_attention_forward

    def counting(attention, query, key, value, mask, *more, **named):
        seen.append(float((mask > -1e4).sum(-1).float().mean()))
        return attend(attention, query, key, value, mask, *more, **named)

    monkeypatch.setattr(module, "eager_attention_forward", counting)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        real(torch.randint(64, (1, seq_len)), use_cache=False)
    for at, keys in enumerate(seen):
        block = layer(ours, at, seq_len)
        assert tasks(block, SparseAttention)[0].keys_per_query == pytest.approx(keys, abs=0.6)  # the diagonal's half
        (flops,) = (each for name, each in counter.flop_counts.items() if name.endswith(f"layers.{at}.self_attn"))
        names = [op.name for op in block.operators]
        inside = block.operators[names.index("attention norm") : names.index("attention output") + 1]
        weights = sum(op.parameters for op in inside if op.weight and op.name != "output down projection")  # a bmm
        assert 2 * seq_len * weights == flops[torch.ops.aten.mm]
    assert len(seen) == 3


def test_where_top_k_covers_every_key_only_the_indexer_adds_flops():
    indexer = 1536 * 64 * 128 + 7168 * (128 + 64) + 64 * 128 * 2048 / 2
    sparse, dense = (model_sizes(name, 2048).flops_per_token for name in ("deepseek-v3.2", "deepseek-v3"))
    assert sparse - dense == pytest.approx(6 * 61 * indexer)


def test_at_128k_attention_is_capped_and_the_indexer_is_not():
    block = layer("deepseek-v3.2", 3, 2**17)
    assert tasks(block, SparseAttention)[0].keys_per_query == 2048 - 2048**2 / 2**18
    assert tasks(block, IndexScores)[0].keys_per_query == 2**16
    assert not tasks(layer("glm-5.2", 3, 2**17), IndexScores)


@pytest.mark.parametrize(
    ("model", "elements"),
    [
        ("deepseek-v3.2", 61 * 704),
        ("glm-5.2", 78 * 576 + 21 * 128),
        ("deepseek-v4-flash", 21 * 640 / 4 + 20 * 512 / 128),
    ],
)
def test_the_cache_holds_latents_and_the_indexers_keys(model, elements):
    assert model_sizes(model).cache_bytes_per_token == 2 * elements


@pytest.mark.parametrize("model", ["deepseek-v3.2", "deepseek-v4-flash"])
def test_tp_splits_attention_and_not_the_indexer(model):
    whole, split = layer(model, 4), layer(model, 4, tp=4)
    assert tasks(split, SparseAttention)[0].heads * 4 == tasks(whole, SparseAttention)[0].heads
    assert tasks(split, IndexScores) == tasks(whole, IndexScores)


def test_cp_gathers_every_key_and_scatters_its_gradient():
    block = layer("glm-5", 4, 2**15, cp=8)
    for phase, op in (("forward", "all_gather"), ("backward", "reduce_scatter")):
        sent = [task.bytes for task in tasks(block, Collective, phase) if (task.op, task.group) == (op, "cp")]
        assert sum(sent) == 2**15 * (576 + 128) * 2
    assert tasks(block, IndexScores)[0][:2] == (2**12, 2**14)


def test_the_last_cp_rank_of_compressed_attention_sees_the_most_keys():
    (scores,) = tasks(layer("deepseek-v4-flash", 2, 2**15, cp=8), IndexScores)
    assert scores.keys_per_query == (2**15 - 2**11) / 4


@pytest.mark.parametrize(
    ("topology", "keys", "qk_dim", "measured_ms"),
    [("h200", 2048, 576, 3.99), ("h200", 128 + 1056, 512, 2.33), ("b200", 128 + 1056, 512, 1.39)],
)
def test_forward_takes_as_long_as_flashmla(topology, keys, qk_dim, measured_ms):
    """From NVIDIA's AIConfigurator 0.12: 8,192 queries after 131,072 tokens. The constant was read from such rows."""
    gpu = gpu_of(load_topology(topology))
    seconds = gpu.price(SparseAttention(8192, keys, 64, 1, qk_dim, 512, values_in_keys=True)).seconds
    assert seconds * 1e3 == pytest.approx(measured_ms, rel=0.12)


def test_streams_widen_what_a_layer_keeps_and_mhc_recomputation_frees_the_inner_ones():
    stream = 4096 * 4096 * 2
    block = layer("deepseek-v4-flash", 2)
    assert recomputation(block, ("full",)).kept.bytes == 4 * stream
    freed = recomputation(block, ()).kept.bytes - recomputation(block, ("mhc",)).kept.bytes
    assert freed == pytest.approx((4 + 2 + 2) * stream, rel=0.02)  # the streams, and two norms' inputs and outputs


def test_mhc_recomputation_needs_streams_and_saves_memory():
    job = {"model": {"base": "deepseek-v4-flash", "layers": 4}, "topology": "h200", "gpus": 8}
    plain, recomputed = (
        simulate(job | {"plan": {"ep": 8, "global_batch": 8, "recompute": each}}) for each in ("none", "mhc")
    )
    assert recomputed.peak_memory_gib < plain.peak_memory_gib
    assert recomputed.step_time_s > plain.step_time_s
    with pytest.raises(InputError, match="mhc"):
        simulate(job | {"model": "mixtral-8x7b", "plan": {"ep": 8, "global_batch": 8, "recompute": "mhc"}})
