"""A watcher that only keeps what it is sent."""

import json
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

TIMEOUT_SECONDS = 20


def wait_until(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not holds():
        assert time.monotonic() < deadline, "it never held"
        time.sleep(0.01)


class FakeWatcher:
    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        self._listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.port: int = self._listener.getsockname()[1]
        self.answer = b'{"welcome":{}}\n'
        self.answer_delay_seconds = 0.0
        self.reading = threading.Event()
        self.reading.set()
        # Each connection's messages.
        self.connections: list[list[dict[str, Any]]] = []
        self.closed = 0
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def received(self, kind: str, role: str | None = None) -> list[Any]:
        connections = [messages for messages in self.connections if role in (None, messages[0]["hello"]["role"])]
        return [message[kind] for messages in connections for message in messages if kind in message]

    def stalls(self, kind: str, role: str | None = None) -> list[Any]:
        return [stall for stall in self.received("stall", role) if stall["kind"] == kind]

    def wait_for_stalls(self, kind: str, count: int = 1) -> list[Any]:
        wait_until(lambda: len(self.stalls(kind)) >= count)
        return self.stalls(kind)

    def wait_for_batches(self, count: int = 3) -> None:
        """Afterwards, whatever was measured before this call has arrived."""
        self.wait_for("alive", len(self.received("alive")) + count)

    def wait_for(self, kind: str, count: int = 1) -> list[Any]:
        wait_until(lambda: len(self.received(kind)) >= count)
        return self.received(kind)

    def wait_for_position(self, **fields: object) -> None:
        wait_until(lambda: any(fields.items() <= alive.get("position", {}).items() for alive in self.received("alive")))

    def stop(self) -> None:
        self.reading.set()
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                peer, _ = self._listener.accept()
                self._sockets.append(peer)
                threading.Thread(target=self._read, args=[peer], daemon=True).start()

    def _read(self, peer: socket.socket) -> None:
        with suppress(OSError, ValueError), peer, peer.makefile("rb") as lines:
            messages = [json.loads(lines.readline())]
            self.connections.append(messages)
            time.sleep(self.answer_delay_seconds)
            peer.sendall(self.answer)
            for line in lines:
                self.reading.wait()
                messages.append(json.loads(line))
        self.closed += 1
