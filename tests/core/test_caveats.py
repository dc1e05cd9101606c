"""What changes the meaning of a figure travels with it."""

import json
from pathlib import Path

import pytest

import moesim
from moesim.search.wording import footnotes

SIZES = {"num_hidden_layers": 4, "hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 512}
CONFIG = SIZES | {"model_type": "unheard_of", "vocab_size": 8192, "num_local_experts": 16, "num_experts_per_tok": 2}
PLAN = {"global_batch": 32, "seq_len": 512, "tp": 1, "cp": 1, "pp": 2, "ep": 4, "etp": 1, "micro_batch": 1, "zero": 1}
TOO_LARGE, UNSUPPORTED = "does not fit in memory", "megatron cannot run this plan"
ALWAYS = ("of routed tokens are dropped", "model_type unheard_of is not known", "uncalibrated:")
GRAVE = ("--set=topology.memory_gib=2.6", "--set=plan.schedule=zb1p")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps(CONFIG))
    routing = {"policy": "zipf", "capacity_factor": 1}
    scenario = {"model": "config.json", "topology": "h100", "gpus": 8, "plan": PLAN, "routing": routing}
    Path("run.yaml").write_text(json.dumps(scenario))


def missing(text, caveats):
    flowing = " ".join(text.replace("\n#", " ").split())
    return [caveat for caveat in caveats if caveat not in flowing]


def test_a_plain_job_has_none_and_a_dropping_one_gives_its_share(small):
    assert [each for each in moesim.simulate(small()).caveats if not each.startswith("uncalibrated")] == []
    result = moesim.simulate("run.yaml")
    assert f"{result.imbalance.dropped_share:.1%} of routed tokens are dropped" in result.caveats


@pytest.mark.parametrize("form", [(), ("--json",)], ids=["terminal", "json"])
@pytest.mark.parametrize(
    ("command", "grave"),
    [
        *((name, [TOO_LARGE, UNSUPPORTED]) for name in ("simulate", "compare run.yaml", "layer", "what-if", "place")),
        ("sweep --vary plan.ep=2,4", [TOO_LARGE, UNSUPPORTED]),
        ("search --any-framework --top 1", [UNSUPPORTED]),
    ],
)
def test_every_view_shows_them(cli, command, grave, form):
    done = cli(*command.split(), "run.yaml", *(GRAVE if TOO_LARGE in grave else GRAVE[1:]), *form)
    assert (done.code, missing(done.out, [*ALWAYS, *grave])) == (0, [])


@pytest.mark.parametrize(
    ("command", "grave"),
    [
        (f"simulate {' '.join(GRAVE)} --timeline out.json", [TOO_LARGE, UNSUPPORTED]),
        (f"sweep {' '.join(GRAVE)} --vary plan.ep=4 -o out.csv", [TOO_LARGE, UNSUPPORTED]),
        (f"search {GRAVE[1]} --any-framework --top 1 -o out.yaml", [UNSUPPORTED]),
        (f"place {' '.join(GRAVE)} -o out.yaml", [TOO_LARGE, UNSUPPORTED]),
        (f"export {GRAVE[0]} --allow-oom -o out.sh", [TOO_LARGE]),
    ],
)
def test_every_file_holds_them(cli, command, grave):
    assert cli(*command.split(), "run.yaml").code == 0
    assert missing(Path(command.split()[-1]).read_text(), [*ALWAYS, *grave]) == []


def test_validation_names_the_runs_that_have_them(cli):
    cells = PLAN | {"model": "config.json", "topology": "h100", "gpus": 8, "step_time_s": 1}
    row = ",".join(map(str, cells.values()))
    Path("runs.csv").write_text(f"id,schedule,{','.join(cells)}\nodd,zb1p,{row}\nplain,1f1b,{row}\n")
    done = cli("validate", "runs.csv", "--report", "out.html")
    expected = [f"Caveat for odd: {UNSUPPORTED}", "Caveat for odd, plain: assumed architecture"]
    assert missing(done.out, expected) == missing(Path("out.html").read_text(), expected) == []


def test_a_plan_that_does_not_fit_is_not_exported(cli):
    done = cli("export", "run.yaml", GRAVE[0], "-o", "launch.sh")
    assert (done.code, Path("launch.sh").exists()) == (2, False)
    assert "--allow-oom" in done.err


def test_a_trace_of_another_model_is_one(small):
    trace = moesim.generate_trace("mixtral-8x7b", "zipf", 64, 64)
    result = moesim.simulate(small(routing={"trace": trace, "adapt": True}))
    assert missing(" ".join(result.caveats), ["a trace of 32 layers of 8 experts"]) == []


def test_footnotes_mark_only_what_tells_rows_apart():
    marks, lines = footnotes([["x", "all"], ["all"], ["y", "x", "all"]])
    assert (marks, lines) == (["[a]", "", "[b,a]"], ["[a] x", "[b] y", "Caveat for all: all"])
    assert len(set(footnotes([str(at)] for at in range(100))[0])) == 100


@pytest.mark.parametrize(("watts", "is_capped"), [(700, False), (500, True)])
def test_a_limit_at_the_rated_power_is_no_cap(small, watts, is_capped):
    reasons = moesim.simulate(small(topology__power_limit_w=watts)).uncalibrated
    assert any("power limit" in reason for reason in reasons) == is_capped
