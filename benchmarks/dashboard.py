"""Seconds from a changed control to its result in headless Chromium, for the opening scenarios.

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
SERVING_CHANGES = (
    *(("serve.kv_cache", "fp8"), ("serve.tp", 2), ("serve.draft_tokens", 2), ("serve.engine", "vllm")),
    *(("serve.replicas", 2), ("topology", "b200"), ("serve.weights", "nvfp4")),
)
PAGES = dict.fromkeys(("plan", "timeline", "network", "routing"), CHANGES) | {"serve": SERVING_CHANGES}
# Timed in the page, from the click to the first frame that shows a new result, and to that in which all is drawn.
# The first result is the heading, but on Serve it is the figures, which come from a worker.
STOPWATCH = f"""() => {{
    const figures = '.st-key-current-SimulateService [data-testid=stHorizontalBlock]';
    const where = location.pathname === '/serve' ? figures : '.st-key-title';
    const heading = () => document.querySelector(where)?.innerText ?? old, old = heading();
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
        for page, changes in PAGES.items():
            user.open(page.removeprefix("plan"))
            if page == "serve":
                user.sees("KV cache over time")
            first_ms, all_ms = zip(*(change_ms(user, *change) for change in changes), strict=True)
            print(f"{page:10}{median(first_ms) / 1e3:14.2f}{median(all_ms) / 1e3:11.2f}{max(all_ms) / 1e3:9.2f}")


if __name__ == "__main__":
    main()
