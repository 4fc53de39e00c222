"""Measures the times in which this process could not work, with no call from the engine."""

import gc
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

if sys.platform == "linux":
    import resource

MIN_PAUSE_NS = 500_000_000
# A paused process does not run, but it may run just before the pause and just after it.
MAX_BUSY_SHARE_IN_PAUSE = 0.5
# A thread that waits for the GIL wakes every 5 ms to ask for it, and a paused one does not wake at all.
MIN_NS_PER_WAKE_IN_PAUSE = 25_000_000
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

        A late end could also mean that another thread held the GIL. This thread would then have kept waking.
        """
        cpu_before = time.process_time_ns()
        wakes_before = _wakes()
        started = time.monotonic_ns()
        yield
        waited = time.monotonic_ns() - started
        was_idle = time.process_time_ns() - cpu_before < waited * MAX_BUSY_SHARE_IN_PAUSE
        was_asleep = (_wakes() - wakes_before) * MIN_NS_PER_WAKE_IN_PAUSE <= waited
        if waited >= MIN_PAUSE_NS and was_idle and was_asleep:
            self._stalls.append(("paused", started, waited))

    def _time_gc(self, phase: str, _info: dict[str, int]) -> None:
        """Python calls this around every collection, on any thread and between any two bytecodes."""
        now = time.monotonic_ns()
        if phase == "start":
            self._gc_started = now
        elif self._gc_started is not None and now - self._gc_started >= MIN_GC_NS:
            self._stalls.append(("gc", self._gc_started, now - self._gc_started))


def _wakes() -> int:
    """How often this thread has slept and woken, which only Linux counts."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if sys.platform == "linux" else 0
