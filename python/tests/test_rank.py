from enum import Enum
from typing import Any

import pytest
from conftest import Clock
from fake_watcher import FakeWatcher
from stepwatch import Rank


def run_step(rank: Rank, clock: Clock, *marks: Any) -> None:
    """Each mark lasts a millisecond more than the one before."""
    rank.begin(7)
    for ms, mark in enumerate(marks, 1):
        if mark in ("leave", "pause"):
            getattr(rank, mark)()
        else:
            rank.enter(mark)
        clock.ms += ms
    rank.end()


def spans_in_ms(watcher: FakeWatcher, index: int = 0) -> list[tuple[str, float]]:
    return [(name, ns / 1e6) for name, ns in watcher.wait_for("spans", index + 1)[index]["spans"]]


def test_neighbouring_phases_share_a_reading(watcher: FakeWatcher, clock: Clock) -> None:
    rank = Rank(rank=1, ranks=2)
    run_step(rank, clock, "mlp", "nccl", "leave", "pause", "sample")
    rank.close()
    assert spans_in_ms(watcher) == [("mlp", 1), ("nccl", 2), ("mlp", 3), ("sample", 5)]
    (hello,) = watcher.received("hello")
    assert {"version": 1, "role": "rank", "rank": 1, "ranks": 2, "clock": "host"}.items() <= hello.items()
    assert watcher.connections[0][-1] == {"bye": {}}


def test_work_before_the_first_mark_is_forward(watcher: FakeWatcher, clock: Clock) -> None:
    rank = Rank()
    rank.begin(0)
    clock.ms += 4
    rank.enter("nccl")
    rank.end()
    assert spans_in_ms(watcher) == [("forward", 4), ("nccl", 0)]


def test_an_unknown_phase_is_forward_and_said_once(
    watcher: FakeWatcher, clock: Clock, caplog: pytest.LogCaptureFixture
) -> None:
    phases = Enum("phases", {"MLP": "mlp"}, type=str)
    run_step(Rank(), clock, "attention", None, ["mlp"], phases.MLP)
    assert spans_in_ms(watcher) == [("forward", 1), ("forward", 2), ("forward", 3), ("mlp", 4)]
    (warning,) = caplog.messages
    assert "'attention' is reported as forward" in warning


def test_a_layout_names_only_steps_that_fit_it(watcher: FakeWatcher, clock: Clock) -> None:
    rank = Rank()
    rank.set_layout(["full_attn", "mlp", "lm_head"])
    run_step(rank, clock, "forward", "nccl", "leave", "nccl", "leave", "lm_head", "sample", "nccl", "leave")
    run_step(rank, clock, "forward", "nccl", "leave")
    fitting = ["full_attn", "nccl", "mlp", "nccl", "lm_head", "lm_head", "sample", "nccl", "sample"]
    assert [name for name, _ in spans_in_ms(watcher)] == fitting
    assert [name for name, _ in spans_in_ms(watcher, 1)] == ["forward", "nccl", "forward"]


def test_a_step_with_too_many_marks_keeps_its_whole_time(watcher: FakeWatcher, clock: Clock) -> None:
    rank = Rank()
    rank.begin(0)
    for _ in range(10_000):
        rank.enter("mlp")
        clock.ms += 1
    rank.end()
    assert spans_in_ms(watcher) == [("forward", 10_000)]


def test_the_position_is_told_in_mid_step(watcher: FakeWatcher) -> None:
    rank = Rank()
    rank.begin(3)
    rank.enter("nccl")
    rank.enter("mlp")
    watcher.wait_for_position(step=3, activity="mlp", collectives=1)
    rank.end()
    watcher.wait_for_position(step=3, done=True)


def test_calls_out_of_order_are_ignored_or_counted(watcher: FakeWatcher) -> None:
    rank = Rank()
    rank.enter("mlp")
    rank.end()
    rank.begin(1)
    rank.begin(2)
    rank.end()
    rank.close()
    rank.begin(3)
    rank.end()
    rank.close()
    assert [report["step"] for report in watcher.received("spans")] == [2]
    assert rank.dropped == sum(alive.get("dropped", 0) for alive in watcher.received("alive")) == 1
