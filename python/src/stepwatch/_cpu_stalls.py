"""Samples the stalls in which the process got no CPU: waits for a core, a quota's throttling, and pauses."""

import threading
from collections import deque
from time import monotonic_ns
from typing import NamedTuple

from ._cpu import Throttling
from ._pauses import PauseDetector
from ._stalls import Stall, sampled

FIND_CGROUP_INTERVAL_NS = 100_000_000


class _Sample(NamedTuple):
    at: int
    working_delay_ns: int
    throttled_ns: int
    unobserved_throttled_ns: int


class CpuSampler:
    """Only the sender's thread samples."""

    def __init__(self, pauses: PauseDetector) -> None:
        self._pauses = pauses
        self._throttling = Throttling()
        self._find_cgroup_at = 0
        self._window_starts = dict.fromkeys(("core_wait", "cpu_quota"), monotonic_ns())
        self._unmatched_throttled_ns = 0
        # A gap may begin while a sample is being read, so only the sample before that is sure to precede it.
        self._samples: deque[_Sample] = deque(maxlen=2)

    def sample(self, working_thread: int) -> list[Stall]:
        """The stalls since the last call. `working_thread` is the native id of the thread that does the work."""
        now = self._read(working_thread)
        stalls = []
        if self._pauses.has_gaps:
            stalls += self._confirm_pauses()
        if self._samples:
            stalls += self._waits(self._samples[-1], now)
        self._samples.append(now)
        return stalls

    def close(self) -> None:
        self._pauses.working_delay.close()
        self._pauses.sender_delay.close()
        self._throttling.close()

    def _read(self, working_thread: int) -> _Sample:
        self._pauses.working_delay.follow(working_thread)
        self._pauses.sender_delay.follow(threading.get_native_id())
        if monotonic_ns() >= self._find_cgroup_at:
            self._find_cgroup_at = monotonic_ns() + FIND_CGROUP_INTERVAL_NS
            self._throttling.find_cgroup()
            self._pauses.check()
        self._throttling.update()
        self._pauses.check()
        delay_ns = self._pauses.working_delay.total_ns()
        return _Sample(monotonic_ns(), delay_ns, self._throttling.total_ns, self._throttling.unobserved_ns)

    def _confirm_pauses(self) -> list[Stall]:
        # The kernel counts throttling once it is over, so it is read again after the gaps. These reads make no check,
        # so that a gap in them is judged by the next sample.
        self._throttling.find_cgroup()
        self._throttling.update()
        throttled_ns = self._throttling.total_ns + self._throttling.unobserved_ns
        if self._samples:
            throttled_ns -= self._samples[0].throttled_ns + self._samples[0].unobserved_throttled_ns
        return self._pauses.take(throttled_ns)

    def _waits(self, before: _Sample, now: _Sample) -> list[Stall]:
        delay_ns = now.working_delay_ns - before.working_delay_ns
        throttled_ns = now.throttled_ns - before.throttled_ns
        # The kernel counts a throttled thread as waiting for a core too, in the same sample or in the next.
        quota_delay_ns = min(delay_ns, self._unmatched_throttled_ns + throttled_ns)
        unmatched_ns = self._unmatched_throttled_ns + throttled_ns - quota_delay_ns
        self._unmatched_throttled_ns = min(unmatched_ns, throttled_ns)
        # A wait that ended in this interval may have begun before it.
        core_waits = self._stall("core_wait", before.at - delay_ns, now.at, delay_ns - quota_delay_ns)
        # Throttling is summed over CPUs, so it may exceed the interval only as far as the thread really waited.
        overrun_ns = max(quota_delay_ns - (now.at - before.at), 0)
        return core_waits + self._stall("cpu_quota", before.at - overrun_ns, now.at, throttled_ns)

    def _stall(self, kind: str, start: int, end: int, ns: int) -> list[Stall]:
        stalls = sampled(kind, max(start, self._window_starts[kind]), end, ns)
        if stalls:
            self._window_starts[kind] = stalls[0].at
        return stalls
