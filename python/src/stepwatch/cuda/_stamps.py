"""Marks that a kernel stamps with the device's timer."""

import ctypes
from collections.abc import Sequence
from typing import cast

import torch

from .._marks import BEGIN, LEAVE, OWN_MARKS, Mark, known
from ._kernel import stamp
from ._ring import CODES, SLOTS, RingReader

# About 20 ms, against which a launch and the timer's tick are small.
CHECK_CYCLES = 30_000_000
CHECK_TOLERANCE = 0.02


class Stamps:
    def __init__(self) -> None:
        # Pinned, so that the sender's thread reads it with no CUDA call, even while the device hangs.
        self._ring = torch.zeros(SLOTS, dtype=torch.int64, device="cpu", pin_memory=True)
        self._cursor = torch.zeros(1, dtype=torch.int64, device="cuda")
        words = (ctypes.c_int64 * SLOTS).from_address(self._ring.data_ptr())
        self.reader = RingReader(cast(Sequence[int], words))

    def begin(self, serial: int) -> None:
        self._stamp(BEGIN, serial)

    def enter(self, activity: str) -> None:
        self._stamp(activity if activity in OWN_MARKS else known(activity))

    def check(self) -> dict[str, int]:
        """Times a graph by stamps and by CUDA events. Raises if they disagree."""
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
        self.begin(0)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        self.reader.read()
        return compare(self.reader.take(0) or [], round(start.elapsed_time(end) * 1e6))

    def _stamp(self, name: str, serial: int = 0) -> None:
        stamp[(1,)](self._ring, self._cursor, CODES[name], serial, num_warps=1)


def compare(marks: list[Mark], events_ns: int) -> dict[str, int]:
    names = [name for name, _ in marks]
    if names != [BEGIN, "nccl", LEAVE]:
        raise RuntimeError(f"the stamps of the check were {names}")
    stamps_ns = marks[2][1] - marks[1][1]
    if abs(stamps_ns - events_ns) > CHECK_TOLERANCE * events_ns:
        raise RuntimeError(f"the stamps gave {stamps_ns} ns where CUDA events gave {events_ns} ns")
    return {"stamps_ns": stamps_ns, "events_ns": events_ns}
