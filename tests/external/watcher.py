"""Starts `stepwatch watch`, and reads its routes."""

import json
import os
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

TIMEOUT_SECONDS = 60

Value = TypeVar("Value")

# No proxy of the user's may see these requests.
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(read: Callable[[], Value], holds: Callable[[Value], object] = bool) -> Value:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not holds(value := read()):
        assert time.monotonic() < deadline, f"it stayed {str(value)[:2000]}"
        time.sleep(0.05)
    return value


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def total(metrics: str, family: str, **labels: object) -> float:
    """The sum of a family's series that have these labels. There must be one."""
    series = re.findall(rf"^{re.escape(family)}(\{{.*\}})? (\S+)$", metrics, re.MULTILINE)
    wanted = [f'{name}="{value}"' for name, value in labels.items()]
    values = [float(value) for found, value in series if all(label in found for label in wanted)]
    assert values, f"there is no {family} with {labels}"
    return sum(values)


@dataclass
class Watcher:
    url: str
    address: str
    process: subprocess.Popen[bytes]
    key: str | None

    def get(self, path: str) -> tuple[int, str]:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            response = direct.open(urllib.request.Request(self.url + path, headers=headers), timeout=TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def json(self, path: str) -> Any:
        """None for a 404."""
        status, text = self.get(path)
        assert status in (200, 404), text
        return json.loads(text) if status == 200 else None

    def metric(self, name: str, **labels: object) -> float:
        return total(self.get("/metrics")[1], f"stepwatch_{name}", **labels)

    def steps(self, at_least: int = 0) -> list[Any]:
        return list(eventually(lambda: self.json("/debug/steps?last=1024"), lambda steps: len(steps) >= at_least))

    def ended_request(self, request_id: str) -> Any:
        path = f"/debug/requests/{request_id}"
        return eventually(lambda: self.json(path), lambda found: found and found["outcome"] not in (None, "running"))

    def wait_for_health(self, status: int, reason: str = "") -> None:
        eventually(lambda: self.get("/health"), lambda health: health[0] == status and reason in health[1])

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


@contextmanager
def watching(
    log: Path, flags: Sequence[str] = (), listen: str = "127.0.0.1:0", key: str | None = None
) -> Iterator[Watcher]:
    command = [os.environ["STEPWATCH_BIN"], "watch", "--port", "0", "--listen", listen, *flags]
    with log.open("w") as stderr:
        process = subprocess.Popen(command + (["--api-key", key] if key else []), stderr=stderr)
    try:
        text = eventually(log.read_text, lambda text: "listening on" in text and "taking reports on" in text)
        (url,) = re.findall(r"listening on (http://[\d.:]+)", text)
        (address,) = re.findall(r"taking reports on ([\d.:]+)", text)
        yield Watcher(url, address, process, key)
    finally:
        process.kill()
        process.wait()
