#!/usr/bin/env python3
"""Whether a watcher keeps up with a large engine or with a fleet, and in how much memory.

    benches/watching.py target/release/stepwatch --engines 1 --ranks 64 --rate 200
    benches/watching.py target/release/stepwatch --engines 64 --ranks 8 --rate 100 --layers 3 --seconds 100

The reports are made up, and sent every 50 ms, as the clients send them. Each step has 8 rows, and with every fourth one
a request ends and another arrives. The watcher keeps a record, and has 4 GB of address space.
"""

import argparse
import json
import os
import re
import resource
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

SEND_EVERY = 0.05
ROWS = 8
STEPS_PER_ARRIVAL = 4
ADDRESS_SPACE_BYTES = 4 * 10**9
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def line(message: str, **fields: object) -> bytes:
    return json.dumps({message: fields}, separators=(",", ":")).encode() + b"\n"


def connect(address: str, engine: str, ranks: int, rank: int | None) -> socket.socket:
    host, port = address.rsplit(":", 1)
    connection = socket.create_connection((host, int(port)))
    process = {"role": "loop" if rank is None else "rank", "rank": rank, "instance": os.urandom(8).hex()}
    connection.sendall(
        line("hello", version=1, engine=engine, model="m", ranks=ranks, now=time.monotonic_ns(), **process)
    )
    assert b"welcome" in connection.recv(4096)
    return connection


def loop_lines(step: int, started: int, step_ns: int) -> bytes:
    newest = step // STEPS_PER_ARRIVAL
    keys = [f"request-{number:024}" for number in range(max(newest - ROWS + 1, 0), newest + 1)]
    lines = b""
    if step % STEPS_PER_ARRIVAL == 0:
        lines += line("ended", request=f"request-{newest - ROWS:024}", at=started, outcome="stop")
        lines += line("arrived", request=keys[-1], at=started, prompt_tokens=100)
    shape = {"kind": "decode", "rows": ROWS, "tokens": ROWS, "decode": keys, "decode_context": 100 * (step % 300)}
    times = {"started": started, "wall_ns": step_ns, "prep_ns": 0, "round_trip_ns": step_ns}
    return lines + line("step", step=step, **shape, **times) + line("tokens", requests=keys, at=started + step_ns)


def run_engines(address: str, options: argparse.Namespace, seconds: float) -> int:
    """Gives the number of steps sent."""
    step_ns = 10**9 // options.rate
    spans = [[name, step_ns // (5 * options.layers)] for name in ("full_attn", "nccl", "mlp", "nccl")] * options.layers
    template = line("spans", spans=spans, step=0).replace(b'"step":0', b'"step":%d')
    names = [f"engine-{number}" for number in range(options.engines)]
    loops = [connect(address, name, options.ranks, None) for name in names]
    ranks = [connect(address, name, options.ranks, rank) for name in names for rank in range(options.ranks)]
    start = time.monotonic_ns()
    sent = 0
    while sent < options.rate * seconds:
        time.sleep(SEND_EVERY)
        due = range(sent, (time.monotonic_ns() - start) // step_ns)
        alive = line("alive", now=time.monotonic_ns(), position={"step": due.stop})
        of_loop = b"".join(loop_lines(step, start + step * step_ns, step_ns) for step in due) + alive
        of_rank = b"".join(template % step for step in due) + alive
        for connections, batch in ((ranks, of_rank), (loops, of_loop)):
            for connection in connections:
                connection.sendall(batch)
        sent = due.stop
    for connection in ranks + loops:
        connection.sendall(line("bye"))
    for connection in ranks + loops:
        connection.recv(1)
        connection.close()
    return sent * len(names)


def find_number(text: str, pattern: str) -> float:
    return sum(map(float, re.findall(pattern, text, re.MULTILINE)))


def peak_mib(pid: int) -> float:
    return find_number(Path(f"/proc/{pid}/status").read_text(), r"^VmHWM:\s+(\d+)") / 1024


def cpu_time(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure(pid: int, address: str, url: str, options: argparse.Namespace) -> None:
    started = time.monotonic()
    sent = 0
    for run in range(1, options.runs + 1):
        sent += run_engines(address, options, options.seconds)
        print(f"run {run}: {peak_mib(pid):.0f} MiB")
    seconds = time.monotonic() - started
    with OPENER.open(f"{url}/metrics") as response:
        metrics = str(response.read(), "utf-8")
    whole = find_number(metrics, r"^stepwatch_step_seconds_count\S* (\S+)$")
    dropped = find_number(metrics, r"^stepwatch_timing_dropped_total\S* (\S+)$")
    print(f"{whole:.0f} of {sent} steps joined and {dropped:.0f} reports dropped, in {seconds:.1f} s")
    print(
        f"{cpu_time(pid) / seconds:.0%} of one core, and {peak_mib(pid):.0f} MiB with a scrape of {len(metrics):,} bytes"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    for name, default in (("engines", 1), ("ranks", 64), ("rate", 200), ("layers", 32), ("seconds", 20)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument(
        "--runs", type=int, default=1, help="how often the engines are started, each time for --seconds"
    )
    options = parser.parse_args()

    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES))
    with tempfile.TemporaryDirectory() as folder, open(log := Path(folder, "log"), "w") as stderr:
        flags = ["--port=0", "--listen=127.0.0.1:0", "--slo=itl<50ms@99%", f"--record={folder}/record"]
        watcher = subprocess.Popen([options.binary, "watch", *flags], stderr=stderr)
        try:
            while "listening on" not in (text := log.read_text()):
                assert watcher.poll() is None, text
                time.sleep(0.05)
            address, url = (re.findall(rf"{words} on (\S+)", text)[0] for words in ("reports", "listening"))
            measure(watcher.pid, address, url, options)
        finally:
            watcher.kill()


if __name__ == "__main__":
    main()
