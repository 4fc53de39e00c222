"""Keeps long work on the sender's thread from holding up the engine or the reports."""

import time

from ._pauses import PauseDetector

MAX_GIL_HOLD_NS = 300_000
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
        if time.monotonic_ns() - self._yielded_at >= MAX_GIL_HOLD_NS:
            time.sleep(YIELD_SECONDS)
            self._pauses.check()
            self._yielded_at = time.monotonic_ns()
