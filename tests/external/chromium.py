"""A page in headless Chromium. It is apart from conftest.py, which suites without Playwright use too."""

import shutil
from collections.abc import Iterator

import pytest
from browsing import TIMEOUT_MS
from playwright.sync_api import Browser, Error, Page, sync_playwright


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    page = browser.new_page()
    page.set_default_timeout(TIMEOUT_MS)
    errors: list[Error] = []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors
