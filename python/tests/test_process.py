"""Forks and exits, each in an interpreter of its own."""

import subprocess
import sys
from pathlib import Path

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
    return run_python(["-c", PRELUDE + script], watcher, connections)


def run_python(arguments: list[str], watcher: FakeWatcher, connections: int) -> list[tuple[list[int], bool]]:
    """Each connection's steps, and whether it said goodbye."""
    subprocess.run([sys.executable, *arguments], check=False, timeout=60)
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


CHILD = """
import multiprocessing, sys, stepwatch
rank = stepwatch.Rank()
def exit_on_error():
    try:
        1 / 0
    except Exception:
        sys.exit(1)
def interrupt():
    raise KeyboardInterrupt
def work():
    rank.begin(5)
    rank.end()
    {ending}
if __name__ == "__mp_main__":
    {on_import}
if __name__ == "__main__":
    child = multiprocessing.get_context("{method}").Process(target=work)
    try:
        raise RuntimeError("the parent starts a child while it handles an error of its own")
    except RuntimeError:
        child.start()
    child.join()
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize(
    ("ending", "bye"),
    [("pass", True), ("sys.exit()", True), ("interrupt()", True), ("1 / 0", False), ("exit_on_error()", False)],
)
def test_a_child_that_crashes_says_no_goodbye(
    watcher: FakeWatcher, tmp_path: Path, method: str, ending: str, bye: bool
) -> None:
    script = tmp_path / "parent.py"
    script.write_text(CHILD.format(method=method, ending=ending, on_import="pass"))
    assert run_python([str(script)], watcher, 1) == [([5], bye)]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize(("ending", "bye"), [("pass", True), ("1 / 0", False)])
def test_a_child_that_connects_while_it_imports_ends_the_same_way(
    watcher: FakeWatcher, tmp_path: Path, method: str, ending: str, bye: bool
) -> None:
    script = tmp_path / "parent.py"
    on_import = 'multiprocessing.current_process().name != "MainProcess" and rank.connect()'
    script.write_text(CHILD.format(method=method, ending=ending, on_import=on_import))
    assert run_python([str(script)], watcher, 1) == [([5], bye)]
