"""The clock that stamps each mark on the device."""

import ctypes
from collections.abc import Sequence
from typing import cast

import torch

from .._spans import BEGIN, LEAVE, PAUSE, known
from ._kernel import stamp
from ._ring import CODES, END, SLOTS, STEP, MarkedStep, RingReader

# About 20 ms, against which a launch and the timer's tick are small.
CHECK_CYCLES = 30_000_000
CHECK_TOLERANCE = 0.02


class StampClock:
    def __init__(self) -> None:
        # Pinned, so that the sender's thread reads it with no CUDA call, even while the device hangs.
        self._ring = torch.zeros(SLOTS, dtype=torch.int64, device="cpu", pin_memory=True)
        self._cursor = torch.zeros(1, dtype=torch.int64, device="cuda")
        words = (ctypes.c_int64 * SLOTS).from_address(self._ring.data_ptr())
        self.reader = RingReader(cast(Sequence[int], words))

    def begin(self, step: int) -> None:
        self._stamp(STEP, step)
        self._stamp(BEGIN)

    def enter(self, activity: str) -> None:
        self._stamp(activity if activity in (LEAVE, PAUSE) else known(activity))

    def end(self) -> None:
        self._stamp(END)

    def read(self) -> tuple[list[MarkedStep], MarkedStep | None]:
        return self.reader.read(), self.reader.current

    def check(self) -> dict[str, int]:
        """Times one step, with a graph in it, by stamps and by CUDA events. Raises if they disagree."""
        self.enter("forward")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self.enter("nccl")
            torch.cuda._sleep(CHECK_CYCLES)
            self.enter(LEAVE)
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        # The timed work is queued behind this sleep, so that launch latency is in neither measurement.
        torch.cuda._sleep(CHECK_CYCLES)
        start.record()
        self.begin(0)
        graph.replay()
        self.end()
        end.record()
        end.synchronize()
        return compare(self.reader.read(), round(start.elapsed_time(end) * 1e6))

    def _stamp(self, name: str, step: int = 0) -> None:
        stamp[(1,)](self._ring, self._cursor, CODES[name], step, num_warps=1)


def compare(steps: list[MarkedStep], events_ns: int) -> dict[str, int]:
    names = [name for _, marks in steps for name, _ in marks]
    if names != [BEGIN, "nccl", LEAVE, PAUSE]:
        raise RuntimeError(f"the stamps of the check were {names}")
    marks = steps[0][1]
    stamps_ns = marks[-1][1] - marks[0][1]
    if abs(stamps_ns - events_ns) > CHECK_TOLERANCE * events_ns:
        raise RuntimeError(f"the stamps gave {stamps_ns} ns where CUDA events gave {events_ns} ns")
    return {"stamps_ns": stamps_ns, "events_ns": events_ns}
