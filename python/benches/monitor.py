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
STEP_NS = 10_000_000
# No turn of an empty loop takes this long by itself.
MIN_INTERRUPTION_NS = 2_000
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


def mean_loss_us(report: Callable[[], object]) -> float:
    """What a step of pure Python loses to `report` and to every interruption, among them the senders' holds of the GIL."""
    lost_ns = 0
    for _ in range(STEPS // 5):
        began = last = time.perf_counter_ns()
        report()
        while last < began + STEP_NS:
            now = time.perf_counter_ns()
            if now - last >= MIN_INTERRUPTION_NS:
                lost_ns += now - last
            last = now
    return lost_ns / (STEPS // 5) / 1000


def of_a_busy_step() -> None:
    differences = []
    for _ in range(9):
        with stepwatch.Loop() as loop, stepwatch.Rank() as rank:
            step(loop, rank)
            time.sleep(0.2)
            watched_us = mean_loss_us(partial(step, loop, rank))
        differences.append(watched_us - mean_loss_us(lambda: None))
    spread = f"{min(differences):.0f} to {max(differences):.0f}"
    print(f"all that a busy step of 10 ms loses        {statistics.median(differences):7.1f} µs ({spread})")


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
        of_a_busy_step()
        on_the_senders_thread()


if __name__ == "__main__":
    main()
