#!/usr/bin/env python3
"""Time stepwatch and its peers in turn on one model, and print the ratios to the fastest as a Markdown table.

    side_by_side.py --peer 'NAME=llama-batched-bench -m MODEL.gguf' ... -- --model MODEL [--quantize int8]

What follows `--` goes to `stepwatch bench`. A peer is llama.cpp's or ik_llama.cpp's, built for the machine's own
instruction set.
"""

import argparse
import json
import shlex
import statistics
import subprocess
from dataclasses import dataclass

STEPS = 32


@dataclass(frozen=True)
class Workload:
    prompt: int
    batches: tuple[int, ...]
    stage: str

    @property
    def steps(self) -> int:
        return STEPS if self.stage == "decode" else 1


WORKLOADS = {
    "decode": Workload(8, (1, 8), "decode"),
    "prefill": Workload(512, (1,), "prefill"),
    "long": Workload(16384, (1,), "decode"),
}

# Tokens a second, by batch size.
Rates = dict[int, float]


def output(command: list[str], **options: object) -> str:
    for name, value in options.items():
        command = [*command, name, ",".join(map(str, value)) if isinstance(value, tuple) else str(value)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout + done.stderr


def time_ours(command: list[str], work: Workload, threads: int) -> Rates:
    options = {"--batch": work.batches, "--prompt-len": work.prompt, "--steps": work.steps, "--threads": threads}
    rows, _ = json.JSONDecoder().raw_decode(output(command, **options))
    return {row["batch"]: row[f"{work.stage}_tokens_per_second"] for row in rows}


def time_peer(command: list[str], work: Workload, threads: int) -> Rates:
    context = max(2048, work.prompt + 512)
    options = {"-npl": work.batches, "-npp": work.prompt, "-ntg": work.steps, "-t": threads, "-c": context}
    table = [line.split("|")[1:] for line in output(command, **options).splitlines() if line.startswith("|")]
    column = 5 if work.stage == "prefill" else 7
    return {int(row[2]): float(row[column]) for row in table if row[0].strip().isdigit()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", action="append", required=True, metavar="NAME=COMMAND")
    parser.add_argument("flags", nargs="+", help="flags for stepwatch bench")
    parser.add_argument("--stepwatch", default="target/release/stepwatch")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=WORKLOADS, action="append", help="by default, decode and prefill")
    args = parser.parse_args()
    ours = [args.stepwatch, "bench", "--json", "--device", "cpu", *args.flags]
    peers = {name: shlex.split(command) for name, command in (peer.split("=", 1) for peer in args.peer)}

    print(f"| tokens a second | prompt | batch | stepwatch | {' | '.join(peers)} | ratio | range |")
    print("|---|" + "---:|" * (5 + len(peers)))
    for work in (WORKLOADS[name] for name in args.only or ("decode", "prefill")):
        rounds = [
            [time_ours(ours, work, args.threads), *(time_peer(peer, work, args.threads) for peer in peers.values())]
            for _ in range(args.rounds)
        ]
        for batch in work.batches:
            rates = [[engine[batch] for engine in engines] for engines in rounds]
            ratios = [our / max(theirs) for our, *theirs in rates]
            medians = " | ".join(f"{statistics.median(engine):.1f}" for engine in zip(*rates, strict=True))
            summary = f"{statistics.median(ratios):.2f} | {min(ratios):.2f}-{max(ratios):.2f}"
            print(f"| {work.stage} | {work.prompt} | {batch} | {medians} | {summary} |", flush=True)


if __name__ == "__main__":
    main()
