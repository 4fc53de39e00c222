"""Stalls, which are the times in which a reporter could not work, and the timing of those that run as code."""

import gc
import threading
from collections import deque
from contextlib import suppress
from time import monotonic_ns, thread_time_ns
from typing import NamedTuple

MIN_STALL_NS = 1_000_000
# Shorter collections are frequent, and explain no slow step.
MIN_GC_NS = 2_000_000
# A collection is all computing. Even on a busy machine its thread has a core for this share of the time.
MIN_GC_CPU_SHARE = 0.1
MAX_STALLS = 256


class Stall(NamedTuple):
    """With `window_ns`, the time was lost somewhere in the window that starts at `at`."""

    kind: str
    at: int
    ns: int
    window_ns: int | None = None


def sampled(kind: str, start: int, end: int, ns: int) -> list[Stall]:
    """The stall for time that was lost between `start` and `end`, unless it is too short to report."""
    ns = min(ns, end - start)
    return [Stall(kind, start, ns, end - start)] if ns >= MIN_STALL_NS else []


class StallLog:
    """One reporter's latest exact stalls. `thread` is the Python id of the thread that does its work."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._stalls: deque[Stall] = deque(maxlen=MAX_STALLS)
        self._gc_started: tuple[int, int] | None = None

    def start(self) -> None:
        _logs.append(self)
        gc.callbacks.append(self._time_gc)

    def stop(self) -> None:
        with suppress(ValueError):
            _logs.remove(self)
            gc.callbacks.remove(self._time_gc)

    def add(self, stall: Stall) -> None:
        self._stalls.append(stall)

    def take(self) -> list[Stall]:
        return [self._stalls.popleft() for _ in range(len(self._stalls))]

    def _time_gc(self, phase: str, _info: dict[str, int]) -> None:
        """Python calls this around every collection, on any thread and between any two bytecodes."""
        now = monotonic_ns()
        if phase == "start":
            self._gc_started = (now, thread_time_ns())
        elif self._gc_started is not None and now - self._gc_started[0] >= MIN_GC_NS:
            started, started_cpu_ns = self._gc_started
            cpu_ns = thread_time_ns() - started_cpu_ns
            # Another thread can take the GIL inside this callback, and keep it for any time.
            ns = now - started if cpu_ns >= MIN_GC_CPU_SHARE * (now - started) else cpu_ns
            if ns >= MIN_GC_NS:
                self.add(Stall("gc", started, ns))


_logs: list[StallLog] = []


class _ThreadTimer(threading.local):
    """Times the stalls of the calling thread, for each reporter whose work that thread does.

    Stalls may nest, and the innermost has the time. A kernel that is compiled to apply a mask is thus a compile.
    """

    def __init__(self) -> None:
        self._open: list[tuple[str, StallLog | None]] = []
        self._since = 0

    def enter(self, kind: str, log: StallLog | None = None) -> None:
        """`log` gets the stall even if another thread does its reporter's work."""
        if self._open[-1:] != [(kind, log)]:
            self._cut()
        self._open.append((kind, log))

    def leave(self, kind: str) -> None:
        # A hook that was installed in the middle of a compile sees only its end.
        if not self._open or self._open[-1][0] != kind:
            return
        if self._open[-2:-1] != self._open[-1:]:
            self._cut()
        self._open.pop()

    def _cut(self) -> None:
        started = self._since
        self._since = monotonic_ns()
        if not self._open or self._since - started < MIN_STALL_NS:
            return
        stall = Stall(self._open[-1][0], started, self._since - started)
        named_logs = [log for _, log in self._open]
        for log in _logs.copy():
            if log.thread == threading.get_ident() or log in named_logs:
                log.add(stall)


thread_timer = _ThreadTimer()
