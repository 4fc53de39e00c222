"""The base class of ranks, loops and frontends, which owns the connection to the watcher."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal, TypeVar

from . import _environment
from ._monitor import Monitor
from ._sender import Sender
from ._stalls import thread_timer
from ._wire import VERSION, Fields

_Self = TypeVar("_Self", bound="Reporter")


class Reporter:
    """`engine` is the engine's name. `run` is a random id that its processes share until it is restarted, and
    `replica` its number under data parallelism.
    """

    def __init__(self, hello: Fields, engine: str | None, gpu_uuid: str | None = None) -> None:
        self._sender: Sender | None = None
        self._dropped_at_close = 0
        address = _environment.address()
        if address is None:
            return
        shared = {
            "version": VERSION,
            "engine": engine or _environment.variable("STEPWATCH_ENGINE"),
            "key": _environment.report_key(),
        }
        self._sender = Sender(address, shared | hello, self._poll, partial(Monitor, self._working_since, gpu_uuid))

    @property
    def enabled(self) -> bool:
        """Whether there is an address to report to, and this is not closed."""
        return self._sender is not None

    @property
    def dropped(self) -> int:
        """How many reports never left this process."""
        return self._dropped_at_close if self._sender is None else self._sender.dropped

    def connect(self) -> None:
        """Connects in the background now, and not at the first report, so that an idle engine shows too."""
        if self._sender is not None:
            self._sender.start()

    @contextmanager
    def stall(self, kind: Literal["compile", "grammar"]) -> Iterator[None]:
        """Reports its body as a time in which this reporter could not work, if it takes 1 ms or more.

        It is for a compiler of the engine's own, or for making or applying masks. The body must not `await`.
        """
        if self._sender is None:
            yield
            return
        if kind not in ("compile", "grammar"):
            _environment.warn_once(f"a stall is left out, since {kind!r} is not compile or grammar", topic="stall")
            yield
            return
        self._sender.start()
        thread_timer.enter(kind, self._sender.monitor.log)
        try:
            yield
        finally:
            thread_timer.leave(kind)

    def stopping(self) -> None:
        """Says that the engine has been told to stop, so that its processes may be killed and not count as dead.

        It waits for the message to be sent, for a second at most. Do not call it after a crash.
        """
        if self._sender is not None:
            self._sender.put(("stopping", {}))
            self._sender.flush()

    def close(self) -> None:
        """Sends what is left, waiting a second at most. Later calls of any method do nothing."""
        sender = self._sender
        if sender is None:
            return
        sender.stop()
        sender.join()
        self._dropped_at_close = sender.dropped
        self._sender = None

    def __enter__(self: _Self) -> _Self:  # noqa: PYI019 - typing.Self needs Python 3.11
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._sender is not None and isinstance(error, Exception):
            self._sender.stop(bye=False)
        self.close()

    def _poll(self) -> Fields | None:
        """The step and activity in progress. It runs on the sender's thread."""
        return None

    def _working_since(self) -> int | None:
        """When the work in progress began, or None if there is none. It runs on the sender's thread."""
        return None
