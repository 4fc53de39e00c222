#!/usr/bin/env python3
"""What a JSON schema adds to a step of 8 streams, from alternating pairs of requests to a running server.

benches/masks.py http://127.0.0.1:8000
"""

import json
import statistics
import sys
import urllib.request
from typing import Any

STREAMS = 8
TOKENS = 48
PAIRS = 15
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}},
    "required": ["name", "age", "story"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 20}


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    with urllib.request.urlopen(url, json.dumps(body).encode() if body else None) as reply:
        return json.load(reply)


def median_step_ns(server: str, **options: Any) -> float:
    messages = [{"role": "user", "content": "Invent twenty people, as JSON."}]
    call(f"{server}/v1/chat/completions", {"messages": messages, "n": STREAMS, "max_tokens": TOKENS, **options})
    steps = call(f"{server}/debug/steps?last={TOKENS - 4}")
    return float(statistics.median(step["wall_ns"] for step in steps if step["rows"] == STREAMS))


def main() -> None:
    server = sys.argv[1]
    pairs = [
        (median_step_ns(server, seed=seed, ignore_eos=True), median_step_ns(server, seed=seed, json_schema=SCHEMA))
        for seed in range(PAIRS)
    ]
    low, middle, high = statistics.quantiles((masked / free - 1 for free, masked in pairs), n=4)
    step_ms = statistics.median(free for free, _ in pairs) / 1e6
    print(f"masks add {middle:.1%} (quartiles {low:.1%} and {high:.1%}) to a step of {step_ms:.1f} ms")


if __name__ == "__main__":
    main()
