"""Long jobs in worker processes, and what makes their results out of date."""

import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from streamlit.testing.v1 import AppTest

import moesim
from moesim.dashboard import jobs, limits, outcomes
from moesim.dashboard.tasks.diagnosing import Diagnose
from moesim.dashboard.tasks.measurements import Validate
from moesim.dashboard.tasks.placing import Place
from moesim.dashboard.tasks.plans import RunSweep, SearchPlans
from moesim.dashboard.tasks.task import Context
from moesim.dashboard.views import placement
from moesim.dashboard.visit import Visit

ROOT = Path(__file__).parents[2]
MODEL = {"base": "granite-3.1-1b-a400m", "layers": 2}
START = {"model": MODEL, "topology": "h100", "gpus": 8, "plan": {"global_batch": 16, "seq_len": 512, "ep": 8}}
QUICK = RunSweep(vary=("plan.ep=4, 8",))
SLOW = RunSweep(vary=("model.layers=200", f"plan.seq_len={', '.join(str(2**15 + n) for n in range(200))}"))


@pytest.fixture
def visit(tmp_path):
    (tmp_path / "visitor").mkdir()
    visit = Visit(tmp_path / "visitor", START | {"routing": "natural", "placement": "contiguous"})
    yield visit
    for job in visit.store.active():
        job.cancel()


def ended(job):
    assert job.ended.wait(120)
    return job


def eventually(holds):
    deadline_s = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


def here(task, visit):
    with visit.work():
        return task.run(visit.scenario, Context(visit.folder, lambda done, total: None, lambda line: None))


def test_a_worker_reaches_no_file_of_the_server(visit, tmp_path):
    for folder in (tmp_path, visit.folder):
        (folder / "cluster.yaml").write_text("base: a100")
    (tmp_path / "runs.csv").write_text("model,topology,gpus,global_batch\nllama3-8b,h100,8,8\n")
    task = RunSweep(vary=(f"topology=cluster.yaml, ../cluster.yaml, {tmp_path}/cluster.yaml",))
    own, *others = ended(visit.store.start(task, visit.scenario)).value.rows
    assert own["step_time_s"] == moesim.simulate(START | {"topology": "a100"}).step_time_s
    assert all("neither a preset nor an uploaded file" in row["error"] for row in others)
    assert "neither a preset" in ended(visit.store.start(Validate(files=("../runs.csv",)), visit.scenario)).error


def test_jobs_wait_their_turn_and_a_cancelled_one_leaves_the_last_result(visit, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RUNNING_JOBS", 1)
    monkeypatch.setattr(limits, "MAX_WAITING_JOBS", 1)
    first = ended(visit.store.start(QUICK, visit.scenario))
    slow = visit.store.start(SLOW, visit.scenario)
    eventually(lambda: slow.share > 0)
    process, second = psutil.Process(slow._worker.pid), jobs.Job(QUICK, visit.scenario, visit.folder)
    with pytest.raises(moesim.InputError, match="busy"):
        jobs.Job(QUICK, visit.scenario, visit.folder)
    assert second.is_waiting
    monkeypatch.setattr(limits, "MAX_WAITING_JOBS", 2)
    quick = ended(visit.store.start(Diagnose(takes="the whole job", step_time_s=1), visit.scenario))
    assert quick.has_result and second.is_waiting
    slow.cancel()
    assert ended(second).value == first.value and not process.is_running()
    assert visit.store.finished(RunSweep) is first


def test_two_tabs_each_keep_their_own_result(visit):
    other = Visit(visit.folder, visit.start | {"gpus": 16})
    for tab in (visit, other, visit):
        outcomes.keep_current(tab, QUICK, tab.scenario, 120)
    found = [outcomes.current(tab, QUICK, tab.scenario) for tab in (visit, other)]
    assert [job.scenario.gpus for job in found] == [8, 16] and visit.store.jobs[RunSweep] is found[1]


def test_a_job_that_ends_while_the_page_is_drawn_draws_it_again(visit, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # Streamlit leaves its script there

    def script(visit, task):
        import streamlit as st

        from moesim.dashboard import outcomes

        visit.awaited = visit.store.active()
        outcomes.keep_current(visit, task, visit.scenario)
        st.text("found" if outcomes.current(visit, task, visit.scenario) else "awaited")
        visit.asked[type(task)].ended.wait()
        outcomes.watch(visit)

    assert AppTest.from_function(script, args=(visit, QUICK), default_timeout=120).run().text[0].value == "found"


def test_a_job_ends_at_the_time_limit_or_with_its_process(visit, monkeypatch):
    job = visit.store.start(SLOW, visit.scenario)
    eventually(lambda: job._worker)
    job._worker.kill()
    assert "ended early" in ended(job).error
    monkeypatch.setattr(limits, "LONG_S", 0.05)
    assert "limit of 0.05 s" in ended(visit.store.start(SLOW, visit.scenario)).error


def test_no_worker_outlives_a_server_that_is_killed(tmp_path):
    script = f"""import pathlib, time, moesim
from moesim.dashboard import jobs, tasks
from moesim.dashboard.tasks.plans import RunSweep
job = jobs.Job(RunSweep(vary={SLOW.vary}), moesim.load({START}), pathlib.Path({str(tmp_path)!r}))
while not job.share: time.sleep(0.01)
print(job._worker.pid, flush=True)
job.ended.wait()"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as server:
        worker = psutil.Process(int(server.stdout.readline()))
        server.kill()
    eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_a_ranking_holds_for_its_own_plans_and_open_keeps_later_changes(visit):
    job = ended(visit.store.start(SearchPlans(), visit.scenario))
    for plan in job.value.plans[:3]:
        outcomes.open_plan(visit, job, plan)
        visit.refresh()
        assert visit.result.step_time_s == plan.step_time_s and not outcomes.differences(job, visit.scenario)
    assert outcomes.differences(job, visit.scenario, SearchPlans(exhaustive=True))
    visit.change("", {"plan.global_batch": 64, "plan.precision": "fp8", "topology.nic_gbps": 100})
    outcomes.open_plan(visit, job, best := job.value.best)
    plan = visit.scenario.plan
    assert (plan.global_batch, plan.precision, visit.scenario.topology.nic_gbps) == (64, "fp8", 100)
    assert (plan.ep, plan.micro_batch) == (best.scenario.plan.ep, best.scenario.plan.micro_batch)
    assert "plan.global_batch was 16 and is now 64" in outcomes.differences(job, visit.scenario)


def use(visit, optimised):
    visit.refresh()
    optimised.found.write(visit.folder / "placement.yaml")
    placement._use_file(visit, visit.result.step.job.plan, "placement.yaml")
    visit.refresh()


def test_a_placement_keeps_the_degrees_that_were_chosen_to_fit(visit):
    plan = {"global_batch": 32, "seq_len": 4096}
    visit.open({"model": "mixtral-8x7b", "topology": "h100", "gpus": 32, "plan": plan, "routing": "zipf"})
    use(visit, optimised := here(Place(), visit))
    assert visit.result.plan["tp"] * visit.result.plan["pp"] > 1 and visit.result.fits
    assert visit.result.step_time_s == pytest.approx(optimised.found.step_time_s)


def test_redundant_experts_can_be_taken_away_again(visit):
    visit.change("", {"routing": {"policy": "zipf", "exponent": 2}, "model.top_k": 2, "plan.seq_len": 32768})
    use(visit, optimised := here(Place(redundant=8), visit))
    assert optimised.found.redundant == 8
    assert here(Place(redundant=0), visit).found.redundant == 0
