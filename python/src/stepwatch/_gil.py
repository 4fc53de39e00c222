"""Measures how long the working thread waited for the GIL while another thread held it, and finds that thread.

A thread that waits for the GIL uses no CPU, and wakes once in each switch interval to ask for it. Polling looks the same,
so this counts only if the sender's thread also had to wait for the GIL while the working thread did not run.
"""

import sys
import threading
import time
from typing import NamedTuple

from ._cpu import thread_cpu_ns
from ._pauses import PauseDetector, gil_wake_interval_ns
from ._stalls import Stall, sampled

# The sender's own yields never add up to this between two checks.
MIN_LONG_HOLD_NS = 15_000_000
PROBES = 3
PROBE_SECONDS = 0.00005
READ_THREADS_INTERVAL_NS = 1_000_000_000


class _Sample(NamedTuple):
    at: int
    working_thread: int
    wakes: int
    # The working thread's time on a core, and in the queue for one.
    runnable_ns: int
    # The CPU time of all threads but that one and the sender's.
    others_cpu_ns: int


class GilSampler:
    """Only the sender's thread samples. `holder` is the Python id of the thread behind the latest sample's stall."""

    def __init__(self, pauses: PauseDetector) -> None:
        self.holder: int | None = None
        self._pauses = pauses
        self._last: _Sample | None = None
        self._threads_cpu_ns: dict[threading.Thread, int] = {}
        self._read_threads_at = 0

    def sample(self, working_thread: int) -> list[Stall]:
        """The stall since the last call, if any. `working_thread` is the native id of the thread that does the work."""
        self.holder = None
        if not self._pauses.working_delay.is_measured:
            return []
        before = self._last
        now = self._last = self._read(working_thread)
        longest_wait_ns = self._pauses.take_longest_gil_wait_ns()
        if before is None or before.working_thread != working_thread:
            return []
        waited_ns = self._waited_ns(before, now, longest_wait_ns)
        if waited_ns:
            # On a busy machine, the holder has a core for only a part of the time.
            computed_ns = min(waited_ns, now.others_cpu_ns - before.others_cpu_ns)
            self.holder = self._busiest_thread(working_thread, max(computed_ns, gil_wake_interval_ns()) // 2)
        elif now.at >= self._read_threads_at:
            self._read_threads()
        return sampled("gil", before.at, now.at, waited_ns)

    def _read(self, working_thread: int) -> _Sample:
        working = self._pauses.working_delay
        cpu_ns = thread_cpu_ns(working_thread)
        runnable_ns = cpu_ns + working.total_ns()
        others_cpu_ns = time.process_time_ns() - time.thread_time_ns() - cpu_ns
        return _Sample(time.monotonic_ns(), working_thread, working.wakes, runnable_ns, others_cpu_ns)

    def _waited_ns(self, before: _Sample, now: _Sample, senders_wait_ns: int) -> int:
        interval_ns = gil_wake_interval_ns()
        runnable_ns = now.runnable_ns - before.runnable_ns
        asleep_ns = now.at - before.at - runnable_ns
        # A holder either computes, or blocks in a call that keeps the GIL.
        held_ns = max(now.others_cpu_ns - before.others_cpu_ns, senders_wait_ns - runnable_ns)
        waited_ns = min(asleep_ns, (now.wakes - before.wakes) * interval_ns, held_ns)
        if waited_ns < interval_ns:
            return 0
        was_held_long = MIN_LONG_HOLD_NS <= senders_wait_ns <= 2 * waited_ns
        if was_held_long:
            return waited_ns
        # A short wait has two wakes, one to ask for the GIL and one to take it.
        short_waits_ns = min(waited_ns, (now.wakes - before.wakes) * interval_ns // 2)
        return short_waits_ns if self._is_held_by_another(now.working_thread) else 0

    def _is_held_by_another(self, working_thread: int) -> bool:
        """Lets go of the GIL, and sees whether getting it back takes time in which the working thread does not run."""
        for _ in range(PROBES):
            before = self._read(working_thread)
            delay_ns = self._pauses.sender_delay.total_ns()
            time.sleep(PROBE_SECONDS)
            delay_ns = self._pauses.sender_delay.total_ns() - delay_ns
            now = self._read(working_thread)
            self._pauses.check()
            held_ns = now.at - before.at - delay_ns - (now.runnable_ns - before.runnable_ns)
            if min(held_ns, now.others_cpu_ns - before.others_cpu_ns) >= sys.getswitchinterval() * 1e9 / 2:
                return True
        return False

    def _busiest_thread(self, working_thread: int, min_cpu_ns: int) -> int | None:
        before = self._threads_cpu_ns
        self._read_threads()
        excluded = (working_thread, threading.get_native_id())
        used_ns = {
            thread: cpu_ns - before.get(thread, 0)
            for thread, cpu_ns in self._threads_cpu_ns.items()
            if thread.native_id not in excluded
        }
        busiest = max(used_ns, key=used_ns.__getitem__, default=None)
        return busiest.ident if busiest is not None and used_ns[busiest] >= min_cpu_ns else None

    def _read_threads(self) -> None:
        self._read_threads_at = time.monotonic_ns() + READ_THREADS_INTERVAL_NS
        threads = threading.enumerate()
        self._threads_cpu_ns = {thread: thread_cpu_ns(thread.native_id) for thread in threads if thread.native_id}
