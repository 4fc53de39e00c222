"""The live page of `serve`, in headless Chromium."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from browsing import assert_fits_a_phone, expect_finding, find, hold_a_phone, wait_for_refresh
from conftest import FIXTURES, Serve, Server
from playwright.sync_api import Page, Route, expect
from traffic import abandon, complete, under_load

pytest_plugins = ["chromium"]

SLOW_RANK = ("--tp", 2, "--inject", "slow,rank=1,phase=mlp,us=10000")
# Steps of a fifth of a second or more, so that a long request outlasts any test.
SLOW_STEPS = ("--inject", "slow,rank=0,phase=lm_head,us=200000")
LONG_ANSWER = 480


def expect_what_health_says(page: Page, server: Server, level: str, reason: str) -> None:
    expect_finding(page, level, reason)
    health = page.request.get(server.url + "/health")
    assert health.status == 503
    expect(page.locator("h1")).to_have_text(health.text())
    expect(page.locator("#welcome")).to_be_hidden()


def run_suggested_command(page: Page, key: str = "") -> None:
    expect(page.locator("#command")).to_be_visible()
    command = page.locator("#command").inner_text()
    done = subprocess.run(
        ["sh", "-c", command], env=os.environ | {"STEPWATCH_API_KEY": key}, capture_output=True, check=True
    )
    assert json.loads(done.stdout)["usage"]["completion_tokens"] > 0


def test_it_says_that_the_model_is_loading(serve: Serve, page: Page, tmp_path: Path) -> None:
    model = shutil.copytree(FIXTURES / "qwen3_5", tmp_path / "model", ignore=shutil.ignore_patterns("config.json"))
    os.mkfifo(model / "config.json")
    server = serve(model=model, until="listening on")
    page.goto(server.url)
    expect_what_health_says(page, server, "warning", "^the model is loading$")


def test_it_names_a_hung_rank_and_remembers_it_when_the_server_has_gone(serve: Serve, page: Page) -> None:
    server = serve("--tp", 2, "--inject", "hang,rank=1,step=0", "--step-timeout", "2s", "--exit-grace", "1h")
    abandon(server, 5)
    page.goto(server.url)
    expect_what_health_says(page, server, "trouble", "^rank 1 is stuck")
    expect(page.locator("#ranks .rank.bad")).to_contain_text(["rank 1 stuck"])

    server.process.kill()
    expect_finding(page, "trouble", "does not answer")
    expect(page.locator("#details")).to_contain_text("it said: rank 1 is stuck")


def test_it_warns_of_a_step_that_does_not_end_before_that_counts_as_a_hang(serve: Serve, page: Page) -> None:
    server = serve("--inject", "hang,rank=0,step=0", "--step-timeout", "1h")
    page.goto(server.url)
    expect_finding(page, "idle", "no steps")
    abandon(server, 5)
    expect_finding(page, "warning", r"^no step has ended for \d+ s$")


def test_it_says_that_the_engine_is_dead(serve: Serve, page: Page) -> None:
    server = serve("--inject", "panic,rank=0,step=2", "--max-restarts", 0, "--exit-grace", "1h")
    abandon(server, 5)
    page.goto(server.url)
    expect_what_health_says(page, server, "trouble", "a rank failed, and the ranks cannot be restarted")
    expect(page.locator("#details")).to_contain_text("will not recover")


def test_it_follows_a_running_request_and_says_that_the_server_is_draining(serve: Serve, page: Page) -> None:
    server = serve(*SLOW_STEPS, "--drain-timeout", "1h")
    abandon(server, LONG_ANSWER, request_id="long")
    page.goto(server.url)
    expect(page.locator("#load")).to_contain_text("running1")
    explanation = find(page, "long").locator(".explanation")
    expect(explanation).to_contain_text("so far")
    expect(explanation).not_to_have_text(explanation.inner_text())

    server.process.terminate()
    expect_what_health_says(page, server, "warning", "^draining")


def test_it_says_that_the_ranks_were_restarted(serve: Serve, page: Page) -> None:
    server = serve("--inject", "panic,rank=0,step=2")
    complete(server, 5)
    page.goto(server.url)
    expect(page.locator("#finding:is([data-level=warning], [data-level=trouble])")).to_contain_text(
        re.compile(r"he ranks were restarted after a failure, \d+ s ago")
    )
    expect(page.locator("#load")).to_contain_text("rank restarts1")


def test_figures_go_stale_and_an_opened_step_ends_with_its_server(serve: Serve, page: Page) -> None:
    server = serve()
    complete(server, 40, request_id="earlier")
    page.goto(server.url)
    expect(find(page, "earlier")).to_contain_text("It took")
    page.locator("#slowest summary").first.click()
    stale_mark = "getComputedStyle(document.querySelector('#slos').parentNode.querySelector('h2'), '::after').content"

    server.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#details")).to_contain_text(re.compile("are stale.*no reply yet"))
    server.process.send_signal(signal.SIGCONT)
    page.wait_for_function(f"() => {stale_mark} === 'none'")
    expect(page.locator("#slowest details[open]")).to_have_count(1)

    server.process.kill()
    server.process.wait()
    expect_finding(page, "trouble", "^the server does not answer$")
    assert page.evaluate(stale_mark) == '"stale"'

    serve(port=server.port)
    expect_finding(page, "warning", "^the server restarted")
    expect(page.locator("#slowest")).to_have_text("None yet.")
    expect(page.locator("#found")).to_contain_text("not found")


def test_an_idle_server_suggests_a_request_that_works(serve: Serve, page: Page) -> None:
    page.goto(serve().url)
    expect_finding(page, "idle", "^no steps in the last minute$")
    expect(page.locator("#welcome")).to_contain_text("why requests are slow")
    run_suggested_command(page)
    expect(page.locator("#welcome")).to_be_hidden()
    expect(find(page, "hello").locator(".bar .prefill")).to_be_attached()


def test_it_says_that_requests_are_queueing_with_no_slo_set(serve: Serve, page: Page) -> None:
    server = serve(*SLOW_STEPS, "--max-batch", 1)
    for _ in range(4):
        abandon(server, LONG_ANSWER)
    page.goto(server.url)
    queueing = re.compile(r"equests are queueing for \d+% of their time: the batch was full")
    expect(page.locator("#finding[data-level=trouble]")).to_contain_text(queueing)


def test_it_names_a_very_slow_rank_within_two_steps(serve: Serve, page: Page) -> None:
    server = serve("--tp", 2, "--inject", "slow,rank=1,phase=lm_head,us=1000000")
    complete(server, 2)
    page.goto(server.url)
    expect_finding(page, "trouble", r"^rank 1 is [\d.]+× slower, in lm_head$")
    expect(page.locator("#ranks .rank.bad")).to_contain_text("rank 1")
    waiting, straggler = page.locator("#ranks .rank").all()
    expect(waiting.locator(".wait")).to_contain_text("wait")
    expect(straggler.locator(".number").first).to_have_text(re.compile(r"^0\.\d\dspeed$"))


def test_without_profiling_a_rank_s_speed_is_not_measured(serve: Serve, page: Page) -> None:
    server = serve(*SLOW_RANK, "--no-profile")
    complete(server, 5)
    page.goto(server.url)
    expect(page.locator("#ranks")).to_contain_text("speed and phases are not measured")
    expect(page.locator("#ranks .number", has_text="speed")).to_have_text(["–speed", "–speed"])


def test_a_miss_leads_to_its_request_and_a_step_opens_using_only_the_page_s_own_server(
    serve: Serve, page: Page
) -> None:
    server = serve(*SLOW_RANK, "--slo", "itl<5ms@99%")
    complete(server, 30, request_id="late")
    record = json.loads(server.get("/debug/requests/late"))
    fetched: list[str] = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(server.url)
    expect(page.locator("h2:visible")).to_have_text(
        ["History", "SLOs", "Misses by cause", "Latency", "Requests", "Critical path", "Ranks", "Slowest steps"]
    )
    expect(page.locator("#slos .bad.number")).to_have_text(["100.0×", "100.0×"])
    expect(page.locator("#latencies tr", has_text="token gap")).to_contain_text(" ms")

    page.locator("#misses a", has_text=record["cause"]).click()
    expect(page.locator("#found .explanation")).to_have_text(record["explanation"])
    drawn = page.locator("#found .bar span").evaluate_all(
        "parts => parts.map(part => [part.className, parseFloat(part.style.width)])"
    )
    shares = {part: 100 * ns / record["e2e_ns"] for part, ns in record["parts"].items() if ns > 0}
    assert dict(drawn) == pytest.approx(shares, rel=1e-4)

    expect(page.locator("#chart rect[fill='var(--mlp)']").first).to_be_visible()
    page.get_by_text("mixed", exact=True).click()
    expect(page.locator("#chart")).to_contain_text("No steps of this kind")
    page.locator("#slowest summary").first.click()
    expect(page.locator("#slowest details[open] tr", has_text="mlp")).to_be_visible()
    expect(page.locator("#slowest details[open] .rank")).to_have_count(2)
    assert all(url.startswith(server.url + "/") for url in fetched), fetched


def test_an_id_stays_text_and_a_link_to_it_opens(serve: Serve, page: Page) -> None:
    ids = ['<img/src="x">&amp;', "../../metrics", "a?b=c#d%2Fe+f\\", ".."]
    server = serve()
    for tokens, request_id in enumerate(ids, 1):
        complete(server, tokens, request_id=request_id)
    page.goto(server.url)
    for tokens, request_id in enumerate(ids, 1):
        expect(page.locator("#worst").get_by_text(request_id, exact=True)).to_be_visible()
        expect(find(page, request_id)).to_contain_text(f"output tokens{tokens}")
    expect(find(page, "<b>nobody</b>")).to_contain_text("not found")
    expect(page.locator("img")).to_have_count(0)

    page.locator("#worst a", has_text=ids[2]).click()
    page.reload()
    expect(page.locator("#found")).to_contain_text("output tokens3")


def test_it_is_readable_at_a_phone_s_width(serve: Serve, page: Page) -> None:
    server = serve(*SLOW_RANK, "--slo", "itl<5ms@99%")
    longest_id = "x" * 128
    complete(server, 30, request_id=longest_id)
    hold_a_phone(page)
    page.goto(server.url)
    find(page, longest_id)
    page.locator("#slowest summary").first.click()

    assert_fits_a_phone(page)
    bar_widths = page.locator(".bar:visible").evaluate_all("bars => bars.map(bar => bar.clientWidth)")
    assert len(bar_widths) >= 6 and min(bar_widths) > 280
    clipped = """labels => labels.filter(label => {
        const [own, segment] = [label, label.parentNode].map(element => element.getBoundingClientRect());
        return own.top < segment.bottom && own.width > segment.width + 0.5;
    }).map(label => label.textContent)"""
    assert page.locator(".bar:visible b").evaluate_all(clipped) == []


def test_the_keyboard_s_focus_and_what_is_typed_survive_refreshes(serve: Serve, page: Page) -> None:
    server = serve("--slo", "e2e<1us@99%")
    complete(server, 20, request_id="first")
    page.goto(server.url)

    # Longer requests push this one off the list.
    row = page.locator("#worst a", has_text="first")
    row.focus()
    with under_load(server, lengths=(30, 40)):
        expect(page.locator("#worst a")).to_have_count(9)
        expect(row).to_be_focused()

        page.locator("#misses a").first.focus()
        wait_for_refresh(page)
        expect(page.locator("#misses a:focus")).to_have_count(1)

        page.locator("#slowest summary").last.press("Enter")
        wait_for_refresh(page)
        expect(page.locator("#slowest details[open] summary")).to_be_focused()

        field = page.get_by_label("Request id")
        field.press_sequentially("fir")
        wait_for_refresh(page)
    page.keyboard.type("st\n")
    expect(page.locator("#found")).to_contain_text("output tokens20")
    expect(field).to_be_focused()


@pytest.mark.parametrize("path", ["/llm/watch", "/llm/watch/"])
def test_it_works_under_a_prefix_with_only_the_monitor_s_routes(serve: Serve, page: Page, path: str) -> None:
    server = serve()

    def nest(route: Route) -> None:
        nested = re.fullmatch(r"/llm/watch(|/|/debug/.*)", route.request.url.removeprefix(server.url))
        if nested:
            route.continue_(url=server.url + nested[1])
        else:
            route.fulfill(status=404)

    page.route("**/*", nest)
    page.goto(server.url + path)
    expect_finding(page, "idle", "no steps")
    expect(page.locator("#no-api")).to_be_visible()
    expect(page.locator("#command")).to_be_hidden()

    complete(server, 5, request_id="nested")
    page.locator("#worst a").click()
    expect(page.locator("#found")).to_contain_text("output tokens5")


def test_it_asks_for_the_key_and_keeps_a_model_s_name_as_text(serve: Serve, page: Page) -> None:
    name = '<img src="x"><b>&amp;</b>'
    server = serve("--api-key", "open sesame", "--served-model-name", name)
    page.goto(server.url + "/?from=bookmark")
    key = page.get_by_label("This server needs its API key")
    key.fill("wrong")
    key.press("Enter")
    expect(page.locator("#key-problem")).to_have_text("That key was refused.")
    expect(page.locator("main")).to_be_hidden()

    key.fill(" open sesame ")
    key.press("Enter")
    expect(page.locator("#model")).to_have_text(name)
    expect(page.locator("img")).to_have_count(0)
    assert "sesame" not in page.url + page.locator("body").inner_text()
    run_suggested_command(page, key="open sesame")

    page.reload()
    expect(find(page, "hello")).to_contain_text("It took")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download trace").click()
    events = json.loads(download.value.path().read_text())["traceEvents"]
    assert {"prefill step 0", "delta_recurrent", "sample"} <= {event["name"] for event in events}
