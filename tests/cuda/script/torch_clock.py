"""The Python client's device clocks, on a GPU. It prints its figures as JSON."""

import json
import statistics
from typing import Any

import torch
from stepwatch._marks import LEAVE
from stepwatch.cuda._events import DeviceClock
from stepwatch.cuda._stamps import Stamps

COLLECTIVES = 64
REPLAYS = 200


def capture(clock: Stamps | None) -> Any:
    """A graph of products, every other one marked as a collective."""
    matrix = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
    torch.mm(matrix, matrix)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for activity in ["nccl", LEAVE] * COLLECTIVES:
            torch.mm(matrix, matrix)
            if clock is not None:
                clock.enter(activity)
    return graph, matrix


def replay(graph: Any, clock: DeviceClock) -> list[Any]:
    """Every replay's marks."""
    for step in range(REPLAYS):
        clock.begin(step)
        graph.replay()
        clock.end()
    torch.cuda.synchronize()
    steps = clock.take_ended(lambda: None)
    if [step.number for step, _ in steps] != list(range(REPLAYS)):
        raise RuntimeError(f"the clock gave {len(steps)} steps of {REPLAYS}")
    return [marks for _, marks in steps]


def median_ns(steps: list[Any]) -> float:
    return float(statistics.median(marks[-1][1] - marks[0][1] for marks in steps))


def main() -> None:
    stamps = Stamps()
    check = stamps.check()
    # A graph's input must outlive it.
    marked, _marked_input = capture(stamps)
    plain, _plain_input = capture(None)

    steps = replay(marked, DeviceClock(stamps))
    if any(len(marks) != 2 * COLLECTIVES + 2 for marks in steps):
        raise RuntimeError("a replay lost stamps")
    # One product comes before the first stamp.
    stamped_ns = median_ns([marks[1:-1] for marks in steps]) * 2 * COLLECTIVES / (2 * COLLECTIVES - 1)
    marked_ns = median_ns(replay(marked, DeviceClock(None)))
    plain_ns = median_ns(replay(plain, DeviceClock(None)))
    figures = {
        "self_check": check,
        "difference": abs(1 - stamped_ns / marked_ns),
        "ns_per_stamp": (marked_ns - plain_ns) / (2 * COLLECTIVES),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
