import json

import pytest
import yaml

import moesim
from moesim.base.files import shipped
from moesim.model.layout import format_layout, parse_layout

EXAMPLE = shipped("examples") / "deepseek-v3.yaml"
SMALL = "model: mixtral-8x7b\ntopology: h800\ngpus: 64\nplan:\n  global_batch: 1024\n  pp: 4\n"


def test_simulate_prints_what_the_api_returns(cli):
    printed = cli("simulate", EXAMPLE, "--set", "plan.ep=32", "--json").json
    assert printed == json.loads(json.dumps(moesim.simulate(moesim.load(EXAMPLE, {"plan.ep": 32})).to_dict()))
    assert {"step_time_s", "mfu", "peak_memory_gib", "fits", "all_to_all_s", "breakdown_s", "assumptions"} <= {*printed}


def test_the_report_fits_one_screen_and_ends_with_the_limit(cli):
    lines = cli("simulate", EXAMPLE).out.splitlines()
    assert len(lines) <= 28
    assert " ".join(" ".join(lines).split()).endswith(moesim.simulate(EXAMPLE).limit)


def test_model_layer_and_compare(cli, tmp_path):
    (other := tmp_path / "[bold]other.yaml").write_text(SMALL)
    assert cli("model", "Mixtral-8x7B", "--set", "layers=16", "--json").json["parameters"] == pytest.approx(
        23.5e9, 0.01
    )
    assert "deepseek-v3" in cli("model").out
    assert len(cli("layer", EXAMPLE, "--layer", 7, "--json").json["ranks"]) == 64
    assert "dispatch" in cli("layer", EXAMPLE).out
    assert [each["gpus"] for each in cli("compare", EXAMPLE, other, "--json").json["results"]] == [2048, 64]
    assert "[bold]other" in cli("compare", EXAMPLE, other).out


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("model={base: mixtral-8x7b, top_k: 9}", ["top_k = 9", "8 experts", "1 to 8"]),
        ("gpus=0", ["gpus", "greater than 0"]),
        ("gpus=true", ["gpus", "not a number"]),
        ("gpus=1e9", ["gpus", "262144"]),
        ("plan.seq_len=-1", ["plan.seq_len"]),
        ("topology.nic_gbps=.nan", ["topology.nic_gbps", "finite"]),
        ("plan.ep=48", ["plan.ep = 48", "256", "32 or 64"]),
        ("plan.global_batch=1024", ["8 micro-batches", "at least 32", "4096"]),
        ("plan.global_batch=62914560", ["limit", "not tokens"]),
        ("plan.dispacher=deepep", ["dispacher", "Did you mean dispatcher"]),
        ("plan.schedule=dualpip", ["plan.schedule", "Did you mean dualpipe"]),
        ("model=deepsek-v3", ["Did you mean deepseek-v3"]),
        ("topology=h80", ["h800"]),
        ("routing=naturel", ["natural"]),
        ("plan.layout=Et*60|L", ["60", "61"]),
        ("plan.precision=mxfp8", ["Blackwell"]),
        ("topology.slow={part: nic, rank: 5000, speed: 0.5}", ["5000", "2047"]),
        ("topology.constants.nic_eficiency=0.5", ["nic_efficiency"]),
        ("plan.ep", ["plan.ep=32"]),
        ("ep=2", ["plan.ep"]),
        ("plan.seq_len=4k", ["plan.seq_len", "4096"]),
        ("plan.vp=1e9", ["plan.vp", "1024"]),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_a_remedy(cli, assignment, words):
    code, out, err = cli("simulate", EXAMPLE, "--set", assignment, "--json")
    assert (code, out) == (2, "")
    assert all(word in err for word in words), err


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SMALL.replace("\n", "\r\n"),
        SMALL.replace("h800", "H800 ").replace("model", "Model").replace("global_batch", "Global-Batch"),
        SMALL.replace("1024", "1.024e3").replace("gpus: 64", "\n\ngpus: '64'"),
        json.dumps(yaml.safe_load(SMALL)),
    ],
)
def test_a_scenario_as_people_type_it(tmp_path, text):
    (path := tmp_path / "typed.yaml").write_bytes(text.encode())
    assert moesim.simulate(path).step_time_s == moesim.simulate(yaml.safe_load(SMALL)).step_time_s


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SMALL + "  pp: 8\n", "twice"),
        (SMALL + "GPUS: 8\n", "twice"),
        ("", "empty"),
        ("My plan\n" + SMALL, "line 2"),
        ("a: " + "[" * 100 + "]" * 100, "limit"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40)), "limit"),
        ("#" * 2**21, "limit"),
        (SMALL.encode("utf-16"), "UTF-8"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_cause(cli, tmp_path, content, cause):
    (path := tmp_path / "bad.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    code, _, err = cli("simulate", path)
    assert code == 2
    assert cause in err


def test_paths_are_relative_to_the_file_that_names_them(tmp_path):
    (tmp_path / "clusters").mkdir()
    (tmp_path / "clusters/first.yaml").write_text("base: h800\nnic_gbps: 200\n")
    (tmp_path / "clusters/second.yaml").write_text("base: first.yaml\nnics_per_node: 4\n")
    (tmp_path / "run.yaml").write_text(SMALL.replace("h800", "clusters/second.yaml"))
    topology = moesim.load(tmp_path / "run.yaml").topology
    assert (topology.nic_gbps, topology.nics_per_node, topology.preset) == (200, 4, "h800")


def test_an_output_never_replaces_an_input(cli, tmp_path):
    (path := tmp_path / "run.yaml").write_text(SMALL)
    assert cli("simulate", path, "--timeline", path).code == 2
    assert path.read_text() == SMALL


def test_layout_strings_follow_megatron():
    layout = parse_layout("Et*3|(tt|)*29,m|L")
    assert (len(layout), layout[0], layout[-2:], "".join(layout).count("t")) == (32, "Ettt", ("m", "L"), 61)
    assert parse_layout(format_layout(layout)) == layout


@pytest.mark.parametrize(("typed", "meant"), [("1:1", 1), ("2:1", 2), ("1:4", 4), ("1.5:1", 1.5), ("010", 10)])
def test_ratios_and_leading_zeros_are_not_read_in_other_bases(typed, meant):
    assert moesim.load(EXAMPLE, [f"topology.oversubscription={typed}"]).topology.oversubscription == meant
