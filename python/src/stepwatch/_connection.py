"""One TCP connection to the watcher. Only a sender's thread uses it."""

import json
import socket
import time
from contextlib import suppress

from ._environment import Address
from ._pauses import PauseDetector
from ._wire import Fields, encode

CONNECT_TIMEOUT_SECONDS = 2.0
ANSWER_POLL_SECONDS = 0.05
MAX_ANSWER_BYTES = 4096


class Refused(ConnectionError):
    """The watcher said why it would take no reports."""


class Connection:
    def __init__(self, pauses: PauseDetector) -> None:
        self._pauses = pauses
        self._socket: socket.socket | None = None
        self.unsent = b""

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    def open(self, address: Address, hello: Fields) -> None:
        try:
            self._socket = socket.create_connection(address, CONNECT_TIMEOUT_SECONDS)
        finally:
            self._pauses.skip()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(encode(("hello", hello | {"now": time.monotonic_ns()})))
        answer = self._read_answer(self._socket)
        if "welcome" not in _parse(answer):
            raise _failure(answer)
        self._socket.setblocking(False)

    def _read_answer(self, peer: socket.socket) -> bytes:
        # The wait is in short parts, so that a pause of this process can be told from a slow watcher.
        peer.settimeout(ANSWER_POLL_SECONDS)
        timeouts = 0
        answer = b""
        while not answer.endswith(b"\n") and len(answer) < MAX_ANSWER_BYTES:
            try:
                # Read one byte at a time, so that a later refusal stays in the socket.
                byte = peer.recv(1)
            except TimeoutError:
                timeouts += 1
                if timeouts * ANSWER_POLL_SECONDS >= CONNECT_TIMEOUT_SECONDS:
                    raise
                continue
            finally:
                self._pauses.check(ANSWER_POLL_SECONDS)
            if not byte:
                break
            answer += byte
        return answer

    def write(self, lines: bytes = b"") -> None:
        """Writes what the socket takes at once, and keeps the rest in `unsent`."""
        assert self._socket is not None
        self.unsent += lines
        with suppress(BlockingIOError):
            # After its welcome, the watcher speaks only to end the connection.
            raise _failure(self._socket.recv(MAX_ANSWER_BYTES))
        self._pauses.check()
        with suppress(BlockingIOError):
            while self.unsent:
                self.unsent = self.unsent[self._socket.send(self.unsent) :]
        self._pauses.check()

    def finish(self, lines: bytes, seconds: float) -> None:
        """Writes the last lines, and waits until the watcher has read them."""
        assert self._socket is not None
        self._socket.settimeout(seconds)
        self._socket.sendall(self.unsent + lines)
        self.unsent = b""
        self._socket.shutdown(socket.SHUT_WR)
        self._socket.recv(1)

    def close(self) -> None:
        """Closes this process's descriptor alone, so after a fork the parent's connection goes on."""
        if self._socket is not None:
            with suppress(OSError):
                self._socket.close()
        self._socket = None
        self.unsent = b""


def _parse(line: bytes) -> Fields:
    try:
        message = json.loads(line)
    except ValueError:
        return {}
    return message if isinstance(message, dict) else {}


def _failure(line: bytes) -> ConnectionError:
    refusal = _parse(line).get("refused")
    if isinstance(refusal, dict):
        return Refused(refusal.get("reason"))
    return ConnectionError("what answered is not a watcher's --listen port" if line else "the connection was closed")
