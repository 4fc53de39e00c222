"""What the measuring of stalls and cache misses costs the thread that steps, and the sender's thread."""

import random
import statistics
import time
from array import array
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import stepwatch
from sink import sink
from stepwatch._prompts import MAX_TOKENS, PromptHistory

STEPS = 500
ROWS = [f"request-{row}" for row in range(64)]


def median_us(call: Callable[[], object], times: int = STEPS) -> float:
    lengths = []
    for _ in range(times):
        start = time.perf_counter_ns()
        call()
        lengths.append(time.perf_counter_ns() - start)
        time.sleep(0.002)
    return statistics.median(lengths) / 1000


def step(loop: stepwatch.Loop, rank: stepwatch.Rank) -> None:
    loop.begin(0, rows=len(ROWS), tokens=len(ROWS), decode=ROWS)
    loop.dispatched()
    rank.begin(0)
    rank.end()
    loop.replied()
    loop.end()
    loop.load(len(ROWS), 0)


def prompt(tokens: int) -> "array[int]":
    return array("i", random.randbytes(4 * tokens))


def on_the_steps_thread() -> None:
    with stepwatch.Loop() as loop, stepwatch.Rank() as rank:
        print(f"a step of 64 rows, as loop and rank        {median_us(lambda: step(loop, rank)):7.1f} µs")
        for tokens in (4096, 131072):
            ids = prompt(tokens)
            admit = partial(loop.admitted, "a", tokens, cached_tokens=0, token_ids=ids)
            print(f"admitting {tokens:6} token ids                 {median_us(admit, 50):7.1f} µs")


def on_the_senders_thread() -> None:
    with stepwatch.Loop() as loop:
        loop.connect()
        start = time.process_time_ns()
        time.sleep(2)
        print(f"an idle sender's batch                     {(time.process_time_ns() - start) / 40 / 1000:7.1f} µs")

    # The thread's own clock leaves out other processes' turns on the core.
    chances: list[int] = []
    history = PromptHistory(lambda: chances.append(time.thread_time_ns()))
    for _ in range(MAX_TOKENS // 4096):
        history.add(history.fingerprint(prompt(4096), None))

    def compare(ids: "array[int]") -> None:
        ids.insert(10, 1)
        fingerprint = history.fingerprint(ids, None)
        history.overlap(fingerprint, 0)
        history.add(fingerprint)

    for tokens in (4096, 131072):
        chances.clear()
        us = median_us(partial(compare, prompt(tokens)), 20)
        longest = max(after - before for before, after in pairwise(chances)) / 1000
        print(f"comparing {tokens:6} token ids                 {us:7.1f} µs, in pieces of at most {longest:.0f} µs")


def main() -> None:
    with sink():
        on_the_steps_thread()
        on_the_senders_thread()


if __name__ == "__main__":
    main()
