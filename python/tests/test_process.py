"""Forks and exits, each in an interpreter of its own."""

import subprocess
import sys

import pytest
from fake_watcher import FakeWatcher, wait_until

PRELUDE = """
import multiprocessing, os, sys, time, stepwatch
rank = stepwatch.Rank()
def step(number):
    rank.begin(number)
    rank.end()
"""


def run(script: str, watcher: FakeWatcher, connections: int) -> list[tuple[list[int], bool]]:
    """Each connection's steps, and whether it said goodbye."""
    subprocess.run([sys.executable, "-c", PRELUDE + script], check=False, timeout=60)
    wait_until(lambda: watcher.closed == connections)
    return sorted(
        ([message["spans"]["step"] for message in messages if "spans" in message], "bye" in messages[-1])
        for messages in watcher.connections
    )


@pytest.mark.parametrize(
    ("ending", "bye"), [("", True), ("sys.exit()", True), ("1 / 0", False), ("with rank: 1 / 0", False)]
)
def test_an_exit_sends_what_is_left_and_only_a_clean_one_says_bye(watcher: FakeWatcher, ending: str, bye: bool) -> None:
    assert run(f"step(0)\n{ending}", watcher, 1) == [([0], bye)]


def test_a_child_reports_on_a_connection_of_its_own(watcher: FakeWatcher) -> None:
    script = """
step(0)
time.sleep(0.3)
step(1)
if os.fork() == 0:
    step(100)
    sys.exit()
os.wait()
step(2)
"""
    assert run(script, watcher, 2) == [([0, 1, 2], True), ([100], True)]
    assert len({hello["instance"] for hello in watcher.received("hello")}) == 2


def test_a_child_that_never_reports_never_connects(watcher: FakeWatcher) -> None:
    script = """
step(0)
time.sleep(0.3)
if os.fork() == 0:
    rank.close()
    sys.exit()
os.wait()
step(1)
"""
    assert run(script, watcher, 1) == [([0, 1], True)]


HIDES_EXCEPTIONS = pytest.mark.skipif(sys.version_info >= (3, 12), reason="exit functions no longer see the error")


@pytest.mark.parametrize(("ending", "bye"), [("None", True), pytest.param("1 / 0", False, marks=HIDES_EXCEPTIONS)])
def test_a_rank_made_for_a_child_leaves_it_the_seat(watcher: FakeWatcher, ending: str, bye: bool) -> None:
    script = f"""
child = multiprocessing.get_context("fork").Process(target=lambda: (step(5), {ending}))
child.start()
child.join()
"""
    assert run(script, watcher, 1) == [([5], bye)]
