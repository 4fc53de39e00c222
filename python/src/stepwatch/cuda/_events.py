"""The device's clock: CUDA events for a step's stages, and stamps for the marks inside them."""

import ctypes
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from .._marks import BEGIN, PAUSE, Mark

if TYPE_CHECKING:
    from ._stamps import Stamps

MAX_PENDING = 1024
CAPTURE_MODE_RELAXED = 2


@dataclass(slots=True)
class DeviceStep:
    number: int | None
    # Stamps carry this in place of the number, which a dummy step lacks.
    serial: int
    stream: Any
    events: list[tuple[str, Any]] = field(default_factory=list)
    graph: str | None = None
    lockstep: tuple[int, int] | None = None
    ns: int | None = None

    def duration_ns(self) -> int | None:
        """None until the device has ended the step. Only the thread that makes the marks may ask."""
        if self.ns is None and self.events[-1][1].query():
            return _ns_between(self.events[0][1], self.events[-1][1])
        return self.ns


class DeviceClock:
    """An event costs the host far less than a stamp's launch, but inside a graph it cannot time each replay."""

    def __init__(self, stamps: "Stamps | None") -> None:
        self._stamps = stamps
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._device = torch.cuda.current_device()
        self._serial = 0
        self._open: DeviceStep | None = None
        self._pending: deque[DeviceStep] = deque()
        self._spare_events: list[Any] = []

    def begin(self, number: int | None) -> None:
        self._serial += 1
        step = DeviceStep(number, self._serial, torch.cuda.current_stream())
        self._record(step, BEGIN)
        if self._stamps is not None:
            self._stamps.begin(step.serial)
        self._open = step

    def enter(self, activity: str) -> None:
        if self._stamps is not None:
            self._stamps.enter(activity)

    def stage(self, activity: str) -> None:
        if torch.cuda.is_current_stream_capturing():
            self.enter(activity)
        elif self._open is not None:
            self._record(self._open, activity)

    def end(self, graph: str | None = None, lockstep: tuple[int, int] | None = None) -> DeviceStep | None:
        step = self._open
        if step is not None:
            self._record(step, PAUSE)
            step.graph = graph
            step.lockstep = lockstep
            if len(self._pending) < MAX_PENDING:
                self._pending.append(step)
        self._open = None
        return step

    def take_ended(self, share_gil: Callable[[], None]) -> list[tuple[DeviceStep, list[Mark]]]:
        """The steps that the device has ended since the last call. It never waits."""
        # Otherwise a query from this thread would spoil a graph that another is capturing.
        self._driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(CAPTURE_MODE_RELAXED)))
        torch.cuda.set_device(self._device)
        steps = []
        while self._pending and self._pending[0].events[-1][1].query():
            steps.append(self._pending.popleft())
        # The ring is read after the events, so that it has every stamp of those steps.
        if self._stamps is not None:
            self._stamps.reader.read(share_gil)
        ended = []
        for step in steps:
            share_gil()
            stages = _stage_marks(step.events)
            # This is set before the events can be recorded again.
            step.ns = stages[-1][1]
            self._spare_events.extend(event for _, event in step.events)
            stamps = [] if self._stamps is None else self._stamps.reader.take(step.serial)
            # Without its overwritten stamps a step is left out, and the watcher counts it as incomplete.
            if stamps is not None:
                ended.append((step, _merge(stages, stamps, until_ns=step.ns)))
        return ended

    def current(self) -> tuple[int | None, list[Mark]] | None:
        """The number of the oldest step that has not been taken, and the marks that the device has passed in it."""
        step = self._pending[0] if self._pending else self._open
        if step is None:
            return None
        stages = _stage_marks([(name, event) for name, event in step.events.copy() if event.query()])
        stamps = [] if self._stamps is None else self._stamps.reader.steps.get(step.serial, [])
        return step.number, _merge(stages, stamps) if stages else []

    def _record(self, step: DeviceStep, name: str) -> None:
        event = self._spare_events.pop() if self._spare_events else torch.cuda.Event(enable_timing=True)
        event.record(step.stream)
        step.events.append((name, event))


def _ns_between(start: Any, end: Any) -> int:
    return round(float(start.elapsed_time(end)) * 1e6)


def _stage_marks(events: list[tuple[str, Any]]) -> list[Mark]:
    return [(name, _ns_between(events[0][1], event)) for name, event in events]


def _merge(stages: list[Mark], stamps: list[Mark], until_ns: int | None = None) -> list[Mark]:
    """Puts the stamps on the events' clock. Those after `until_ns` are from a run outside any step.

    The first stamp follows the first event, so taking the two for one moment can make the stamps early, never late.
    """
    if len(stamps) < 2:
        return stages
    forward_ns = max((ns for name, ns in stages if name == "forward"), default=0)
    offset = max(-stamps[0][1], forward_ns - stamps[1][1])
    moved = [(name, ns + offset) for name, ns in stamps[1:] if until_ns is None or ns + offset < until_ns]
    return sorted(stages + moved, key=lambda mark: mark[1])
