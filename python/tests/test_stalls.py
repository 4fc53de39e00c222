import signal
import subprocess
import sys
import time

from fake_watcher import FakeWatcher

# It holds the GIL for a second on each line that it reads.
ENGINE = """
import sys, time, stepwatch
with stepwatch.Loop(ranks=0) as loop:
    loop.connect()
    for _ in sys.stdin:
        sys.setswitchinterval(60)
        until = time.monotonic() + 1
        while time.monotonic() < until:
            pass
        loop.arrived("busy", tier="chat", traceparent="00-1")
"""


def test_a_stopped_process_reports_its_pause_and_one_that_is_busy_does_not(watcher: FakeWatcher) -> None:
    with subprocess.Popen([sys.executable, "-c", ENGINE], stdin=subprocess.PIPE, text=True) as engine:
        assert engine.stdin is not None
        watcher.wait_for("alive")
        print(file=engine.stdin, flush=True)
        (arrival,) = watcher.wait_for("arrived")
        assert (arrival["tier"], arrival["traceparent"]) == ("chat", "00-1")
        assert not watcher.received("stall")

        engine.send_signal(signal.SIGSTOP)
        time.sleep(1)
        engine.send_signal(signal.SIGCONT)
        (stall,) = watcher.wait_for("stall")
        assert stall["kind"] == "paused" and stall["ns"] >= 0.9e9
