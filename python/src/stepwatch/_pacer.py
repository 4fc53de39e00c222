"""Keeps long work on the sender's thread from holding up the engine or the reports."""

import time

from ._pauses import PauseDetector

# A piece of work that starts just within this may take as long again, and the two must stay under 100 µs.
GIL_SHARE_INTERVAL_NS = 30_000
# Getting the GIL back from a busy thread takes 5 ms, so a batch that is this old shares it less often.
HURRY_AFTER_NS = 40_000_000
HURRIED_INTERVAL_NS = 500_000
# A sleep of no length would take the GIL back before a waiting thread had woken.
YIELD_SECONDS = 0.00005
# The watcher holds events for 250 ms to put them in order, and a batch must be there by then.
MAX_OPTIONAL_WORK_NS = 100_000_000


class Pacer:
    def __init__(self, pauses: PauseDetector) -> None:
        self._pauses = pauses
        self._batch_started = 0
        self._yielded_at = 0

    def start_batch(self) -> None:
        self._batch_started = time.monotonic_ns()
        self._yielded_at = self._batch_started

    def has_time(self) -> bool:
        """Whether this batch can still afford work that may be left out."""
        return time.monotonic_ns() - self._batch_started < MAX_OPTIONAL_WORK_NS

    def share_gil(self) -> None:
        """Call this between short pieces of work. Python itself would let another thread wait for 5 ms."""
        now = time.monotonic_ns()
        held_ns = now - self._yielded_at
        if held_ns < GIL_SHARE_INTERVAL_NS:
            return
        age_ns = now - self._batch_started
        if age_ns >= MAX_OPTIONAL_WORK_NS or (age_ns >= HURRY_AFTER_NS and held_ns < HURRIED_INTERVAL_NS):
            return
        time.sleep(YIELD_SECONDS)
        self._yielded_at = time.monotonic_ns()
        self._pauses.check()
