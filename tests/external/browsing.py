"""What the tests in a browser share."""

import re

from playwright.sync_api import Locator, Page, expect

TIMEOUT_MS = 120_000
PHONE_WIDTH = 360

expect.set_options(timeout=TIMEOUT_MS)


def expect_finding(page: Page, level: str, headline: str) -> None:
    expect(page.locator(f"#finding[data-level={level}] h1")).to_have_text(re.compile(headline))


def wait_for_refresh(page: Page) -> None:
    """The second request is made only when the answer to the first has been drawn."""
    for _ in range(2):
        with page.expect_request("**/debug/engines"):
            pass


def find(page: Page, request_id: str) -> Locator:
    field = page.get_by_label("Request id")
    field.fill(request_id)
    field.press("Enter")
    expect(page.locator("#found h3 code")).to_have_text(request_id)
    return page.locator("#found")


def hold_a_phone(page: Page) -> None:
    page.set_viewport_size({"width": PHONE_WIDTH, "height": 740})


def assert_fits_a_phone(page: Page) -> None:
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_WIDTH
    overflowing = "cards => cards.filter(card => card.scrollWidth > card.clientWidth).map(card => card.textContent)"
    assert page.locator(".card:visible").evaluate_all(overflowing) == []
