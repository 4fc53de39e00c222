from types import SimpleNamespace

import pytest
from stepwatch import _pacer
from stepwatch._pauses import PauseDetector


def holds_us(monkeypatch: pytest.MonkeyPatch, wait_us: int, pieces: int) -> tuple[list[int], int]:
    """Each hold of the GIL in a batch of pieces of 20 µs, and the batch's length. Getting it back takes `wait_us`."""
    now = 0
    holds = [0]

    def sleep(_seconds: float) -> None:
        nonlocal now
        now += wait_us
        holds.append(0)

    monkeypatch.setattr(_pacer, "time", SimpleNamespace(monotonic_ns=lambda: now * 1000, sleep=sleep))
    pacer = _pacer.Pacer(PauseDetector())
    pacer.start_batch()
    for _ in range(pieces):
        pacer.share_gil()
        now += 20
        holds[-1] += 20
    return holds, now


def test_a_batch_lets_go_of_the_gil_between_short_pieces(monkeypatch: pytest.MonkeyPatch) -> None:
    holds, _ = holds_us(monkeypatch, wait_us=100, pieces=200)
    assert max(holds) < 100


def test_a_batch_beside_a_busy_thread_still_reaches_the_watcher_in_time(monkeypatch: pytest.MonkeyPatch) -> None:
    _, batch_us = holds_us(monkeypatch, wait_us=5000, pieces=2000)
    assert batch_us < 200_000
