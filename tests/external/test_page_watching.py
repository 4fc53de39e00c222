"""The live page of a watcher, with no engine, with one, and with a fleet."""

import re
from collections.abc import Iterator
from pathlib import Path

import pytest
from browsing import assert_fits_a_phone, expect_finding, find, hold_a_phone, wait_for_refresh
from made_up import MS, STEP_NS, Engine
from playwright.sync_api import Page, Route, expect
from watcher import Watcher, eventually, watching

pytest_plugins = ["chromium"]


@pytest.fixture
def watcher(tmp_path: Path) -> Iterator[Watcher]:
    with watching(tmp_path / "log", ["--step-timeout", "1h", "--slo", "ttft<500ms@99%"]) as started:
        yield started


def test_with_no_engine_it_says_how_to_connect_one(watcher: Watcher, page: Page) -> None:
    page.goto(watcher.url)
    expect_finding(page, "idle", "^no engine has reported yet$")
    expect(page.locator("#connect pre")).to_have_text(f"STEPWATCH_ADDR={watcher.address} vllm serve MODEL")
    expect(page.locator("#load")).to_be_hidden()
    assert "/health" not in page.locator("body").inner_text()

    engine = Engine(watcher, "a")
    engine.request("first")
    expect(page.locator("#worst")).to_contain_text("first")
    expect(page.locator("#connect")).to_be_hidden()


def test_a_click_leads_to_its_own_request_though_a_retry_has_its_id(watcher: Watcher, page: Page) -> None:
    engine = Engine(watcher, "a")
    engine.request("again", tokens=2, queued_steps=100)
    engine.request("again", tokens=5)
    page.goto(watcher.url)
    found = page.locator("#found")
    for row in ("#worst a:has(.bad)", "#misses a"):
        page.locator(row).click()
        expect(found).to_contain_text("output tokens2")
        expect(found).to_contain_text("Two requests have this id")
        found.locator(".namesakes a").click()
        expect(found).to_contain_text("output tokens5")
    found.get_by_text("Close").click()
    expect(found).to_be_hidden()


def test_a_search_follows_a_request_that_arrives_later_and_then_its_retry(watcher: Watcher, page: Page) -> None:
    engine = Engine(watcher, "a")
    page.goto(watcher.url)
    found = find(page, "later")
    expect(found).to_contain_text("not found")
    for tokens in (2, 5):
        engine.request("later", tokens)
        expect(found).to_contain_text(f"output tokens{tokens}")


@pytest.mark.parametrize("row", ["#misses a", "#worst a"])
def test_a_row_goes_after_its_minute_even_with_the_focus(watcher: Watcher, page: Page, row: str) -> None:
    engine = Engine(watcher, "a")
    engine.request("late", queued_steps=100)
    page.goto(watcher.url)
    page.locator(row).focus()

    def much_later(route: Route) -> None:
        route.fulfill(json=route.fetch().json() | {"misses": [], "worst_requests": [], "now": "2100-01-01T00:00:00Z"})

    page.route("**/debug/overview", much_later)
    expect(page.locator(row)).to_have_count(0)
    expect(page.locator("#misses")).to_have_text("No request ended in the last minute.")
    page.unroute_all(behavior="ignoreErrors")


def test_on_a_phone_a_link_shows_its_request_with_the_tier_and_the_remedy(watcher: Watcher, page: Page) -> None:
    engine = Engine(watcher, "a")
    engine.request("late", queued_steps=100)
    watcher.ended_request("late")
    hold_a_phone(page)
    page.goto(watcher.url + "/#request=late")
    expect(page.locator("#history details")).to_have_count(1)
    for part in ("h3 code", "h3 .tag:has-text('tier default')", ".explanation", ".remedy"):
        expect(page.locator("#found").locator(part)).to_be_in_viewport(ratio=1)


def test_a_clean_stop_and_start_is_no_failure_and_accuses_no_rank(watcher: Watcher, page: Page) -> None:
    engine = Engine(watcher, "a", ranks=2)
    engine.request("slowed", tokens=30, slow_rank=1)
    page.goto(watcher.url)
    expect_finding(page, "trouble", "^rank 1 is 3.0× slower, in mlp$")
    engine.stop()
    expect_finding(page, "idle", "^the engine has stopped$")

    engine = Engine(watcher, "a", ranks=2, run="2")
    expect_finding(page, "idle", "^no steps")
    engine.request("well", tokens=30)
    expect_finding(page, "healthy", "^no rank is a straggler$")
    assert not re.search("failure|restart", " ".join(page.locator("header, #finding").all_inner_texts()))
    expect(page.locator("#ranks .bad")).to_have_count(0)


def test_a_dead_rank_is_red_and_is_marked_among_the_ranks(watcher: Watcher, page: Page) -> None:
    engine = Engine(watcher, "a", ranks=3)
    engine.request("well")
    engine.processes[1].close()
    page.goto(watcher.url)
    expect_finding(page, "trouble", "^rank 1 has died$")
    expect(page.locator("#ranks .rank.bad")).to_contain_text(["rank 1 dead"])


def test_an_slo_that_cannot_be_met_is_not_green(tmp_path: Path, page: Page) -> None:
    with watching(tmp_path / "log", ["--step-timeout", "1h", "--slo", "itl<1ms@99%"]) as watcher:
        engine = Engine(watcher, "a")
        for _ in range(200):
            engine.step()
        page.goto(watcher.url)
        expect_finding(page, "warning", "^the SLO itl<1ms@99% cannot be met")
        expect(page.locator("#slos .tag.bad")).to_have_text("cannot be met")


def test_requests_that_are_not_reported_are_not_measured(watcher: Watcher, page: Page) -> None:
    engine = Engine(watcher, "a")
    engine.step()
    page.goto(watcher.url)
    for panel in ("#misses", "#worst", "#slos"):
        expect(page.locator(panel)).to_contain_text(re.compile("not measured", re.IGNORECASE))
    expect(page.locator("#totals")).to_have_text("no incidents; no request has been reported")


def test_without_request_lists_a_prefill_is_no_longer_than_the_first_token_took(watcher: Watcher) -> None:
    engine = Engine(watcher, "a")
    engine.send("arrived", request="unlisted", at=engine.clock)
    engine.send("admitted", request="unlisted", at=engine.clock, prompt_tokens=8)
    for kind in ("prefill", "decode", "decode"):
        engine.step(kind=kind)
        engine.send("tokens", at=engine.clock + MS // 10, requests=["unlisted"])
    engine.send("ended", request="unlisted", at=engine.clock + MS, outcome="stop")
    request = watcher.ended_request("unlisted")
    assert (request["parts"]["prefill"], request["ttft_ns"]) == (STEP_NS, STEP_NS + MS // 10)


def test_sampled_layers_are_shown_as_one_layer_and_never_as_the_step(watcher: Watcher, page: Page) -> None:
    engine = Engine(watcher, "a", ranks=2)
    for _ in range(30):
        engine.step(slow_rank=1, is_sampled=True)
    page.goto(watcher.url)
    sampled = page.locator("#ranks")
    expect(sampled).to_contain_text("Each bar is one layer. 1 of 20 full_attn and 1 of 20 mlp layers")
    expect(sampled.locator(".mlp")).to_have_text(["mlp250 µs", "mlp1.25 ms"])
    expect(page.locator("#chart rect[fill='var(--mlp)']")).to_have_count(0)
    expect(page.locator("#details")).to_contain_text("1.00 ms a step for rank 1 in the sampled layers alone")


def test_a_fleet_opens_on_its_engines_in_trouble_and_a_link_leads_to_one(watcher: Watcher, page: Page) -> None:
    odd_name = "<b>a&b #1/dp0"
    engines = [Engine(watcher, name, ranks=2) for name in [*(f"gpu-{number:02}" for number in range(63)), odd_name]]
    for engine in engines:
        engine.request("one", tokens=12, slow_rank=1 if engine is engines[-1] else None)
    engines[40].processes[0].close()
    page.goto(watcher.url)
    expect_finding(page, "trouble", "^2 of 64 engines are in trouble$")
    expect(page.locator("#alarms a")).to_have_text(
        ["gpu-40Rank 0 has died", odd_name + "Rank 1 is 3.0× slower, in mlp"]
    )
    expect(page.locator("#engines [data-level=healthy]")).to_have_count(62)
    expect(page.locator("#engines a").last).to_be_in_viewport()

    page.locator("#alarms a").last.click()
    page.reload()
    expect_finding(page, "trouble", "^rank 1 is 3.0× slower")
    expect(page.get_by_label("Engine", exact=True)).to_have_value(odd_name)
    expect(page.locator("#totals")).to_contain_text("0 of 1 request ")

    page.get_by_label("Engine", exact=True).select_option("gpu-07")
    expect_finding(page, "healthy", "^no rank is a straggler$")
    assert page.url.endswith("#engine=gpu-07")

    hold_a_phone(page)
    page.goto(watcher.url + "/#engine=gone")
    expect(page.locator("#details")).to_contain_text("No engine is called “gone” now.")
    wait_for_refresh(page)
    expect(page.locator("#engines a")).to_have_count(64)
    assert_fits_a_phone(page)


def test_an_engine_that_is_slower_than_its_peers_is_listed_until_it_is_replaced(watcher: Watcher, page: Page) -> None:
    engines = [Engine(watcher, name) for name in "abc"]

    def findings() -> str:
        for engine, wall_ns in zip(engines * 10, [STEP_NS, 2 * STEP_NS, STEP_NS] * 10, strict=True):
            engine.step(wall_ns=wall_ns, round_trip_ns=wall_ns)
            engine.clock += wall_ns - STEP_NS
        return watcher.get("/debug/statuses")[1]

    eventually(findings, lambda text: "slower than its peers" in text)
    page.goto(watcher.url)
    expect(page.locator("#alarms a")).to_have_text([re.compile("^bThis engine is 2.0× slower than its peers")])

    engines[1].stop()
    engines[1] = Engine(watcher, "b", run="2")
    engines[1].request("well")
    expect_finding(page, "healthy", "^none of 3 engines is in trouble$")
