"""Incidents on an engine behind `stepwatch watch`. One engine serves them all, and each gets a watcher that has just started.

The engine has a batch of four, and a prefix cache of about 1,000 tokens. It takes its faults at `/collective_rpc`.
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
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .scoring import Incident, Run, Table, chosen, incident
from .traffic import ANSWER, Action, CannotStage, Traffic, after, busy_loops, call, cpu_quota, pause, together

# An SLO that only a stall misses, and the length of one.
STALL_SLO = 0.6
STALL = 1.5


@dataclass
class Engine:
    port: int
    # Where it reports to.
    address: str
    # By the names that `process` gives. Faults go to the last rank, which may share the scheduler's process.
    pids: dict[str, int]
    has_compiled: bool = False

    @property
    def last_rank(self) -> int:
        return int("rank 1" in self.pids)

    @property
    def worker(self) -> str:
        name = f"rank {self.last_rank}"
        return "scheduler" if self.pids[name] == self.pids["scheduler"] else name

    def rpc(self, method: str, *arguments: object) -> Action:
        body = {"method": method, "args": [str(argument) for argument in arguments]}
        return lambda: call(self.port, "/collective_rpc", body)

    def fault(self, process: str, kind: str, seconds: float = STALL) -> Action:
        return self.rpc(f"arm_{process}_fault", kind, seconds, "step")


@dataclass(kw_only=True)
class Stage(Run):
    binary: str
    engine: Engine
    rng: random.Random
    # In seconds.
    step: float = 0
    prompt_token: float = 0

    @contextmanager
    def watching(self, slos: dict[str, float], warm_up: int = 2, calm: int = 2) -> Iterator[Traffic]:
        command = [self.binary, "watch", "--port=0", f"--listen={self.engine.address}"]
        command += [f"--slo={name}<{limit * 1e3:.3f}ms@99%" for name, limit in slos.items()]
        with tempfile.NamedTemporaryFile("r") as log:
            process = subprocess.Popen(command, stderr=log)
            try:
                while not ("listening on" in (text := Path(log.name).read_text()) and " ready" in text):
                    assert process.poll() is None, text
                    time.sleep(0.02)
                traffic = Traffic(self.engine.port, int(re.findall(r"listening on \S+:(\d+)", text)[0]), self.rng)
                # The frontend reconnects by itself, and is known to have done so once a request has been seen.
                probe = traffic.request(8, 1)
                probe_id = traffic.staged.pop()
                while "outcome" not in call(traffic.monitor_port, f"/debug/requests/{probe_id}"):
                    time.sleep(0.2)
                    probe()
                traffic.calmly(warm_up)
                yield traffic
                self.end(traffic, calm)
            finally:
                process.terminate()
                process.wait()

    def decoding_through(self, traffic: Traffic, *faults: Action) -> None:
        """Three requests decode while each of the faults happens in turn."""
        requests = [traffic.request(8, 30 + 20 * len(faults)) for _ in range(3)]
        together([*requests, after(15 * self.step, *faults)])

    def needs_two_ranks(self) -> None:
        if not self.engine.last_rank:
            raise CannotStage("this engine has one rank")


INCIDENTS: list[Incident[Stage]] = []


@incident(INCIDENTS, "gc")
def gc_in_the_scheduler(stage: Stage) -> None:
    stage.names = {"process": "scheduler"}
    with stage.watching({"itl": STALL_SLO}) as traffic:
        stage.decoding_through(traffic, stage.engine.fault("engine", "gc"))


@incident(INCIDENTS, "gc")
def gc_in_a_worker_with_no_baseline(stage: Stage) -> None:
    stage.names = {"process": stage.engine.worker}
    with stage.watching({"ttft": STALL_SLO}, warm_up=0) as traffic:
        stage.engine.fault("worker", "gc")()
        together([traffic.request(8, 4) for _ in range(3)])


@incident(INCIDENTS, "paused")
def paused_worker(stage: Stage) -> None:
    stage.names = {"process": stage.engine.worker}
    with stage.watching({"itl": STALL_SLO}) as traffic:
        stage.decoding_through(traffic, pause(stage.engine.pids[stage.engine.worker], STALL))


@incident(INCIDENTS, "paused")
def scheduler_paused_while_idle(stage: Stage) -> None:
    stage.names = {"process": "scheduler"}
    with stage.watching({"ttft": STALL_SLO}) as traffic:
        together([pause(stage.engine.pids["scheduler"], STALL), *(after(0.2, traffic.request(8, 4)) for _ in range(3))])


@incident(INCIDENTS, "paused")
def worker_paused_again_and_again(stage: Stage) -> None:
    stage.names = {"process": stage.engine.worker}
    with stage.watching({"tpot": 1.6 * stage.step}) as traffic:
        stops = [pause(stage.engine.pids[stage.engine.worker], 0.1)] * round(40 * stage.step / 0.03)
        together([*(traffic.request(8, 30) for _ in range(3)), after(0.03, *stops)])


@incident(INCIDENTS, "gil")
def another_thread_holds_the_gil(stage: Stage) -> None:
    stage.names = {"process": "scheduler"}
    stage.holds = lambda record: bool(record["stack"] and record["stack"][0].endswith(" hold_gil"))
    with stage.watching({"itl": STALL_SLO}) as traffic:
        stage.decoding_through(traffic, stage.engine.fault("engine", "gil"))


@incident(INCIDENTS, "frontend")
def paused_frontend(stage: Stage) -> None:
    stage.holds = lambda record: "the frontend was paused" in record["explanation"]
    with stage.watching({"itl": STALL_SLO}) as traffic:
        stage.decoding_through(traffic, pause(stage.engine.pids["frontend"], STALL))


@incident(INCIDENTS, "gc", "paused")
def gc_and_a_pause(stage: Stage) -> None:
    with stage.watching({"itl": STALL_SLO}) as traffic:
        stopped = after(1, pause(stage.engine.pids[stage.engine.worker], 1))
        stage.decoding_through(traffic, stage.engine.fault("engine", "gc", 1), stopped)


@incident(INCIDENTS, "gc", "batch_full")
def gc_with_a_full_batch(stage: Stage) -> None:
    with stage.watching({"ttft": 25 * stage.step}) as traffic:
        running = [traffic.unscored(8, 70) for _ in range(4)]
        waiting = [after(10 * stage.step, traffic.request(8, 2)) for _ in range(3)]
        together([*running, *waiting, after(25 * stage.step, stage.engine.fault("engine", "gc", 80 * stage.step))])


@incident(INCIDENTS, "cpu_starved")
def quota(stage: Stage) -> None:
    stage.holds = lambda record: "quota" in record["explanation"]
    with stage.watching({"tpot": 2 * stage.step}) as traffic, cpu_quota(stage.engine.pids.values(), 0.2):
        together([traffic.request(8, 16) for _ in range(2)])


@incident(INCIDENTS, "cpu_starved")
def busy_neighbours(stage: Stage) -> None:
    with stage.watching({"tpot": 2 * stage.step}) as traffic, busy_loops([*os.sched_getaffinity(0)] * 8):
        together([traffic.request(8, 16) for _ in range(2)])


@incident(INCIDENTS, "grammar")
def new_grammar(stage: Stage) -> None:
    with stage.watching({"ttft": min(STALL_SLO, 8 * stage.step)}) as traffic:
        words = [f"{stage.rng.getrandbits(32):x}" for _ in range(400)]
        fields = {word: {"type": "string", "maxLength": 20 + number} for number, word in enumerate(words)}
        schema = {"type": "object", "properties": fields, "required": words}
        traffic.request(8, 2, structured_outputs={"json": json.dumps(schema)})()


@incident(INCIDENTS, "compile")
def first_logprobs(stage: Stage) -> None:
    if stage.engine.has_compiled:
        raise CannotStage("the engine compiles this only once")
    stage.engine.has_compiled = True
    with stage.watching({"ttft": STALL_SLO}) as traffic:
        traffic.request(8, 2, logprobs=2)()


@incident(INCIDENTS, "kv_transfer")
def slow_kv_transfer(stage: Stage) -> None:
    with stage.watching({"ttft": STALL_SLO}) as traffic:
        transfer = {"tokens": 192, "seconds": STALL}
        together([traffic.request(200, 2, kv_transfer_params=transfer) for _ in range(2)])


@incident(INCIDENTS, "cache_miss")
def changed_prefix(stage: Stage) -> None:
    header = stage.rng.randint(5, 40)
    stage.holds = lambda record: (
        record["cache"]["reason"] == "changed" and 0 <= record["cache"]["at_token"] - header <= 1
    )
    with stage.watching({"ttft": 300 * stage.prompt_token}) as traffic:
        traffic.change_prefix(traffic.tokens(header), traffic.tokens(800), turns=3)


@incident(INCIDENTS, "cache_miss")
def evicted_prefix(stage: Stage) -> None:
    stage.holds = lambda record: bool(record["cache"]["reason"] == "evicted")
    with stage.watching({"ttft": 300 * stage.prompt_token}) as traffic:
        traffic.revisit([traffic.tokens(900) for _ in range(2)])


@incident(INCIDENTS, "long_prompt")
def long_prompt(stage: Stage) -> None:
    with stage.watching({"ttft": 300 * stage.prompt_token}) as traffic:
        traffic.in_turn(3, 900, 2)


@incident(INCIDENTS, "other_prompts")
def prompt_stalls_decodes(stage: Stage) -> None:
    with stage.watching({"itl": 300 * stage.prompt_token}) as traffic:
        stage.decoding_through(traffic, traffic.unscored(800, 1))


@incident(INCIDENTS, "batch_full")
def full_batch(stage: Stage) -> None:
    stage.holds = lambda record: "--max-num-seqs (now 4)" in record["remedies"][0]
    with stage.watching({"ttft": 20 * stage.step}) as traffic:
        together([traffic.request(8, 40) for _ in range(12)])


@incident(INCIDENTS, "slow_steps")
def sleep_in_the_scheduler(stage: Stage) -> None:
    stage.holds = lambda record: bool(record["stack"] and record["stack"][0].endswith(" sleep"))
    with stage.watching({"itl": STALL_SLO}) as traffic:
        stage.decoding_through(traffic, stage.engine.fault("engine", "sleep"))


@incident(INCIDENTS, "slow_rank")
def slow_rank(stage: Stage) -> None:
    stage.needs_two_ranks()
    stage.names = {"rank": 1, "phase": "mlp"}
    with stage.watching({"tpot": 3 * stage.step}) as traffic:
        stage.engine.rpc("delay_mlp", 1, 5 * stage.step)()
        together([traffic.request(8, 16) for _ in range(3)])
        stage.engine.rpc("delay_mlp", 1, 0)()


@incident(INCIDENTS, "slow_rank")
def rank_starts_late(stage: Stage) -> None:
    stage.needs_two_ranks()
    stage.names = {"rank": 1, "phase": "barrier"}
    with stage.watching({"tpot": 3 * stage.step}) as traffic:
        stage.engine.rpc("delay_start", 1, 5 * stage.step)()
        together([traffic.request(8, 16) for _ in range(3)])
        stage.engine.rpc("delay_start", 1, 0)()


# This ends the engine, so it comes last and runs once.
@incident(INCIDENTS, "failed")
def worker_killed(stage: Stage) -> None:
    def ignoring_errors(send: Action) -> Action:
        def act() -> None:
            with suppress(OSError, ValueError, http.client.HTTPException):
                send()

        return act

    stage.names = {"rank": stage.engine.last_rank} if stage.engine.worker != "scheduler" else {}
    with stage.watching({"itl": STALL_SLO}, calm=0) as traffic:
        kill = after(15 * stage.step, lambda: os.kill(stage.engine.pids[stage.engine.worker], signal.SIGKILL))
        together([*(ignoring_errors(traffic.request(8, 200)) for _ in range(3)), kill])


def measure_speed(binary: str, engine: Engine) -> tuple[float, float]:
    """The seconds of a decode step with a full batch, and of a prompt token."""
    stage = Stage(binary=binary, engine=engine, rng=random.Random(0))
    with stage.watching({}, warm_up=1, calm=0) as traffic:
        traffic.in_turn(3, 900, 2)
        together([traffic.request(8, ANSWER) for _ in range(4)])
    step = statistics.median(record["parts"]["decode"] / (ANSWER - 1) for record in stage.staged[3:])
    prompt_token = statistics.median(record["parts"]["prefill"] / 900 for record in stage.staged[:3])
    return step / 1e9, prompt_token / 1e9


def stage_all(table: Table, arguments: argparse.Namespace, engine: Engine) -> None:
    step, prompt_token = measure_speed(arguments.binary, engine)
    table.note(f"A decode step takes {step * 1e3:.1f} ms, and a prompt token {prompt_token * 1e3:.2f} ms.")
    for each in chosen(INCIDENTS, arguments):
        for run in range(1 if arguments.quick or each is INCIDENTS[-1] else arguments.runs):
            rng = random.Random(f"{each.name} {run}")
            table.run(
                each, Stage(binary=arguments.binary, engine=engine, rng=rng, step=step, prompt_token=prompt_token)
            )
