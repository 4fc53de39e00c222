"""The host's half of the device clock. A list stands in for the ring, and a function for the kernel."""

import sys
from types import SimpleNamespace
from typing import Any

import pytest
from fake_watcher import FakeWatcher
from stepwatch._spans import BEGIN, LEAVE, PAUSE
from stepwatch.cuda import CudaRank
from stepwatch.cuda._ring import CODE_SHIFT, CODES, END, LAP_MASK, LAP_SHIFT, STEP, VALUE_MASK, RingReader


class Device:
    """Its clock moves a millisecond with each stamp."""

    def __init__(self, slots: int = 16, now: int = 0) -> None:
        self.words = [0] * slots
        self.cursor = 0
        self.now = now
        self.reader = RingReader(self.words)

    def stamp(self, name: str, step: int = 0) -> None:
        lap, slot = divmod(self.cursor, len(self.words))
        value = step if name == STEP else self.now & VALUE_MASK
        self.words[slot] = (lap + 1 & LAP_MASK) << LAP_SHIFT | CODES[name] << CODE_SHIFT | value
        self.cursor += 1
        self.now += 10**6

    def begin(self, step: int) -> None:
        self.stamp(STEP, step)
        self.stamp(BEGIN)

    def enter(self, activity: str) -> None:
        self.stamp(activity)

    def end(self) -> None:
        self.stamp(END)

    def check(self) -> None:
        """It passes."""

    def read(self) -> Any:
        return self.reader.read(), self.reader.current

    def step(self, number: int) -> None:
        self.begin(number)
        self.enter("nccl")
        self.enter(LEAVE)
        self.end()


def test_steps_survive_the_wrapping_of_the_ring_the_laps_and_the_clock() -> None:
    device = Device(now=VALUE_MASK - 2_500_000)
    for number in range(4000):
        device.step(number)
        # As a warm-up run of a graph would.
        device.enter("nccl")
        ((step, marks),) = device.reader.read()
        assert step == number
        assert [(name, (ns - marks[0][1]) / 1e6) for name, ns in marks] == [
            (BEGIN, 0),
            ("nccl", 1),
            (LEAVE, 2),
            (PAUSE, 3),
        ]


def test_a_reader_that_is_lapped_loses_steps_and_splices_none() -> None:
    device = Device()
    device.begin(0)
    device.reader.read()
    device.end()
    for number in range(1, 10):
        device.step(number)
    steps = device.reader.read()
    assert steps and all(step > 6 and len(marks) == 4 for step, marks in steps)
    assert steps[-1][0] == 9


def use_clocks(monkeypatch: pytest.MonkeyPatch, stamps: object, events: object) -> None:
    monkeypatch.setitem(sys.modules, "stepwatch.cuda._stamps", SimpleNamespace(StampClock=lambda: stamps))
    monkeypatch.setitem(sys.modules, "stepwatch.cuda._events", SimpleNamespace(EventClock=lambda: events))


def test_a_rank_reports_the_devices_times_and_position(watcher: FakeWatcher, monkeypatch: pytest.MonkeyPatch) -> None:
    use_clocks(monkeypatch, Device(), None)
    rank = CudaRank()
    rank.begin(4)
    rank.enter("nccl")
    watcher.wait_for_position(step=4, activity="nccl", collectives=1)
    rank.leave()
    rank.end()
    assert watcher.wait_for("spans") == [
        {"step": 4, "spans": [["forward", 10**6], ["nccl", 10**6], ["forward", 10**6]]}
    ]
    assert watcher.received("hello")[0]["clock"] == "device"


def test_stamps_that_fail_their_check_give_way_to_events(
    watcher: FakeWatcher, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    events = Device()
    use_clocks(monkeypatch, SimpleNamespace(check=lambda: 1 / 0), events)
    rank = CudaRank()
    rank.begin(0)
    rank.end()
    assert watcher.wait_for("spans") == [{"step": 0, "spans": [["forward", 10**6]]}]
    assert "only whole steps are timed" in caplog.text


def test_without_a_device_clock_no_host_time_takes_its_place(
    watcher: FakeWatcher, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    monkeypatch.setitem(sys.modules, "torch", None)
    with CudaRank() as rank:
        rank.connect()
        rank.begin(0)
        rank.end()
    watcher.wait_for("bye")
    assert not watcher.received("spans")
    assert "there is no device clock" in caplog.text
