#!/usr/bin/env python3
"""Whether a watcher on one core keeps up with a large engine.

    benches/watching.py target/release/stepwatch [--ranks 64] [--rate 200] [--layers 32] [--seconds 20]

The reports are made up, and sent from another core every 50 ms, as the clients send them.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

SEND_EVERY = 0.05
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def line(message: str, **fields: object) -> bytes:
    return json.dumps({message: fields}, separators=(",", ":")).encode() + b"\n"


def connect(address: str, ranks: int, rank: int | None) -> socket.socket:
    host, port = address.rsplit(":", 1)
    connection = socket.create_connection((host, int(port)))
    role = "loop" if rank is None else "rank"
    connection.sendall(
        line("hello", version=1, role=role, rank=rank, ranks=ranks, instance=f"{rank}", now=time.monotonic_ns())
    )
    assert b"welcome" in connection.recv(4096)
    return connection


def send_steps(address: str, ranks: int, rate: int, layers: int, seconds: int) -> int:
    """Gives the number of steps sent."""
    step_ns = 10**9 // rate
    spans = [[name, step_ns // (5 * layers)] for name in ("full_attn", "nccl", "mlp", "nccl")] * layers
    template = line("spans", spans=spans, step=0).replace(b'"step":0', b'"step":%d')
    loop = connect(address, ranks, None)
    connections = [connect(address, ranks, rank) for rank in range(ranks)]
    start = time.monotonic_ns()
    sent = 0
    while sent < rate * seconds:
        time.sleep(SEND_EVERY)
        due = range(sent, (time.monotonic_ns() - start) // step_ns)
        alive = line("alive", now=time.monotonic_ns(), position={"step": due.stop})
        batch = b"".join(template % step for step in due) + alive
        for connection in connections:
            connection.sendall(batch)
        shape = {"kind": "decode", "rows": 8, "tokens": 8, "wall_ns": step_ns, "prep_ns": 0, "round_trip_ns": step_ns}
        loop.sendall(b"".join(line("step", step=step, started=start + step * step_ns, **shape) for step in due) + alive)
        sent = due.stop
    time.sleep(SEND_EVERY * 4)
    return sent


def find_number(text: str, pattern: str) -> float:
    return sum(map(float, re.findall(pattern, text, re.MULTILINE)))


def report(url: str, pid: int, sent: int, seconds: float, cpu_seconds: float) -> None:
    with OPENER.open(f"{url}/metrics") as response:
        metrics = str(response.read(), "utf-8")
    whole = find_number(metrics, r"^stepwatch_step_seconds_count\S* (\S+)$")
    dropped = find_number(metrics, r"^stepwatch_timing_dropped_total (\S+)$")
    peak_mib = find_number(Path(f"/proc/{pid}/status").read_text(), r"^VmHWM:\s+(\d+)") / 1024
    print(f"{whole:.0f} of {sent} steps joined and {dropped:.0f} reports dropped, in {seconds:.1f} s")
    print(f"{cpu_seconds / seconds:.0%} of one core, and {peak_mib:.0f} MiB")


def cpu_time(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    for name, default in (("ranks", 64), ("rate", 200), ("layers", 32), ("seconds", 20)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    first_core, *other_cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [first_core])
    with tempfile.NamedTemporaryFile("r") as log, open(log.name, "w") as stderr:
        watcher = subprocess.Popen([options.binary, "watch", "--port=0", "--listen=127.0.0.1:0"], stderr=stderr)
        os.sched_setaffinity(0, other_cores)
        try:
            while "listening on" not in (text := Path(log.name).read_text()):
                assert watcher.poll() is None, text
                time.sleep(0.05)
            address = re.findall(r"reports on (\S+)", text)[0]
            started = time.monotonic()
            sent = send_steps(address, options.ranks, options.rate, options.layers, options.seconds)
            url = re.findall(r"listening on (\S+)", text)[0]
            report(url, watcher.pid, sent, time.monotonic() - started, cpu_time(watcher.pid))
        finally:
            watcher.kill()


if __name__ == "__main__":
    main()
