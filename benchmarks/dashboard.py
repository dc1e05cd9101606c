"""Seconds from a changed control to its result in headless Chromium, for DeepSeek-V3 on 2,048 GPUs.

Run: python benchmarks/dashboard.py
"""

import os
import runpy
from pathlib import Path
from statistics import median

from baseline import baseline_s

driver = runpy.run_path(str(Path(__file__).parents[1] / "tests/dashboard/browser.py"))

# No change comes back to a plan already seen on that page.
CHANGES = (
    *(("plan.ep", 32), ("plan.schedule", "dualpipev"), ("plan.precision", "bf16"), ("plan.pp", 8)),
    *(("plan.dispatcher", "hybridep"), ("topology", "h200"), ("plan.tp", 2)),
)
PAGES = ("plan", "timeline", "network", "routing")
# Timed in the page, from the click to the first frame that shows a new heading, and to that in which all is drawn.
STOPWATCH = f"""() => {{
    const heading = () => document.querySelector('.st-key-title').innerText, old = heading();
    window.timed = new Promise(done => addEventListener('pointerup', () => {{
        const start = performance.now(), idle = {driver["IDLE"]};
        let first;
        const look = () => {{
            if (heading() !== old) first ??= performance.now() - start;
            if (first && idle()) requestAnimationFrame(() => done([first, performance.now() - start]));
            else requestAnimationFrame(look);
        }};
        look();
    }}, {{once: true, capture: true}}));
}}"""


def change_ms(user, control: str, value: object) -> list[float]:
    user.offer(control, value)
    user.page.evaluate(STOPWATCH)
    user.page.get_by_role("option", name=str(value), exact=True).click()
    return user.page.evaluate("window.timed")


def main() -> None:
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, baseline {baseline_s():.3f} s")
    print(f"{'page':10}{'first result':>14}{'all drawn':>11}{'slowest':>9}  (s; medians of {len(CHANGES)} changes)")
    with driver["serving"]() as address, driver["chromium"]() as browser:
        user = driver["Visitor"](browser, address)
        for page in PAGES:
            user.open(page.removeprefix("plan"))
            first_ms, all_ms = zip(*(change_ms(user, *change) for change in CHANGES), strict=True)
            print(f"{page:10}{median(first_ms) / 1e3:14.2f}{median(all_ms) / 1e3:11.2f}{max(all_ms) / 1e3:9.2f}")


if __name__ == "__main__":
    main()
