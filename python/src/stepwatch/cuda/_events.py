"""The clock that times only whole steps, by CUDA events."""

import ctypes
from collections import deque
from typing import Any

import torch

from .._spans import BEGIN, PAUSE
from ._ring import MarkedStep

MAX_PENDING = 1024
CAPTURE_MODE_RELAXED = 2


class EventClock:
    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._device = torch.cuda.current_device()
        self._open: tuple[int, Any] | None = None
        self._pending: deque[tuple[int, Any, Any]] = deque()

    def begin(self, step: int) -> None:
        self._open = (step, _record())

    def enter(self, activity: str) -> None:
        """An event inside a graph cannot time each of its replays."""

    def end(self) -> None:
        if self._open is not None and len(self._pending) < MAX_PENDING:
            self._pending.append((*self._open, _record()))
        self._open = None

    def read(self) -> tuple[list[MarkedStep], MarkedStep | None]:
        ended: list[MarkedStep] = []
        if self._pending:
            # Otherwise a query from this thread would spoil a graph that another is capturing.
            self._driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(CAPTURE_MODE_RELAXED)))
            torch.cuda.set_device(self._device)
        while self._pending and self._pending[0][2].query():
            step, start, end = self._pending.popleft()
            ended.append((step, [(BEGIN, 0), (PAUSE, round(start.elapsed_time(end) * 1e6))]))
        oldest = self._pending[0] if self._pending else self._open
        return ended, None if oldest is None else (oldest[0], [])


def _record() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
