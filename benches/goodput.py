#!/usr/bin/env python3
"""Goodput on a trace with --hold-slos, against fixed values of --step-tokens.

    benches/goodput.py target/release/stepwatch TRACE.csv [--plot docs/goodput.svg]

The trace is Azure's conversation trace, with its lengths divided by 8, on one thread of a small model. A request is
good if its first token comes within 4 mean prompts' time, and its time per token is under 8 lone decode steps. Load is
the offered tokens over the prefill rate. Each round measures those speeds again, and the result is the rounds' median.
"""

import argparse
import csv
import itertools
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

MODEL = Path(__file__).parent / "shapes/small-llama"
SHRINK = 8
LOADS = (0.5, 0.7, 1.2)
POLICIES = ("--hold-slos", "--step-tokens=16", "--step-tokens=32", "--step-tokens=64", "--step-tokens=512")
COLOURS = ("#c2410c", "#94a3b8", "#64748b", "#475569", "#1d4ed8")


def bench(binary: str, *flags: str) -> Any:
    subject = [f"--model={MODEL}", "--random-weights", "--device=cpu", "--threads=1"]
    command = [binary, "bench", "--json", "--log-level=error", *subject, *flags]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)[0]


def plot(goodputs: dict[str, list[float]]) -> str:
    def x(load: float) -> float:
        return 60 + 340 * (load - LOADS[0]) / (LOADS[-1] - LOADS[0])

    def y(share: float) -> float:
        return 230 - 200 * share

    def text(left: float, top: float, words: str, style: str = "") -> str:
        return f'<text x="{left:.0f}" y="{top:.0f}" {style}>{words}</text>'

    parts = ['<rect width="560" height="270" fill="white"/>', text(60, 16, "Requests within their SLOs")]
    parts += [text(x(load) - 22, 254, f"load {load}") for load in LOADS]
    for share in (0, 0.25, 0.5, 0.75, 1):
        parts += [f'<path d="M60 {y(share)}H400" stroke="#e2e8f0"/>', text(16, y(share) + 4, f"{share:.0%}")]
    for index, ((policy, shares), colour) in enumerate(zip(goodputs.items(), COLOURS, strict=True)):
        points = " ".join(f"{x(load):.0f},{y(share):.0f}" for load, share in zip(LOADS, shares, strict=True))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(text(420, 50 + 20 * index, policy, f'fill="{colour}"'))
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="560" height="270" font-family="sans-serif" font-size="12">'
    return "\n".join([head, *parts, "</svg>\n"])


def replay_all(binary: str, trace: Path, requests: int) -> dict[tuple[str, float], float]:
    """One round's goodput, by policy and load."""
    with trace.open(newline="") as file:
        rows = list(itertools.islice(csv.DictReader(file), requests))
    prompt = statistics.mean(int(row["ContextTokens"]) for row in rows) / SHRINK
    answer = statistics.mean(int(row["GeneratedTokens"]) for row in rows) / SHRINK
    alone = bench(binary, "--batch=1", f"--prompt-len={round(prompt)}")
    prefill_rate = alone["prefill_tokens_per_second"]
    slos = f"ttft<{4e3 * prompt / prefill_rate:.1f}ms@90%,tpot<{8e-6 * alone['step_p50_ns']:.1f}ms@90%"
    replay = [f"--trace={trace}", f"--requests={len(rows)}", f"--shrink={SHRINK}", f"--slo={slos}"]

    print(slos)
    goodputs = {}
    for load, policy in itertools.product(LOADS, POLICIES):
        result = bench(binary, *replay, f"--rate={load * prefill_rate / (prompt + answer)}", policy)
        goodputs[policy, load] = result["goodput"]
        print(f"load {load}, {policy}: {result['goodput']:.0%} good, {result['tokens_per_second']:.0f} tokens a second")
    return goodputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("trace", type=Path)
    parser.add_argument("--requests", type=int, default=120)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()

    rounds = [replay_all(arguments.binary, arguments.trace, arguments.requests) for _ in range(arguments.rounds)]
    medians = {
        policy: [statistics.median(goodputs[policy, load] for goodputs in rounds) for load in LOADS]
        for policy in POLICIES
    }
    for policy, shares in medians.items():
        print(f"median, {policy}:", *(f"{share:.0%}" for share in shares))
    if arguments.plot:
        arguments.plot.write_text(plot(medians))


if __name__ == "__main__":
    main()
