"""The host's half of the device clock, on a stand-in for the device."""

import sys
from typing import Any

import pytest
from fake_device import Device
from fake_watcher import FakeWatcher
from stepwatch._marks import ACROSS_REPLICAS, BEGIN, LEAVE
from stepwatch.cuda import CudaRank
from stepwatch.cuda._ring import CODE_MASK, NAMES, VALUE_MASK


@pytest.fixture
def device(monkeypatch: pytest.MonkeyPatch) -> Device:
    fake = Device(now=10**12)
    fake.install(monkeypatch)
    return fake


def stamp_step(device: Device, serial: int) -> None:
    device.begin(serial)
    for mark in ("nccl", LEAVE):
        device.compute(1)
        device.enter(mark)


def spans_in_ms(report: Any) -> list[tuple[str, float]]:
    return [(name, ns / 1e6) for name, ns in report["spans"]]


def test_every_mark_has_a_code() -> None:
    assert len(NAMES) <= CODE_MASK + 1


def test_steps_survive_the_wrapping_of_the_ring_the_laps_and_the_clock() -> None:
    device = Device(slots=16, now=VALUE_MASK - 2_500_000)
    for serial in range(4000):
        stamp_step(device, serial)
        device.reader.read()
        marks = device.reader.take(serial) or []
        assert [(name, (ns - marks[0][1]) / 1e6) for name, ns in marks] == [(BEGIN, 0), ("nccl", 1), (LEAVE, 2)]
        # As a warm-up run of a graph would.
        device.enter("nccl")


def test_a_stamp_that_is_earlier_than_the_one_before_is_no_wrap_of_the_clock() -> None:
    device = Device(now=10**12)
    device.begin(0)
    for ms in (2, -1, 2):
        device.compute(ms)
        device.enter("nccl")
    device.reader.read()
    assert [(ns - 10**12) / 1e6 for _, ns in device.reader.take(0) or []] == [0, 2, 1, 3]


def test_a_reader_that_is_lapped_loses_steps_and_splices_none() -> None:
    device = Device(slots=16)
    device.begin(0)
    device.reader.read()
    for serial in range(1, 10):
        stamp_step(device, serial)
    device.reader.read()
    steps = {serial: marks for serial in range(10) if (marks := device.reader.take(serial))}
    assert 9 in steps
    assert all(serial > 5 and len(marks) == 3 for serial, marks in steps.items())


def test_a_rank_reports_the_devices_times_and_position(watcher: FakeWatcher, device: Device) -> None:
    rank = CudaRank()
    rank.begin(4)
    device.compute(1)
    rank.enter("nccl")
    with device.held():
        device.compute(2)
        rank.leave()
        device.compute(3)
        rank.stage("sample")
        device.compute(4)
        rank.end(graph="full")
        watcher.wait_for_position(step=4, activity="nccl", collectives=1)
        assert rank.last_duration()() is None
    assert rank.last_duration()() == 10**7
    (report,) = watcher.wait_for("spans")
    assert spans_in_ms(report) == [("forward", 1), ("nccl", 2), ("forward", 3), ("sample", 4)]
    assert (report["step"], report["graph"]) == (4, "full")
    assert watcher.received("hello")[0]["clock"] == "device"


def test_a_run_between_steps_adds_no_stamps_to_either(watcher: FakeWatcher, device: Device) -> None:
    rank = CudaRank()
    with device.capture() as graph:
        device.compute(1)
        rank.stage("lm_head")
        device.compute(2)
    for step in range(2):
        rank.begin(step)
        device.replay(graph)
        rank.end()
        device.replay(graph)
    assert [spans_in_ms(report) for report in watcher.wait_for("spans", 2)] == [[("forward", 1), ("lm_head", 2)]] * 2


def test_a_late_first_stamp_does_not_move_the_others_into_a_wait_for_replicas(
    watcher: FakeWatcher, device: Device, monkeypatch: pytest.MonkeyPatch
) -> None:
    def late_begin(serial: int) -> None:
        device.compute(5)
        Device.begin(device, serial)

    monkeypatch.setattr(device, "begin", late_begin)
    rank = CudaRank()
    rank.begin(None)
    for mark, activity in [(rank.stage, ACROSS_REPLICAS), (rank.stage, "forward"), (rank.enter, "mlp")]:
        mark(activity)
        device.compute(2)
    rank.end(lockstep=(7, 0))
    (report,) = watcher.wait_for("spans")
    assert [name for name, _ in report["spans"]] == ["forward", "nccl", "forward", "mlp"]
    assert report["lockstep"] == {"round": 7, "ns": 2 * 10**6, "tokens": 0}
    assert "step" not in report


def test_stamps_that_fail_their_check_leave_the_stages(
    watcher: FakeWatcher, device: Device, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    monkeypatch.setattr(device, "check", lambda: 1 / 0)
    rank = CudaRank()
    rank.set_layers({"full_attn": 1, "mlp": 1}, every_collective=True)
    rank.begin(0)
    for mark, activity in [(rank.enter, "full_attn"), (rank.stage, "sample")]:
        mark(activity)
        device.compute(1)
    rank.end()
    assert watcher.wait_for("spans") == [{"step": 0, "spans": [["forward", 10**6], ["sample", 10**6]], "sampled": {}}]
    assert "only whole steps and stages are timed" in caplog.text


def test_a_stamp_that_fails_in_a_step_does_not_stop_the_engine(
    watcher: FakeWatcher, device: Device, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    with CudaRank() as rank:
        rank.begin(0)
        monkeypatch.setattr(device, "enter", lambda _: 1 / 0)
        rank.enter("mlp")
        rank.end()
    watcher.wait_for("bye")
    assert not watcher.received("spans")
    assert "the device clock failed" in caplog.text


def test_without_a_device_clock_no_host_time_takes_its_place(
    watcher: FakeWatcher, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    monkeypatch.setitem(sys.modules, "stepwatch.cuda._events", None)
    with CudaRank() as rank:
        rank.connect()
        rank.begin(0)
        rank.end()
    watcher.wait_for("bye")
    assert not watcher.received("spans")
    assert "there is no device clock" in caplog.text
