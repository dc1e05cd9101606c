"""Models of other parts than attention and an MLP, through export and import."""

import random

import pytest

import moesim
from moesim.interop.launch.importing import parse_launch
from moesim.interop.launch.same_model import every_layer, sizes_of

LATENT = {"heads": 8, "head_dim": 96, "v_head_dim": 64, "rope_dim": 32, "kv_lora_rank": 128, "q_lora_rank": 256}
COMPRESSED = {"kind": "compressed_attention", "heads": 8, "q_lora_rank": 256, "output_rank": 128, "output_groups": 2}
PARTS = {
    "ssm": {"kind": "mamba2", "heads": 16, "groups": 2, "state_dim": 64},
    "delta": {"kind": "gdn", "heads": 8, "key_heads": 4, "head_dim": 64},
    "kimi": {"kind": "kda", "heads": 4},
    "gated": {"kind": "attention", "heads": 8, "kv_heads": 2, "output_gate": True, "sinks": True},
    "near": {"kind": "attention", "heads": 8, "kv_heads": 2, "output_gate": True, "sinks": True, "window": 64},
    "narrow": {"kind": "attention", "heads": 4},
    "latent": {"kind": "mla", **LATENT},
    "sparse": {"kind": "sparse_mla", **LATENT, "index_top_k": 64, "index_heads": 4},
    "csa": COMPRESSED | {"ratio": 4, "index_top_k": 32},
    "hca": COMPRESSED | {"ratio": 128},
    "conv": {"kind": "short_conv"},
}
SMALL = {"layers": 8, "hidden": 512, "vocab": 1024, "dense_width": 1024, "experts": 8, "top_k": 2, "expert_width": 256}
SCRIPT = (
    "torchrun --nproc-per-node 8 pretrain_mamba.py --hidden-size 512 --num-attention-heads 8 --vocab-size 1024 --bf16 "
    "--micro-batch-size 1 --seq-length 1024 --num-experts 8 --pipeline-model-parallel-size 2 "
)


def scenario_of(model, **plan):
    return moesim.load({"model": model, "topology": "h100", "gpus": 16, "plan": {"global_batch": 16} | plan})


def written(pattern, **fields):
    used = {name: part for name, part in PARTS.items() if name in f"{pattern}{fields.get('mtp_pattern')}"}
    return SMALL | {"pattern": pattern, "parts": used} | fields


def there_and_back(scenario):
    imported = parse_launch(moesim.export_launch(scenario, allow_oom=True).text)
    assert not imported.costly_flags
    return imported.scenario


@pytest.mark.parametrize("name", ["nemotron-3-super", "qwen3.5-35b-a3b", "glm-5.2", "deepseek-v4-flash"])
def test_a_preset_comes_back(name):
    assert there_and_back(scenario_of(name, ep=8, pp=1)).document["model"] == name


def test_a_random_model_comes_back_at_the_same_cost_or_is_an_error():
    rng, exported = random.Random(0), set()
    for _ in range(60):
        mixers = rng.sample(list(PARTS), 2)
        shapes = rng.choice([["{}+moe"], ["{}+moe", "{}+mlp"], ["{}", "moe", "mlp", "{}+moe"]])
        pattern = [*(rng.choice(shapes).format(rng.choice(mixers)) for _ in range(3)), f"{mixers[0]}+moe"]
        choices = {"mtp_layers": 2, "tied_mtp": True, "latent_width": 128, "residual_streams": 2, "dense_layers": 1}
        scenario = scenario_of(written(pattern, **dict(rng.sample(list(choices.items()), 2))), pp=rng.choice([1, 2]))
        try:
            back = there_and_back(scenario)
        except moesim.InputError as error:
            assert "would train another model" in str(error)
            continue
        ours, theirs = ([list(map(sizes_of, layer)) for layer in every_layer(each.model)] for each in (scenario, back))
        assert ours == theirs
        assert moesim.simulate(back).step_time_s == pytest.approx(moesim.simulate(scenario).step_time_s)
        exported |= {part.kind for part in back.model.used_parts}
    assert exported >= {part["kind"] for part in PARTS.values()} - {"short_conv"}


@pytest.mark.parametrize(
    ("model", "framework", "named"),
    [
        ("kimi-linear-48b-a3b", "megatron", "kda with decay_rank: 128"),
        (written("conv+moe"), "megatron", "no short_conv layers"),
        (written("gated+moe, narrow+moe"), "megatron", "attention with heads: 4"),
        (written("gated+moe, latent+moe"), "megatron", "attention and mla in one model"),
        (written("gated+moe", zero_experts=4), "megatron", "no zero_experts"),
        (written("gated+moe", extra_embedding_parameters=9), "megatron", "extra_embedding_parameters"),
        ({"base": "llama4-scout", "window": 1024}, "megatron", "window_kind: chunked"),
        ("nemotron-3-nano", "torchtitan", "no mamba2 layers"),
        ("deepseek-v3.2", "torchtitan", "sparse_mla"),
        ("qwen3.5-35b-a3b", "torchtitan", "mtp_layers"),
    ],
)
def test_what_a_launch_cannot_state_is_named(model, framework, named):
    with pytest.raises(moesim.InputError, match=named):
        moesim.export_launch(scenario_of(model), framework, allow_oom=True)


def test_a_missing_mechanism_is_a_caveat_and_leaves_the_search_its_plans():
    scenario = scenario_of(written("conv+moe"), seq_len=512)
    assert "megatron cannot run this plan: megatron has no short_conv layers" in moesim.simulate(scenario).caveats
    assert not scenario.unsupported(moesim.simulate(scenario).step.job.plan)


def test_a_hybrid_script_gives_its_layers_and_stages():
    scenario = parse_launch(SCRIPT + "--hybrid-layer-pattern 'M-M*E|ME/*E/*E'", topology="h100").scenario
    assert moesim.model_sizes(scenario.model).layer_pattern[:5] == ["mamba2", "mlp", "mamba2", "attention", "moe"]
    assert (scenario.model.moe_layer_ids, scenario.model.mtp_layers) == ((4, 6), 2)
    assert moesim.simulate(scenario).step.job.layout == ("Ettttt", "ttmmL")
    assert dict(scenario.model.parts)["mamba"].heads == 16


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-layers 8", "--hybrid-layer-pattern"),
        ("--hybrid-layer-pattern MXME", "not a hybrid layer pattern"),
        ("--hybrid-layer-pattern 'ME|ME/M/E'", "all alike"),
        ("--hybrid-layer-pattern DEDE", "--dsa-indexer-n-heads"),
        ("--hybrid-layer-pattern MEME --spec specs gated_delta_product_stack_spec", "gated_delta_product"),
    ],
)
def test_a_wrong_hybrid_script_is_an_error(flags, message):
    with pytest.raises(moesim.InputError, match=message):
        parse_launch(SCRIPT + flags, topology="h100")


@pytest.mark.parametrize(("pp", "vp"), [(2, 1), (4, 1), (4, 4), (2, 11), (8, 2)])
def test_a_default_layout_keeps_shared_indices_in_one_stage(pp, vp):
    scenario = scenario_of("glm-5.2", pp=pp, vp=vp, ep=2)
    layers, layout = scenario.model.decoder_layers(), moesim.simulate(scenario).step.job.layout
    starts = {"".join(layout[:stage]).count("t") for stage in range(len(layout))} - {len(layers)}
    assert len(layout) == pp * vp
    assert all(layers[start][0].index_heads for start in starts)
    assert moesim.export_launch(scenario, allow_oom=True).text


@pytest.mark.parametrize("plan", [{"pp": 2, "layout": "even"}, {"pp": 2, "layout": "Et*3|t*75mL"}, {"pp": 4, "vp": 8}])
def test_a_stage_without_its_indexer_is_unsupported(plan):
    scenario = scenario_of("glm-5.2", ep=2, **plan)
    assert any("begin at a layer with an indexer" in caveat for caveat in moesim.simulate(scenario).caveats)
    with pytest.raises(moesim.InputError, match="begin at a layer with an indexer"):
        moesim.export_launch(scenario, allow_oom=True)


def test_the_first_sparse_layer_needs_an_indexer():
    with pytest.raises(moesim.InputError, match="no earlier indexer"):
        moesim.load_model({"base": "glm-5.2", "pattern": "shared+moe, sparse+moe"})
