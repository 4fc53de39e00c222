"""Measures how late a frontend's asyncio loop gets to its callbacks."""

import contextvars
import sys
import threading
from time import monotonic_ns
from typing import Any

from ._stalls import Stall, StallLog

INTERVAL_NS = 20_000_000
MIN_LAG_NS = 20_000_000


def running_loop() -> Any:
    """The calling thread's asyncio loop, or None. A process that has not imported asyncio has none."""
    events = sys.modules.get("asyncio.events")
    return None if events is None else events._get_running_loop()


class EventLoopTimer:
    """Keeps a timer on the loop. Make it on the loop's thread.

    The loop sets each timer itself. No other thread could post a callback while the GIL is held, and that counts too.
    """

    def __init__(self, loop: Any, log: StallLog) -> None:
        self.loop = loop
        self.thread = threading.get_ident()
        self._log = log
        self._due: int | None = None
        self._stopped = False
        # An empty context keeps the timer from holding on to the variables of the request that started it.
        loop.call_soon(self._fire, context=contextvars.Context())
        self._due = monotonic_ns()

    def stop(self) -> None:
        self._stopped = True

    def blocked_since(self) -> int | None:
        """When the timer was due, if it is late. The sender's thread calls this before each batch."""
        if not self.loop.is_running():
            # A loop that its owner has stopped is not blocked, and its timer is not late when it runs again.
            self._due = None
        due = self._due
        return due if due is not None and monotonic_ns() - due >= MIN_LAG_NS else None

    def _fire(self) -> None:
        due = self._due
        now = monotonic_ns()
        if self._stopped:
            return
        self._due = now + INTERVAL_NS
        if due is not None and now - due >= MIN_LAG_NS:
            self._log.add(Stall("event_loop", due, now - due))
        self.loop.call_later(INTERVAL_NS / 1e9, self._fire)
