import json
from collections.abc import Callable
from typing import Any

import pytest
from conftest import Clock
from fake_watcher import FakeWatcher
from stepwatch import Frontend, Loop


def play(clock: Clock, script: dict[int, Callable[[], None]]) -> None:
    for clock.ms, call in script.items():
        call()


def times_in_ms(watcher: FakeWatcher, steps: int) -> list[list[float]]:
    keys = ["started", "wall_ns", "prep_ns", "round_trip_ns"]
    return [[step[key] / 1e6 for key in keys] for step in watcher.wait_for("step", steps)]


def test_a_step_after_idling_starts_with_its_prep(watcher: FakeWatcher, clock: Clock) -> None:
    loop = Loop(ranks=2)
    play(clock, {10: lambda: loop.begin(0, kind="prefill", rows=1, tokens=9), 12: loop.dispatched, 19: loop.replied})
    play(clock, {20: loop.end, 50: lambda: loop.begin(1), 51: loop.dispatched, 55: loop.replied, 57: loop.end})
    assert times_in_ms(watcher, 2) == [[10, 10, 2, 7], [50, 7, 1, 4]]
    assert {"step": 0, "kind": "prefill", "rows": 1, "tokens": 9}.items() <= watcher.received("step")[0].items()


def test_a_busy_engines_steps_leave_no_gap(watcher: FakeWatcher, clock: Clock) -> None:
    loop = Loop()
    play(clock, {10: lambda: loop.begin(0), 20: loop.end, 25: lambda: loop.begin(1, busy=True)})
    play(clock, {26: loop.dispatched, 29: loop.replied, 30: loop.end})
    assert times_in_ms(watcher, 2)[1] == [20, 10, 1, 3]


def test_an_overlapping_step_starts_at_the_previous_end(watcher: FakeWatcher, clock: Clock) -> None:
    loop = Loop()
    play(clock, {10: lambda: loop.begin(0), 11: loop.dispatched, 12: lambda: loop.begin(1), 14: loop.dispatched})
    watcher.wait_for_position(step=0, started=10 * 10**6)
    play(clock, {20: loop.replied, 21: loop.end})
    watcher.wait_for_position(step=1, started=21 * 10**6)
    play(clock, {30: loop.replied, 32: loop.end})
    assert times_in_ms(watcher, 2) == [[10, 11, 1, 9], [21, 11, 2, 9]]
    assert [step.get("prep_hidden") for step in watcher.received("step")] == [None, True]


def test_prep_that_is_never_dispatched_leaves_the_step_in_flight_alone(watcher: FakeWatcher) -> None:
    loop = Loop()
    loop.begin(0)
    loop.dispatched()
    loop.begin(1)
    loop.begin(2)
    loop.dispatched()
    loop.end()
    loop.end()
    assert [step["step"] for step in watcher.wait_for("step", 2)] == [0, 2]


def test_steps_that_never_end_are_dropped_and_counted(watcher: FakeWatcher) -> None:
    loop = Loop()
    for step in range(1000):
        loop.begin(step)
        loop.dispatched()
    assert loop.dropped == 1000 - 64
    loop.end(998)
    loop.abandon()
    watcher.wait_for_position(step=998, done=True)
    assert [step["step"] for step in watcher.wait_for("step")] == [998]
    assert loop.dropped == 999


@pytest.mark.parametrize("reporter", [Loop, Frontend])
def test_a_requests_life(watcher: FakeWatcher, reporter: type[Loop | Frontend]) -> None:
    with reporter() as requests:
        requests.arrived(4, id="client", response_id="body", at=1, submitted=2)
        requests.blocked(4, "grammar", at=2)
        requests.unblocked(4, at=3)
        requests.admitted(4, 30, cached_tokens=0, at=3)
        batch = [4, 4]
        requests.tokens(batch, at=4)
        batch.clear()
        requests.preempted(4, at=5)
        requests.ended(4, "length", at=6)
    watcher.wait_for("bye")
    others = {"hello", "alive", "stall", "bye"}
    assert [message for message in watcher.connections[0] if not message.keys() & others] == [
        {"arrived": {"request": "4", "id": "client", "response_id": "body", "at": 1, "submitted": 2}},
        {"blocked": {"request": "4", "part": "grammar", "at": 2}},
        {"blocked": {"request": "4", "at": 3}},
        {"admitted": {"request": "4", "prompt_tokens": 30, "cached_tokens": 0, "at": 3}},
        {"tokens": {"requests": ["4", "4"], "at": 4}},
        {"preempted": {"request": "4", "at": 5}},
        {"ended": {"request": "4", "outcome": "length", "at": 6}},
    ]


def test_values_that_the_watcher_would_refuse_never_reach_it(watcher: FakeWatcher) -> None:
    wrong: Any = "wrong"
    loop = Loop()
    for step, rows in ((-1, 1), (1, wrong), (2, 1)):
        loop.begin(step, kind=wrong, rows=rows, waiting=wrong)
        loop.end()
    loop.load(1, 0, kv_usage=float("nan"))
    loop.load(1, 0, kv_usage=1.01)
    loop.ended("k" * 300 + "a", wrong)
    loop.ended("k" * 300 + "b")
    loop.ended("\ud800")
    loop.blocked("k", wrong)
    loop.tokens(["k", "k" * 300 + "a"])
    loop.close()
    watcher.wait_for("bye")
    assert [(step["step"], step["kind"], step["waiting"]) for step in watcher.received("step")] == [
        (2, "mixed", "queued")
    ]
    assert watcher.received("load") == [{"running": 1, "waiting": 0, "kv_usage": 1}]
    ends = watcher.received("ended")
    assert ends[0]["outcome"] == "error"
    assert len({end["request"] for end in ends if len(end["request"].encode()) <= 256}) == 3
    assert watcher.received("tokens")[0]["requests"] == ["k", ends[0]["request"]]
    assert loop.dropped == 4


def test_a_tier_and_a_trace_context_go_with_the_arrival(watcher: FakeWatcher) -> None:
    Loop().arrived("a", tier="chat", traceparent="00-1")
    (arrival,) = watcher.wait_for("arrived")
    assert (arrival["tier"], arrival["traceparent"]) == ("chat", "00-1")


@pytest.mark.parametrize(("value", "kept"), [("x", 32), ("x" * 250, 9)])
def test_settings_are_strings_and_never_make_the_hello_too_long(watcher: FakeWatcher, value: str, kept: int) -> None:
    settings = {"max-num-seqs": 4, "enforce-eager": True, "unset": None} | {f"flag{n}": value for n in range(50)}
    Loop(software="mine", software_version="1.2", settings=settings).connect()
    (hello,) = watcher.wait_for("hello")
    assert (hello["software"], hello["software_version"]) == ("mine", "1.2")
    assert list(hello["settings"].items())[:3] == [("max-num-seqs", "4"), ("enforce-eager", "true"), ("flag0", value)]
    assert len(hello["settings"]) == kept and len(json.dumps(hello)) < 4096
