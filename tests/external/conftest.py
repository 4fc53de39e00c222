"""Starts the binary that STEPWATCH_BIN names."""

import os
import re
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest
from reciter import write_checkpoint

FIXTURES = Path(__file__).parent.parent / "fixtures"
TIMEOUT_SECONDS = 300


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def port(self) -> int:
        return int(self.url.rpartition(":")[2])

    def get(self, path: str) -> str:
        """The text of a route that needs no key."""
        with urllib.request.urlopen(self.url + path, timeout=TIMEOUT_SECONDS) as response:
            return str(response.read(), "utf-8")


Serve = Callable[..., Server]


@pytest.fixture(autouse=True)
def no_proxy_for_loopback(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, ",".join(filter(None, [os.environ.get(name), "127.0.0.1"])))


@pytest.fixture(autouse=True)
def no_collector_of_the_users(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def serve(tmp_path: Path) -> Iterator[Serve]:
    """`serve(*flags, model=...)` gives a ready server on a free loopback port, which ends with the test.

    `model` is a fixture's name, a folder or a Hub id. `env` adds environment variables. `until` is the
    log text to wait for.
    """
    processes: list[subprocess.Popen[bytes]] = []

    def start(
        *flags: object,
        model: str | Path = "qwen3_5",
        env: dict[str, str] | None = None,
        port: int = 0,
        until: str = "ready after",
    ) -> Server:
        model = FIXTURES / model if (FIXTURES / model).is_dir() else model
        command = [os.environ["STEPWATCH_BIN"], "serve", "--model", str(model), "--port", str(port), *map(str, flags)]
        log = tmp_path / f"stepwatch-{len(processes)}.log"
        with log.open("w") as stderr:
            process = subprocess.Popen(command, stderr=stderr, env=os.environ | (env or {}))
        processes.append(process)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while until not in (text := log.read_text()):
            assert process.poll() is None and time.monotonic() < deadline, text
            time.sleep(0.02)
        (url,) = re.findall(r"listening on (http://[\d.:]+)", text)
        return Server(url, process, log)

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def reciting(serve: Serve, tmp_path: Path) -> Callable[..., str]:
    """`reciting(turns)` gives the base URL of a model that says those, as in `reciter.py`."""

    def start(turns: dict[int, str], name: str = "reciter") -> str:
        model = write_checkpoint(tmp_path / "model", turns)
        return serve(f"--served-model-name={name}", "--threads=1", model=model).url + "/v1"

    return start
