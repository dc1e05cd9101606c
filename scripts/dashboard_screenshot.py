"""Retakes docs/dashboard.png. Run: python scripts/dashboard_screenshot.py"""

import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]
driver = runpy.run_path(str(ROOT / "tests/dashboard/browser.py"))

with driver["serving"]() as address, driver["chromium"]() as browser:
    user = driver["Visitor"](
        browser, address, viewport={"width": 1366, "height": 930}, color_scheme="light", device_scale_factor=1.5
    ).open()
    user.sees("Memory of its most loaded GPU").page.screenshot(path=ROOT / "docs/dashboard.png", animations="disabled")
