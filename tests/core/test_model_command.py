import json
import random
import re
from dataclasses import replace

import pytest

import moesim
from moesim.model.wording import describe_layers

PLAN = "topology: h100\ngpus: 8\nplan: {global_batch: 8, seq_len: 512}\n"


def test_a_scenario_gives_its_model_and_its_length(cli, tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, '
        '"num_key_value_heads": 2, "intermediate_size": 128, "vocab_size": 100}'
    )
    for rest, seq_len in ((PLAN, 512), ("", 4096)):
        (path := tmp_path / "run.yaml").write_text(f"model: config.json\n{rest}")
        sizes = json.loads(cli("model", path, "--set", "layers=3", "--json")[1])
        assert (sizes["seq_len"], sizes["layer_pattern"]) == (seq_len, ["attention+mlp"])
        assert sizes["cache_bytes_per_token"] == 3 * 2 * 2 * 16 * 2  # layers, key and value, heads, width, BF16
        assert moesim.model_sizes(path, 64).seq_len == 64
    path.write_text(f"model: dbrx\n{PLAN}")
    assert moesim.model_sizes(moesim.load(path)) == moesim.model_sizes("dbrx", 512)


def test_the_text_shows_the_pattern_the_cache_and_the_state(cli):
    text = cli("model", "qwen3.5-35b-a3b")[1]
    assert "10 x (3 x gdn+moe, attention+moe)" in text
    assert "20.5 kB per token" in text and "per sequence" in text
    assert "per sequence" not in cli("model", "mixtral-8x7b")[1]


def test_a_folded_pattern_unfolds_to_its_layers():
    rng, sizes = random.Random(0), moesim.model_sizes("dbrx")
    for _ in range(100):
        layers = ["a", "b", "a", *rng.choices("abc", k=rng.randint(1, 40))]
        text = describe_layers(replace(sizes, layer_pattern=layers, architecture={"layers": len(layers)}))["Pattern"]
        assert eval(re.sub("[abc]", r"'\g<0>'", text.replace("x", "*").replace(",", "+"))) == "".join(layers)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pattern": "kda+moe, attention+moe"}, "Or add `kda: {kind: kda"),
        ({"parts": {"gdm": {"heads": 8}}}, "gdm has no kind"),
        ({"pattern": "attention moe"}, "commas part the layers"),
        ({"pattern": []}, "pattern is empty"),
    ],
)
def test_a_slip_in_a_pattern_gets_its_remedy(change, message):
    with pytest.raises(moesim.InputError, match=message):
        moesim.load_model({"base": "qwen3.5-35b-a3b"} | change)


def test_a_pattern_without_attention_drops_the_bases():
    assert moesim.model_sizes("qwen3.5-35b-a3b", overrides=["pattern=gdn + moe"]).cache_bytes_per_token == 0
