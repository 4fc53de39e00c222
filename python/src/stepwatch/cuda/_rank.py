"""A rank whose marks are queued on the current CUDA stream."""

import importlib
from collections.abc import Callable
from functools import partial
from time import monotonic_ns
from typing import Any, Protocol

from .._environment import address, warn_once
from .._rank import Rank
from .._spans import PAUSE
from .._wire import Fields
from ._ring import MarkedStep


class Clock(Protocol):
    def begin(self, step: int) -> None: ...
    def enter(self, activity: str) -> None: ...
    def end(self) -> None: ...

    def read(self) -> tuple[list[MarkedStep], MarkedStep | None]:
        """The steps that the device has ended since the last call, and the one that it is in. It never waits."""


class CudaRank(Rank):
    """`Rank` for the current CUDA device. Make it before any graph is captured.

    `enter` and `leave` may be captured in a graph; `begin` and `end` may not. With `stamps=False`, or if the stamps
    disagree with CUDA events at the start, only whole steps are timed.
    """

    _CLOCK = "device"

    def __init__(
        self,
        rank: int = 0,
        ranks: int = 1,
        *,
        engine: str | None = None,
        device: str | None = None,
        stamps: bool = True,
    ) -> None:
        super().__init__(rank, ranks, engine=engine, device=device, gpu_uuid=_current_gpu_uuid() if address() else None)
        self._clock = _best_clock(stamps) if self.enabled else None
        self._failed = False
        self._last_step: int | None = None
        # A stack shows where the host is, so these follow the host and not the device.
        self._host_began: int | None = None
        self._host_paused = False
        # Captured graphs go on writing to the clock's memory, whatever becomes of this object.
        _clocks_in_use.append(self._clock)

    def begin(self, step: int) -> None:
        if self._sender is not None and self._clock is not None:
            self._sender.monitor.claim_thread()
            self._sender.start()
            self._host_began = monotonic_ns()
            self._host_paused = False
            self._call(self._clock.begin, step)

    def enter(self, activity: str) -> None:
        if self._sender is not None and self._clock is not None:
            self._host_paused = activity is PAUSE
            self._call(self._clock.enter, activity)

    def end(self) -> None:
        if self._sender is not None and self._clock is not None:
            self._call(self._clock.end)
            if self._host_began is not None:
                self._sender.monitor.stacks.recent_steps_ns.append(monotonic_ns() - self._host_began)
            self._host_began = None

    def _call(self, method: Callable[..., Any], *args: Any) -> Any:
        if self._failed:
            return None
        try:
            return method(*args)
        except Exception as error:  # noqa: BLE001 - timing must not stop the engine
            warn_once(f"the device clock failed, so this rank's steps are left out: {error!r}")
            self._failed = True
            return None

    def _poll(self) -> Fields | None:
        sender = self._sender
        if sender is None or self._clock is None:
            return None
        ended, current = self._call(self._clock.read) or ([], None)
        for step, marks in ended:
            sender.put(partial(self._span_builder.report, step, marks), len(marks))
            self._last_step = step
        if current is not None:
            return self._span_builder.position(*current)
        return None if self._last_step is None else {"step": self._last_step, "done": True}

    def _working_since(self) -> int | None:
        return None if self._host_paused else self._host_began


_clocks_in_use: list[Clock | None] = []


def _current_gpu_uuid() -> str | None:
    """NVML numbers devices differently from CUDA, so only the UUID finds the same one."""
    try:
        cuda = importlib.import_module("torch").cuda
        return f"GPU-{cuda.get_device_properties(cuda.current_device()).uuid}"
    except Exception:  # noqa: BLE001 - without a device the clock fails too, and that is warned about
        return None


def _best_clock(stamps: bool) -> Clock | None:
    if stamps:
        try:
            from ._stamps import StampClock

            clock = StampClock()
            clock.check()
            return clock
        except Exception as error:  # noqa: BLE001 - a compiler or a driver may raise anything
            warn_once(f"only whole steps are timed, since the device's stamps failed their check: {error!r}")
    try:
        from ._events import EventClock

        return EventClock()
    except Exception as error:  # noqa: BLE001 - likewise
        warn_once(f"there is no device clock, so this rank's steps are left out: {error!r}")
        return None
