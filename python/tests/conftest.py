import gc
import os
from collections.abc import Iterator
from dataclasses import dataclass

import pytest
from fake_watcher import FakeWatcher
from stepwatch import _environment, _loop, _process, _rank, _sender


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    for name in [name for name in os.environ if name.startswith(("STEPWATCH_", "SMILE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(_environment, "_warned_topics", set())
    monkeypatch.setattr(_sender, "RETRY_SECONDS", 0.05)
    # The test runner's own collections would be reported among the messages that tests compare.
    gc.disable()
    yield
    _process._close_all()
    gc.enable()


@pytest.fixture
def watcher(monkeypatch: pytest.MonkeyPatch, fresh_process: None) -> Iterator[FakeWatcher]:
    fake = FakeWatcher()
    monkeypatch.setenv("STEPWATCH_ADDR", f"127.0.0.1:{fake.port}")
    yield fake
    _process._close_all()
    fake.stop()


@dataclass
class Clock:
    ms: int = 1000


@pytest.fixture
def clock(monkeypatch: pytest.MonkeyPatch) -> Clock:
    """The clock that marks read, which stands still until a test moves it."""
    stopped = Clock()
    for module in (_rank, _loop):
        monkeypatch.setattr(module, "monotonic_ns", lambda: stopped.ms * 10**6)
    return stopped
