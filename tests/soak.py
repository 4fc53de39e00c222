#!/usr/bin/env python3
"""Soaks a server on loopback with cancellations, slow readers, bad requests, overload and rank panics.

It passes if every answer equals an undisturbed server's, every request is counted exactly once, all pages and
slots end up free, and memory stays flat. It needs Linux and only the standard library.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Body = dict[str, Any]

MODEL = Path(__file__).parent / "fixtures/qwen3_5_text"
MAX_TOKENS = 24
TIMEOUT_SECONDS = 120
# A pool this small makes requests wait for pages, and this many clients overflow the queue.
SIZES = ["--tp=2", "--threads=1", "--max-batch=16", "--max-queue=24", "--kv-tokens=256", "--step-tokens=64"]
CLIENTS = 48
ALLOWED_GROWTH = 1.10


@dataclass
class Server:
    port: int
    process: subprocess.Popen[bytes]

    async def send(self, path: str, body: Body | None = None) -> tuple[int, asyncio.StreamReader, asyncio.StreamWriter]:
        """HTTP/1.0, so that the body is simply the rest of the connection."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        text = json.dumps(body) if body else ""
        writer.write(
            f"{'POST' if body else 'GET'} {path} HTTP/1.0\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
        )
        return int((await reader.readuntil(b"\r\n\r\n")).split()[1]), reader, writer

    async def fetch(self, path: str, body: Body | None = None) -> str:
        _, reader, writer = await self.send(path, body)
        text = await reader.read()
        writer.close()
        return text.decode()

    async def metrics(self) -> dict[str, float]:
        series = re.findall(r"^stepwatch_(.+) (\S+)$", await self.fetch("/metrics"), re.MULTILINE)
        return {name: float(value) for name, value in series}

    def resident_mib(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmRSS:")[2].split()[0]) / 1024


@contextmanager
def serving(binary: str, flags: list[str]) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile("r") as log:
        process = subprocess.Popen([binary, "serve", f"--model={MODEL}", "--port=0", *SIZES, *flags], stderr=log)
        try:
            while "ready after" not in (text := Path(log.name).read_text()):
                assert process.poll() is None, text
                time.sleep(0.05)
            yield Server(int(re.findall(r"listening on \S+:(\d+)", text)[0]), process)
            process.terminate()
            assert process.wait(TIMEOUT_SECONDS) == 0
        except BaseException:
            print("The end of the server's log:", Path(log.name).read_text()[-3000:], sep="\n")
            raise
        finally:
            process.kill()


@dataclass
class Soak:
    server: Server
    answers: list[tuple[Body, list[int]]]
    dice: random.Random
    seen: Counter[str] = field(default_factory=Counter)
    memory: list[float] = field(default_factory=list)

    async def client(self, numbers: Iterator[int], total: int) -> None:
        for number in numbers:
            outcome = await asyncio.wait_for(self.request(), TIMEOUT_SECONDS)
            self.seen[outcome] += 1
            if outcome == "rejected":
                await asyncio.sleep(self.dice.random())
            if number % (total // 100) == 0:
                self.memory.append(self.server.resident_mib())
            if number % (total // 10) == 0:
                print(f"{number:>7} requests, {self.server.resident_mib():.1f} MiB", flush=True)

    async def request(self) -> str:
        body, answer = self.dice.choice(self.answers)
        manner = self.dice.choices(["whole", "streamed", "slow", "abandoned", "invalid"], [30, 40, 5, 20, 5])[0]
        length = self.dice.randint(1, MAX_TOKENS)
        body = body | {"max_tokens": length, "stream": manner != "whole", "top_p": 2 if manner == "invalid" else 1}
        status, reader, writer = await self.server.send("/v1/completions", body)
        try:
            if status != 200:
                assert status == (400 if manner == "invalid" else 429), await reader.read()
                return "invalid" if status == 400 else "rejected"
            assert manner != "invalid"
            if manner == "abandoned":
                for _ in range(self.dice.randrange(length)):
                    await reader.readline()
                return "abandoned"
            if manner == "slow":
                await asyncio.sleep(self.dice.random())
            text = (await reader.read()).decode()
            chunks = [text] if manner == "whole" else re.findall(r"^data: (\{.*)$", text, re.MULTILINE)
            tokens = [token for chunk in chunks for token in json.loads(chunk)["choices"][0]["token_ids"]]
            assert tokens == answer[:length], text
            return "answered"
        finally:
            writer.close()

    async def check(self, requests: int, panics: int) -> None:
        gauges = ["requests_running", "requests_waiting", "kv_cache_usage_ratio", "state_slots_usage_ratio"]
        await asyncio.sleep(2)
        metrics = await self.server.metrics()
        outcomes = ["stop", "length", "cancelled", "rejected", "invalid", "error"]
        counted = {outcome: int(metrics[f'requests_total{{outcome="{outcome}"}}']) for outcome in outcomes}
        early, late = statistics.median(self.memory[25:50]), statistics.median(self.memory[75:])
        print(f"clients saw    {dict(self.seen)}\nserver counted {counted}")
        print(f"{metrics['rank_restarts_total']:.0f} restarts, {metrics['preemptions_total']:.0f} preemptions")
        print(f"median resident memory: {early:.1f} MiB in the second quarter, {late:.1f} MiB in the last")

        assert sum(counted.values()) == sum(self.seen.values()) == requests
        assert (counted["invalid"], counted["rejected"]) == (self.seen["invalid"], self.seen["rejected"])
        # An abandoned request may have ended before the server saw its client leave.
        assert counted["error"] == 0 and 0 < counted["cancelled"] <= self.seen["abandoned"]
        assert metrics["rank_restarts_total"] == panics
        assert all(metrics[gauge] == 0 for gauge in gauges), {gauge: metrics[gauge] for gauge in gauges}
        assert late <= early * ALLOWED_GROWTH


async def undisturbed_answers(server: Server, dice: random.Random) -> list[tuple[Body, list[int]]]:
    """Greedy and seeded requests, some with a shared start for the prefix cache to find."""
    starts = [[dice.randrange(490) for _ in range(length)] for length in (0, 0, 16, 40)]
    answers = []
    for seed in range(200):
        prompt = dice.choice(starts) + [dice.randrange(490) for _ in range(dice.randint(1, 12))]
        body = {"prompt": prompt, "temperature": seed % 2, "seed": seed, "return_token_ids": True}
        answer = json.loads(await server.fetch("/v1/completions", body | {"max_tokens": MAX_TOKENS}))
        answers.append((body, answer["choices"][0]["token_ids"]))
    return answers


async def main(binary: str, requests: int, seed: int) -> None:
    dice, started = random.Random(seed), time.monotonic()
    with serving(binary, []) as server:
        answers = await undisturbed_answers(server, dice)
    # The run takes more steps than half its requests, so every one of these faults is triggered.
    steps = range(100, requests // 2, 500)
    faults = [f"--inject=panic,rank={index % 2},step={step}" for index, step in enumerate(steps)]
    with serving(binary, [*faults, f"--max-restarts={len(faults)}"]) as server:
        soak, numbers = Soak(server, answers, dice), iter(range(1, requests + 1))
        await asyncio.gather(*(soak.client(numbers, requests) for _ in range(CLIENTS)))
        await soak.check(requests, len(faults))
    print(f"passed in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the stepwatch binary, best built with --release")
    parser.add_argument("--requests", type=int, default=100_000, help="at least 1000")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.requests < 1000:
        parser.error("--requests must be at least 1000")
    asyncio.run(main(arguments.binary, arguments.requests, arguments.seed))
