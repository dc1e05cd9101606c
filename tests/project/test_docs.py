import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

import moesim
from moesim.model.load import model_presets

ROOT = Path(__file__).parents[2]
HUB_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *ROOT.glob("validation/*.md")]


def blocks(page, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE))


def tiny_granite(folder):
    """The guide's model with its routing shape, but narrow and random, so that nothing is downloaded."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    words = sorted(set((ROOT / "examples/granite-text.txt").read_text().split()))
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": len(words)}
    config = AutoConfig.for_model(
        "granitemoe", num_hidden_layers=24, num_local_experts=32, num_experts_per_tok=8, **sizes
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


@pytest.mark.parametrize(
    "page",
    [*sorted(ROOT.glob("docs/guides/*.md")), ROOT / "docs/model.md", ROOT / "docs/layers.md"],
    ids=lambda p: p.stem,
)
def test_a_guides_commands_run(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    commands = blocks(page, "sh")
    if HUB_MODEL in commands:
        tiny_granite(tmp_path / HUB_MODEL)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout


def test_the_python_page_runs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(blocks(ROOT / "docs/python.md", "python"), {})
    assert "topology.nic_gbps" in capsys.readouterr().out


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    for name in moesim.__all__:
        assert callable(getattr(moesim, name))
        assert name[0].isupper() or f"`{name}`" in page


def test_the_worked_example_agrees_with_the_simulator():
    layer = moesim.layer(ROOT / "examples/mixtral.yaml")
    assert layer.ranks[0]["sent_bytes"] == 8192 * 4096 * 2 * 7 / 8
    assert (layer.dispatch_s, layer.total_s) == pytest.approx((0.22e-3, 5.2e-3), rel=0.04)


def test_the_reference_is_current():
    for path, text in runpy.run_path(ROOT / "scripts/reference.py")["pages"]().items():
        assert path.read_text() == text, "run python scripts/reference.py"


@pytest.mark.parametrize(("kind", "pattern"), [("scenario", "examples/**/*.yaml"), ("topology", "topologies/*.yaml")])
def test_the_schemas_accept_our_files_and_catch_a_typo(kind, pattern):
    validator = jsonschema.Draft7Validator(json.loads((ROOT / f"docs/{kind}.schema.json").read_text()))
    for path in [*ROOT.glob(pattern), *ROOT.glob(f"tests/fixtures/{kind}-v*.yaml")]:
        document = yaml.safe_load(path.read_text())
        validator.validate(document)
        assert not validator.is_valid(document | {"gups": 8})


def test_the_schema_checks_the_parts_of_a_model():
    validator = jsonschema.Draft7Validator(json.loads((ROOT / "docs/scenario.schema.json").read_text()))
    document = yaml.safe_load(blocks(ROOT / "docs/layers.md", "sh").split("END")[1].removeprefix("'"))
    for name in model_presets():
        validator.validate(document | {"model": moesim.load_model(name).given()})
    for part in ({"kind": "gdn", "heads": 8}, {"heads": 8}):
        validator.validate(document | {"model": document["model"] | {"parts": {"linear": part}}})
    for part in ({"kind": "gnd", "heads": 8}, {"kind": "gdn"}, {"kind": "gdn", "heads": 8, "state_dim": 16}):
        assert not validator.is_valid(document | {"model": document["model"] | {"parts": {"linear": part}}})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_stored_scenarios_and_calibrations_open_whole():
    scenario = moesim.load(ROOT / "tests/fixtures/scenario-v1.yaml")
    stored = yaml.safe_load((ROOT / "tests/fixtures/calibration-v1.yaml").read_text())
    retired = r"(elementwise|permute|cast|bias|loss)_passes|^attention_speed|megatron-"
    kept = {key: value for key, value in stored["constants"].items() if not re.search(retired, key)}
    opened = dict(scenario.topology.constants)
    assert {key: opened.pop(key) for key in kept} == kept
    assert opened.keys() == {"fused_kernel_speed", "cast_kernel_speed", "attention_kernel_speed"}
    result = moesim.simulate(scenario)
    assert (result.name, result.layout, result.train_tokens) == ("stored", "Ett|tt|tt|ttL", 2e12)
