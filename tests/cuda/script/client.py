"""A client for a server that is under test."""

import json
import socket
import subprocess
import time
import urllib.request
from typing import Any


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return int(unused.getsockname()[1])


class Client:
    def __init__(self, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def wait_until_ready(self, server: "subprocess.Popen[Any]") -> None:
        while server.poll() is None:
            try:
                self.opener.open(f"{self.url}/health").close()
                return
            except OSError:
                time.sleep(0.2)
        raise RuntimeError("the server did not start")

    def post(self, body: dict[str, Any]) -> Any:
        body = body | {"ignore_eos": True, "return_token_ids": True}
        headers = {"Content-Type": "application/json"}
        return self.opener.open(
            urllib.request.Request(f"{self.url}/v1/completions", json.dumps(body).encode(), headers)
        )

    def complete(self, body: dict[str, Any]) -> Any:
        with self.post(body) as reply:
            return json.load(reply)["choices"][0]

    def token_times(self, body: dict[str, Any]) -> list[float]:
        """When each token of a stream arrived."""
        times: list[float] = []
        with self.post(body | {"stream": True}) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    times += [time.monotonic()] * len(json.loads(line[6:])["choices"][0].get("token_ids") or [])
        return times
