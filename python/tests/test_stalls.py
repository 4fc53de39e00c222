import gc
import signal
import subprocess
import sys
import time

import stepwatch
from fake_watcher import FakeWatcher

# On each line that it reads, it holds the GIL for a second in a call that uses no processor.
ENGINE = """
import ctypes, gc, sys, stepwatch
gc.disable()
with stepwatch.Loop(ranks=0) as loop:
    loop.connect()
    for _ in sys.stdin:
        ctypes.PyDLL(None).usleep(1_000_000)
        loop.arrived("busy", tier="chat", traceparent="00-1")
"""


def test_a_stopped_process_reports_its_pause_and_one_that_holds_the_gil_does_not(watcher: FakeWatcher) -> None:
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


def test_a_garbage_collection_is_reported_with_no_call_and_a_closed_reporter_stops_timing(watcher: FakeWatcher) -> None:
    callbacks = list(gc.callbacks)
    objects = [[number] for number in range(1_000_000)]
    with stepwatch.Loop(ranks=0) as loop:
        loop.connect()
        before = time.monotonic_ns()
        gc.collect()
        after = time.monotonic_ns()
        del objects
        (stall,) = watcher.wait_for("stall")
    assert stall["kind"] == "gc" and before <= stall["at"] < stall["at"] + stall["ns"] <= after
    assert gc.callbacks == callbacks
