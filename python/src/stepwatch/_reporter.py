"""The base class of ranks, loops and frontends, which owns the connection to the watcher."""

from typing import TypeVar

from . import _environment
from ._sender import Sender
from ._wire import VERSION, Fields

_Self = TypeVar("_Self", bound="Reporter")


class Reporter:
    def __init__(self, hello: Fields, engine: str | None) -> None:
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
        self._sender = Sender(address, shared | hello, self._poll)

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
