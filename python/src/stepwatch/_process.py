"""What becomes of senders when the process forks or exits."""

import atexit
import os
import sys
import time
from types import CodeType, ModuleType
from typing import Protocol
from weakref import WeakSet

from ._environment import warn_once

EXIT_TIMEOUT_SECONDS = 0.9
# The ids of sys.monitoring that are not set aside for debuggers, coverage, profilers or optimisers.
MONITORING_TOOL_IDS = (4, 3)


class Tracked(Protocol):
    def stop(self, *, bye: bool) -> None: ...
    def join(self, seconds: float) -> None: ...
    def after_fork(self) -> None: ...


_senders: WeakSet[Tracked] = WeakSet()
_registered_pid: int | None = None
_child_has_crashed = False
# What the parent was handling when it forked. Python goes on showing these errors in the child.
_inherited_errors: list[BaseException | None] = []


def track(sender: Tracked) -> None:
    _senders.add(sender)


def close_at_exit() -> None:
    global _registered_pid
    if _registered_pid == os.getpid():
        return
    _registered_pid = os.getpid()
    atexit.register(_close_all)
    if util := sys.modules.get("multiprocessing.util"):
        _add_finalizer(util)
        # A child forgets its finalizers as it starts to run, which is after it has imported the main module.
        util.register_after_fork(util, _add_finalizer)
        _monitor_child_errors()


def _add_finalizer(util: ModuleType) -> None:
    """A process that multiprocessing forked may end without running atexit's functions."""
    util.Finalize(None, _close_all, exitpriority=0)


def _monitor_child_errors() -> None:
    """From Python 3.12 on, a child has handled and forgotten its exception by the time that its finalizers run.

    So this looks for the exception on each line of the one function that handles it. No other code is slowed.
    """
    if sys.version_info >= (3, 12):
        monitoring = sys.monitoring
        tool = next((tool for tool in MONITORING_TOOL_IDS if monitoring.get_tool(tool) in (None, "stepwatch")), None)
        if tool is None:
            warn_once("sys.monitoring has no free tool id, so a crash of this process may look like an exit")
            return
        if monitoring.get_tool(tool) is None:
            monitoring.use_tool_id(tool, "stepwatch")
        bootstrap = sys.modules["multiprocessing.process"].BaseProcess._bootstrap
        monitoring.register_callback(tool, monitoring.events.LINE, _note_child_error)
        monitoring.set_local_events(tool, bootstrap.__code__, monitoring.events.LINE)


def _note_child_error(_code: CodeType, _line: int) -> None:
    global _child_has_crashed
    _child_has_crashed = _has_crashed()


def _visible_errors() -> list[BaseException | None]:
    return [sys.exc_info()[1], getattr(sys, "last_value", None)]


def _is_crash(error: BaseException | None) -> bool:
    # torch.multiprocessing, among others, catches a child's exception and calls sys.exit(1).
    if isinstance(error, SystemExit) and error.code:
        error = error.__context__
    return isinstance(error, Exception) and all(error is not inherited for inherited in _inherited_errors)


def _has_crashed() -> bool:
    return _child_has_crashed or any(_is_crash(error) for error in _visible_errors())


def _close_all() -> None:
    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
    senders = list(_senders)
    _senders.clear()
    for sender in senders:
        # Without a goodbye, the watcher reports a death.
        sender.stop(bye=not _has_crashed())
    for sender in senders:
        sender.join(max(deadline - time.monotonic(), 0))


def _after_fork() -> None:
    global _inherited_errors
    _inherited_errors = _visible_errors()
    for sender in list(_senders):
        sender.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
