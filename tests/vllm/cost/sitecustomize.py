"""Times the plugin inside each of vLLM's processes, for `measure_cost.py`, which puts this folder on their path.

A hook is timed by the wall clock, since the thread's own clock takes a system call that costs more than most hooks. A
sender is timed by its thread's clock.
"""

import functools
import json
import os
import socket
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from time import perf_counter_ns, thread_time_ns
from typing import Any

from stepwatch._plugin.hooks import Instrument
from stepwatch._sender import Sender

# The time that the plugin added to each call of each hooked method.
calls_ns: defaultdict[str, list[int]] = defaultdict(list)
# Each time for which a sender's thread ran without letting go of the GIL, by the line at which it did.
holds_ns: defaultdict[str, list[int]] = defaultdict(list)
sender = threading.local()
bypassed = threading.Event()


def timed_watch(watch: Callable[..., None]) -> Callable[..., None]:
    """Puts one timer outside each hook and one inside it. Once `bypassed` is set, the timers time only each other."""

    def watch_with_timers(instrument: Instrument, owner: Any, method: str, **hooks: Any) -> None:
        samples = calls_ns[f"{owner.__name__ if isinstance(owner, type) else type(owner).__name__}.{method}"]
        original = getattr(owner, method)
        inner_ns = 0

        @functools.wraps(original)
        def inner(*args: Any, **kwargs: Any) -> Any:
            nonlocal inner_ns
            start = perf_counter_ns()
            result = original(*args, **kwargs)
            inner_ns = perf_counter_ns() - start
            return result

        setattr(owner, method, inner)
        watch(instrument, owner, method, **hooks)
        watched = getattr(owner, method)

        @functools.wraps(original)
        def outer(*args: Any, **kwargs: Any) -> Any:
            function = inner if bypassed.is_set() else watched
            start = perf_counter_ns()
            result = function(*args, **kwargs)
            samples.append(perf_counter_ns() - start - inner_ns)
            return result

        setattr(owner, method, outer)

    return watch_with_timers


def releasing_gil(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        since = getattr(sender, "holds_since", None)
        if since is None:
            return function(*args, **kwargs)
        held_ns = thread_time_ns() - since
        caller = sys._getframe(2)
        holds_ns[f"GIL {Path(caller.f_code.co_filename).name}:{caller.f_lineno}"].append(held_ns)
        try:
            return function(*args, **kwargs)
        finally:
            sender.holds_since = thread_time_ns()

    return call


def measured_run(run: Callable[[Sender], None]) -> Callable[[Sender], None]:
    def run_and_save(self: Sender) -> None:
        threading.Thread(target=save_when_asked, daemon=True).start()
        self._stopping.wait = releasing_gil(self._stopping.wait)
        sender.holds_since = thread_time_ns()
        run(self)

    return run_and_save


def save_when_asked() -> None:
    """The benchmark makes a folder at each of these moments."""
    for moment in ("start", "bypass", "end"):
        folder = Path(os.environ["COST_FOLDER"], moment)
        while not folder.exists():
            time.sleep(0.1)
        (folder / f"{os.getpid()}.json").write_text(json.dumps(calls_ns | holds_ns))
        if moment == "bypass":
            bypassed.set()


Instrument.watch = timed_watch(Instrument.watch)
Sender._run = measured_run(Sender._run)
time.sleep = releasing_gil(time.sleep)
os.pread = releasing_gil(os.pread)
socket.socket.send = releasing_gil(socket.socket.send)
socket.socket.recv = releasing_gil(socket.socket.recv)
