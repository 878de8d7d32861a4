"""Makes a picture of a profile's HTML report, such as the README's.

    python docs/picture.py train.tprof docs/report.png

It needs Chromium and the extra `browser`. The page looks best with the font Inter installed.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import torchprof

WIDTH = 1280
MARGIN = 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("profile")
    parser.add_argument("picture")
    parser.add_argument("--view", default="summary", help="as after the # in the page's address")
    parser.add_argument("--dark", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        page = Path(folder, "report.html")
        torchprof.load(options.profile).export_html(page)
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": WIDTH, "height": 2000},
            device_scale_factor=1.5,
            color_scheme="dark" if options.dark else "light",
        )
        tab.goto(f"{page.as_uri()}#{options.view}")
        tab.wait_for_timeout(500)  # for the charts
        # The picture ends under the first card that has a chart.
        box = tab.locator(".card:has(.flame, .chart, canvas)").first.bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": box["y"] + box["height"] + MARGIN}
        tab.screenshot(path=options.picture, clip=clip)


if __name__ == "__main__":
    main()
