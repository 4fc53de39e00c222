#!/usr/bin/env python3
"""Times speculation on real text, in turn with `--speculate off` and with peers, and checks that the answers are the same.

    speculation.py --kind edit [--peer 'NAME=llama-lookup -m MODEL.gguf' ...] -- --model MODEL [--quantize int8] [--draft-model SMALL]

What follows `--` goes to `stepwatch serve`. A peer is one of llama.cpp's or ik_llama.cpp's programs that speculate. It is
given the prompt in ChatML. `random` forces random tokens with a high temperature, so that no draft is accepted.
"""

import argparse
import colorsys
import fnmatch
import heapq
import inspect
import json
import re
import shlex
import statistics
import subprocess
import textwrap
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pydoc_data.topics import topics
from typing import Any

SYSTEM = "You are a helpful assistant."
CHATS = [
    "Why is the sky blue, and why are sunsets red?",
    "Plan a weekend in Lisbon for somebody who dislikes museums.",
    "What is the difference between a process and a thread?",
    "Write a short story about a lighthouse keeper who finds a letter.",
    "How do vaccines train the immune system?",
    "Give me advice for my first week in a new job.",
    "Explain compound interest to a twelve-year-old.",
    "What caused the fall of the Western Roman Empire?",
    "How do I bake a simple loaf of bread?",
    "Compare electric cars with petrol cars for a family in the countryside.",
]
FUNCTIONS: list[Callable[..., object]] = [
    colorsys.rgb_to_hls,
    heapq.nsmallest,
    fnmatch.filter,
    textwrap.indent,
    statistics.median_low,
]
TOPICS = ["del", "return", "pass", "global", "assert"]
# A peer's last line of this kind has its decode speed.
PEER_SPEED = re.compile(
    r"decoded +\d+ tokens in .* speed: +([\d.]+) t/s|(?<!prompt) eval time = .* ([\d.]+) tokens per second"
)


def edits() -> list[str]:
    code = [inspect.getsource(function)[:700] for function in FUNCTIONS]
    prose = [" ".join(topics[name].split("\n\n", 1)[1].split())[:600] for name in TOPICS]
    return [f"Add type hints to this function, and give all of it back:\n\n```python\n{text}```" for text in code] + [
        f"Fix the spelling in this text, and give all of it back:\n\n{text.replace(' the ', ' teh ', 2)}"
        for text in prose
    ]


@contextmanager
def serving(binary: str, flags: list[str]) -> Iterator[str]:
    command = [binary, "serve", "--port=0", "--no-prefix-cache", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(1) as reader:
        assert server.stderr
        log = ""
        while "ready after" not in log and (line := server.stderr.readline()):
            log += line
        reader.submit(server.stderr.read)
        address = re.search(r"http://[\d.]+:\d+", log)
        try:
            assert address and server.poll() is None, log
            yield address[0]
        finally:
            server.terminate()


def answer(url: str, prompt: str, options: dict[str, Any]) -> tuple[list[str], float]:
    """The text of each choice, and the tokens a second of all of them after the first token."""
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
    body = {"messages": messages, "stream": True, **options}
    body["stream_options"] = {"include_usage": True}
    texts = [""] * options["n"]
    first = 0.0
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
        for chunk in (json.loads(line[6:]) for line in reply if line.startswith(b"data: {")):
            for choice in chunk["choices"]:
                texts[choice["index"]] += choice["delta"].get("content") or ""
            first = first or (time.monotonic() if any(texts) else 0.0)
    return texts, (chunk["usage"]["completion_tokens"] - len(texts)) / (time.monotonic() - first)


def peer_speed(command: str, prompt: str, tokens: int) -> float:
    chat = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    arguments = [*shlex.split(command), "-p", chat, "-n", str(tokens), "--temp", "0", "-c", "1024", "--no-escape"]
    done = subprocess.run(
        arguments, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL, check=True
    )
    return float("".join(PEER_SPEED.findall(done.stdout + done.stderr)[-1]))


def summary(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kind", choices=["edit", "chat", "random"], required=True)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--stepwatch", default="target/release/stepwatch")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--batch", type=int, default=1, help="sampled choices of each prompt")
    parser.add_argument("--prompts", type=int, default=10)
    parser.add_argument("flags", nargs="+", help="flags for stepwatch serve")
    args = parser.parse_args()
    peers = dict(peer.split("=", 1) for peer in args.peer)
    temperature = 100 if args.kind == "random" else 0.7 if args.batch > 1 else 0
    options = {"max_tokens": args.tokens, "n": args.batch, "temperature": temperature, "seed": 1}
    plain_flags = re.sub(r"--draft-model[= ]\S+", "", shlex.join(args.flags)) + " --speculate=off"

    rows = []
    with serving(args.stepwatch, args.flags) as ours, serving(args.stepwatch, shlex.split(plain_flags)) as plain:
        for prompt in (edits() if args.kind == "edit" else CHATS)[: args.prompts]:
            (texts, speed), (plain_texts, plain_speed) = (answer(url, prompt, options) for url in (ours, plain))
            assert texts == plain_texts, f"speculation changed the answer to {prompt!r}"
            rows.append([speed, plain_speed, *(peer_speed(peer, prompt, args.tokens) for peer in peers.values())])
            print("  ".join(f"{figure:6.1f}" for figure in rows[-1]), flush=True)

    for name, speeds in zip(["stepwatch", "off", *peers], zip(*rows, strict=True), strict=True):
        print(f"{name}: a median of {statistics.median(speeds):.1f} tokens a second")
    print("against off:", summary([row[0] / row[1] for row in rows]))
    if peers:
        print("against the faster peer:", summary([row[0] / max(row[2:]) for row in rows]))


if __name__ == "__main__":
    main()
