"""A stand-in for a GPU, with the few calls of PyTorch and the kernel that the device's clock makes."""

import ctypes
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from stepwatch._marks import BEGIN
from stepwatch.cuda._ring import CODE_SHIFT, CODES, LAP_MASK, LAP_SHIFT, STEP, VALUE_MASK, RingReader

Work = Callable[[], None]


class Event:
    def __init__(self, device: "Device") -> None:
        self._device = device
        self._at: int | None = None

    def record(self, _stream: object) -> None:
        assert self._device.graph is None, "an event in a graph cannot time its replays"
        self._at = None
        self._device.queue(lambda: setattr(self, "_at", self._device.now))

    def query(self) -> bool:
        return self._at is not None

    def elapsed_time(self, end: "Event") -> float:
        assert self._at is not None and end._at is not None
        return (end._at - self._at) / 1e6


class Device:
    """Only `compute` moves its clock. Work is done as it is queued, unless it is captured or the device is held."""

    def __init__(self, slots: int = 4096, now: int = 0) -> None:
        self.words = [0] * slots
        self.cursor = 0
        self.now = now
        self.reader = RingReader(self.words)
        self.graph: list[Work] | None = None
        self._held: list[Work] | None = None

    def install(self, monkeypatch: pytest.MonkeyPatch) -> None:
        cuda = SimpleNamespace(
            Event=lambda enable_timing: Event(self),
            current_device=lambda: 0,
            current_stream=lambda: None,
            is_current_stream_capturing=lambda: self.graph is not None,
            set_device=lambda _: None,
        )
        torch = SimpleNamespace(cuda=cuda)
        driver = SimpleNamespace(cuThreadExchangeStreamCaptureMode=lambda _: 0)
        with monkeypatch.context() as importing:
            importing.setitem(sys.modules, "torch", sys.modules.get("torch") or torch)
            events = importlib.import_module("stepwatch.cuda._events")
        monkeypatch.setattr(events, "torch", torch)
        monkeypatch.setattr(events, "ctypes", SimpleNamespace(CDLL=lambda _: driver, byref=id, c_int=ctypes.c_int))
        monkeypatch.setitem(sys.modules, "stepwatch.cuda._stamps", SimpleNamespace(Stamps=lambda: self))

    def queue(self, work: Work) -> None:
        if self.graph is not None:
            self.graph.append(work)
        elif self._held is not None:
            self._held.append(work)
        else:
            work()

    @contextmanager
    def capture(self) -> Iterator[list[Work]]:
        self.graph = []
        yield self.graph
        self.graph = None

    def replay(self, graph: list[Work]) -> None:
        for work in graph:
            self.queue(work)

    @contextmanager
    def held(self) -> Iterator[None]:
        queued: list[Work] = []
        self._held = queued
        yield
        self._held = None
        self.replay(queued)

    def compute(self, ms: float) -> None:
        self.queue(lambda: setattr(self, "now", self.now + round(ms * 1e6)))

    def begin(self, serial: int) -> None:
        self.queue(lambda: self._write(STEP, serial))
        self.enter(BEGIN)

    def enter(self, activity: str) -> None:
        self.queue(lambda: self._write(activity, self.now & VALUE_MASK))

    def check(self) -> None:
        """It passes."""

    def _write(self, name: str, value: int) -> None:
        lap, slot = divmod(self.cursor, len(self.words))
        self.words[slot] = (lap + 1 & LAP_MASK) << LAP_SHIFT | CODES[name] << CODE_SHIFT | value
        self.cursor += 1
