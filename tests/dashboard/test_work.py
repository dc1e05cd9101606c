"""The work file, measurements from logs, and tables as downloads."""

import io
import json
import runpy
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest

import moesim
from moesim.dashboard import archives, link, uploads, work_file
from moesim.dashboard.controls import as_csv
from moesim.dashboard.file_list import FileList
from moesim.dashboard.serving_visit import ServingVisit
from moesim.dashboard.tasks.measurements import Calibrate, Validate
from moesim.dashboard.tasks.task import Context
from moesim.dashboard.views import measurements
from moesim.dashboard.visit import Visit

ROOT = Path(__file__).parents[2]
START = {"model": "granite-3.1-1b-a400m", "topology": "h100", "gpus": 8, "plan": {"global_batch": 8, "seq_len": 512}}
SERVED = {"model": "granite-3.1-1b-a400m", "topology": "h100", "gpus": 1, "serve": {"engine": "vllm"}}


@pytest.fixture
def visit(tmp_path):
    (tmp_path / "visitor").mkdir()
    return Visit(tmp_path / "visitor", START)


def restored(visit, content):
    with visit.attempt("work"):
        work_file.restore(work_file.Work(visit, ServingVisit(visit.folder, SERVED)), content)
    return visit.message


def zipped(files=(), **index):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            "work.json", json.dumps({"version": 1, "scenario": START | {"gpus": 4}, "serving": SERVED} | index)
        )
        for name, content in dict(files).items():
            archive.writestr(name, content)
    return packed.getvalue()


def test_a_work_file_holds_the_uploads_in_use_and_adds_to_other_work(visit, tmp_path):
    trace = uploads.save(visit.folder, "trace", {"t.npz": (ROOT / "examples/granite-trace.npz").read_bytes()})
    uploads.save(visit.folder, "trace", {"refused.npz": b"cut"})
    visit.change("", {"routing": trace})
    visit.refresh()
    visit.store.pin(visit.result)
    visit.store.remember("topology", {"mine": {"base": "a100"}})
    FileList(visit, Validate, measurements.KEY).change("gpus", 16)
    content = work_file.saved(work_file.Work(visit, ServingVisit(visit.folder, SERVED)))
    assert zipfile.ZipFile(io.BytesIO(content)).namelist() == ["work.json", trace]

    other = Visit(tmp_path / "other", START)
    other.refresh()
    other.store.pin(own := other.result)
    assert not restored(other, content) and not restored(other, content)
    assert other.scenario.document == visit.scenario.document
    assert [pin.step_time_s for pin in other.store.pins.values()] == [own.step_time_s, visit.result.step_time_s]
    assert (other.kept["own"], other.store.documents) == (visit.kept["own"], visit.store.documents)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"model: dbrx", "not a whole work file"),
        (zipped()[:-30], "not a whole work file"),
        (zipped({"../out.txt": "x"}), "no name of an upload"),
        (zipped({"a/../../out.txt": "x"}), "no name of an upload"),
        (zipped({"trace-1/big.npz": bytes(2**21)}), "over the dashboard's limit"),
        (zipped({"routing/served.yaml": "x"}), "differs from the file of that name"),
        (zipped(version=2), "version"),
        (zipped(pins={"A": START | {"topology": "../served.yaml"}}), "neither a preset"),
        (zipped(pins={"A": START | {"gpus": 2**18}}), "over the dashboard's limit"),
        (zipped(jobs=[{"task": "Path", "options": {}}]), "has no 'Path'"),
        (zipped(jobs=[{"task": "SearchPlans", "options": {"held": ["x"]}}]), "not a field"),
        (zipped(jobs=[{"task": "Place", "options": {}, "scenario": START | {"routing": "../x.npz"}}]), "neither a"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_work_file_changes_nothing(visit, tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(archives, "MAX_BYTES", 2**20)
    (served := tmp_path / "served.yaml").write_text("base: a100")
    (visit.folder / "routing").mkdir()
    (visit.folder / "routing/served.yaml").symlink_to(served)
    assert cause in restored(visit, content).text
    assert visit.scenario.gpus == 8 and not visit.store.pins and not visit.store.jobs
    assert served.read_text() == "base: a100" and sorted(tmp_path.iterdir()) == [served, visit.folder]


def test_a_scenario_too_long_for_a_link_opens_only_for_its_visitor(visit, tmp_path):
    visit.change("", {"name": "x" * link.MAX_LINK_CHARACTERS})
    parameters = link.to_url(visit.scenario.document, visit.store.long_links)
    reloaded, stranger = Visit(visit.folder, START), Visit(tmp_path / "stranger", START)
    reloaded.follow(parameters)
    stranger.follow(parameters)
    assert reloaded.scenario == visit.scenario and "too long for a link" in stranger.message.text


def run(task, visit):
    with visit.work():
        return task.run(visit.scenario, Context(visit.folder, lambda done, total: None, lambda line: None))


def test_a_training_log_gives_what_the_command_line_gives(visit):
    texts = runpy.run_path(str(ROOT / "tests/logs/log_texts.py"))
    small = {"num_layers": 8, "seq_length": 1024}
    (log := visit.folder / "train.log").write_text(texts["arguments"](**small) + texts["iterations"]([700.0] * 9))
    with pytest.raises(moesim.InputError, match='topology=h100 under "What the files lack"'):
        run(Validate(files=(log.name,)), visit)
    options, overrides = {"files": (log.name,), "changes": "topology=h100"}, {"topology": "h100"}
    assert run(Validate(**options), visit) == moesim.validate(log, overrides=overrides)
    assert run(Calibrate(**options), visit).to_yaml() == moesim.calibrate(log, overrides=overrides).to_yaml()


def test_a_serving_benchmark_takes_what_it_lacks_from_the_page(visit):
    result = {"backend": "vllm", "completed": 8, "num_prompts": 8, "duration": 2.0, "max_concurrency": 4}
    result |= {"total_input_tokens": 800, "total_output_tokens": 800, "output_throughput": 400, "mean_tpot_ms": 9}
    result |= {"request_throughput": 4, "mean_ttft_ms": 50, "request_rate": "inf"}
    (path := visit.folder / "bench.json").write_text(json.dumps(result))
    with pytest.raises(moesim.InputError, match='model=NAME under "What the files lack"') as refused:
        run(Validate(files=(path.name,)), visit)
    assert "--" not in str(refused.value).partition(path.name)[2]
    changes = "model=llama3-8b topology=h100 gpus=1"
    options, overrides = {"files": (path.name,), "changes": changes}, changes.split()
    assert run(Validate(**options), visit) == moesim.validate(path, overrides=overrides)
    assert run(Calibrate(**options), visit).to_yaml() == moesim.calibrate(path, overrides=overrides).to_yaml()
    with pytest.raises(moesim.InputError, match="over the dashboard's limit"):
        run(Validate(files=(path.name,), changes="model=llama3-8b topology=h100 gpus=8192"), visit)


def test_a_message_about_an_nccl_log_names_the_pages_control(visit):
    shutil.copy(ROOT / "tests/fixtures/tables/nccl-over-1000.log", visit.folder)
    with pytest.raises(moesim.InputError, match='"GPUs in the log" is 3') as refused:
        run(Validate(files=("nccl-over-1000.log",), gpus=3), visit)
    assert "--" not in str(refused.value)


def test_a_file_that_is_uploaded_twice_counts_once(visit):
    for files in ({"a.csv": b"1"}, {"a.csv": b"1", "b.csv": b"2"}, {"a.csv": b"3"}):
        FileList(visit, Validate, measurements.KEY).add(uploads.save(visit.folder, "tables", files))
    listed = visit.store.documents[measurements.KEY]["files"]
    assert [(visit.folder / name).read_bytes() for name in listed] == [b"1", b"2", b"3"]


def test_text_stays_text_in_a_spreadsheet_and_figures_stay_figures():
    cells = ["=1+1", " @x", "-1+A1", "+3.1%", -2.5, float("nan")]
    lines = as_csv(pd.DataFrame({"=name": cells, "n": 1})).decode("utf-8-sig").splitlines()
    assert [line[:-2] for line in lines] == ["'=name", "'=1+1", "' @x", "'-1+A1", "+3.1%", "-2.5", ""]
