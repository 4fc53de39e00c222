#!/usr/bin/env python3
"""Checks `stepwatch whatif` by making each change for real and sending the same traffic again.

    benches/whatif.py target/release/stepwatch [--vllm | --steady] [--seed N] [--keep DIR]

Each scenario is recorded once, with open-loop traffic of Poisson arrivals and log-normal lengths. Its rate and its SLOs
are multiples of the engine's own speeds, which are measured first. Each of its changes, and the one that `whatif` ranks
first, is then predicted from that record and run on fresh servers. The unchanged settings are run again last, which shows
how far two real runs differ. The model is a small Llama with random weights,
on one thread. With --vllm the engine is the real vLLM, from an environment that is set up as in tests/vllm/run.

A shared machine's speed drifts from run to run, and a queue magnifies that. --steady adds a fixed delay to every step,
which is most of a decode step, so that what is left of an error is the replay's.
"""

import argparse
import http.client
import json
import math
import os
import random
import re
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

MODEL = Path(__file__).parent / "shapes/small-llama"
START_SECONDS = 900
VOCABULARY = 480
STEADY_DELAY = "slow,rank=0,phase=lm_head,us=8000"
# With that delay, a run has this share of the requests.
STEADY_SHARE = 0.25
LATENCIES = ("ttft", "tpot", "e2e")
VLLM_FLAGS = [
    "--load-format=dummy",
    f"--tokenizer={Path(__file__).parent.parent}/tests/fixtures/llama",
    "--dtype=float32",
    "--enforce-eager",
    "--max-model-len=1024",
    "--block-size=32",
    "--kv-cache-memory-bytes=500000000",
    '--kernel-config={"enable_jit_warmup":false}',
]
VLLM_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}

Settings = dict[str, Any]


@dataclass
class Scenario:
    name: str
    prompt: int
    answer: int
    # The offered work, over what the engine can do one request at a time.
    load: float
    # In the times of a mean prompt alone, and of a decode step of one row.
    ttft: float
    tpot: float
    settings: Settings
    changes: list[Settings]
    requests: int = 300
    shared_prefix: int = 0


OWN = [
    Scenario(
        "chat",
        prompt=32,
        answer=48,
        load=1.8,
        ttft=16,
        tpot=5,
        settings={"max-batch": 2},
        changes=[{"max-batch": 4}, {"max-batch": 16}, {"replicas": 2}, {"rate": 0.5}],
    ),
    Scenario(
        "documents",
        prompt=200,
        answer=24,
        load=0.8,
        ttft=5,
        tpot=5,
        settings={"max-batch": 16},
        changes=[{"step-tokens": 32}, {"hold-slos": True}, {"replicas": 2}, {"rate": 1.3}],
        requests=120,
    ),
    Scenario(
        "small cache",
        prompt=64,
        answer=64,
        load=1.8,
        ttft=10,
        tpot=5,
        settings={"kv-tokens": 384},
        changes=[{"kv-tokens": 768}, {"kv-tokens": 4096}, {"rate": 0.6}],
    ),
    Scenario(
        "shared prefix",
        prompt=32,
        answer=32,
        load=1.5,
        ttft=8,
        tpot=5,
        settings={"max-batch": 16},
        changes=[{"max-batch": 2}, {"rate": 1.6}],
        shared_prefix=128,
    ),
]
VLLM = [
    Scenario(
        "vLLM",
        prompt=24,
        answer=12,
        load=2.2,
        ttft=8,
        tpot=5,
        settings={"max-num-seqs": 2, "max-num-batched-tokens": 1024},
        changes=[{"max-num-seqs": 4}, {"max-num-seqs": 16}, {"rate": 0.6}],
        requests=40,
    ),
]


@dataclass
class Request:
    seconds: float
    prompt: list[int]
    answer: int


def complete(port: int, prompt: list[int], answer: int) -> float:
    """How many seconds it took."""
    body = {"prompt": prompt, "max_tokens": answer, "ignore_eos": True, "temperature": 0}
    started = time.monotonic()
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=START_SECONDS)
    connection.request("POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"})
    response = connection.getresponse()
    assert response.status == 200, response.read()
    response.read()
    connection.close()
    return time.monotonic() - started


def is_healthy(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=START_SECONDS)
    with suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def random_tokens(rng: random.Random, count: int) -> list[int]:
    return [rng.randrange(3, VOCABULARY) for _ in range(count)]


def traffic(scenario: Scenario, rate: float, seed: int) -> list[Request]:
    rng = random.Random(f"{scenario.name} {seed}")

    def length(mean: int) -> int:
        return min(max(2, round(rng.lognormvariate(math.log(mean) - 0.18, 0.6))), 2 * mean + 48)

    prefix = random_tokens(rng, scenario.shared_prefix)
    requests = []
    seconds = 0.0
    for _ in range(scenario.requests):
        seconds += rng.expovariate(rate)
        requests.append(Request(seconds, prefix + random_tokens(rng, length(scenario.prompt)), length(scenario.answer)))
    return requests


@dataclass
class Bench:
    binary: str
    is_vllm: bool
    is_steady: bool
    folder: Path
    seed: int

    @contextmanager
    def server(self, settings: Settings, monitoring: list[str]) -> Iterator[int]:
        """One replica, and its port."""
        port = free_port()
        flags = [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in settings.items()]
        if self.is_vllm:
            watch = ["watch", "--port=0", f"--listen=127.0.0.1:{free_port()}", *monitoring]
            arguments = [*watch, "--", "vllm", "serve", str(MODEL), "--host=127.0.0.1", *VLLM_FLAGS]
        else:
            arguments = [
                "serve",
                f"--model={MODEL}",
                "--random-weights",
                "--device=cpu",
                "--threads=1",
                "--speculate=off",
                *monitoring,
            ]
            arguments += [f"--inject={STEADY_DELAY}"] * self.is_steady
        log = self.folder / "server.log"
        with log.open("a") as output:
            command = [self.binary, *arguments, f"--port={port}", *flags]
            # Linux shares the cores among sessions first, so replicas in one session would split one share.
            env = os.environ | VLLM_ENVIRONMENT
            process = subprocess.Popen(command, stdout=output, stderr=output, env=env, start_new_session=True)
        try:
            while not is_healthy(port):
                assert process.poll() is None, log.read_text()[-4000:]
                time.sleep(0.2)
            complete(port, [3, 4, 5], 8)
            yield port
        finally:
            process.terminate()
            process.wait()

    def speeds(self, prompts: set[int]) -> tuple[dict[int, float], float]:
        """The seconds that a lone request takes for each of `prompts`, and then for each token."""
        rng = random.Random(0)
        with self.server({}, []) as port:

            def median(prompt: int, answer: int) -> float:
                return statistics.median(complete(port, random_tokens(rng, prompt), answer) for _ in range(5))

            return {prompt: median(prompt, 1) for prompt in prompts}, (median(16, 25) - median(16, 1)) / 24

    def run(self, name: str, settings: Settings, slos: str, requests: list[Request]) -> list[str]:
        """Sends the traffic to the replicas in turn, and gives the flags that read its record."""
        settings = dict(settings)
        replicas = settings.pop("replicas", 1)
        rate = settings.pop("rate", 1)
        record = self.folder / re.sub(r"\W+", "-", name)
        with ExitStack() as stack:
            monitoring = [f"--record={record}", f"--slo={slos}"]
            ports = [stack.enter_context(self.server(settings, [*monitoring, f"--name={n}"])) for n in range(replicas)]
            time.sleep(0.05)
            since = time.time()
            with ThreadPoolExecutor(len(requests)) as pool:
                answers = []
                for index, request in enumerate(requests):
                    time.sleep(max(0, since + request.seconds / rate - time.time()))
                    answers.append(pool.submit(complete, ports[index % replicas], request.prompt, request.answer))
                for answer in answers:
                    answer.result()
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(since)) + f"{since % 1:.6f}Z"[1:]
        return [f"--record={record}", f"--since={stamp}"]

    def whatif(self, source: list[str], change: Settings) -> Any:
        assignments = [f"--set={flag}={str(value).lower()}" for flag, value in change.items()]
        return json.loads(subprocess.check_output([self.binary, "whatif", "--json", *source, *assignments]))

    def measure(self, scenario: Scenario, prefill: float, decode: float) -> dict[str, Any]:
        """Runs the scenario and its changes, and says where their records are."""
        requests = traffic(scenario, scenario.load / (prefill + scenario.answer * decode), self.seed)
        requests = requests[: round(STEADY_SHARE * len(requests))] if self.is_steady else requests
        slos = f"ttft<{1e3 * scenario.ttft * prefill:.0f}ms@90%,tpot<{1e3 * scenario.tpot * decode:.1f}ms@90%"
        source = self.run(scenario.name, scenario.settings, slos, requests)
        first = self.whatif(source, {})["changed"]["set"]
        # More replicas than cores would slow each other down.
        is_runnable = first and first.get("replicas", 1) <= (os.cpu_count() or 1)
        changes = scenario.changes + ([first] if is_runnable and first not in scenario.changes else [])
        runs = [
            (change, self.run(f"{scenario.name} {change}", scenario.settings | change, slos, requests))
            for change in changes
        ]
        again = self.run(f"{scenario.name} again", scenario.settings, slos, requests)
        return {"scenario": asdict(scenario), "slos": slos, "source": source, "runs": runs, "again": again}

    def report(self, measured: dict[str, Any]) -> None:
        search = self.whatif(measured["source"], {})
        recorded, simulated = (search[key]["goodput"] for key in ("recorded", "simulated"))
        scenario = measured["scenario"]
        print(
            f"{scenario['name']}, {scenario['settings']}, {measured['slos']}, {search['requests']} requests:", end=" "
        )
        print(f"recorded {recorded:.0%}, simulated {simulated:.0%}, {errors(search['simulated'], search['recorded'])}")
        again = self.whatif(measured["again"], {"replicas": 1})["recorded"]
        print(f"  run again: {again['goodput']:.0%}, from which the record is {errors(search['recorded'], again)}")
        goodputs = []
        for change, source in measured["runs"]:
            predicted = self.whatif(measured["source"], change)["changed"]
            afterwards = self.whatif(source, {"replicas": change.get("replicas", 1)})
            real = afterwards["recorded"]
            goodputs.append((change, real["goodput"]))
            expected = f"{predicted['goodput']:.0%} ({100 * predicted['low']:.0f} to {100 * predicted['high']:.0f})"
            print(f"  {change}: predicted {expected}, real {real['goodput']:.0%}, {errors(predicted, real)}")
            print(f"    with that run's own step costs: {errors(afterwards['simulated'], real)}")
        first = search["changed"]["set"]
        best = max(goodput for change, goodput in goodputs if "rate" not in change)
        real_first = next((f"{goodput:.0%}" for change, goodput in goodputs if change == first), "not run")
        print(
            f"  ranked first: {first or 'nothing'}, really {real_first}; the best that was run had {best:.0%}",
            flush=True,
        )


def errors(predicted: dict[str, float], real: dict[str, float]) -> str:
    """Those of the median latencies."""
    return ", ".join(f"{name} {predicted[f'{name}_p50_ns'] / real[f'{name}_p50_ns'] - 1:+.0%}" for name in LATENCIES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--vllm", action="store_true")
    parser.add_argument("--steady", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the records; those that are there are not run again")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        bench = Bench(arguments.binary, arguments.vllm, arguments.steady, folder, arguments.seed)
        bench.folder.mkdir(exist_ok=True)
        scenarios = VLLM if arguments.vllm else OWN
        speeds = None
        for scenario in scenarios:
            kept = bench.folder / f"{scenario.name}.json"
            if not kept.exists():
                prefill, decode = speeds = speeds or bench.speeds({scenario.prompt for scenario in scenarios})
                kept.write_text(json.dumps(bench.measure(scenario, prefill[scenario.prompt], decode)))
            bench.report(json.loads(kept.read_text()))


if __name__ == "__main__":
    main()
