import ctypes
import time
from typing import Any

import pytest
from fake_watcher import FakeWatcher, wait_until
from stepwatch import Loop, Rank, _stacks
from stepwatch._plugin.hooks import Instrument


def sampled(watcher: FakeWatcher) -> set[str]:
    """Which of the next two functions have been in a stack."""
    functions = {frame.split()[-1] for stack in watcher.received("stack") for frame in stack["frames"]}
    return functions & {"computing", "waiting"}


def computing(watcher: FakeWatcher) -> None:
    time.sleep(0.3)
    wait_until(lambda: "computing" in sampled(watcher))


def waiting() -> None:
    time.sleep(0.3)


def test_a_rank_has_a_stack_only_while_it_is_late_in_a_step(watcher: FakeWatcher) -> None:
    with Rank() as rank:
        rank.begin(0)
        computing(watcher)
        rank.pause()
        waiting()
        rank.end()
        waiting()
    assert sampled(watcher) == {"computing"}


def test_a_step_as_long_as_the_recent_ones_is_not_overdue(watcher: FakeWatcher) -> None:
    with Loop(ranks=0) as loop:
        loop.begin(0)
        computing(watcher)
        loop.end()
        loop.begin(1)
        waiting()
        loop.end()
    assert sampled(watcher) == {"computing"}


def test_a_loop_is_overdue_between_steps_only_while_it_has_requests(watcher: FakeWatcher) -> None:
    with Loop(ranks=0) as loop:
        loop.load(0, 0)
        waiting()
        loop.load(0, 1)
        computing(watcher)
        loop.load(0, 0)
        waiting()
    assert sampled(watcher) == {"computing"}


def test_a_call_that_keeps_the_gil_to_the_end_of_a_step_has_its_stack_wherever_the_sender_was(
    watcher: FakeWatcher,
) -> None:
    def keep_the_gil() -> None:
        ctypes.PyDLL(None).usleep(60_000)
        ctypes.PyDLL(None).usleep(300_000)

    with Rank() as rank:
        rank.connect()
        watcher.wait_for_batches()
        rank.begin(0)
        keep_the_gil()
        rank.end()
        watcher.wait_for_batches()
    assert any(stack["frames"][0].endswith("keep_the_gil") for stack in watcher.received("stack"))


def test_frames_are_few_short_and_the_engines_own(watcher: FakeWatcher, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_stacks, "MAX_FREQUENT_STACKS", 2)
    engine: dict[str, Any] = {"time": time}
    sources = {
        "/opt/venv/site-packages/engine/model.py": "def forward(secret):\n time.sleep(0.6)",
        "/" + "é" * 300 + ".py": "def step(run, *args):\n run(*args)",
    }
    for path, source in sources.items():
        exec(compile(source, path, "exec"), engine)  # noqa: S102 - the frames must come from these paths
    with Rank() as rank:
        rank.begin(0)
        engine["step"](Instrument("steps").run, engine["forward"], "the user's prompt")
    first, _second = watcher.received("stack")
    assert first["frames"][0] == "engine/model.py:2 forward"
    assert first["frames"][1].endswith("é.py:2 step") and len(first["frames"][1].encode()) <= 256
    assert len(first["frames"]) == 8
