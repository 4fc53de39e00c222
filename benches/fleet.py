#!/usr/bin/env python3
"""How long `stepwatch why` takes to ask a fleet. The target is 2 s for 100 replicas.

    benches/fleet.py target/release/stepwatch [--replicas 100] [--requests 1000]

Each replica is a watcher process with a record. Its requests are made up, and every tenth misses its SLO.
"""

import argparse
import json
import re
import socket
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from watching import OPENER, line

MS = 1_000_000
ROUNDS = 3
SENDERS = 20


def start_watcher(stack: ExitStack, binary: str, folder: Path, name: str) -> Path:
    """Gives its log."""
    log = folder / f"{name}.log"
    flags = ["--port=0", "--listen=127.0.0.1:0", f"--name={name}", "--slo=ttft<500ms@99%", f"--record={folder / name}"]
    with log.open("w") as stderr:
        watcher = stack.enter_context(subprocess.Popen([binary, "watch", *flags], stderr=stderr))
    stack.callback(watcher.kill)
    return log


def addresses(log: Path) -> tuple[str, str]:
    """The watcher's URL, and where it takes reports."""
    deadline = time.monotonic() + 60
    while "listening on" not in (text := log.read_text()):
        assert time.monotonic() < deadline, text
        time.sleep(0.05)
    return re.findall(r"listening on (\S+)", text)[0], re.findall(r"reports on (\S+)", text)[0]


def send_requests(address: str, requests: int) -> None:
    """They arrived 10 ms apart, and the last one two seconds ago."""
    now = 10**15
    lines = [line("hello", version=1, role="loop", ranks=1, instance="a", now=now)]
    for number in range(requests):
        key = f"{address}-{number}"
        arrived = now - 2_000 * MS - (requests - number) * 10 * MS
        ended = arrived + (900 if number % 10 == 0 else 50) * MS
        lines.append(line("arrived", request=key, at=arrived, prompt_tokens=100))
        lines.append(line("tokens", requests=[key], at=ended))
        lines.append(line("ended", request=key, at=ended, outcome="stop"))
    host, port = address.rsplit(":", 1)
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(b"".join([*lines, line("bye")]))
        connection.makefile("rb").read()


def wait_for_requests(url: str, requests: int) -> None:
    """It asks `/metrics`, so that the first `why` finds the record unread."""
    deadline = time.monotonic() + 60
    while True:
        with OPENER.open(f"{url}/metrics") as response:
            counts = re.findall(r"^stepwatch_requests_total\S* (\S+)$", response.read().decode(), re.MULTILINE)
        if sum(map(float, counts)) == requests:
            return
        assert time.monotonic() < deadline, counts
        time.sleep(0.1)


def seconds_to_answer(binary: str, flags: list[str], requests: int) -> float:
    started = time.monotonic()
    output = subprocess.check_output([binary, "why", "--json", *flags])
    seconds = time.monotonic() - started
    digest = json.loads(output)
    assert (digest["requests"], digest["unanswered"]) == (requests, []), (digest["requests"], digest["unanswered"])
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--replicas", type=int, default=100)
    parser.add_argument("--requests", type=int, default=1_000)
    options = parser.parse_args()

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        logs = [start_watcher(stack, options.binary, folder, f"replica-{n}") for n in range(options.replicas)]
        watchers = [addresses(log) for log in logs]
        with ThreadPoolExecutor(SENDERS) as pool:
            list(pool.map(lambda watcher: send_requests(watcher[1], options.requests), watchers))
        for url, _ in watchers:
            wait_for_requests(url, options.requests)

        total = options.replicas * options.requests
        print(f"{options.replicas} replicas, {total} requests")
        for name, flags in ("--url", [f"--url={url}" for url, _ in watchers]), ("--record", [f"--record={folder}"]):
            first, *later = (seconds_to_answer(options.binary, flags, total) for _ in range(1 + ROUNDS))
            print(f"{name}: {first:.2f} s at first, and then a median of {statistics.median(later):.2f} s")


if __name__ == "__main__":
    main()
