"""No setting is dropped, whatever the order."""

import json
from itertools import permutations

import pytest

import moesim
from moesim.base.errors import InputError


@pytest.fixture
def run(small, tmp_path):
    (tmp_path / "run.yaml").write_text(small(routing="balanced").to_yaml())
    return tmp_path / "run.yaml"


@pytest.mark.parametrize(
    ("section", "value", "field", "setting"),
    [
        ("topology", "h200", "nic_gbps", 50),
        ("topology", {"base": "h200", "nic_gbps": 50}, "nics_per_node", 4),
        ("model", "olmoe-1b-7b", "layers", 3),
        ("routing", "zipf", "exponent", 2),
        ("plan", {"global_batch": 64}, "ep", 4),
    ],
)
def test_a_section_and_its_field_commute(run, section, value, field, setting):
    whole, part = {section: value}, {f"{section}.{field}": setting}
    expected = moesim.load(run, whole | part)
    assert getattr(getattr(expected, section), field) == setting
    assert moesim.load(run, part | whole) == moesim.load(run).override(part | whole) == expected
    assert moesim.load(run, whole).override(part) == expected
    if section != "routing":  # alone, the exponent does not apply
        assert moesim.load(run, part).override({"gpus": 16}).override(whole) == expected


def test_every_order_of_options_sweeps_the_same_jobs(cli, run):
    slow = moesim.load(run).topology.replace(nic_gbps=50).given()
    truth = moesim.simulate(moesim.load(run, {"topology": slow})).step_time_s
    assert truth > 1.5 * moesim.simulate(run).step_time_s
    for nic in ("--vary=topology.nic_gbps=50", "--set=topology.nic_gbps=50"):
        for options in permutations([nic, "--vary=topology=h100,h200"]):
            assert cli("sweep", run, *options, "--json").json["rows"][0]["step_time_s"] == truth
    tried = cli("what-if", run, "--set=topology.nic_gbps=50", "--try=topology=h100", "--json").json["changes"]
    assert [change["step_time_s"] for change in tried if change["asked"]] == [truth]


def test_a_search_holds_what_set_gives(cli, run, tmp_path):
    fixed = {"topology.nic_gbps": 50, "plan.pp": 2, "plan.tp": 1, "plan.ep": 8, "plan.etp": 1, "plan.micro_batch": 1}
    options = [f"--set={name}={value}" for name, value in fixed.items()]
    assert cli("search", run, *options, "--topology=h200", "--open=all", "--top=1", "-o", tmp_path / "b.yaml").code == 0
    best = moesim.load(tmp_path / "b.yaml")
    assert (best.topology.preset, best.topology.nic_gbps, best.plan.pp, best.plan.ep) == ("h200", 50, 2, 8)


def test_a_later_call_may_change_or_clear_an_override(small):
    slow = small(topology__nic_gbps=50)
    assert slow.override({"topology": {"base": "h200", "nic_gbps": 100}}).topology.nic_gbps == 100
    assert slow.override({"topology.nic_gbps": None}).override({"topology": "h200"}).topology.nic_gbps == 400


@pytest.mark.parametrize(
    "options",
    [
        "simulate --set plan.ep=8 --set plan.ep=16",
        "simulate --set plan.micro-batch=1 --set Plan.micro_batch=2",
        "simulate --set topology=h100 --set topology.base=h200",
        "simulate --set routing=natural --set routing.trace=trace.npz",
        "sweep --set plan.ep=8 --vary plan.ep=8,16",
        "sweep --vary plan.ep=8 --vary PLAN.EP=16",
        "search --set topology=h100 --topology h200",
        "search --set gpus=16 --gpus 32",
        "search --set plan.ep=8 --open ep",
        "export --set plan.framework=megatron --framework torchtitan",
    ],
)
def test_two_values_for_one_field_are_an_error(cli, run, options):
    command, *rest = options.split(" ")
    done = cli(command, run, *rest)
    assert done.code == 2
    assert " twice" in done.err or "--open searches it" in done.err


def test_one_value_given_twice_is_fine(run):
    assert moesim.load(run, ["plan.ep=8", "plan.EP=8"]).plan.ep == 8


@pytest.mark.parametrize(
    ("typed", "month"), [("2025.10", "10"), ("2025.09", "09"), ("2025.9", "09"), ("2025.01", "01")]
)
def test_a_release_may_be_written_with_a_dot(small, run, tmp_path, typed, month):
    document = small(plan__release="2024-05").document
    (tmp_path / "dated.json").write_text(json.dumps(document).replace('"2024-05"', typed))
    (tmp_path / "dated.yaml").write_text(json.dumps(document).replace('"2024-05"', typed))
    loaded = [moesim.load(run, [f"plan.release={typed}"]), *map(moesim.load, tmp_path.glob("dated.*"))]
    (tmp_path / "saved.yaml").write_text(loaded[0].to_yaml())
    assert [each.plan.release for each in (*loaded, moesim.load(tmp_path / "saved.yaml"))] == [f"2025-{month}"] * 4


def test_a_number_that_may_be_two_months_is_an_error(small):
    with pytest.raises(InputError, match="January or October"):
        small(plan__release=2025.10)
    assert moesim.load(small().document, ["topology.nic_gbps=2025.10"]).topology.nic_gbps == 2025.1


@pytest.mark.parametrize("order", [1, -1])
def test_a_field_wins_over_the_section_that_it_is_in(run, order):
    overrides = ["topology={base: h100, nic_gbps: 50}", "topology.nic_gbps=100"][::order]
    assert moesim.load(run, overrides).topology.nic_gbps == 100
