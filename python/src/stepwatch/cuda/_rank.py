"""A rank whose marks are queued on the current CUDA stream."""

import importlib
from collections.abc import Callable
from functools import partial
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from .._environment import address, warn_once
from .._marks import PAUSE
from .._rank import Rank
from .._wire import Fields

if TYPE_CHECKING:
    from ._events import DeviceClock, DeviceStep
    from ._stamps import Stamps


class CudaRank(Rank):
    """`Rank` for the current CUDA device. Make it before any graph is captured.

    `enter` and `leave` queue a stamp, and may be captured in a graph. `begin` and `end` record a CUDA event, and may
    not. With `stamps=False`, or if the stamps disagree with events at the start, only steps and stages are timed.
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
        run: str | None = None,
        replica: int | None = None,
    ) -> None:
        gpu_uuid = _current_gpu_uuid() if address() else None
        super().__init__(rank, ranks, engine=engine, device=device, gpu_uuid=gpu_uuid, run=run, replica=replica)
        self._clock = _best_clock(stamps) if self.enabled else None
        self._failed = False
        self._last_step: int | None = None
        self._last_queued: DeviceStep | None = None
        # A stack shows where the host is, so these follow the host and not the device.
        self._host_began: int | None = None
        self._host_paused = False
        # Captured graphs go on writing to the clock's memory, whatever becomes of this object.
        _clocks_in_use.append(self._clock)

    def begin(self, step: int | None) -> None:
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

    def stage(self, activity: str) -> None:
        """Outside a graph this records an event. No stamp of the step may come before a `forward` stage."""
        if self._sender is not None and self._clock is not None:
            self._host_paused = activity is PAUSE
            self._call(self._clock.stage, activity)

    def end(self, *, graph: str | None = None, lockstep: tuple[int, int] | None = None) -> None:
        if self._sender is not None and self._clock is not None:
            self._last_queued = self._call(self._clock.end, graph, lockstep)
            if self._host_began is not None:
                self._sender.monitor.stacks.recent_steps_ns.append(monotonic_ns() - self._host_began)
            self._host_began = None

    def last_duration(self) -> Callable[[], int | None]:
        step = self._last_queued
        return lambda: None if step is None else self._call(step.duration_ns)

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
        for step, marks in self._call(self._clock.take_ended, sender.pacer.share_gil) or ():
            sender.put(partial(self._span_builder.report, step.number, marks, step.graph, step.lockstep), len(marks))
            if step.number is not None:
                self._last_step = step.number
        number, marks = self._call(self._clock.current) or (None, [])
        if number is not None:
            return self._span_builder.position(number, marks)
        return None if self._last_step is None else {"step": self._last_step, "done": True}

    def _working_since(self) -> int | None:
        return None if self._host_paused else self._host_began


_clocks_in_use: list["DeviceClock | None"] = []


def _current_gpu_uuid() -> str | None:
    """NVML numbers devices differently from CUDA, so only the UUID finds the same one."""
    try:
        cuda = importlib.import_module("torch").cuda
        return f"GPU-{cuda.get_device_properties(cuda.current_device()).uuid}"
    except Exception:  # noqa: BLE001 - without a device the clock fails too, and that is warned about
        return None


def _best_clock(stamps: bool) -> "DeviceClock | None":
    try:
        from ._events import DeviceClock

        return DeviceClock(_checked_stamps() if stamps else None)
    except Exception as error:  # noqa: BLE001 - a driver may raise anything
        warn_once(f"there is no device clock, so this rank's steps are left out: {error!r}")
        return None


def _checked_stamps() -> "Stamps | None":
    try:
        from ._stamps import Stamps

        stamps = Stamps()
        stamps.check()
        return stamps
    except Exception as error:  # noqa: BLE001 - a compiler or a driver may raise anything
        warn_once(f"only whole steps and stages are timed, since the device's stamps failed their check: {error!r}")
        return None
