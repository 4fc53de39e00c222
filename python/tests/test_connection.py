import socket
import threading
import time

import pytest
from fake_watcher import FakeWatcher, wait_until
from stepwatch import Frontend, Loop, Rank, _sender
from stepwatch.cuda import CudaRank


def step(rank: Rank, number: int, marks: int = 1) -> None:
    rank.begin(number)
    for _ in range(marks):
        rank.enter("mlp")
    rank.end()


@pytest.mark.parametrize("address", [None, "", " ", "7070", "host", "a:0", "a:65536", "::1:7070", "http://a:1", "a:²"])
def test_without_a_good_address_nothing_happens(
    address: str | None, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    if address is not None:
        monkeypatch.setenv("STEPWATCH_ADDR", address)
    before = set(threading.enumerate())
    with Rank() as rank, CudaRank() as cuda_rank, Loop() as loop, Frontend() as frontend:
        step(rank, 0)
        step(cuda_rank, 0)
        loop.begin(0)
        loop.end()
        frontend.arrived("a")
        assert not rank.enabled
        assert set(threading.enumerate()) <= before
    assert len(caplog.messages) == (1 if address and address.strip() else 0)


@pytest.mark.parametrize(("host", "text"), [("127.0.0.1", " localhost:{} \n"), ("::1", "[::1]:{}")])
def test_the_environment_gives_the_address_the_key_and_the_engine(
    host: str, text: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    try:
        watcher = FakeWatcher(host)
    except OSError:
        pytest.skip(f"this machine has no {host}")
    monkeypatch.setenv("STEPWATCH_ADDR", text.format(watcher.port))
    monkeypatch.setenv("STEPWATCH_API_KEY", "secret")
    monkeypatch.setenv("STEPWATCH_ENGINE", "blue")
    with Frontend(), Frontend(engine="green"):
        hellos = watcher.wait_for("hello", 2)
    watcher.stop()
    key = "35488709ec061779949df83dae9a509e625f87bf94b0954c628350463c0872ea"
    assert sorted((hello["engine"], hello["key"]) for hello in hellos) == [("blue", key), ("green", key)]


def test_it_reconnects_as_the_same_instance(watcher: FakeWatcher) -> None:
    rank = Rank()
    step(rank, 0)
    watcher.wait_for("spans")
    watcher.stop()
    successor = FakeWatcher(port=watcher.port)
    (hello,) = successor.wait_for("hello")
    step(rank, 1)
    assert [report["step"] for report in successor.wait_for("spans")] == [1]
    assert hello["instance"] == watcher.received("hello")[0]["instance"]
    successor.stop()


def test_a_refusal_is_said_once_and_loses_no_report(watcher: FakeWatcher, caplog: pytest.LogCaptureFixture) -> None:
    watcher.answer = b'{"refused":{"reason":"the key is wrong"}}\n'
    rank = Rank()
    step(rank, 0)
    watcher.wait_for("hello", 3)
    watcher.answer = b'{"welcome":{}}\n'
    assert watcher.wait_for("spans")[0]["step"] == 0
    (warning,) = caplog.messages
    assert "refused this rank: the key is wrong" in warning


def test_the_http_port_is_told_from_the_reports_port(watcher: FakeWatcher, caplog: pytest.LogCaptureFixture) -> None:
    watcher.answer = b"HTTP/1.1 400 Bad Request\r\n\r\n"
    step(Rank(), 0)
    wait_until(lambda: "not a watcher's --listen port" in caplog.text)
    assert not watcher.received("spans")


def test_reports_for_an_absent_watcher_expire_and_are_counted(
    watcher: FakeWatcher, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(_sender, "MAX_BACKLOG_SECONDS", 0.1)
    watcher.stop()
    rank = Rank()
    for number in range(50):
        step(rank, number)
    wait_until(lambda: rank.dropped == 50)
    late = FakeWatcher(port=watcher.port)
    assert late.wait_for("alive")[0]["dropped"] == 50
    late.stop()


def test_a_watcher_that_stops_reading_costs_only_whole_counted_reports(
    watcher: FakeWatcher, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(_sender, "MAX_BACKLOG_BYTES", 1 << 16)
    loop = Loop()
    loop.connect()
    watcher.wait_for("alive")
    watcher.reading.clear()
    sent = 2000
    for _ in range(sent):
        loop.tokens(["k" * 250] * 40)
        time.sleep(0.0002)
    wait_until(lambda: loop.dropped)
    watcher.reading.set()
    wait_until(lambda: len(watcher.received("tokens")) + loop.dropped == sent)
    assert len(watcher.connections) == 1


def test_the_queue_is_bounded_while_the_thread_is_held_up_and_close_gives_up(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("stepwatch._connection.CONNECT_TIMEOUT_SECONDS", 60)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        monkeypatch.setenv("STEPWATCH_ADDR", f"127.0.0.1:{mute.getsockname()[1]}")
        rank = Rank()
        for number in range(1000):
            step(rank, number, marks=1000)
        assert 1000 - rank.dropped <= _sender.MAX_VALUES // 1000 + 1
        started = time.monotonic()
        rank.close()
        # Far above the second that it takes, and far below the wait for an answer.
        assert time.monotonic() - started < 10
