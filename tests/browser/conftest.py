import shutil

import pytest

from tests.browser.report import Report


@pytest.fixture(scope="session")
def _browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.fail("these tests need: apt install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture(scope="session")
def _context(_browser):
    return _browser.new_context(viewport={"width": 1280, "height": 900}, offline=True)


@pytest.fixture
def report(_context, tmp_path):
    """Whatever a test does with it, the page must report no error and make no request."""
    with _context.new_page() as tab:
        opened = Report(tab, tmp_path / "report.html")
        yield opened
        opened.settle()
        assert opened.complaints == []
        assert set(opened.requests) <= {opened.path.as_uri()}
