"""A slow replica among sidecars is named by a real Prometheus, and by `why` over their servers or their records."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from test_prometheus import prometheus
from watcher import TIMEOUT_SECONDS, Watcher, eventually, watching

MS = 1_000_000
# Each replica's rows in turn, and how many times the true cost its steps take.
REPLICAS = {"light": ([1, 1, 8], 1), "heavy": ([8, 32, 32], 1), "slow": ([1, 1, 1], 2)}


class MadeUpLoop:
    def __init__(self, watcher: Watcher, rows: list[int], slowness: int) -> None:
        host, port = watcher.address.split(":")
        self.socket = socket.create_connection((host, int(port)))
        self._rows = rows
        self._slowness = slowness
        self._step = 0
        self._clock = time.monotonic_ns()
        self._send("hello", version=1, role="loop", ranks=0, instance="a", model="m", now=self._clock)
        assert b"welcome" in self.socket.recv(4096)

    def catch_up(self) -> None:
        while self._clock < time.monotonic_ns() - 50 * MS:
            rows = self._rows[self._step % len(self._rows)]
            ns = (4 + rows) * MS * self._slowness
            times = {"started": self._clock, "wall_ns": ns, "prep_ns": 0, "round_trip_ns": ns}
            self._send("step", step=self._step, kind="decode", rows=rows, tokens=rows, **times)
            self._step += 1
            self._clock += ns

    def _send(self, message: str, **fields: object) -> None:
        self.socket.sendall(json.dumps({message: fields}).encode() + b"\n")


def slow_replicas(*flags: str) -> list[Any]:
    output = subprocess.check_output([os.environ["STEPWATCH_BIN"], "why", "--json", *flags], timeout=TIMEOUT_SECONDS)
    return [(slow["engine"], round(slow["times_slower"], 2)) for slow in json.loads(output)["slow_replicas"]]


def test_the_slow_replica_is_named_and_the_one_with_heavy_traffic_is_not(tmp_path: Path) -> None:
    records = tmp_path / "records"
    with ExitStack() as stack:
        watchers = {}
        for name in REPLICAS:
            # One keeps no record, and answers from its memory.
            flags = [f"--name={name}", *([f"--record={records / name}"] if name != "heavy" else [])]
            watchers[name] = stack.enter_context(watching(tmp_path / f"{name}.log", flags))
        query = stack.enter_context(prometheus(tmp_path, *(watcher.url for watcher in watchers.values())))
        loops = [MadeUpLoop(watchers[name], *traffic) for name, traffic in REPLICAS.items()]

        def compared() -> list[dict[str, str]]:
            for loop in loops:
                loop.catch_up()
            return query('replica:stepwatch_slowdown:ratio5m or ALERTS{alertname="StepwatchSlowReplica"}')

        found = eventually(compared, lambda found: len(found) > len(REPLICAS))
        accused = [f"http://{labels['instance']}" for labels in found if "alertname" in labels]
        assert accused == [watchers["slow"].url]
        assert slow_replicas(*(f"--url={watcher.url}" for watcher in watchers.values())) == [("slow", 2.0)]
        for loop in loops:
            loop.socket.close()
    assert slow_replicas(f"--record={records}") == [("slow", 2.0)]
    assert slow_replicas(f"--record={records}", "--until=1h") == []


def test_servers_with_the_same_name_are_compared_and_told_apart_by_their_addresses(tmp_path: Path) -> None:
    with ExitStack() as stack:
        watchers = [stack.enter_context(watching(tmp_path / f"{n}.log", ["--name=host"])) for n in (1, 2)]
        loops = [MadeUpLoop(watcher, [1], slowness) for slowness, watcher in enumerate(watchers, 1)]

        def named() -> list[Any]:
            for loop in loops:
                loop.catch_up()
            return slow_replicas(*(f"--url={watcher.url}" for watcher in watchers))

        assert eventually(named) == [(f"host ({watchers[1].url})", 2.0)]
        for loop in loops:
            loop.socket.close()
