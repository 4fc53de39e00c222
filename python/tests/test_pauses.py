import sys
import time

import pytest
from engine_process import IDLE, pause, running, stalled_seconds
from fake_watcher import FakeWatcher
from stepwatch._pauses import PauseDetector, _Gap
from stepwatch._stalls import Stall

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the counters")


@pytest.mark.parametrize("busy_threads", [0, 1, 8])
def test_each_pause_is_found_with_any_number_of_busy_threads(watcher: FakeWatcher, busy_threads: int) -> None:
    threads = f"for _ in range({busy_threads}): threading.Thread(target=spin).start()"
    with running(threads + IDLE) as engine:
        watcher.wait_for("alive", 2)
        for number in range(3):
            time.sleep(0.017 * number)
            started, ended = pause(engine, 0.3)
            stall = watcher.wait_for_stalls("paused", number + 1)[number]
            assert stall["at"] < ended and started < stall["at"] + stall.get("window_ns", stall["ns"])
            assert 0.06e9 < stall["ns"] < ended - started + 0.05e9
            assert busy_threads or "window_ns" not in stall
    assert len(watcher.stalls("paused")) == 3


def test_a_pause_in_a_far_longer_wait_for_the_gil_is_given_that_window() -> None:
    detector = PauseDetector()
    detector._gaps = [_Gap(0, 400, 0, 300), _Gap(1000, 2200, 0, 300)]
    assert detector.take(0) == [Stall("paused", 50, 300), Stall("paused", 1000, 300, 1200)]


def test_short_pauses_that_repeat_are_found(watcher: FakeWatcher) -> None:
    with running(IDLE) as engine:
        watcher.wait_for("alive", 2)
        for _ in range(10):
            pause(engine, 0.11)
            time.sleep(0.05)
        watcher.wait_for_batches()
    assert len(watcher.stalls("paused")) >= 7
    assert stalled_seconds(watcher, "paused") > 0.55


@pytest.mark.parametrize("switch_interval", [0.005, 0.2])
def test_a_blocked_gil_is_no_pause(watcher: FakeWatcher, switch_interval: float) -> None:
    script = f"""
sys.setswitchinterval({switch_interval})
with stepwatch.Loop(ranks=0) as loop:
    loop.connect()
    time.sleep(0.2)
    ctypes.PyDLL(None).usleep(1_000_000)
    time.sleep(0.1)
"""
    with running(script):
        watcher.wait_for("bye")
    assert not watcher.stalls("paused")


def test_a_slow_welcome_is_no_pause_and_hides_none(watcher: FakeWatcher) -> None:
    watcher.answer_delay_seconds = 1.2
    with running(IDLE) as engine:
        watcher.wait_for("hello")
        time.sleep(0.3)
        started, ended = pause(engine, 0.4)
        watcher.wait_for_batches()
    (stall,) = watcher.stalls("paused")
    assert stall["ns"] == pytest.approx(ended - started, abs=0.15e9)
