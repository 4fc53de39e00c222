"""Waits for a core and CPU quotas, made to happen."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
from engine_process import BUSY, running, stalled_seconds
from fake_watcher import FakeWatcher, wait_until
from stepwatch import _cpu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the counters")


def assert_windows_hold_their_stalls(watcher: FakeWatcher, kind: str) -> None:
    stalls = watcher.stalls(kind)
    assert all(1e6 <= stall["ns"] <= stall["window_ns"] for stall in stalls)
    assert [stall["at"] for stall in stalls] == sorted(stall["at"] for stall in stalls)


@pytest.mark.parametrize("niceness", [0, 19])
def test_busy_neighbours_are_waits_for_a_core_of_the_thread_that_steps(watcher: FakeWatcher, niceness: int) -> None:
    pin = f"os.sched_setaffinity(0, [{max(os.sched_getaffinity(0))}])\n"
    # The thread that makes the rank only waits, and another runs its step.
    script = f"""
rank = stepwatch.Rank()
def work():
    rank.begin(0)
    time.sleep(0.3)
    for thread in threading.enumerate():
        os.setpriority(os.PRIO_PROCESS, thread.native_id, {niceness})
    spin()
threading.Thread(target=work).start()
"""
    with ExitStack() as processes:
        processes.enter_context(running(pin + script))
        watcher.wait_for("alive", 2)
        for _ in range(2):
            processes.enter_context(running(pin + "spin()"))
        wait_until(lambda: stalled_seconds(watcher, "core_wait") > 1)
    assert_windows_hold_their_stalls(watcher, "core_wait")
    assert not watcher.stalls("paused") and not watcher.stalls("cpu_quota")


@pytest.fixture
def limited_cgroup() -> Iterator[Path]:
    """A cgroup whose parent allows 100 ms of CPU time in each 500 ms. Its weight gets it those on a busy machine."""
    cgroup = _cpu._cpu_cgroup(Path("/proc/self/cgroup").read_text())
    folders = _cpu._folders(*cgroup) if cgroup else []
    with ExitStack() as cleanup:
        try:
            parent = folders[0] / f"stepwatch-test-{os.getpid()}"
            for folder in (parent, parent / "engine"):
                folder.mkdir()
                cleanup.callback(folder.rmdir)
            if (parent / "cpu.max").exists():
                (parent / "cpu.max").write_text("100000 500000")
                (parent / "cpu.weight").write_text("10000")
            else:
                (parent / "cpu.cfs_period_us").write_text("500000")
                (parent / "cpu.cfs_quota_us").write_text("100000")
                (parent / "cpu.shares").write_text("100000")
        except (OSError, IndexError) as error:
            pytest.skip(f"this user may not make a cgroup with a quota: {error}")
        yield parent / "engine"


def test_an_ancestors_quota_with_a_long_period_is_throttling_and_no_pause(
    watcher: FakeWatcher, limited_cgroup: Path
) -> None:
    started = time.monotonic()
    with running(BUSY) as engine:
        watcher.wait_for("alive", 2)
        (limited_cgroup / "cgroup.procs").write_text(str(engine.pid))
        wait_until(lambda: stalled_seconds(watcher, "cpu_quota") > 2)
    elapsed = time.monotonic() - started
    # A busy machine adds real waits for a core. Counting the throttling as such a wait too would make this about 1.5.
    assert (stalled_seconds(watcher, "core_wait") + stalled_seconds(watcher, "cpu_quota")) / elapsed < 1.2
    assert_windows_hold_their_stalls(watcher, "cpu_quota")
    assert not watcher.stalls("paused")


@pytest.mark.parametrize(
    ("membership", "mount", "line", "rise_ns"),
    [
        ("0::/pods/pod/engine", "cgroup2 cgroup2 rw", "throttled_usec", 7000),
        ("3:cpuset:/\n2:cpu,cpuacct:/pods/pod/engine\n0::/", "cgroup cgroup rw,cpu,cpuacct", "throttled_time", 7),
    ],
)
def test_both_versions_are_read_on_a_kernel_with_only_cpu_stat(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, membership: str, mount: str, line: str, rise_ns: int
) -> None:
    monkeypatch.setattr(_cpu, "PROC", tmp_path)
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / "mountinfo").write_text(f"37 36 0:33 /pods {tmp_path} rw shared:9 - {mount}\n")
    (tmp_path / "pod/engine").mkdir(parents=True)
    (tmp_path / "pod/engine/cpu.stat").write_text(f"nr_throttled 0\n{line} 0\n")
    (tmp_path / "pod/cpu.stat").write_text(f"nr_throttled 1\n{line} 100\n")
    throttling = _cpu.Throttling()
    throttling.find_cgroup()
    (tmp_path / "pod/cpu.stat").write_text(f"nr_throttled 2\n{line} 107\n")
    throttling.update()
    throttling.close()
    assert throttling.total_ns == rise_ns
