"""In a real browser: results stay with their scenario, and a visitor's work stays with the visitor."""

import csv

import pytest
import yaml
from playwright.sync_api import expect

SMALL = (
    "?model.base=granite-3.1-1b-a400m&model.layers=2&topology=h100&gpus=8"
    "&plan.global_batch=16&plan.seq_len=512&plan.ep=8"
)


@pytest.fixture
def user(visitor):
    return visitor().open(f"search{SMALL}")


def test_a_job_goes_on_elsewhere_and_its_result_is_marked_when_the_scenario_changes(user):
    user.press("Search")
    user.sees("Pareto front").type("plan.global_batch", 64)
    user.sees("This search is out of date: plan.global_batch was 16 and is now 64")
    user.control("open-1").get_by_role("button").click()
    user.page.wait_for_url("**micro_batch**")
    assert "plan.global_batch=64" in user.page.url

    user.settle().tab("Sweep")
    user.sees("Run sweep").choose("sweep-Vary", "plan.seq_len")
    user.settle().choose("sweep-And", "model.layers")
    user.type("sweep-And-model.layers", 200)  # so that it lasts until it is cancelled
    user.settle().type("sweep-Vary-plan.seq_len", ", ".join(str(2**17 + n) for n in range(200)), confirm=False)
    user.press("Run sweep")
    expect(user.main).to_contain_text("The sweep is running")
    user.page.reload()
    expect(user.main).to_contain_text("This search is out of date")
    user.press("Cancel")
    expect(user.control("job-RunSweep")).to_have_count(0)
    user.settle().tab("Sweep")
    user.sees("The sweep gave no result: it was cancelled")


def test_a_late_request_and_back_across_pages_change_no_scenario(user):
    user.type("gpus", 16)
    user.sees("on 16 x").tab("Pinned plans")
    with user.sees("Press Pin").repeating_late():
        user.press("Undo")
        user.sees("on 8 x")
    user.go("Serve")
    user.sees("KV cache over time").go("Plan")
    expect(user.sees("Step time").sees("on 8 x h100").main.get_by_role("button", name="Undo")).to_be_disabled()
    user.page.go_back()
    expect(user.sees("KV cache over time").control("title")).to_contain_text("deepseek-v3 on 48 x h200")
    expect(user.main).not_to_contain_text("not opened")


def test_typed_values_pins_and_results_last_and_travel_as_one_file(user, visitor, tmp_path):
    user.press("Pin")
    user.sees("push_pinPinned").type("plan.global_batch", 32, confirm=False)
    user.press("Pinned")
    user.page.wait_for_url("**global_batch=32**")
    user.settle().type("gpus", 16, confirm=False)
    assert yaml.safe_load(user.download("Scenario", tmp_path).read_text())["gpus"] == 16
    user.settle().tab("Sweep")
    user.sees("Run sweep").press("Run sweep")
    swept = user.sees("Every point").download("Every point, as CSV", tmp_path).read_text("utf-8-sig")
    assert [row["plan.ep"] for row in csv.DictReader(swept.splitlines())] == ["1", "2", "4", "8", "16"]

    user.lose_connection().type("plan.seq_len", 1024)
    user.page.wait_for_url("**seq_len=1024**")
    user.settle().page.go_back()
    user.page.wait_for_url(lambda url: "seq_len=512" in url and "history" not in url)
    user.settle().press("Undo")
    user.sees("on 8 x").press("Work")
    work = user.download("Save work", tmp_path)

    other = visitor().open(user.page.url)
    other.tab("Pinned plans")
    other.sees("Press Pin").press("Work")
    other.upload("work", work)
    other.sees("Unpin B").page.keyboard.press("Escape")
    expect(other.main.locator("tr", has_text="plan.global_batch").locator("td")).to_have_text(
        ["plan.global_batch", "16", "32"]
    )
    other.page.get_by_role("button", name="Unpin A").dblclick(delay=150)
    other.sees("Against B").tab("Sweep")
    other.sees("This sweep is out of date: gpus was 16 and is now 8")
    assert other.download("Every point, as CSV", tmp_path).read_text("utf-8-sig") == swept

    user.reload().tab("Pinned plans")
    user.sees("Unpin A").sees("Unpin B")
