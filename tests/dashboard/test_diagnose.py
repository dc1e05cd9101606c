"""The Diagnose page, against the API."""

import random
import runpy
from pathlib import Path

import pytest
from playwright.sync_api import expect

import moesim
from moesim.base import units
from moesim.dashboard.tasks.diagnosing import Diagnose
from moesim.dashboard.tasks.task import Context
from moesim.dashboard.visit import Visit

TESTS = Path(__file__).parents[1]
START = {"model": "granite-3.1-1b-a400m", "topology": "h100", "gpus": 8, "plan": {"global_batch": 8, "seq_len": 512}}


def test_a_log_asks_for_its_cluster_and_opens_as_a_plan(visitor, tmp_path):
    texts = runpy.run_path(str(TESTS / "logs/log_texts.py"))
    log = tmp_path / "train.log"
    log.write_text(texts["arguments"](num_layers=8, seq_length=1024) + texts["iterations"]([700.0] * 9))
    user = visitor().open("diagnose")
    user.upload("evidence", log)
    user.sees('topology=h100 under "What the files lack"')
    expect(user.metric("Measured step")).to_have_text("700 ms")
    user.type("diagnosis-changes", "topology=h100")
    found = moesim.diagnose(log, topology="h100")
    user.sees(found.verdict).reload().sees(found.verdict).press("Open this job")
    user.page.wait_for_url("**seq_len=1024**")
    user.settle().go("Plan")
    expect(user.metric("Step time")).to_have_text(units.seconds(found.predicted.step_time_s))


def test_profiles_name_a_straggler_of_the_open_job_until_that_changes(visitor, tmp_path):
    planting, rng = runpy.run_path(str(TESTS / "diagnosis/planting.py")), random.Random(0)
    job = planting["scenario_of"](({"base": "mixtral-8x7b", "layers": 2}, "h100", 4, {"ep": 4}))
    planting["write_profiles"](planting["plant"](job, "straggler", rng), tmp_path, rng)
    link = "model.base=mixtral-8x7b&model.layers=2&topology=h100&gpus=4&plan.global_batch=8&plan.tp=1&plan.ep=4"
    user = visitor().open(f"diagnose?{link}")
    user.choose("diagnosis-takes", "the whole job")
    user.settle().upload("evidence", *sorted(tmp_path.iterdir()))
    user.sees(moesim.diagnose([job, tmp_path]).verdict).sees("Found: a straggler").sees("Measured beside predicted")
    user.choose("topology", "a100")
    user.sees("The diagnosed job: mixtral-8x7b (modified) on 4 x a100")


def test_a_script_asks_for_what_it_lacks_by_the_pages_control(tmp_path):
    (tmp_path / "job.yaml").write_text("base_model: dbrx\nsequence_len: 512\nmicro_batch_size: 1\n")
    visit = Visit(tmp_path, START)
    with visit.work(), pytest.raises(moesim.InputError, match='gpus=N topology=NAME under "What the files lack"'):
        Diagnose(files=("job.yaml",)).run(visit.scenario, Context(tmp_path, print, print))


@pytest.mark.parametrize(
    "text",
    [
        "model: dbrx\ntopology: {secret}\ngpus: 8\nplan: {{global_batch: 8}}\n",
        "#!/bin/bash\nsource {secret}\ntorchrun pretrain_gpt.py --num-layers $base\n",
    ],
    ids=["scenario", "script"],
)
def test_an_upload_reaches_no_file_of_the_server(tmp_path, text):
    (secret := tmp_path / "secret.yaml").write_text("base: a100\nbase=hidden\n")
    (folder := tmp_path / "visitor").mkdir()
    (folder / (name := "job.sh" if text.startswith("#!") else "job.yaml")).write_text(text.format(secret=secret))
    visit = Visit(folder, START)
    with visit.work(), pytest.raises(moesim.InputError) as refused:
        task = Diagnose(files=(name,), changes="gpus=8 topology=h100" * (name == "job.sh"))
        task.run(visit.scenario, Context(folder, print, print))
    assert "hidden" not in str(refused.value) and "secret.yaml" in str(refused.value)
