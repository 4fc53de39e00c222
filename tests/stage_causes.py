#!/usr/bin/env python3
"""Stages each cause of a slow request on a real server, and prints the causes that the server gave for the misses.

Prompts, pools, queues and busy neighbours are real; only a rank's delay or panic is injected. SLOs are set from
this machine's own speed. It passes if 95% of the missed requests get the staged cause, under 2% get a wrong one, every
incident makes some request miss, and a calm server accuses nobody. It needs Linux, two idle cores and only the
standard library.

Every run counts, and none is repeated. With --quick, as in CI, it passes if four fifths of the incidents are mostly right:
a shared machine's own neighbours are a real cause that spoils a run now and then, and a broken diagnosis spoils many.
"""

import argparse
import http.client
import json
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Record = dict[str, Any]

MODEL = Path(__file__).parent.parent / "benches/shapes/small-llama"
VOCABULARY = 4096
LAYERS = 6
TIMEOUT_SECONDS = 300
MIN_RIGHT = 0.95
MAX_WRONG = 0.02
MIN_QUICK_INCIDENTS = 0.8
# Each warm-up request takes one prefill step, and one decode step for each further token.
WARM_UP_REQUESTS = 3
ANSWER = 24
WARM_UP_STEPS = WARM_UP_REQUESTS * ANSWER


@dataclass
class Server:
    port: int
    process: subprocess.Popen[bytes]
    rng: random.Random
    sent: list[str] = field(default_factory=list)

    def call(self, path: str, body: Record | None = None, request_id: str = "probe") -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        headers = {"content-type": "application/json", "x-request-id": request_id}
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
        answer = json.load(connection.getresponse())
        connection.close()
        return answer

    def request(self, prompt_tokens: int, output_tokens: int, after: float = 0) -> Callable[[], None]:
        """A request that is sent, `after` some seconds, when it is called."""
        prompt = [self.rng.randrange(VOCABULARY) for _ in range(prompt_tokens)]
        body = {"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True, "temperature": 0}
        request_id = f"staged-{self.rng.getrandbits(64):x}"
        self.sent.append(request_id)

        def send() -> None:
            time.sleep(after)
            self.call("/v1/completions", body, request_id)

        return send

    def in_turn(self, count: int, prompt_tokens: int = 8, output_tokens: int = ANSWER) -> None:
        for _ in range(count):
            self.request(prompt_tokens, output_tokens)()

    def records(self) -> list[Record]:
        return [self.call(f"/debug/requests/{request_id}") for request_id in self.sent]

    def thread_of(self, rank: int) -> int:
        threads = Path(f"/proc/{self.process.pid}/task").iterdir()
        return next(int(thread.name) for thread in threads if (thread / "comm").read_text() == f"rank-{rank}\n")


def together(requests: Sequence[Callable[[], None]]) -> None:
    with ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(lambda send: send(), requests))


@contextmanager
def busy_loops(cores: Sequence[int]) -> Iterator[None]:
    """A process that never sleeps on each of `cores`."""
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in cores]
    try:
        for loop, core in zip(loops, cores, strict=True):
            os.sched_setaffinity(loop.pid, {core})
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


@dataclass
class Stage:
    """One run of one incident. `size` is 1 or 2, and times are in seconds on one thread."""

    binary: str
    rng: random.Random
    size: int = 1
    step: float = 0
    prompt_token: float = 0
    records: list[Record] = field(default_factory=list)
    finding: Record = field(default_factory=dict)
    # What a right answer must name besides the cause.
    names: Record = field(default_factory=dict)

    @contextmanager
    def serving(self, slos: dict[str, float], *flags: str) -> Iterator[Server]:
        """A server that has had some calm traffic. What is sent to it afterwards ends up in `records`."""
        command = [self.binary, "serve", f"--model={MODEL}", "--random-weights", "--port=0", "--threads=1", *flags]
        command += ["--device=cpu", *(f"--slo={name}<{limit * 1e3:.3f}ms@99%" for name, limit in slos.items())]
        with tempfile.NamedTemporaryFile("r") as log:
            process = subprocess.Popen(command, stderr=log)
            try:
                while "ready after" not in (text := Path(log.name).read_text()):
                    assert process.poll() is None, text
                    time.sleep(0.02)
                server = Server(int(re.findall(r"listening on \S+:(\d+)", text)[0]), process, self.rng)
                server.in_turn(WARM_UP_REQUESTS)
                server.sent.clear()
                yield server
                self.finding = server.call("/debug/overview")["finding"]
                self.records = server.records()
            finally:
                process.kill()
                process.wait()

    def about(self, value: int) -> int:
        """`value` times the size, give or take a fifth."""
        return round(value * self.size * self.rng.uniform(0.8, 1.2))

    def delay(self, rank: int, phase: str, steps: float) -> str:
        """Makes a rank spend this many more steps' time in each step after the warm-up."""
        micros = round(steps * self.step * 1e6 / (1 if phase == "lm_head" else LAYERS))
        return f"--inject=slow,rank={rank},phase={phase},us={micros},first={WARM_UP_STEPS}"


def long_prompt(stage: Stage) -> None:
    with stage.serving({"ttft": 100 * stage.prompt_token}) as server:
        for _ in range(6):
            server.in_turn(1, stage.about(250), 2)


def long_answer(stage: Stage) -> None:
    with stage.serving({"e2e": 45 * stage.step}) as server:
        for _ in range(4):
            server.in_turn(1, 8, stage.about(80))


def prompt_stalls_streams(stage: Stage) -> None:
    with stage.serving({"itl": 100 * stage.prompt_token}) as server:
        for _ in range(2):
            streams = [server.request(8, 60) for _ in range(3)]
            together([*streams, server.request(stage.about(300), 1, after=20 * stage.step)])


def prompt_delays_arrivals(stage: Stage) -> None:
    with stage.serving({"ttft": 100 * stage.prompt_token}) as server:
        for _ in range(2):
            long = server.request(stage.about(400), 1)
            # It misses too, but for a cause of its own.
            server.sent.pop()
            together([long, *(server.request(8, 2, after=40 * stage.prompt_token) for _ in range(3))])


def full_batch(stage: Stage) -> None:
    with stage.serving({"ttft": 25 * stage.step}, f"--max-batch={stage.size}") as server:
        together([server.request(8, stage.rng.randint(35, 45)) for _ in range(7 * stage.size)])


def small_pool(stage: Stage) -> None:
    slos = {"ttft": 40 * stage.step, "itl": 40 * stage.step}
    with stage.serving(slos, f"--kv-tokens={96 * stage.size}", "--no-prefix-cache") as server:
        together([server.request(20, stage.rng.randint(50, 70)) for _ in range(7 * stage.size)])


def many_rows(stage: Stage) -> None:
    with stage.serving({"tpot": 1.8 * stage.step}) as server:
        together([server.request(2, 40) for _ in range(stage.about(24))])


def slow_rank(stage: Stage) -> None:
    stage.names = {"rank": stage.rng.randrange(2), "phase": stage.rng.choice(["mlp", "full_attn", "lm_head"])}
    delay = stage.delay(stage.names["rank"], stage.names["phase"], 2 * stage.size)
    with stage.serving({"tpot": 1.8 * stage.step}, "--tp=2", delay) as server:
        server.in_turn(6)


def busy_neighbours(stage: Stage) -> None:
    with stage.serving({"tpot": 1.6 * stage.step}) as server, busy_loops([*os.sched_getaffinity(0)] * 2 * stage.size):
        server.in_turn(5)


def starved_rank(stage: Stage) -> None:
    stage.names = {"rank": stage.rng.randrange(2)}
    cores = sorted(os.sched_getaffinity(0))
    with stage.serving({"tpot": 1.6 * stage.step}, "--tp=2") as server:
        for rank in range(2):
            os.sched_setaffinity(server.thread_of(rank), {cores[rank]})
        with busy_loops([cores[stage.names["rank"]]] * 2 * stage.size):
            server.in_turn(5)


def all_ranks_slow(stage: Stage) -> None:
    stage.names = {"phase": stage.rng.choice(["mlp", "full_attn", "lm_head"])}
    delays = [stage.delay(rank, stage.names["phase"], 2.5) for rank in range(stage.size)]
    with stage.serving({"tpot": 2 * stage.step}, f"--tp={stage.size}", *delays) as server:
        server.in_turn(5)


def paused_process(stage: Stage) -> None:
    with stage.serving({"itl": 0.4}, f"--tp={stage.size}") as server:

        def pause() -> None:
            time.sleep(30 * stage.step)
            server.process.send_signal(signal.SIGSTOP)
            time.sleep(0.8)
            server.process.send_signal(signal.SIGCONT)

        together([*(server.request(8, 100) for _ in range(3)), pause])


def rank_panics(stage: Stage) -> None:
    fault = f"--inject=panic,rank={stage.rng.randrange(stage.size)},step={WARM_UP_STEPS + stage.rng.randint(15, 25)}"
    with stage.serving({"itl": 15 * stage.step}, f"--tp={stage.size}", fault) as server:
        together([server.request(8, 40) for _ in range(4)])


def full_queue(stage: Stage) -> None:
    with stage.serving({"e2e": 60.0}, f"--max-batch={stage.size}", "--max-queue=0") as server:
        together([server.request(8, 60) for _ in range(8)])


def calm(stage: Stage) -> None:
    slos = {"ttft": 60 * stage.step, "itl": 60 * stage.step, "tpot": 6 * stage.step}
    with stage.serving(slos, f"--tp={stage.size}") as server:
        for _ in range(5):
            together([server.request(stage.rng.randint(4, 24), stage.rng.randint(20, 60)) for _ in range(2)])


INCIDENTS: list[tuple[Callable[[Stage], None], str | None]] = [
    (long_prompt, "long_prompt"),
    (long_answer, "long_answer"),
    (prompt_stalls_streams, "other_prompts"),
    (prompt_delays_arrivals, "other_prompts"),
    (full_batch, "batch_full"),
    (small_pool, "kv_full"),
    (many_rows, "heavy_steps"),
    (slow_rank, "slow_rank"),
    (busy_neighbours, "cpu_starved"),
    (starved_rank, "cpu_starved"),
    (all_ranks_slow, "slow_steps"),
    (paused_process, "paused"),
    (rank_panics, "restart"),
    (full_queue, "refused"),
    (calm, None),
]


@dataclass
class Row:
    """One incident over all its runs."""

    cause: str | None
    answers: Counter[str] = field(default_factory=Counter)
    runs: int = 0
    headlines: int = 0

    def is_mostly_right(self) -> bool:
        if self.cause is None:
            return not self.answers and self.headlines == self.runs
        return 2 * self.answers[self.cause] > self.answers.total()

    def add(self, stage: Stage, verbose: bool) -> None:
        self.runs += 1
        self.headlines += stage.finding["cause"] == self.cause
        if verbose:
            print(f"  headline: {stage.finding['headline']}")
        for record in stage.records:
            assert sum(record["parts"].values()) == record["e2e_ns"], record
            if not record["missed"]:
                continue
            misnamed = record["cause"] == self.cause and any(record[key] != name for key, name in stage.names.items())
            answer = f"{record['cause']}, misnamed" if misnamed else record["cause"]
            self.answers[answer] += 1
            if verbose and answer != self.cause:
                print(f"  {answer}: {record['explanation']}")


def measure_speed(binary: str) -> tuple[float, float]:
    """The seconds of a lone decode step, and of a prompt token."""
    stage = Stage(binary, random.Random(0))
    with stage.serving({}) as server:
        server.in_turn(3, 200, 2)
        server.in_turn(3)
    step = statistics.median(record["parts"]["decode"] / (ANSWER - 1) for record in stage.records[3:])
    prompt_token = statistics.median(record["parts"]["prefill"] / 200 for record in stage.records[:3])
    return step / 1e9, prompt_token / 1e9


def report(rows: dict[str, Row]) -> bool:
    print(f"\n{'incident':<24}{'staged cause':<15}{'missed':>7}{'right':>7}{'unknown':>9}{'headline':>10}  wrong")
    for name, row in rows.items():
        right = row.answers[row.cause or ""]
        wrong = ", ".join(f"{n} {answer}" for answer, n in row.answers.items() if answer not in (row.cause, "unknown"))
        counts = f"{row.answers.total():>7}{right:>7}{row.answers['unknown']:>9}"
        print(f"{name:<24}{row.cause or '-':<15}{counts}{f'{row.headlines}/{row.runs}':>10}  {wrong}")

    missed = max(1, sum(row.answers.total() for row in rows.values()))
    right = sum(row.answers[row.cause or ""] for row in rows.values())
    wrong_count = missed - right - sum(row.answers["unknown"] for row in rows.values())
    print(
        f"\nOf {missed} missed requests, {right / missed:.1%} got the staged cause and {wrong_count / missed:.1%} a wrong one."
    )
    all_staged = all(row.answers for row in rows.values() if row.cause)
    accuses_nobody = all(not row.answers and row.headlines == row.runs for row in rows.values() if not row.cause)
    return right / missed >= MIN_RIGHT and wrong_count / missed < MAX_WRONG and all_staged and accuses_nobody


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each incident at each size")
    parser.add_argument("--quick", action="store_true", help="one run of each incident, at alternating sizes")
    parser.add_argument("--only", nargs="+", choices=[incident.__name__ for incident, _ in INCIDENTS])
    parser.add_argument(
        "--verbose", action="store_true", help="print headlines, and each explanation that is not right"
    )
    arguments = parser.parse_args()

    rows: dict[str, Row] = {}
    for index, (incident, cause) in enumerate(INCIDENTS):
        if arguments.only and incident.__name__ not in arguments.only:
            continue
        row = rows[incident.__name__] = Row(cause)
        # A shared machine's speed drifts, and the SLOs are set from it.
        step, prompt_token = measure_speed(arguments.binary)
        print(
            f"{incident.__name__}: a decode step takes {step * 1e3:.2f} ms, a prompt token {prompt_token * 1e3:.2f} ms"
        )
        every_run = [(size, seed) for size in (1, 2) for seed in range(arguments.seeds)]
        for size, seed in [(1 + index % 2, 0)] if arguments.quick else every_run:
            stage = Stage(arguments.binary, random.Random(f"{index} {size} {seed}"), size, step, prompt_token)
            incident(stage)
            row.add(stage, arguments.verbose)
    meets_targets = report(rows)
    if not arguments.quick:
        sys.exit(not meets_targets)
    right = sum(row.is_mostly_right() for row in rows.values())
    print(f"{right} of {len(rows)} incidents were mostly right.")
    sys.exit(right < MIN_QUICK_INCIDENTS * len(rows))


if __name__ == "__main__":
    main()
