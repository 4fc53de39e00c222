"""An engine in a process of its own, which a test can stop, starve or throttle."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from signal import SIGCONT, SIGSTOP

from fake_watcher import FakeWatcher

PRELUDE = """
import ctypes, gc, os, sys, threading, time, stepwatch
gc.disable()
def spin():
    while True:
        pass
"""
IDLE = """
loop = stepwatch.Loop(ranks=0)
loop.connect()
time.sleep(600)
"""
BUSY = IDLE.replace("time.sleep(600)", "spin()")


@contextmanager
def running(script: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([sys.executable, "-c", PRELUDE + script]) as process:
        try:
            yield process
        finally:
            process.kill()


def pause(process: subprocess.Popen[bytes], seconds: float) -> tuple[int, int]:
    """Returns when the pause began and ended."""
    started = time.monotonic_ns()
    process.send_signal(SIGSTOP)
    time.sleep(seconds)
    process.send_signal(SIGCONT)
    return started, time.monotonic_ns()


def stalled_seconds(watcher: FakeWatcher, kind: str) -> float:
    return float(sum(stall["ns"] for stall in watcher.stalls(kind)) / 1e9)
