import json
from pathlib import Path

import numpy as np
import pytest
import yaml

import moesim
from moesim.base.errors import InputError
from moesim.routing.placement import Placement, resolve_placement
from moesim.routing.placement_files import write_placement_file

FIXTURES = Path(__file__).parent.parent / "fixtures" / "placement"
FILES = {"moesim": "moesim-v1.yaml", "sglang": "sglang.json", "trtllm": "trtllm.yaml"}
MODEL = moesim.load_model({"base": "deepseek-v2-lite", "layers": 3, "experts": 4, "top_k": 2})
SLOTS = [[3, 0, 1, 2, 3, 0], [1, 2, 0, 1, 3, 2]]


def read(path, ep=2):
    return resolve_placement(str(path), MODEL, ep).slots.tolist()


@pytest.mark.parametrize(("format", "name"), FILES.items())
def test_each_format_is_read_and_written_as_its_fixture(format, name, tmp_path):
    assert read(FIXTURES / name) == SLOTS
    write_placement_file(tmp_path / name, np.array(SLOTS), MODEL, 2, format)
    assert yaml.safe_load((tmp_path / name).read_text()) == yaml.safe_load((FIXTURES / name).read_text())


def test_own_format_as_json_with_a_bom_and_crlf(tmp_path):
    path = tmp_path / "placement.json"
    write_placement_file(path, np.array(SLOTS), MODEL, 2)
    assert json.loads(path.read_text())["version"] == 1
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read(path) == SLOTS


def test_rows_of_moe_layers_alone_and_a_placement_inside_options(tmp_path):
    (tmp_path / "eplb.json").write_text(json.dumps({"physical_to_logical_map": SLOTS}))
    inline = {"moe_config": {"load_balancer": yaml.safe_load((FIXTURES / "trtllm.yaml").read_text())}}
    (tmp_path / "options.yaml").write_text(yaml.safe_dump(inline))
    assert read(tmp_path / "eplb.json") == read(tmp_path / "options.yaml") == SLOTS


@pytest.mark.parametrize("name", FILES.values())
def test_a_cut_file_is_never_half_read(name, tmp_path):
    text = (FIXTURES / name).read_text().rstrip()
    for length in range(len(text)):
        path = tmp_path / f"{length}{name}"
        path.write_text(text[:length])
        with pytest.raises(InputError):
            read(path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version: 1", "version: 2", "reads version 1"),
        ("experts: 4", "experts: 8", "made for 8 experts"),
        ("ep: 2", "ep: 3", "made for ep = 3"),
        ("[3, 0, 1, 2,", "[3, 0, 1, 4,", "layer 1 holds expert 4"),
        ("[3, 0, 1, 2,", "[3, 0, 1, 1,", "no slot of layer 1 holds expert 2"),
        ("[3, 0, 1, 2,", "[3, 0, 1, 2.5,", "integer"),
        ("3, 2]", "3]", "from 5 to 6 slots"),
        ("  2: [", "  1: [", "given twice"),
        ("  2: [", "  0: [", "no row for layer 2"),
        ("  2: [", "  7: [0]\n  2: [", "a row for layer 7"),
        ("format: moesim-placement", "logical_count: []", "loads, not a placement"),
    ],
)
def test_a_wrong_file_names_its_fault(old, new, cause, tmp_path):
    (tmp_path / "p.yaml").write_text((FIXTURES / "moesim-v1.yaml").read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "p.yaml")


def test_names_and_placements_in_memory_are_checked():
    assert resolve_placement("round-robin", MODEL, 2).slots.tolist() == [[0, 2, 1, 3]]
    with pytest.raises(InputError, match="Did you mean contiguous"):
        resolve_placement("/nowhere/contigous", MODEL, 2)
    with pytest.raises(InputError, match="does not divide the placement's 6 slots"):
        read(FIXTURES / "sglang.json", ep=4)
    with pytest.raises(InputError, match="one for each of 2 MoE layers"):
        resolve_placement(Placement(np.array([SLOTS[0]] * 3)), MODEL, 2)


def test_a_rewritten_file_is_read_again(tmp_path):
    for slots in (SLOTS, SLOTS[::-1]):
        write_placement_file(tmp_path / "p.yaml", np.array(slots), MODEL, 2)
        assert read(tmp_path / "p.yaml") == slots
