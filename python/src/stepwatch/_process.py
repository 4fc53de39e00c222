"""What becomes of senders when the process forks or exits."""

import atexit
import os
import sys
import time
from typing import Protocol
from weakref import WeakSet

EXIT_SECONDS = 0.9


class Tracked(Protocol):
    def stop(self, *, bye: bool) -> None: ...
    def join(self, seconds: float) -> None: ...
    def after_fork(self) -> None: ...


_senders: WeakSet[Tracked] = WeakSet()
_registered_pid: int | None = None


def track(sender: Tracked) -> None:
    _senders.add(sender)


def close_at_exit() -> None:
    global _registered_pid
    if _registered_pid == os.getpid():
        return
    _registered_pid = os.getpid()
    atexit.register(_close_all)
    # A process that multiprocessing forked ends without running atexit's functions.
    if util := sys.modules.get("multiprocessing.util"):
        util.Finalize(None, _close_all, exitpriority=0)


def _has_crashed() -> bool:
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    return isinstance(error, Exception)


def _close_all() -> None:
    deadline = time.monotonic() + EXIT_SECONDS
    senders = list(_senders)
    _senders.clear()
    for sender in senders:
        # Without a goodbye, the watcher reports a death.
        sender.stop(bye=not _has_crashed())
    for sender in senders:
        sender.join(max(deadline - time.monotonic(), 0))


def _after_fork() -> None:
    for sender in list(_senders):
        sender.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
