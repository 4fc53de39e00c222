"""The time that a GPU loses to lowered clocks, from NVML."""

import importlib
import threading
from contextlib import suppress
from time import monotonic_ns
from typing import Any, NamedTuple

from ._environment import warn_once
from ._stalls import Stall, sampled

POLL_SECONDS = 1.0
# NVML can hang, and its last answer must not then stand for ever.
MAX_READING_AGE_NS = 3_000_000_000

# The bits of NVML's clock event reasons.
IDLE = 0x1
CLOCK_SETTING = 0x2 | 0x100
POWER_CAP = 0x4
HARDWARE_SLOWDOWN = 0x8
THERMAL_SLOWDOWN = 0x20 | 0x40
POWER_BRAKE = 0x80
# The first that is active names the stall. A power brake sets the bit for a hardware slowdown too.
KINDS = (
    (THERMAL_SLOWDOWN, "thermal_limit"),
    (POWER_BRAKE, "power_limit"),
    (HARDWARE_SLOWDOWN, "thermal_limit"),
    (POWER_CAP, "power_limit"),
    (CLOCK_SETTING, "clock_limit"),
)


class _Limit(NamedTuple):
    kind: str
    lost_share: float
    read_at: int


class GpuSampler:
    """NVML's calls may block, so a thread of their own makes them."""

    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._limit: _Limit | None = None
        self._sampled_at = monotonic_ns()
        self._stopping = threading.Event()

    def start(self) -> None:
        # No thread can start while the interpreter exits.
        with suppress(RuntimeError):
            threading.Thread(target=self._run, name="stepwatch-nvml", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def sample(self) -> list[Stall]:
        start = self._sampled_at
        end = self._sampled_at = monotonic_ns()
        limit = self._limit
        if limit is None or end - limit.read_at > MAX_READING_AGE_NS:
            return []
        return sampled(limit.kind, start, end, round((end - start) * limit.lost_share))

    def _run(self) -> None:
        try:
            nvml = importlib.import_module("pynvml")
        except ImportError:
            return
        try:
            nvml.nvmlInit()
            device = nvml.nvmlDeviceGetHandleByUUID(self._uuid)
        except nvml.NVMLError as error:
            warn_once(f"the throttling of {self._uuid} is left out, since NVML cannot open it: {error}")
            return
        while not self._stopping.is_set():
            try:
                self._limit = _read_limit(nvml, device)
            except (nvml.NVMLError, AttributeError) as error:
                self._limit = None
                warn_once(f"NVML did not say whether {self._uuid} is throttled: {error}", topic="nvml")
            self._stopping.wait(POLL_SECONDS)


def _read_limit(nvml: Any, device: object) -> _Limit | None:
    reasons = nvml.nvmlDeviceGetCurrentClocksEventReasons(device)
    kind = next((kind for bits, kind in KINDS if reasons & bits), None)
    # An idle device lowers its clock, and loses nothing by that.
    if kind is None or reasons & IDLE:
        return None
    clock = nvml.nvmlDeviceGetClockInfo(device, nvml.NVML_CLOCK_SM)
    max_clock = nvml.nvmlDeviceGetMaxClockInfo(device, nvml.NVML_CLOCK_SM)
    return _Limit(kind, 1 - clock / max_clock, monotonic_ns()) if clock < max_clock else None
