"""Made-up engines that speak the report protocol, and made-up records."""

import json
import socket
import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from watcher import Watcher

MS = 1_000_000
STEP_NS = 10 * MS
LAYERS = 20


class Engine:
    """Its times begin half a minute ago. It sends no signs of life, so its watcher needs a long --step-timeout."""

    def __init__(self, watcher: Watcher, name: str, ranks: int = 0, run: str = "1") -> None:
        now = time.monotonic_ns() + 60_000 * MS
        self.clock = now - 30_000 * MS
        self.steps = 0
        self.ranks = ranks
        self.processes = []
        host, port = watcher.address.split(":")
        for index in range(ranks + 1):
            self.processes.append(socket.create_connection((host, int(port))))
            identity = {"engine": name, "run": run, "instance": f"{run}-{index}", "model": "made-up"}
            role = "rank" if index < ranks else "loop"
            self.send("hello", index, version=1, role=role, rank=index, ranks=ranks, now=now, **identity)
            assert b"welcome" in self.processes[-1].recv(4096)

    def send(self, message: str, process: int = -1, /, **fields: object) -> None:
        """The last process is the step loop."""
        self.processes[process].sendall(json.dumps({message: fields}).encode() + b"\n")

    def step(self, slow_rank: int | None = None, is_sampled: bool = False, **fields: object) -> None:
        """A slow rank takes three times as long."""
        wall_ns = STEP_NS if slow_rank is None else 3 * STEP_NS
        for rank in range(self.ranks):
            mlp_ns = wall_ns - STEP_NS // 2 if rank == slow_rank else STEP_NS // 2
            whole = [("full_attn", STEP_NS // 2), ("mlp", mlp_ns), ("nccl", wall_ns - STEP_NS // 2 - mlp_ns + 1000)]
            layer = [(phase, ns // LAYERS) for phase, ns in whole]
            spans = [*layer, ("forward", wall_ns - wall_ns // LAYERS)] if is_sampled else whole
            sampled = {"sampled": {"full_attn": [1, LAYERS], "mlp": [1, LAYERS]}} if is_sampled else {}
            self.send("spans", rank, step=self.steps, spans=spans, **sampled)
        times = {"started": self.clock, "wall_ns": wall_ns, "prep_ns": 0, "round_trip_ns": wall_ns}
        self.send("step", **{"step": self.steps, "kind": "decode", "rows": 1, "tokens": 1, **times, **fields})
        self.steps += 1
        self.clock += wall_ns

    def request(self, request_id: str, tokens: int = 3, queued_steps: int = 0, slow_rank: int | None = None) -> None:
        key = f"key-{self.steps}"
        self.send("arrived", request=key, id=request_id, at=self.clock, prompt_tokens=8)
        for _ in range(queued_steps):
            self.step(decode=[], waiting="queued_batch")
        self.send("admitted", request=key, at=self.clock, prompt_tokens=8)
        for _ in range(tokens):
            self.step(slow_rank, decode=[key])
            self.send("tokens", at=self.clock, requests=[key])
        self.send("ended", request=key, at=self.clock, outcome="stop")

    def stop(self) -> None:
        for index, process in enumerate(self.processes):
            self.send("bye", index)
            assert process.recv(1) == b""
            process.close()


def ago(**length: float) -> datetime:
    return datetime.now(UTC) - timedelta(**length)


def stamp(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def request_line(request_id: str, arrived: datetime, is_late: bool = False, engine: str = "a") -> dict[str, Any]:
    """A late request waited for 2 s behind a full batch."""
    parts = {"queued_batch": 2000 * MS if is_late else 0, "prefill": 50 * MS, "decode": 400 * MS}
    return {
        "type": "request",
        "id": request_id,
        "engine": engine,
        "outcome": "stop",
        "tier": "default",
        "arrived": stamp(arrived),
        "prompt_tokens": 100,
        "cached_tokens": 0,
        "output_tokens": 40,
        "ttft_ns": parts["queued_batch"] + parts["prefill"],
        "max_itl_ns": 11 * MS,
        "e2e_ns": sum(parts.values()),
        "parts": parts,
        "missed": ["ttft"] if is_late else [],
        "cause": "batch_full" if is_late else None,
        "factor": "batch_full" if is_late else "long_answer",
        "explanation": "It waited 2.00 s because the batch was full." if is_late else "It took 450 ms.",
        "remedies": ["Raise --max-num-seqs (now 4)."] if is_late else [],
    }


def burst(began: datetime, engine: str = "a", late_ids: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Fourteen requests, of which the first and the last five are late."""
    ids = [*late_ids, *(f"{engine}-{number}" for number in range(14))]
    return [request_line(ids[n], began + timedelta(seconds=n), n == 0 or n > 8, engine) for n in range(14)]


def write_record(folder: Path, lines: Iterable[dict[str, Any]]) -> Path:
    """The record of one run that was stopped."""
    timed = sorted(lines, key=lambda line: str(line.get("arrived") or line["at"]))
    first, last = (line.get("arrived") or line["at"] for line in (timed[0], timed[-1]))
    header = {"type": "header", "format": 1, "run": "made-up", "started_at": first, "version": "0.1.0"}
    start = {"type": "event", "at": first, "engine": "a", "kind": "start", "message": "stepwatch", "version": "0.1.0"}
    stop = {"type": "event", "at": last, "engine": "a", "kind": "stop", "message": "the engine has stopped"}
    folder.mkdir()
    whole = [header | {"ranks": None, "objectives": ["ttft<500ms@99%"]}, start, *timed, stop]
    (folder / "stepwatch-00000001-20261227T112253Z.jsonl").write_text("".join(json.dumps(one) + "\n" for one in whole))
    return folder
