"""Waits for the GIL, made to happen, and the things that look like them."""

import sys

import pytest
from engine_process import running, stalled_seconds
from fake_watcher import FakeWatcher

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the counters")

# The working thread lets go of the GIL once a millisecond, as one that launches kernels does.
ENGINE = """
import hashlib
def hold_in_one_call():
    pow(3, 4_000_000)
    done.wait()
def sleep_with_the_gil():
    ctypes.PyDLL(None).usleep(600_000)
def hash_without_the_gil():
    block = bytes(20_000_000)
    while not done.is_set():
        hashlib.sha256(block)
def run_python():
    while not done.is_set():
        pass
def nothing():
    pass
done = threading.Event()
with stepwatch.Loop(ranks=0) as loop:
    loop.connect()
    time.sleep(0.2)
    threading.Thread(target={other}).start()
    {own}()
    deadline = time.monotonic() + 1.5
    while time.monotonic() < deadline:
        time.sleep(0.001)
    done.set()
    time.sleep(0.1)
"""


def run(watcher: FakeWatcher, other: str, own: str = "nothing") -> None:
    with running(ENGINE.format(other=other, own=own)):
        watcher.wait_for("bye")


@pytest.mark.parametrize("holder", ["hold_in_one_call", "run_python"])
def test_a_thread_that_computes_with_the_gil_is_found_with_its_line(watcher: FakeWatcher, holder: str) -> None:
    run(watcher, holder)
    assert stalled_seconds(watcher, "gil") > 0.1
    frames = [frame for stack in watcher.received("stack") if stack.get("holds_gil") for frame in stack["frames"]]
    assert any(frame.endswith(holder) for frame in frames)


def test_a_thread_that_blocks_with_the_gil_is_found(watcher: FakeWatcher) -> None:
    run(watcher, "sleep_with_the_gil")
    assert 0.3 < stalled_seconds(watcher, "gil") < 0.7


@pytest.mark.parametrize(("other", "own"), [("hash_without_the_gil", "nothing"), ("nothing", "sleep_with_the_gil")])
def test_work_without_the_gil_and_the_working_threads_own_hold_are_no_wait(
    watcher: FakeWatcher, other: str, own: str
) -> None:
    run(watcher, other, own)
    assert stalled_seconds(watcher, "gil") < 0.1
