"""What a mark costs, beside a reading of the clock. The target is under 1 µs more, and nothing without an address."""

import os
import statistics
import time
from collections.abc import Callable

import stepwatch
from sink import sink

MARKS = 250
STEPS = 2000


def ns_per_call(step: Callable[[], None]) -> float:
    """The median over steps, so that another process's turn on the core does not count."""
    times = []
    for _ in range(STEPS):
        start = time.perf_counter_ns()
        step()
        times.append((time.perf_counter_ns() - start) / MARKS)
        time.sleep(0.001)
    return statistics.median(times)


def clock_readings() -> None:
    for _ in range(MARKS):
        time.monotonic_ns()


def marks(rank: stepwatch.Rank) -> None:
    rank.begin(0)
    for _ in range(MARKS):
        rank.enter("mlp")
    rank.end()


def main() -> None:
    print(f"a reading of the clock      {ns_per_call(clock_readings):5.0f} ns")
    os.environ.pop("STEPWATCH_ADDR", None)
    with stepwatch.Rank() as rank:
        print(f"a mark, with no address     {ns_per_call(lambda: marks(rank)):5.0f} ns")
    with sink(), stepwatch.Rank() as rank:
        others_before = time.process_time_ns() - time.thread_time_ns()
        print(f"a mark                      {ns_per_call(lambda: marks(rank)):5.0f} ns")
        others = time.process_time_ns() - time.thread_time_ns() - others_before
        print(f"sending it, on the thread   {others / STEPS / MARKS:5.0f} ns, with {rank.dropped} reports dropped")


if __name__ == "__main__":
    main()
