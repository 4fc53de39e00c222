"""A watcher that discards its reports, in a process of its own."""

import multiprocessing
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def discard(peer: socket.socket) -> None:
    with peer:
        peer.sendall(b'{"welcome":{}}\n')
        while peer.recv(1 << 20):
            pass


def serve(listener: socket.socket) -> None:
    while True:
        threading.Thread(target=discard, args=[listener.accept()[0]]).start()


@contextmanager
def sink() -> Iterator[None]:
    """Sets STEPWATCH_ADDR to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.Process(target=serve, args=[listener], daemon=True)
        process.start()
        os.environ["STEPWATCH_ADDR"] = f"127.0.0.1:{listener.getsockname()[1]}"
        try:
            yield
        finally:
            process.kill()
