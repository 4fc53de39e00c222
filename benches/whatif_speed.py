#!/usr/bin/env python3
"""How long `stepwatch whatif` takes over an hour of traffic.

    benches/whatif_speed.py target/release/stepwatch [--rate 10] [--engines 1]

The record is made up. Its lengths are log-normal, with means of 1,000 and 200 tokens, and its step costs are about those
of an 8B model on one GPU. At the default rate the batch is too small, so the search has changes to find.
"""

import argparse
import json
import math
import random
import resource
import subprocess
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

SECONDS = 3600
SUMS_EVERY = 5
START = 1_800_000_000
QUESTIONS: list[list[str]] = [["--set=max-batch=64"], ["--set=hold-slos"], ["--set=kv-tokens=30000"], []]

Line = dict[str, Any]


def stamp(seconds: float) -> str:
    return datetime.fromtimestamp(START + seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def shape(steps: int, rows: int, prompt_tokens: int) -> Line:
    each = {"decode_rows": rows, "prompt_tokens": prompt_tokens, "decode_context": 1100 * rows}
    each["ns"] = 8_000_000 + 25_000 * prompt_tokens + 80_000 * rows
    return {"steps": steps} | {key: steps * amount for key, amount in each.items()}


def engine_lines(engine: str, rate: float) -> Iterator[Line]:
    settings = {"max-batch": "28", "step-tokens": "2048", "kv-tokens": "400000", "hold-slos": "false"}
    description = {"name": engine, "model": "made-up", "software": "stepwatch", "settings": settings}
    yield {"type": "baseline", "engine_run": engine, "started_at": stamp(0), "engine": description}
    shapes = [shape(60, rows, 0) for rows in (8, 12, 20, 28)]
    shapes += [shape(3, rows, 128 << octave) for rows in (12, 20, 28) for octave in range(5)]
    for second in range(0, SECONDS, SUMS_EVERY):
        period = {"started_at": stamp(second), "ended_at": stamp(second + SUMS_EVERY)}
        sums = {"steps": sum(sums["steps"] for sums in shapes), "planned_ahead": 0, "kv_usage": 0, "shapes": shapes}
        yield {"type": "steps", "engine": engine} | period | sums

    rng = random.Random(engine)
    seconds = 0.0
    while (seconds := seconds + rng.expovariate(rate)) < SECONDS:
        prompt, output = (math.ceil(rng.lognormvariate(math.log(mean) - 0.32, 0.8)) for mean in (1000, 200))
        ttft_ns = round(rng.expovariate(1 / 5e8))
        missed = ["ttft"] if ttft_ns >= 5e8 else []
        request: Line = {"type": "request", "engine": engine, "outcome": "stop", "tier": "default"}
        request |= {"arrived": stamp(seconds), "prompt_tokens": prompt, "cached_tokens": 0, "output_tokens": output}
        request |= {"ttft_ns": ttft_ns, "e2e_ns": ttft_ns + 13_000_000 * output, "parts": {}, "missed": missed}
        # The explanation brings the line to the size of a real one.
        yield request | {"cause": "batch_full" if missed else None, "explanation": "x" * 700}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--rate", type=float, default=10, help="each engine's requests a second")
    parser.add_argument("--engines", type=int, default=1)
    arguments = parser.parse_args()

    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as record:
        lines: list[Line] = [{"type": "header", "format": 1, "objectives": ["ttft<500ms@99%", "tpot<30ms@99%"]}]
        lines += (line for engine in range(arguments.engines) for line in engine_lines(str(engine), arguments.rate))
        record.writelines(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
        record.flush()
        print(f"{Path(record.name).stat().st_size / 1e6:.0f} MB")
        for question in QUESTIONS:
            command = [arguments.binary, "whatif", "--json", f"--record={record.name}", *question]
            started, cpu_before = time.monotonic(), cpu_seconds()
            answer = json.loads(subprocess.check_output(command))
            took = f"{time.monotonic() - started:.1f} s, {cpu_seconds() - cpu_before:.1f} s of processor time"
            replayed = f"{answer['replayed']} of {answer['requests']} requests replayed"
            print(f"{' '.join(question) or 'the search'}: {took}, {replayed}; {answer['changed']['summary']}")


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()
