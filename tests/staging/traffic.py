"""What a staging does to an engine from outside: its requests, and the signals, neighbours and quotas that disturb them."""

import http.client
import json
import os
import random
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Action = Callable[[], object]

TIMEOUT_SECONDS = 60
# Every staged model has at least this many tokens.
VOCABULARY = 480
ANSWER = 24
CGROUP_V1 = Path("/sys/fs/cgroup/cpu")


class CannotStage(Exception):
    """This machine does not allow the incident."""


def call(port: int, path: str, body: Record | None = None, request_id: str = "probe") -> Any:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
    headers = {"content-type": "application/json", "x-request-id": request_id}
    try:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
        return json.loads(connection.getresponse().read() or "null")
    finally:
        connection.close()


@dataclass
class Traffic:
    """Sends requests to the engine at `port`, and reads their records from the monitor at `monitor_port`."""

    port: int
    monitor_port: int
    rng: random.Random
    temperature: float = 0
    # The requests that the incident was staged for, and those that nothing was done to.
    staged: list[str] = field(default_factory=list)
    calm: list[str] = field(default_factory=list)

    def tokens(self, count: int) -> list[int]:
        return [self.rng.randrange(3, VOCABULARY) for _ in range(count)]

    def request(
        self, prompt: int | list[int], output_tokens: int, path: str = "/v1/completions", **options: Any
    ) -> Action:
        """A request that is sent when it is called. `prompt` is its tokens, or how many random ones it has."""
        body = {"max_tokens": output_tokens, "ignore_eos": True, "temperature": self.temperature} | options
        if "messages" not in body:
            body["prompt"] = self.tokens(prompt) if isinstance(prompt, int) else prompt
        request_id = f"staged-{self.rng.getrandbits(64):x}"
        self.staged.append(request_id)
        return lambda: call(self.port, path, body, request_id)

    def unscored(self, prompt: int | list[int], output_tokens: int) -> Action:
        """A request that only sets the scene, and may miss for a cause of its own."""
        send = self.request(prompt, output_tokens)
        self.staged.pop()
        return send

    def in_turn(self, count: int, prompt_tokens: int = 8, output_tokens: int = ANSWER) -> None:
        for _ in range(count):
            self.request(prompt_tokens, output_tokens)()

    def change_prefix(self, system: list[int], document: list[int], turns: int) -> None:
        """Sends one document again and again, with other tokens between it and the system prompt each time."""
        self.unscored([*system, 3, *document], 2)()
        for turn in range(turns):
            self.request([*system, 4 + turn, *self.tokens(turn), *document], 2)()

    def revisit(self, documents: list[list[int]]) -> None:
        """Sends every document, and then asks about each again in the same order."""
        for document in documents:
            self.unscored(document, 2)()
        for document in documents:
            self.request(document + self.tokens(10), 2)()

    def calmly(self, count: int) -> None:
        for _ in range(count):
            self.in_turn(1)
            self.calm.append(self.staged.pop())

    def records(self, ids: Iterable[str]) -> list[Record]:
        return [self._ended(request_id) for request_id in ids]

    def _ended(self, request_id: str) -> Record:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (record := call(self.monitor_port, f"/debug/requests/{request_id}")).get("outcome") in (None, "running"):
            assert time.monotonic() < deadline, record
            time.sleep(0.05)
        return dict(record)


def together(actions: Sequence[Action]) -> None:
    with ThreadPoolExecutor(len(actions)) as pool:
        list(pool.map(lambda action: action(), actions))


def after(seconds: float, *actions: Action) -> Action:
    def act() -> None:
        for action in actions:
            time.sleep(seconds)
            action()

    return act


def pause(pid: int, seconds: float) -> Action:
    def act() -> None:
        os.kill(pid, signal.SIGSTOP)
        time.sleep(seconds)
        os.kill(pid, signal.SIGCONT)

    return act


@contextmanager
def busy_loops(cores: Sequence[int]) -> Iterator[None]:
    """A process that never sleeps on each of `cores`."""
    # Linux shares the cores among sessions first, and the engine may have one of its own.
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True) for _ in cores]
    try:
        for loop, core in zip(loops, cores, strict=True):
            os.sched_setaffinity(loop.pid, {core})
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


@contextmanager
def cpu_quota(pids: Iterable[int], cores: float) -> Iterator[None]:
    """Limits these processes, in a new cgroup below this one's. It needs cgroup version 1 and the right to write there."""
    controllers = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((CGROUP_V1 / path.lstrip("/") for _, names, path in controllers if "cpu" in names.split(",")), None)
    if own is None or not os.access(own, os.W_OK):
        raise CannotStage("no cgroup with a CPU quota can be made here")
    group = own / f"stepwatch-staging-{os.getpid()}"
    group.mkdir()
    try:
        period_micros = int((group / "cpu.cfs_period_us").read_text())
        (group / "cpu.cfs_quota_us").write_text(str(round(cores * period_micros)))
        for pid in pids:
            (group / "cgroup.procs").write_text(str(pid))
        yield
    finally:
        for member in (group / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                (own / "cgroup.procs").write_text(member)
        group.rmdir()
