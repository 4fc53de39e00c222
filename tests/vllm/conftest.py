import sys
import traceback
from collections.abc import Iterator
from typing import Any

import pytest
from fake_watcher import FakeWatcher
from stepwatch._plugin.hooks import Instrument

# An owner, the name of its method, and the file and line of each call on the way to hooking it.
Hooked = tuple[object, str, list[tuple[str, int]]]


@pytest.fixture
def watcher(monkeypatch: pytest.MonkeyPatch) -> Iterator[FakeWatcher]:
    fake = FakeWatcher()
    monkeypatch.setenv("STEPWATCH_ADDR", f"127.0.0.1:{fake.port}")
    yield fake
    fake.stop()


@pytest.fixture
def hooked(monkeypatch: pytest.MonkeyPatch) -> list[Hooked]:
    """Everything that the plugin hooks in this process. The hooks are taken off after the test."""
    found: list[Hooked] = []
    watch = Instrument.watch

    def recording(instrument: Instrument, owner: object, method: str, **hooks: Any) -> None:
        original = getattr(owner, method, None)
        if original is not None:
            # This makes the fixture restore it.
            monkeypatch.setattr(owner, method, original)
            callers = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
            found.append((owner, method, callers))
        watch(instrument, owner, method, **hooks)

    monkeypatch.setattr(Instrument, "watch", recording)
    return found
