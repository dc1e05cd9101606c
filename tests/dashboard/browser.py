"""Starts the dashboard and drives it as a user does. The screenshot script and the benchmark use this too."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[2]
PATIENCE_S = 120
IDLE = """() => document.querySelector('[data-test-script-state=notRunning][data-test-connection-state=CONNECTED]')
    && !document.querySelector('[data-stale=true], [data-testid=stSkeleton]')
    && [...document.querySelectorAll('[data-testid=stPlotlyChart]')].every(chart => chart.querySelector('.main-svg'))"""
NOTE_SOCKET = """window.WebSocket = class extends WebSocket {
    constructor(...all) { super(...all); window.socket = this }
    send(message) { super.send(window.lastSent = message.slice()) }
}"""
expect.set_options(timeout=PATIENCE_S * 1000)


@contextmanager
def serving(*arguments, command=("moesim", "dashboard", "--no-browser", "--port"), cwd=ROOT):
    """Yields the address. `command` ends in its option for the port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    environment["STREAMLIT_SERVER_DISCONNECTED_SESSION_TTL"] = "0"  # so that every dropped connection is a long one
    server = subprocess.Popen(
        [sys.executable, "-m", *command, str(port), *map(str, arguments)], cwd=cwd, env=environment
    )
    try:
        deadline_s = time.monotonic() + PATIENCE_S
        while not _listens(port):
            assert server.poll() is None and time.monotonic() < deadline_s, "the dashboard did not start"
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        try:
            server.wait(20)
        finally:
            server.kill()


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def chromium():
    """It can resolve no name, so nothing leaves this machine."""
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


class Visitor:
    """One browser profile with one tab."""

    def __init__(self, browser, address, **context):
        self.address, self.requests = address, []
        self.page = browser.new_context(**{"viewport": {"width": 1366, "height": 800}} | context).new_page()
        self.page.set_default_timeout(PATIENCE_S * 1000)
        self.page.add_init_script(NOTE_SOCKET)
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.main, self.sidebar = self.page.get_by_test_id("stMain"), self.page.get_by_test_id("stSidebar")

    def open(self, path=""):
        self.page.goto(path if path.startswith("http") else f"{self.address}/{path}")
        expect(self.sidebar).to_contain_text("Upload or edit")
        return self.settle()

    def settle(self):
        self.page.wait_for_function(IDLE)
        assert not self.page.get_by_test_id("stException").count(), "the page raised; see the server's output"
        return self

    def sees(self, text):
        expect(self.main).to_contain_text(text)
        return self.settle()

    def reload(self):
        self.page.reload()
        expect(self.sidebar).to_contain_text("Upload or edit")
        return self.settle()

    def lose_connection(self):
        """Until it is back, and the page has run again."""
        self.page.evaluate("""() => { window.lost = socket; socket.close() }""")
        self.page.wait_for_function("() => socket !== lost && socket.readyState === WebSocket.OPEN")
        return self.settle()

    @contextmanager
    def repeating_late(self):
        """After the block, the browser's last request before it arrives again, as a poll that was on its way does."""
        self.page.evaluate("() => { window.late = lastSent }")
        yield
        self.page.evaluate("() => new Promise(done => { socket.addEventListener('message', done); socket.send(late) })")
        self.settle()

    def go(self, title):
        self.page.get_by_test_id("stTopNavLink").filter(has_text=title).first.click()

    def tab(self, title):
        self.page.get_by_role("tab", name=title).click()

    def press(self, name):
        self.page.get_by_role("button").filter(has=self.page.get_by_text(name, exact=True)).first.click()

    def unfold(self, title):
        self.page.locator("summary", has_text=title).click()

    def control(self, key):
        """By its key, which for a field of the scenario is the field's dotted name."""
        name = f"st-key-{key.replace('.', '-')}"
        return self.page.locator(f".{name}, [class*={name}__]")

    def offer(self, key, option):
        box = self.control(key).locator("input")
        box.click()
        box.fill(str(option))

    def choose(self, key, option):
        self.offer(key, option)
        self.page.get_by_role("option", name=str(option), exact=True).click()

    def type(self, key, text, confirm=True):
        box = self.control(key).locator("input")
        box.fill(str(text))
        if confirm:
            box.press("Enter")

    def upload(self, kind, *paths):
        self.control(f"upload-{kind}").locator("input[type=file]").set_input_files(paths)

    def download(self, name, folder):
        with self.page.expect_download() as started:
            self.press(name)
        started.value.save_as(path := folder / started.value.suggested_filename)
        return path

    def metric(self, label):
        return self.page.get_by_test_id("stMetric").filter(has_text=label).get_by_test_id("stMetricValue")
