"""Finds the times in which the whole process did not run, from gaps in the running of the sender's thread."""

import sys
import time
from typing import NamedTuple

from ._stalls import Stall

if sys.platform == "linux":
    import resource

# A pause of 200 ms leaves a gap of only 150 ms if it starts as the thread goes to sleep for 50 ms.
MIN_GAP_NS = 120_000_000
# A timed wait ends a little after its timeout.
TIMER_SLACK_NS = 500_000
# A gap is a pause only if it is this many times the waits for a CPU around it.
MIN_GAP_PER_CPU_WAIT = 2


class _Reading(NamedTuple):
    """The thread may lose the GIL between any two fields, so its wake-ups are counted on both sides of the clock."""

    wakes_before: int
    cpu_before: int
    at: int
    cpu_after: int
    wakes_after: int


class _Gap(NamedTuple):
    started: int
    ended: int
    slept_ns: int
    unexplained_ns: int


class PauseDetector:
    """All of the thread's time lies between two calls of `check`, so a pause is found wherever the thread was."""

    def __init__(self) -> None:
        self._last: _Reading | None = None
        self._gaps: list[_Gap] = []

    @property
    def has_gaps(self) -> bool:
        return bool(self._gaps)

    def check(self, slept_seconds: float = 0.0) -> None:
        """Call this after anything that releases the GIL, with the longest that it was meant to wait."""
        before = self._last
        now = self._last = _read()
        # Where the system counts no wake-ups, a pause cannot be told from a wait for the GIL.
        if before is None or not now.wakes_after:
            return
        slept_ns = round(slept_seconds * 1e9)
        cpu_ns = now.cpu_after - before.cpu_before
        # A thread that waits for the GIL wakes once in each switch interval to ask for it, and a paused one does not.
        wakes = now.wakes_after - before.wakes_before
        gil_ns = wakes * (round(sys.getswitchinterval() * 1e9) + TIMER_SLACK_NS)
        unexplained_ns = now.at - before.at - slept_ns - cpu_ns - gil_ns
        if unexplained_ns >= MIN_GAP_NS:
            self._gaps.append(_Gap(before.at, now.at, slept_ns, unexplained_ns))

    def skip(self) -> None:
        """Ignores the time since the last check, in which the thread made a call that may block for any time."""
        self._last = _read()

    def take(self, cpu_wait_ns: int) -> list[Stall]:
        """`cpu_wait_ns` covers all waiting for a core or a quota, from before the first gap until after the last."""
        pauses = []
        for gap in self._gaps:
            if gap.unexplained_ns > MIN_GAP_PER_CPU_WAIT * cpu_wait_ns:
                # The pause began at an unknown point of the sleep, so the middle is taken.
                ns = gap.unexplained_ns + gap.slept_ns // 2 - cpu_wait_ns
                pauses.append(Stall("paused", (gap.started + gap.ended - ns) // 2, ns))
        self._gaps.clear()
        return pauses


def _read() -> _Reading:
    return _Reading(_wakes(), time.thread_time_ns(), time.monotonic_ns(), time.thread_time_ns(), _wakes())


def _wakes() -> int:
    """How often this thread has slept and woken, which only Linux counts."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if sys.platform == "linux" else 0
