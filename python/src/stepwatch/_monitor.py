"""Everything that is measured about a reporter's process with no call from the engine."""

import threading
from collections.abc import Callable
from time import monotonic_ns

from . import _compiles
from ._cpu_stalls import CpuSampler
from ._event_loop import EventLoopTimer, running_loop
from ._gil import GilSampler
from ._nvml import GpuSampler
from ._pauses import PauseDetector
from ._stacks import StackSampler, stack_of
from ._stalls import Stall, StallLog
from ._wire import Message


class Monitor:
    """`working_since` gives the start of the work that the reporter is in, or None while it has none."""

    def __init__(self, working_since: Callable[[], int | None], gpu_uuid: str | None) -> None:
        self.log = StallLog()
        self.pauses = PauseDetector(self._sample_stack)
        self.stacks = StackSampler()
        self._overdue_stack: Message | None = None
        self._working_since = working_since
        self._thread: threading.Thread | None = None
        self._native_thread = threading.get_native_id()
        self._cpu: CpuSampler | None = None
        self._gil = GilSampler(self.pauses)
        self._gpu = None if gpu_uuid is None else GpuSampler(gpu_uuid)
        self._event_loop: EventLoopTimer | None = None

    def start(self) -> None:
        self.log.start()
        _compiles.hook_imported()
        if self._gpu is not None:
            self._gpu.start()

    def stop(self) -> None:
        self.log.stop()
        if self._gpu is not None:
            self._gpu.stop()
        if self._event_loop is not None:
            self._event_loop.stop()

    def after_fork(self) -> None:
        """The GPU's sampler is left alone, since its thread is gone and may have held a lock."""
        self._gpu = None
        self.stop()
        self.close_files()

    def close_files(self) -> None:
        if self._cpu is not None:
            self._cpu.close()

    def claim_thread(self) -> None:
        """The calling thread is the one that does the reporter's work."""
        # The native id takes a system call, so it is read only when the thread is another.
        thread = threading.current_thread()
        if thread is not self._thread:
            self._thread = thread
            self.log.thread = threading.get_ident()
            self._native_thread = threading.get_native_id()

    def watch_event_loop(self) -> None:
        """Times the calling thread's asyncio loop, if it has one, unless a loop that is being timed still runs."""
        timer = self._event_loop
        if timer is not None and timer.loop.is_running():
            return
        loop = running_loop()
        if loop is None:
            return
        if timer is not None:
            timer.stop()
        self._event_loop = EventLoopTimer(loop, self.log)

    def blocked_ns(self) -> int | None:
        """How long the event loop has been late, if it is."""
        since = None if self._event_loop is None else self._event_loop.blocked_since()
        return None if since is None else monotonic_ns() - since

    def take_gil_waits(self) -> tuple[list[Stall], Message | None]:
        """Any wait for the GIL since the last batch, and the stack of the thread that held it."""
        waits = self._gil.sample(self._native_thread)
        holder = self._gil.holder
        if not waits or holder is None:
            return waits, None
        return waits, stack_of(holder, waits[0].at + waits[0].ns // 2, holds_gil=True)

    def take_stalls(self) -> list[Stall]:
        """The sender's thread calls this before each batch."""
        _compiles.hook_imported()
        if self._cpu is None:
            self._cpu = CpuSampler(self.pauses)
        stalls = self._cpu.sample(self._native_thread)
        if self._gpu is not None:
            stalls += self._gpu.sample()
        return stalls + self.log.take()

    def take_stack(self) -> Message | None:
        """The working thread's stack, if it is overdue or has been since the last batch."""
        self._sample_stack()
        stack = self._overdue_stack
        self._overdue_stack = None
        return stack

    def _sample_stack(self) -> None:
        timer = self._event_loop
        since = self._working_since() if timer is None else timer.blocked_since()
        # After a pause, the thread is wherever it happened to be stopped, and that line is not to blame.
        if since is not None and self._overdue_stack is None and not self.pauses.has_gaps:
            self._overdue_stack = self.stacks.sample(self.log.thread if timer is None else timer.thread, since)
