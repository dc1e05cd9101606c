import os
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="session")
def driver():
    """browser.py, which pytest's import mode cannot import by name."""
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("browser.py"))))


@pytest.fixture(scope="module")
def browser(driver):
    if not shutil.which("chromium"):
        assert not os.environ.get("CI"), "CI needs chromium on PATH"
        pytest.skip("chromium is not on PATH")
    with driver.chromium() as running:
        yield running


@pytest.fixture(scope="session")
def address(driver):
    with driver.serving() as address:
        yield address


@pytest.fixture
def visitor(driver, browser, address):
    """Makes visitors. None of their pages may ask anything of another server."""
    made = []

    def make(address=address):
        made.append(driver.Visitor(browser, address))
        return made[-1]

    yield make
    for each in made:
        each.page.context.close()
        assert [url for url in each.requests if not url.startswith((each.address, "data:", "blob:"))] == []
