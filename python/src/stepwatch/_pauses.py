"""Finds the times in which the whole process did not run, from gaps in the running of the sender's thread."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ._cpu import RunDelay
from ._stalls import Stall

if sys.platform == "linux":
    import resource

CHECK_INTERVAL_NS = 10_000_000
MIN_GAP_NS = 25_000_000
MIN_LONG_GIL_WAIT_NS = 50_000_000
# A wait for the GIL is only estimated, so a gap beside one must be as long as that wait, up to this.
MAX_GIL_ERROR_NS = 120_000_000
# Pauses tend to repeat, and one can hide in the thread's sleep. So for this long after one, it sleeps in short parts.
ALERT_NS = 10_000_000_000
ALERT_SLEEP_SECONDS = 0.005
# A timed wait ends a little after its timeout.
TIMER_SLACK_NS = 500_000
# A gap is a pause only if it is this many times the throttling around it.
MIN_GAP_PER_THROTTLING = 2
# In a gap of this many times a pause, as after a long wait for the GIL, the middle may miss the pause altogether.
MAX_GAP_PER_PAUSE = 3
# These cover about a second.
RECENT_CHECKS = 80
# A reading that took longer was interrupted, so its counters and its clock may disagree.
MAX_READING_NS = 20_000_000


class _Reading(NamedTuple):
    at: int
    wakes: int
    cpu_ns: int
    sender_delay_ns: int
    working_delay_ns: int
    working_cpu_ns: int


class _Gap(NamedTuple):
    started: int
    ended: int
    slept_ns: int
    unexplained_ns: int


class PauseDetector:
    """All of the thread's time lies between two calls of `check`, so a pause is found wherever the thread was.

    `after_long_gil_wait` runs before the thread lets go of the GIL again, so its last holder is still on the same line.
    """

    def __init__(self, after_long_gil_wait: Callable[[], None] = lambda: None) -> None:
        self._after_long_gil_wait = after_long_gil_wait
        self.sender_delay = RunDelay()
        self.working_delay = RunDelay()
        self._recent_delays_ns: deque[int] = deque(maxlen=RECENT_CHECKS)
        self._last: _Reading | None = None
        self._gaps: list[_Gap] = []
        self._alert_until = 0
        self._longest_gil_wait_ns = 0

    @property
    def has_gaps(self) -> bool:
        return bool(self._gaps)

    def sleep(self, seconds: float, stopping: threading.Event) -> None:
        """Waits for this long, or until `stopping` is set."""
        deadline = time.monotonic() + seconds
        part = ALERT_SLEEP_SECONDS if time.monotonic_ns() < self._alert_until else seconds
        while time.monotonic() < deadline and not stopping.is_set():
            stopping.wait(part)
            self.check(part)

    def check(self, slept_seconds: float = 0.0) -> None:
        """Call this after anything that releases the GIL, with the longest that it was meant to wait."""
        before = self._last
        # A reading costs as much as a piece of a batch's work, and only a long absence can have been a pause.
        if before is not None and not slept_seconds and time.monotonic_ns() - before.at < CHECK_INTERVAL_NS:
            return
        now = self._last = self._read()
        # Without these counters, a pause cannot be told from a wait for the GIL or for a core.
        if before is None or not now.wakes or not self.sender_delay.is_measured:
            return
        slept_ns = round(slept_seconds * 1e9)
        cpu_ns = now.cpu_ns - before.cpu_ns
        delay_ns = now.sender_delay_ns - before.sender_delay_ns
        absent_ns = now.at - before.at - slept_ns - cpu_ns - delay_ns
        gil_ns = min((now.wakes - before.wakes) * gil_wake_interval_ns(), absent_ns)
        self._longest_gil_wait_ns = max(self._longest_gil_wait_ns, gil_ns)
        # A hypervisor may hold back this thread's core alone, and the process then works on.
        not_working_ns = now.at - before.at - max(now.working_cpu_ns - before.working_cpu_ns, 0)
        unexplained_ns = min(absent_ns - gil_ns, not_working_ns)
        # This thread also sleeps while another holds the GIL's own lock and waits for a core. That wait is unseen,
        # so a gap must be longer than any that has been seen lately.
        self._recent_delays_ns.append(max(delay_ns, now.working_delay_ns - before.working_delay_ns))
        is_gap = unexplained_ns >= max(MIN_GAP_NS, min(gil_ns, MAX_GIL_ERROR_NS))
        if is_gap and unexplained_ns > max(self._recent_delays_ns):
            self._gaps.append(_Gap(before.at, now.at, slept_ns, unexplained_ns))
        elif gil_ns >= MIN_LONG_GIL_WAIT_NS:
            self._after_long_gil_wait()

    def skip(self) -> None:
        """Ignores the time since the last check, in which the thread made a call that may block for any time."""
        self._last = self._read()

    def take_longest_gil_wait_ns(self) -> int:
        """The most that the thread can have waited for the GIL between two checks, since the last call."""
        longest_ns = self._longest_gil_wait_ns
        self._longest_gil_wait_ns = 0
        return longest_ns

    def take(self, throttled_ns: int) -> list[Stall]:
        """`throttled_ns` covers all throttling by a quota, from before the first gap until after the last."""
        pauses = []
        for gap in self._gaps:
            if gap.unexplained_ns > MIN_GAP_PER_THROTTLING * throttled_ns:
                # The pause began at an unknown point of the sleep, so the middle is taken.
                ns = gap.unexplained_ns + gap.slept_ns // 2 - throttled_ns
                gap_ns = gap.ended - gap.started
                if gap_ns < MAX_GAP_PER_PAUSE * ns:
                    pauses.append(Stall("paused", (gap.started + gap.ended - ns) // 2, ns))
                else:
                    pauses.append(Stall("paused", gap.started, ns, gap_ns))
                self._alert_until = gap.ended + ALERT_NS
        self._gaps.clear()
        return pauses

    def _read(self) -> _Reading:
        while True:
            at = time.monotonic_ns()
            delays = (self.sender_delay.total_ns(), self.working_delay.total_ns())
            reading = _Reading(at, _wakes(), time.thread_time_ns(), *delays, self.working_delay.cpu_ns())
            if time.monotonic_ns() - at <= MAX_READING_NS:
                return reading


def gil_wake_interval_ns() -> int:
    """A thread that waits for the GIL wakes this often to ask for it, and a paused one does not."""
    return round(sys.getswitchinterval() * 1e9) + TIMER_SLACK_NS


def _wakes() -> int:
    """How often this thread has slept and woken, which only Linux counts."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if sys.platform == "linux" else 0
