"""Linux's counts of a thread's CPU time, and of the time in which it was ready and got none. Elsewhere they stay at zero."""

import ctypes
import functools
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

PROC = Path("/proc/self")
MAX_FILE_BYTES = 1 << 14
MAX_SCHEDSTAT_BYTES = 128
# The low bits of a clock id that select a thread's scheduler clock, as in glibc's pthread_getcpuclockid.
THREAD_CPU_CLOCK = 0b110

# Version 1 of cgroups counts nanoseconds, and version 2 microseconds.
_THROTTLED = re.compile(rb"^throttled_(time|usec) (\d+)$", re.MULTILINE)


class _KernelFile:
    """A file that is kept open, because each system call makes the sender's thread wait for the GIL again."""

    def __init__(self, path: Path) -> None:
        self._descriptor: int | None = None
        with suppress(OSError):
            self._descriptor = os.open(path, os.O_RDONLY)

    def read(self) -> bytes:
        """Empty if the file is absent, or its thread or its cgroup has gone."""
        with suppress(OSError):
            if self._descriptor is not None:
                return os.pread(self._descriptor, MAX_FILE_BYTES, 0)
        return b""

    def close(self) -> None:
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)


class _Counter(_KernelFile):
    """A file with a number of nanoseconds that only rises. `ns` is None if the file has no such number."""

    def __init__(self, path: Path, parse: Callable[[bytes], int | None]) -> None:
        super().__init__(path)
        self._parse = parse
        self.ns = parse(self.read())

    def rise(self) -> int:
        before = self.ns
        now = self._parse(self.read())
        if before is None or now is None:
            return 0
        self.ns = now
        return max(now - before, 0)


class _Schedstat(_Counter):
    """This file never blocks, so it is read with the GIL held, and at one instant with the clock."""

    def __init__(self, native_id: int) -> None:
        self.runs = 0
        self._buffer = ctypes.create_string_buffer(MAX_SCHEDSTAT_BYTES)
        super().__init__(PROC / f"task/{native_id}/schedstat", self._run_delay_ns)

    def _run_delay_ns(self, schedstat: bytes) -> int | None:
        fields = schedstat.split()
        if len(fields) != 3:
            return None
        self.runs = int(fields[2])
        return int(fields[1])

    def read(self) -> bytes:
        if self._descriptor is None:
            return b""
        length = _pread_with_gil()(self._descriptor, self._buffer, MAX_SCHEDSTAT_BYTES, 0)
        return self._buffer.raw[: max(length, 0)]


@functools.cache
def _pread_with_gil() -> Any:
    signature = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_long)
    return signature(("pread", ctypes.pythonapi))


class RunDelay:
    """The time that a thread has waited for a core. The kernel counts a wait only when it ends."""

    def __init__(self) -> None:
        self._total_ns = 0
        self._native_id: int | None = None
        self._counter: _Schedstat | None = None

    @property
    def is_measured(self) -> bool:
        return self._counter is not None and self._counter.ns is not None

    @property
    def wakes(self) -> int:
        """How often the thread had been given a core, at the latest call of `total_ns`."""
        return 0 if self._counter is None else self._counter.runs

    def cpu_ns(self) -> int:
        return 0 if self._native_id is None else thread_cpu_ns(self._native_id)

    def follow(self, native_id: int) -> None:
        """If the thread is another than last time, its waits count from now on."""
        if native_id != self._native_id:
            self.close()
            self._native_id = native_id
            self._counter = _Schedstat(native_id)

    def total_ns(self) -> int:
        if self._counter is not None:
            self._total_ns += self._counter.rise()
        return self._total_ns

    def close(self) -> None:
        if self._counter is not None:
            self._counter.close()


class Throttling:
    """The time for which a CPU quota has throttled this process's cgroup, summed over CPUs."""

    def __init__(self) -> None:
        self.total_ns = 0
        # What each cgroup had counted when the process was found in it. The process may have suffered part of that.
        self.unobserved_ns = 0
        self._membership = _KernelFile(PROC / "cgroup")
        self._cgroup: tuple[str, str] | None = None
        self._counters: list[_Counter] = []

    def update(self) -> None:
        self.total_ns += max((counter.rise() for counter in self._counters), default=0)

    def find_cgroup(self) -> None:
        """A process can be moved to another cgroup while it runs."""
        cgroup = _cpu_cgroup(os.fsdecode(self._membership.read()))
        if cgroup is None or cgroup == self._cgroup:
            return
        self._cgroup = cgroup
        previous = self._counters
        self._counters = _throttling_counters(_folders(*cgroup))
        self.unobserved_ns += max((counter.ns or 0 for counter in self._counters), default=0)
        for counter in previous:
            counter.close()

    def close(self) -> None:
        for file in (self._membership, *self._counters):
            file.close()


def thread_cpu_ns(native_id: int) -> int:
    """It is 0 for a thread that has ended. `time.pthread_getcpuclockid` could crash on one."""
    with suppress(OSError):
        if sys.platform == "linux":
            return time.clock_gettime_ns(~native_id << 3 | THREAD_CPU_CLOCK)
    return 0


def _throttled_ns(stat: bytes) -> int | None:
    match = _THROTTLED.search(stat)
    if match is None:
        return None
    return int(match[2]) * (1000 if match[1] == b"usec" else 1)


def _cpu_cgroup(membership: str) -> tuple[str, str] | None:
    """The type of the file system that has the CPU controller, and the process's path in it."""
    unified = None
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if "cpu" in controllers.split(","):
            return "cgroup", path
        if not controllers:
            unified = ("cgroup2", path)
    return unified


def _folders(file_system: str, path: str) -> list[Path]:
    """The cgroup's folder, and then those of the ancestors that are mounted."""
    with suppress(OSError):
        for line in os.fsdecode((PROC / "mountinfo").read_bytes()).splitlines():
            fields = line.split(" ")
            root, mount_point = fields[3:5]
            has_cpu = file_system == "cgroup2" or "cpu" in fields[-1].split(",")
            if fields[-3] == file_system and has_cpu and PurePosixPath(path).is_relative_to(root):
                relative = PurePosixPath(path).relative_to(root)
                return [Path(mount_point, folder) for folder in (relative, *relative.parents)]
    return []


def _throttling_counters(folders: list[Path]) -> list[_Counter]:
    """`cpu.stat` counts only the throttling by a cgroup's own quota, so each ancestor's is read too.

    Newer kernels have `cpu.stat.local`, which covers all the ancestors, even those that a container cannot see.
    """
    counters = []
    for folder in folders:
        for name in ("cpu.stat.local", "cpu.stat"):
            counter = _Counter(folder / name, _throttled_ns)
            if counter.ns is None:
                counter.close()
                continue
            counters.append(counter)
            if name == "cpu.stat.local":
                return counters
    return counters
