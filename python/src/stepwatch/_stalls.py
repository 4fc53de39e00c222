"""Measures the times in which this process could not work, with no call from the engine."""

import gc
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

MIN_PAUSE_NS = 500_000_000
# A paused process does not run, but it may run just before the pause and just after it.
MAX_BUSY_SHARE_IN_PAUSE = 0.5
# Shorter collections are frequent, and explain no slow step.
MIN_GC_NS = 2_000_000
MAX_STALLS = 256


class StallTimer:
    """Keeps the latest stalls as (kind, start, duration), in nanoseconds of the monotonic clock."""

    def __init__(self) -> None:
        self._stalls: deque[tuple[str, int, int]] = deque(maxlen=MAX_STALLS)
        self._gc_started: int | None = None

    def start(self) -> None:
        gc.callbacks.append(self._time_gc)

    def stop(self) -> None:
        with suppress(ValueError):
            gc.callbacks.remove(self._time_gc)

    def take(self) -> list[tuple[str, int, int]]:
        return [self._stalls.popleft() for _ in range(len(self._stalls))]

    @contextmanager
    def short_wait(self) -> Iterator[None]:
        """Notes a pause if the wait in its body ends late.

        A late end alone could mean that another thread held the GIL, but that thread would have used a core, or on a
        busy machine waited for one.
        """
        busy_before = _busy_ns()
        started = time.monotonic_ns()
        yield
        waited = time.monotonic_ns() - started
        if waited >= MIN_PAUSE_NS and _busy_ns() - busy_before < waited * MAX_BUSY_SHARE_IN_PAUSE:
            self._stalls.append(("paused", started, waited))

    def _time_gc(self, phase: str, _info: dict[str, int]) -> None:
        """Python calls this around every collection, on any thread and between any two bytecodes."""
        now = time.monotonic_ns()
        if phase == "start":
            self._gc_started = now
        elif self._gc_started is not None and now - self._gc_started >= MIN_GC_NS:
            self._stalls.append(("gc", self._gc_started, now - self._gc_started))


def _busy_ns() -> int:
    """The processor time of all threads, and on Linux the main thread's waits for a core."""
    waited = 0
    with suppress(OSError), open("/proc/self/schedstat", "rb", buffering=0) as statistics:
        waited = int(statistics.read(128).split()[1])
    return time.process_time_ns() + waited
