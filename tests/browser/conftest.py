import shutil

import pytest

from tests.browser.report import Report


@pytest.fixture(scope="session")
def _one_tab():
    """A new tab for each test would double their time."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.fail("these tests need: apt install chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield Report(browser.new_page(offline=True))


@pytest.fixture
def report(_one_tab, tmp_path):
    """Whatever a test does with it, the page must report no error and make no request."""
    _one_tab.reset(tmp_path / "report.html")
    yield _one_tab
    _one_tab.settle()
    assert _one_tab.complaints == []
    assert set(_one_tab.requests) <= {_one_tab.path.as_uri()}
