"""The size of the HTML report for a model of 1,000 modules, and how long it takes to open.

    python -m benchmarks.page [PROFILE]

It needs Chromium and the extra `browser`. It exits with 1 at 5 MB, or at 2 s to open.
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import torchprof

ROUNDS = 3
LIMIT_BYTES, LIMIT_S = 5_000_000, 2
# Charts are drawn in the frame after the one that gives them a width.
PAINTED = """async () => {
    for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
    return performance.now() / 1000;
}"""


def large_profile() -> torchprof.Profile:
    """Only two of its blocks fold, so the page holds two trees of nearly full size."""

    def block() -> nn.Module:
        return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8))

    model = nn.Sequential(block(), block())
    for index in range(198):
        model.add_module(f"stage_{index}", block())
    optimizer = torch.optim.SGD(model.parameters())
    with torchprof.Profiler(name="1,000 modules") as profiler:
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(2, 8)).sum().backward()
            optimizer.step()
    return profiler.profile


def seconds_to_show(url: str) -> dict[str, list[float]]:
    """By view, from the start of loading in a new tab: the wall time, and the CPU time of the tab's
    process, which a busy machine changes less. "blank" is a page with nothing on it."""
    from playwright.sync_api import sync_playwright

    views = ("summary", "modules", "memory", "steps", "timeline", "operators", "details")
    urls = {"blank": "data:text/html,"} | {view: f"{url}#{view}" for view in views}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in urls}
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        for _ in range(ROUNDS):
            for name, address in urls.items():
                with browser.new_page() as tab:
                    tools = tab.context.new_cdp_session(tab)
                    tools.send("Performance.enable")
                    tab.goto(address)
                    wall = tab.evaluate(PAINTED)
                    metrics = tools.send("Performance.getMetrics")["metrics"]
                    cpu = next(one["value"] for one in metrics if one["name"] == "ProcessTime")
                    times[name].append((wall, cpu))
    return {
        name: [*map(statistics.median, zip(*each, strict=True))] for name, each in times.items()
    }


def main() -> int:
    profile = torchprof.load(sys.argv[1]) if sys.argv[1:] else large_profile()
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        start = time.perf_counter()
        profile.export_html(page)
        size = page.stat().st_size
        print(f"{size:,} bytes, written in {time.perf_counter() - start:.2f} s")
        times = seconds_to_show(page.as_uri())
    for name, (wall, cpu) in times.items():
        print(f"{name:10} {wall:.2f} s, CPU {cpu:.2f} s")
    return int(size >= LIMIT_BYTES or max(wall for wall, _ in times.values()) >= LIMIT_S)


if __name__ == "__main__":
    sys.exit(main())
