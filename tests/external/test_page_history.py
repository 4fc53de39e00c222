"""Incidents, on the live page and in the file that `stepwatch report` writes."""

import os
import re
import resource
import stat
import subprocess
from pathlib import Path
from typing import Any

import pytest
from browsing import assert_fits_a_phone, expect_finding, hold_a_phone
from conftest import Serve
from made_up import ago, burst, write_record
from playwright.sync_api import Browser, Page, Route, expect
from traffic import complete
from watcher import free_port, watching

pytest_plugins = ["chromium"]

MARKUP = "</script><!--<script>&amp;</pre><img/src=x>"


def report(output: Path, *flags: object, **options: Any) -> subprocess.CompletedProcess[str]:
    command = [os.environ["STEPWATCH_BIN"], "report", *map(str, flags), "-o", str(output)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@pytest.fixture
def record(tmp_path: Path) -> Path:
    """Six of 14 requests missed ten minutes ago, and as many five hours ago."""
    lines = burst(ago(minutes=10, seconds=20), late_ids=["recent"]) + burst(ago(hours=5), late_ids=["early"])
    return write_record(tmp_path / "record", lines)


def test_an_idle_server_leads_with_the_incident_in_its_record(serve: Serve, page: Page, record: Path) -> None:
    page.goto(serve("--record", record).url)
    expect_finding(page, "warning", r"^6 of 14 requests missed an SLO 1\d min ago: the batch was full$")
    expect(page.locator("#welcome")).to_be_hidden()
    incident = page.locator(".incident[open]")
    expect(incident.locator(".miss code")).to_have_text(["batch_full"])
    expect(incident).to_contain_text("Raise --max-num-seqs (now 4).")
    expect(page.locator(".incident")).to_have_count(1)

    page.get_by_role("link", name="last day").click()
    page.reload()
    expect(page.locator(".incident")).to_have_count(2)
    # The record, and so the timeline, begins five hours ago.
    places = page.locator(".band").evaluate_all("bands => bands.map(band => parseFloat(band.style.left))")
    assert places == pytest.approx([0, 100 * 290 / 300], abs=5)
    page.locator(".band").first.click()
    page.locator(".incident").last.locator("a.request").first.click()
    expect(page.locator("#found .remedy")).to_be_in_viewport()


def test_after_a_restart_it_shows_what_the_server_itself_recorded(serve: Serve, page: Page, tmp_path: Path) -> None:
    flags = ("--record", tmp_path / "record", "--slo", "e2e<1us@99%")
    server = serve(*flags)
    complete(server, 3, request_id="before")
    server.process.terminate()
    server.process.wait()
    page.goto(serve(*flags).url)
    expect_finding(page, "warning", "^1 of 1 request missed an SLO")
    page.locator(".incident a.request").click()
    expect(page.locator("#found")).to_contain_text("output tokens3")


def test_a_quiet_hour_gives_way_to_the_day_and_shows_the_best_change(page: Page, tmp_path: Path) -> None:
    def with_best_change(route: Route) -> None:
        digest = route.fetch().json()
        for incident in digest["incidents"]:
            incident["best_change"] = "--max-num-seqs 16: 29% → 97% good"
        route.fulfill(json=digest)

    with watching(
        tmp_path / "log", ["--record", str(write_record(tmp_path / "record", burst(ago(hours=9))))]
    ) as watcher:
        page.route("**/debug/digest?*", with_best_change)
        page.goto(watcher.url)
        expect(page.locator("#periods [aria-current=true]")).to_have_text("last day")
        expect(page.locator(".incident[open] .best")).to_have_text("Best change: --max-num-seqs 16: 29% → 97% good")
        page.get_by_role("link", name="last hour").click()
        expect(page.locator("#totals")).to_have_text("no incidents; there were no requests")
        page.unroute_all(behavior="ignoreErrors")


def test_a_history_that_cannot_be_read_leaves_the_present_as_it_is(serve: Serve, page: Page) -> None:
    page.route("**/debug/digest?*", lambda route: route.fulfill(status=502))
    page.goto(serve().url)
    expect(page.locator("#reach")).to_have_text("The history could not be read (status 502).")
    expect_finding(page, "idle", "^no steps")


def test_a_report_is_the_page_s_view_in_one_file(page: Page, record: Path, tmp_path: Path) -> None:
    output = tmp_path / "report.html"
    with watching(tmp_path / "log", ["--record", str(record)]) as watcher:
        page.goto(watcher.url + "/#last=24h")
        expect(page.locator(".incident")).to_have_count(2)
        on_the_page = page.locator(".incident summary b, .incident .miss, .incident .request code").all_text_contents()
        page.goto("about:blank")
        assert report(output, "--url", watcher.url).returncode == 0

    fetched: list[str] = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(output.as_uri())
    expect_finding(page, "trouble", "^12 of 28 requests missed an SLO$")
    in_the_file = page.locator(".incident summary b, .incident .miss, .incident .request code").all_text_contents()
    assert sorted(in_the_file) == sorted(on_the_page)
    page.locator(".incident[open] a.request").first.click()
    expect(page.locator("#found .remedy")).to_contain_text("--max-num-seqs")
    assert fetched == [output.as_uri()]


def test_a_record_of_the_first_release_makes_a_report(page: Page, tmp_path: Path) -> None:
    output = tmp_path / "report.html"
    assert report(output, "--record", Path(__file__).parents[2] / "timing/tests/records/format-1").returncode == 0
    page.goto(output.as_uri())
    expect_finding(page, "trouble", "missed an SLO$")
    page.locator(".incident a.request").first.click()
    expect(page.locator("#found .explanation")).to_contain_text("against")
    assert not re.search("undefined|null|NaN", page.locator("body").inner_text())


def test_a_report_keeps_to_its_period_and_says_who_did_not_answer(page: Page, record: Path, tmp_path: Path) -> None:
    output = tmp_path / "report.html"
    silent = f"http://127.0.0.1:{free_port()}"
    done = report(output, "--record", record, "--url", silent, "--since", "6h", "--until", "4h")
    assert done.returncode == 0 and silent in done.stderr
    page.goto(output.as_uri())
    expect_finding(page, "trouble", "^6 of 14 requests")
    expect(page.locator("#details")).to_contain_text(f"no answer from {silent}")
    assert page.locator(".band").evaluate("band => parseFloat(band.style.left)") == pytest.approx(50, abs=2)

    assert report(output, "--record", record, "--since", "3h", "--until", "2h").returncode == 0
    page.reload()
    expect_finding(page, "idle", "^there were no requests$")


def test_users_text_stays_text_on_a_phone_with_scripts_and_without(
    browser: Browser, page: Page, tmp_path: Path
) -> None:
    lines = burst(ago(hours=1), engine=MARKUP) + burst(ago(hours=2), late_ids=["x" * 128] * 14)
    lines.append({"type": "event", "at": lines[3]["arrived"], "engine": MARKUP, "kind": "hang", "message": MARKUP})
    output = tmp_path / "report.html"
    assert report(output, "--record", write_record(tmp_path / "record", lines)).returncode == 0
    hold_a_phone(page)
    page.goto(output.as_uri())
    for place in (".incident summary", ".incident .request code", "#engines", "#events"):
        expect(page.locator(place, has_text=MARKUP).first).to_be_visible()
    expect(page.locator("img, #plain")).to_have_count(0)
    assert_fits_a_phone(page)

    with browser.new_context(java_script_enabled=False) as context:
        preview = context.new_page()
        preview.goto(output.as_uri())
        text = preview.locator("#plain").inner_text()
        assert "12 of 28 requests missed" in text and MARKUP in text


def test_a_report_is_private_and_a_failure_leaves_the_earlier_one_whole(record: Path, tmp_path: Path) -> None:
    folder = tmp_path / "reports"
    folder.mkdir()
    output = folder / "report.html"
    output.write_text("earlier")
    output.chmod(0o644)

    def fill_the_disk() -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    # Python ignores the signal for a file that is too large, and the command inherits that.
    full = report(output, "--record", record, preexec_fn=fill_the_disk, restore_signals=False)
    assert full.returncode == 1 and f"cannot write {output}" in full.stderr
    assert report(output, "--record", tmp_path / "nowhere").returncode == 1
    assert "not a regular file" in report(folder, "--record", record).stderr
    assert [(file, file.read_text()) for file in folder.iterdir()] == [(output, "earlier")]

    link = tmp_path / "latest.html"
    link.symlink_to(output)
    assert report(link, "--record", record, umask=0).returncode == 0
    assert stat.S_IMODE(output.stat().st_mode) == 0o600 and "recent" in output.read_text()
