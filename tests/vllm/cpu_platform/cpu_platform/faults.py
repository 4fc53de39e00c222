"""Real stalls that a test can arm, through `/collective_rpc`, in the engine's process or a worker's."""

import gc
import threading
import time
from typing import Any


class Fault:
    """It happens once, when the process next gets to its place: `step`, or `masks` for making or applying those."""

    def __init__(self) -> None:
        self._armed: dict[str, tuple[str, float]] = {}

    def arm(self, kind: str, seconds: str, place: str) -> None:
        self._armed[place] = (kind, float(seconds))

    def happen(self, place: str) -> None:
        if place in self._armed:
            kind, seconds = self._armed.pop(place)
            {"gc": collect_garbage, "sleep": sleep, "gil": start_holding_gil}[kind](seconds)

    def happen_before(self, owner: object, method: str, place: str) -> None:
        original = getattr(owner, method)

        def with_fault(*args: Any, **kwargs: Any) -> Any:
            self.happen(place)
            return original(*args, **kwargs)

        setattr(owner, method, with_fault)


def collect_garbage(seconds: float) -> None:
    """Makes full collections of the heap that vLLM froze as it started, for at least this long."""
    deadline = time.monotonic() + seconds
    gc.unfreeze()
    while time.monotonic() < deadline:
        gc.collect()
    gc.freeze()


def sleep(seconds: float) -> None:
    time.sleep(seconds)


def hold_gil(seconds: float) -> None:
    """Makes one call that keeps the GIL for about this long, as the encoding of a large JSON document does."""
    started = time.thread_time()
    sum(range(1_000_000))
    count = round(1_000_000 * seconds / (time.thread_time() - started))
    sum(range(count))
    time.sleep(1)


def start_holding_gil(seconds: float) -> None:
    threading.Thread(target=hold_gil, args=(seconds,)).start()


def register() -> None:
    """A general plugin. The engine keeps the call `arm_engine_fault` for itself, and passes others to its workers."""
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.structured_output import StructuredOutputManager

    fault = Fault()
    collective_rpc = EngineCore.collective_rpc
    schedule = Scheduler.schedule

    def rpc(core: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None) -> Any:
        if method == "arm_engine_fault":
            fault.arm(*args)
            return []
        return collective_rpc(core, method, timeout, args, kwargs)

    def schedule_with_fault(*args: Any, **kwargs: Any) -> Any:
        output = schedule(*args, **kwargs)
        if output.total_num_scheduled_tokens:
            fault.happen("step")
        return output

    EngineCore.collective_rpc = rpc
    Scheduler.schedule = schedule_with_fault
    fault.happen_before(StructuredOutputManager, "grammar_bitmask", "masks")
