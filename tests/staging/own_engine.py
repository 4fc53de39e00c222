"""Incidents on `stepwatch serve`, each on a new server. Only a rank's delay, panic or hang is injected."""

import argparse
import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .scoring import Incident, Run, Table, chosen, incident
from .traffic import ANSWER, Traffic, after, busy_loops, cpu_quota, pause, together

ROOT = Path(__file__).parent.parent.parent
SMALL_LLAMA = ROOT / "benches/shapes/small-llama"
FIXTURES = ROOT / "tests/fixtures"
LAYERS = 6
# Random weights repeat themselves when greedy. At this temperature drafts fail, so an answer takes a step for each token.
RANDOM_TOKENS = 100
# Each warm-up request takes one prefill step, and one decode step for each further token.
WARM_UP_REQUESTS = 3
WARM_UP_STEPS = WARM_UP_REQUESTS * ANSWER


@dataclass(kw_only=True)
class Stage(Run):
    """`size` is 1 or 2, and times are in seconds on one thread."""

    binary: str
    rng: random.Random
    size: int = 1
    step: float = 0
    prompt_token: float = 0
    pid: int = 0

    @contextmanager
    def serving(
        self,
        slos: dict[str, float],
        *flags: str,
        model: Path = SMALL_LLAMA,
        warm_up: int = WARM_UP_REQUESTS,
        calm: int = 2,
    ) -> Iterator[Traffic]:
        """A server that has had `warm_up` calm requests, and that gets `calm` more after the incident."""
        command = [self.binary, "serve", f"--model={model}", "--random-weights", "--port=0", "--threads=1", *flags]
        command += ["--device=cpu", *(f"--slo={name}<{limit * 1e3:.3f}ms@99%" for name, limit in slos.items())]
        with tempfile.NamedTemporaryFile("r") as log:
            process = subprocess.Popen(command, stderr=log)
            self.pid = process.pid
            try:
                while "ready after" not in (text := Path(log.name).read_text()):
                    assert process.poll() is None, text
                    time.sleep(0.02)
                port = int(re.findall(r"listening on \S+:(\d+)", text)[0])
                traffic = Traffic(port, port, self.rng, RANDOM_TOKENS)
                traffic.calmly(warm_up)
                yield traffic
                self.end(traffic, calm)
            finally:
                process.terminate()
                process.wait()

    def about(self, value: int) -> int:
        """`value` times the size, give or take a fifth."""
        return round(value * self.size * self.rng.uniform(0.8, 1.2))

    def delay(self, rank: int, phase: str, steps: float, first: int = WARM_UP_STEPS) -> str:
        """Makes a rank spend this many more steps' time in each step from the `first` on."""
        micros = round(steps * self.step * 1e6 / (1 if phase == "lm_head" else LAYERS))
        return f"--inject=slow,rank={rank},phase={phase},us={micros},first={first}"

    def thread_of(self, rank: int) -> int:
        threads = Path(f"/proc/{self.pid}/task").iterdir()
        return next(int(thread.name) for thread in threads if (thread / "comm").read_text() == f"rank-{rank}\n")


INCIDENTS: list[Incident[Stage]] = []


@incident(INCIDENTS, "long_prompt")
def long_prompt(stage: Stage) -> None:
    with stage.serving({"ttft": 100 * stage.prompt_token}) as traffic:
        for _ in range(6):
            traffic.in_turn(1, stage.about(350), 2)


@incident(INCIDENTS, "long_answer")
def long_answer(stage: Stage) -> None:
    with stage.serving({"e2e": 45 * stage.step}) as traffic:
        for _ in range(4):
            traffic.in_turn(1, 8, stage.about(120))


@incident(INCIDENTS, "long_answer")
def long_drafted_answer(stage: Stage) -> None:
    with stage.serving({"e2e": 45 * stage.step}) as traffic:
        traffic.temperature = 0
        traffic.in_turn(4, 8, stage.about(400))


@incident(INCIDENTS, "other_prompts")
def prompt_stalls_decodes(stage: Stage) -> None:
    with stage.serving({"itl": 100 * stage.prompt_token}) as traffic:
        for _ in range(2):
            decodes = [traffic.request(8, 60) for _ in range(3)]
            together([*decodes, after(20 * stage.step, traffic.request(stage.about(300), 1))])


@incident(INCIDENTS, "other_prompts")
def prompt_delays_arrivals(stage: Stage) -> None:
    with stage.serving({"ttft": 100 * stage.prompt_token}) as traffic:
        for _ in range(2):
            arrivals = [after(40 * stage.prompt_token, traffic.request(8, 2)) for _ in range(3)]
            together([traffic.unscored(stage.about(400), 1), *arrivals])


@incident(INCIDENTS, "batch_full")
def full_batch(stage: Stage) -> None:
    with stage.serving({"ttft": 25 * stage.step}, f"--max-batch={stage.size}") as traffic:
        together([traffic.request(8, stage.rng.randint(35, 45)) for _ in range(7 * stage.size)])


@incident(INCIDENTS, "kv_full")
def small_kv_cache(stage: Stage) -> None:
    slos = {"ttft": 40 * stage.step, "itl": 40 * stage.step}
    with stage.serving(slos, f"--kv-tokens={96 * stage.size}", "--no-prefix-cache") as traffic:
        together([traffic.request(20, stage.rng.randint(50, 70)) for _ in range(7 * stage.size)])


@incident(INCIDENTS, "heavy_steps")
def many_rows(stage: Stage) -> None:
    with stage.serving({"tpot": 2.5 * stage.step}) as traffic:
        together([traffic.request(2, 40) for _ in range(stage.about(32))])


@incident(INCIDENTS, "heavy_steps")
def many_drafted_rows(stage: Stage) -> None:
    with stage.serving({"tpot": 2.5 * stage.step}) as traffic:
        traffic.temperature = 0
        together([traffic.request(2, 40) for _ in range(stage.about(32))])


@incident(INCIDENTS, "slow_rank")
def slow_rank(stage: Stage) -> None:
    stage.names = {"rank": stage.rng.randrange(2), "phase": stage.rng.choice(["mlp", "full_attn", "lm_head"])}
    delay = stage.delay(stage.names["rank"], stage.names["phase"], 4 * stage.size)
    with stage.serving({"tpot": 3 * stage.step}, "--tp=2", delay, calm=0) as traffic:
        traffic.in_turn(6)


@incident(INCIDENTS, "slow_steps")
def all_ranks_slow(stage: Stage) -> None:
    stage.names = {"phase": stage.rng.choice(["mlp", "full_attn", "lm_head"])}
    delays = [stage.delay(rank, stage.names["phase"], 5) for rank in range(stage.size)]
    with stage.serving({"tpot": 3 * stage.step}, f"--tp={stage.size}", *delays, calm=0) as traffic:
        traffic.in_turn(5)


@incident(INCIDENTS, "cpu_starved")
def busy_neighbours(stage: Stage) -> None:
    cores = [*os.sched_getaffinity(0)] * 3 * stage.size
    with stage.serving({"tpot": 2 * stage.step}) as traffic, busy_loops(cores):
        traffic.in_turn(5)


@incident(INCIDENTS, "cpu_starved")
def starved_rank(stage: Stage) -> None:
    stage.names = {"rank": stage.rng.randrange(2)}
    cores = sorted(os.sched_getaffinity(0))
    with stage.serving({"tpot": 2 * stage.step}, "--tp=2", calm=0) as traffic:
        for rank in range(2):
            os.sched_setaffinity(stage.thread_of(rank), {cores[rank]})
        with busy_loops([cores[stage.names["rank"]]] * 4 * stage.size):
            traffic.in_turn(5)


@incident(INCIDENTS, "cpu_starved")
def quota(stage: Stage) -> None:
    with stage.serving({"tpot": 2 * stage.step}) as traffic, cpu_quota([stage.pid], 0.2 / stage.size):
        traffic.in_turn(4)


@incident(INCIDENTS, "paused")
def paused_process(stage: Stage) -> None:
    with stage.serving({"itl": 0.4}, f"--tp={stage.size}") as traffic:
        together([*(traffic.request(8, 100) for _ in range(3)), after(30 * stage.step, pause(stage.pid, 0.8))])


@incident(INCIDENTS, "paused")
def paused_in_its_first_request(stage: Stage) -> None:
    with stage.serving({"e2e": 0.7 + 100 * stage.step}, warm_up=0) as traffic:
        together([traffic.request(8, 40), after(10 * stage.step, pause(stage.pid, 1 + 100 * stage.step))])


@incident(INCIDENTS, "paused", "batch_full")
def paused_with_a_full_batch(stage: Stage) -> None:
    with stage.serving({"ttft": 40 * stage.step}, "--max-batch=1") as traffic:
        waiting = [after(10 * stage.step, traffic.request(8, 2)) for _ in range(3)]
        stopped = after(30 * stage.step, pause(stage.pid, max(200 * stage.step, 0.4)))
        together([traffic.unscored(8, 200), *waiting, stopped])


@incident(INCIDENTS, "cache_miss")
def changed_prefix(stage: Stage) -> None:
    header = stage.rng.randint(5, 40)
    # One byte of a fingerprint in 256 agrees by chance.
    stage.holds = lambda record: (
        record["cache"]["reason"] == "changed" and 0 <= record["cache"]["at_token"] - header <= 1
    )
    with stage.serving({"ttft": 120 * stage.prompt_token}) as traffic:
        traffic.change_prefix(traffic.tokens(header), traffic.tokens(stage.about(350)), turns=4)


@incident(INCIDENTS, "cache_miss")
def evicted_prefix(stage: Stage) -> None:
    stage.holds = lambda record: bool(record["cache"]["reason"] == "evicted")
    with stage.serving({"ttft": 120 * stage.prompt_token}, "--kv-tokens=512") as traffic:
        traffic.revisit([traffic.tokens(400) for _ in range(3)])


@incident(INCIDENTS, "grammar")
def large_grammar(stage: Stage) -> None:
    with stage.serving({"ttft": 0.05}, model=FIXTURES / "llama") as traffic:
        for _ in range(2):
            words = [f"{stage.rng.getrandbits(128):x}" for _ in range(2000)]
            schema = {"type": "object", "properties": {word: {"type": "string"} for word in words}, "required": words}
            traffic.request(8, 1, structured_outputs={"json": schema})()


@incident(INCIDENTS, "frontend")
def slow_template(stage: Stage) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".jinja") as template:
        template.write("{% for message in messages %}{{ message.content | list | sort | first }}{% endfor %}")
        template.flush()
        with stage.serving({"ttft": 0.05}, f"--chat-template={template.name}", model=FIXTURES / "llama") as traffic:
            for _ in range(2):
                messages = [{"role": "user", "content": stage.rng.randbytes(200_000).hex()}]
                traffic.request(0, 1, "/v1/chat/completions", messages=messages)()


@incident(INCIDENTS, "regression")
def slow_from_its_start(stage: Stage) -> None:
    stage.holds = lambda record: "--inject from unset" in record["explanation"]
    slos = {"tpot": 3 * stage.step}
    with tempfile.TemporaryDirectory() as record:
        with stage.serving(slos, f"--record={record}"):
            pass
        with stage.serving(slos, f"--record={record}", stage.delay(0, "mlp", 5, first=0), warm_up=0, calm=0) as traffic:
            traffic.in_turn(5)


@incident(INCIDENTS, "restart")
def rank_panics(stage: Stage) -> None:
    fault = f"--inject=panic,rank={stage.rng.randrange(stage.size)},step={WARM_UP_STEPS + stage.rng.randint(15, 25)}"
    with stage.serving({"itl": 15 * stage.step}, f"--tp={stage.size}", fault) as traffic:
        together([traffic.request(8, 40) for _ in range(4)])


@incident(INCIDENTS, "failed")
def rank_hangs(stage: Stage) -> None:
    stage.names = {"rank": stage.rng.randrange(2)}
    fault = f"--inject=hang,rank={stage.names['rank']},step={WARM_UP_STEPS + 20}"
    with stage.serving({"itl": 0.4}, "--tp=2", "--step-timeout=1s", fault, calm=0) as traffic:
        together([traffic.request(8, 40) for _ in range(3)])


@incident(INCIDENTS, "refused")
def full_queue(stage: Stage) -> None:
    with stage.serving({"e2e": 60.0}, f"--max-batch={stage.size}", "--max-queue=0") as traffic:
        together([traffic.request(8, 60) for _ in range(8)])


def measure_speed(binary: str) -> tuple[float, float]:
    """The seconds of a lone decode step, and of a prompt token."""
    stage = Stage(binary=binary, rng=random.Random(0))
    with stage.serving({}, calm=1) as traffic:
        traffic.in_turn(3, 200, 2)
    step = statistics.median(record["parts"]["decode"] / (ANSWER - 1) for record in stage.calm)
    prompt_token = statistics.median(record["parts"]["prefill"] / 200 for record in stage.staged)
    return step / 1e9, prompt_token / 1e9


def stage_all(table: Table, arguments: argparse.Namespace) -> None:
    for index, each in enumerate(chosen(INCIDENTS, arguments)):
        # A shared machine's speed drifts, and the SLOs are set from it.
        step, prompt_token = measure_speed(arguments.binary)
        for run in range(1 if arguments.quick else arguments.runs):
            rng = random.Random(f"{each.name} {run}")
            size = 1 + (index + run) % 2
            table.run(each, Stage(binary=arguments.binary, rng=rng, size=size, step=step, prompt_token=prompt_token))
