"""Requests that give a server something to measure."""

import json
import threading
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from conftest import TIMEOUT_SECONDS, Server


def complete(server: Server, tokens: int, key: str | None = None, request_id: str | None = None) -> None:
    body = {"prompt": [5, 6, 7, 8], "max_tokens": tokens, "ignore_eos": True}
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    if request_id:
        headers["X-Request-Id"] = request_id
    request = urllib.request.Request(server.url + "/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
        assert json.load(response)["usage"]["completion_tokens"] == tokens


def abandon(server: Server, tokens: int, request_id: str | None = None) -> None:
    """Starts a request that may fail or outlast the test."""

    def client() -> None:
        with suppress(OSError):
            complete(server, tokens, request_id=request_id)

    threading.Thread(target=client, daemon=True).start()


@contextmanager
def under_load(server: Server, lengths: Sequence[int] = (7, 18)) -> Iterator[None]:
    """Keeps a client busy for each length of answer."""
    stop = threading.Event()

    def client(tokens: int) -> None:
        while not stop.is_set():
            complete(server, tokens)

    with ThreadPoolExecutor(len(lengths)) as pool:
        clients = [pool.submit(client, tokens) for tokens in lengths]
        try:
            yield
        finally:
            stop.set()
        for finished in clients:
            finished.result()
