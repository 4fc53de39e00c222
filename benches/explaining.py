#!/usr/bin/env python3
"""What explaining requests costs, against the step that they run in.

    benches/explaining.py target/release/stepwatch --model DIR [--random-weights]

It serves requests that all miss an SLO, with a record on, and reads from Linux how long the aggregator, the
delivery thread and the record's writer ran. That is all of their work, so it bounds the cost from above.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

THREADS = ("aggregator", "stepwatch-token", "stepwatch-write")
# Batch size, and how many requests run one after another in each of its places.
LOADS = ((1, 20), (128, 1))
TOKENS = 64
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url: str, body: object = None) -> str:
    data = json.dumps(body).encode() if body else None
    with OPENER.open(urllib.request.Request(url, data, {"content-type": "application/json"})) as response:
        return str(response.read(), "utf-8")


def cpu_seconds(pid: int) -> dict[str, float]:
    seconds = dict.fromkeys(THREADS, 0.0)
    for thread in Path(f"/proc/{pid}/task").iterdir():
        name = (thread / "comm").read_text().strip()
        if name in seconds:
            seconds[name] += int((thread / "schedstat").read_text().split()[0]) / 1e9
    return seconds


def steps_so_far(url: str) -> tuple[float, float]:
    """Their number and their seconds."""
    metrics = fetch(f"{url}/metrics")

    def total(suffix: str) -> float:
        return sum(map(float, re.findall(rf"^stepwatch_step_seconds_{suffix}\S* (\S+)$", metrics, re.MULTILINE)))

    return total("count"), total("sum")


def measure(url: str, pid: int, batch: int, rounds: int) -> None:
    def complete(index: int) -> None:
        fetch(f"{url}/v1/completions", {"prompt": [index + 1], "max_tokens": TOKENS, "ignore_eos": True})

    steps_before, seconds_before = steps_so_far(url)
    cpu_before = cpu_seconds(pid)
    with ThreadPoolExecutor(batch) as pool:
        list(pool.map(complete, range(batch * rounds)))
    steps_after, seconds_after = steps_so_far(url)
    cpu = {name: seconds - cpu_before[name] for name, seconds in cpu_seconds(pid).items()}

    steps = steps_after - steps_before
    seconds = seconds_after - seconds_before
    each = ", ".join(f"{name} {used / steps * 1e6:.0f} µs" for name, used in cpu.items())
    print(f"batch {batch}: {sum(cpu.values()) / seconds:.2%} of a {seconds / steps * 1e3:.1f} ms step ({each})")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        flags = ["--port=0", "--max-batch=128", "--slo=tpot<1us@99%", "--slo=e2e<1ms@99%", f"--record={folder}/record"]
        flags.append("--speculate=off")
        with log.open("w") as stderr:
            server = subprocess.Popen([sys.argv[1], "serve", *flags, *sys.argv[2:]], stderr=stderr)
        try:
            while "ready after" not in (text := log.read_text()):
                assert server.poll() is None, text
                time.sleep(0.05)
            for batch, rounds in LOADS:
                measure(re.findall(r"listening on (\S+)", text)[0], server.pid, batch, rounds)
        finally:
            server.kill()


if __name__ == "__main__":
    main()
