"""What a link or an upload cannot do."""

import shutil
from pathlib import Path

import pytest

import moesim
from moesim.base.files import confined_to
from moesim.dashboard import limits, uploads
from moesim.dashboard.visit import Visit

ROOT = Path(__file__).parents[2]
START = {"model": "granite-3.1-1b-a400m", "topology": "h100", "gpus": 16, "plan": {"global_batch": 256, "ep": 16}}
CONFIG = (
    '{"num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 99, "num_attention_heads": 2, "intermediate_size": 8}'
)


@pytest.fixture
def visit(tmp_path, monkeypatch):
    """Beside its folder, in the working directory, lie good files that it must not reach."""
    (tmp_path / "visitor").mkdir()
    (tmp_path / "model.json").write_text(CONFIG)
    (tmp_path / "lengths.txt").write_text("100\n900\n")
    shutil.copy(ROOT / "topologies/a100.yaml", tmp_path / "cluster.yaml")
    shutil.copy(ROOT / "examples/granite-trace.npz", tmp_path / "trace.npz")
    (tmp_path / "slots.json").write_text(f'{{"physical_to_logical_map": {[list(range(32))] * 24}}}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("moesim.model.load._download_config", lambda name: pytest.fail(f"{name} was fetched"))
    return Visit(tmp_path / "visitor", START)


NAMING = {
    "model": "model.json",
    "model.base": "model.json",
    "topology": "cluster.yaml",
    "topology.base": "cluster.yaml",
    "routing": "trace.npz",
    "routing.trace": "trace.npz",
    "placement": "slots.json",
    "plan.document_lens": "lengths.txt",
}


@pytest.mark.parametrize(("field", "file"), NAMING.items())
def test_no_field_reaches_a_file_of_the_server(visit, tmp_path, field, file):
    moesim.load(START, {field: file})  # it is good, and the command line may read it
    for folder in ("", "../", "~/", f"{tmp_path}/", "upload/../../"):
        answers = []
        for name in (file, f"_{file[1:]}"):  # as long, since the message shows only the end of a long path
            visit.follow({field: folder + name})
            assert visit.message.is_error and visit.scenario == moesim.load(START)
            answers.append(visit.message.text.replace(name, ""))
        assert answers[0] == answers[1], "the message tells which files exist"


def test_a_hugging_face_id_is_not_fetched(visit):
    visit.follow({"model": "some/model"})
    assert "Upload its config.json" in visit.message.text


def test_an_uploaded_topology_cannot_build_on_a_file_of_the_server(visit):
    (visit.folder / "mine.yaml").write_text("base: ../cluster.yaml")
    visit.change("topology", {"topology": "mine.yaml"})
    assert "neither a preset nor an uploaded file" in visit.message.text


def test_cells_of_tables_and_sweeps_are_confined(visit, tmp_path):
    good = {"model": START["model"], "topology": "h100", "routing": "natural", "placement": "contiguous"}
    rows = [good, *(good | {field: str(tmp_path / NAMING[field])} for field in good), good | {"model": "some/model"}]
    lines = [f"{','.join(good)},gpus,global_batch,ep", *(f"{','.join(row.values())},16,256,16" for row in rows)]
    (table := visit.folder / "runs.csv").write_text("\n".join(lines))
    with visit.work():
        assert ["reason" in row for row in moesim.validate(table).rows] == [False] + [True] * 5
        swept = moesim.sweep(visit.scenario, {"topology": ["a100", "cluster.yaml", "../cluster.yaml"]}, workers=1)
    assert [bool(row["error"]) for row in swept.rows] == [False, True, True]


def test_confinement_ends_with_its_block(visit):
    with confined_to(visit.folder), pytest.raises(moesim.InputError):
        moesim.load_topology("cluster.yaml")
    assert moesim.load_topology("cluster.yaml").generation == "ampere"


@pytest.mark.parametrize(
    "parameters",
    [
        {"gpus": "262144"},
        {"model.layers": "1000"},
        {"model.experts": "16384"},
        {"plan.pp": "16", "plan.ep": "1", "plan.global_batch": "16384"},
        {"routing": "sinkhorn", "plan.seq_len": "16777216"},
        {"name": "x" * 40_000},
    ],
)
def test_a_link_past_the_limits_is_refused(visit, parameters):
    visit.follow(parameters)
    assert "over the dashboard's limit" in visit.message.text and visit.scenario == moesim.load(START)


def test_sweeps_and_tables_are_bounded_before_they_run(visit):
    (table := visit.folder / "runs.csv").write_text("model,topology,gpus,global_batch,layers\nllama3-8b,h100,8,8,999\n")
    with pytest.raises(limits.TooLarge, match="layers"):
        limits.check_tables([table], None)
    with pytest.raises(limits.TooLarge, match="points"):
        limits.check_sweep(visit.scenario, {"routing.seed": range(1000)})
    with pytest.raises(limits.TooLarge, match="layers"):
        limits.check_sweep(visit.scenario, {"model.layers": [8, 999]})


def test_uploads_stay_in_their_folder_and_within_its_room(monkeypatch):
    folder = uploads.folder_of("../a visitor")
    for name in ("../../up.json", "..", "C:\\x\\.y.json", "a" * 999):
        saved = (folder / uploads.save(folder, "model", {name: b"{}"})).resolve()
        assert saved.read_bytes() == b"{}" and saved.parents[1] == folder.resolve()
        assert uploads.without_server_paths(f"{folder / saved.parent.name / saved.name}: bad") == f"{saved.name}: bad"
    monkeypatch.setattr(uploads, "MAX_VISITOR_BYTES", 2**16)
    with pytest.raises(moesim.InputError, match="no room"):
        uploads.save(folder, "trace", {"big.npz": bytes(2**16)})
