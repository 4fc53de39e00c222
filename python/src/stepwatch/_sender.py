"""A bounded queue of reports, and the thread that takes them to the watcher."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable

from . import _process
from ._connection import Connection, Refused
from ._environment import Address, warn_once
from ._monitor import Monitor
from ._pacer import Pacer
from ._wire import Fields, Message, encode, encode_stall

BATCH_SECONDS = 0.05
RETRY_SECONDS = 1.0
CLOSE_TIMEOUT_SECONDS = 0.9
# The queue is bounded in values (marks and request keys), since reports differ a thousandfold in size.
MAX_VALUES = 1 << 18
VALUES_PER_REPORT = 8
MAX_BACKLOG_BYTES = 4 << 20
# This is long enough to cover a reconnection. The watcher would mistake older steps for current ones.
MAX_BACKLOG_SECONDS = 3.0

# A function leaves the work of building its message to the sender's thread. It may have none to send.
Report = Message | Callable[[], Message | None]


def _count_reports(lines: bytes) -> int:
    """Stalls and stacks are not the engine's reports, and no step or request is incomplete without them."""
    return lines.count(b"\n") - lines.count(b'{"stall":') - lines.count(b'{"stack":')


class Backlog:
    """Encoded lines that wait for the watcher, bounded in size and in age."""

    def __init__(self) -> None:
        self._lines: deque[tuple[float, bytes]] = deque()
        self._bytes = 0

    def add(self, line: bytes) -> None:
        self._lines.append((time.monotonic(), line))
        self._bytes += len(line)

    def trim(self) -> int:
        """Drops the oldest lines that are beyond the bounds, and says how many were reports."""
        dropped = 0
        expired = time.monotonic() - MAX_BACKLOG_SECONDS
        while self._lines and (self._bytes > MAX_BACKLOG_BYTES or self._lines[0][0] < expired):
            _, line = self._lines.popleft()
            self._bytes -= len(line)
            dropped += _count_reports(line)
        return dropped

    def take(self) -> bytes:
        lines = b"".join(line for _, line in self._lines)
        self._lines.clear()
        self._bytes = 0
        return lines


class Sender:
    """`poll` runs on the thread before each batch. It may `put` reports, and returns the reporter's position."""

    def __init__(
        self, address: Address, hello: Fields, poll: Callable[[], Fields | None], new_monitor: Callable[[], Monitor]
    ) -> None:
        self._address = address
        self._hello = hello
        self._poll = poll
        self._new_monitor = new_monitor
        self._closed = False
        self._reset()
        _process.track(self)

    def _reset(self) -> None:
        self._instance = os.urandom(8).hex()
        self._queue: deque[Report] = deque()
        self._values = 0
        self._backlog = Backlog()
        self.monitor = self._new_monitor()
        self.pacer = Pacer(self.monitor.pauses)
        self._connection = Connection(self.monitor.pauses)
        self._retry_at = 0.0
        self._thread: threading.Thread | None = None
        self._unstarted = threading.Lock()
        self._stopping = threading.Event()
        self._flushes: deque[threading.Event] = deque()
        self._says_bye = True
        # Reporters increment `_unqueued` and the sender's thread increments `_unsent`, so that neither needs a lock.
        self._unqueued = 0
        self._unsent = 0
        self._dropped_told = 0

    @property
    def dropped(self) -> int:
        return self._unqueued + self._unsent

    def start(self) -> None:
        if self._thread is not None or self._closed or not self._unstarted.acquire(blocking=False):
            return
        thread = threading.Thread(target=self._run, name="stepwatch", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            warn_once(f"nothing is reported, since no thread would start: {error}")
            return
        self._thread = thread
        self.monitor.start()
        _process.close_at_exit()

    def put(self, report: Report, values: int = 0) -> None:
        if self._thread is None:
            self.start()
        if self._values >= MAX_VALUES:
            self._unqueued += 1
            return
        self._values += VALUES_PER_REPORT + values
        self._queue.append(report)

    def flush(self) -> None:
        """Waits until the thread has tried to send what is queued, or for a second at most."""
        tried = threading.Event()
        self._flushes.append(tried)
        tried.wait(CLOSE_TIMEOUT_SECONDS)

    def count_dropped(self, reports: int) -> None:
        self._unqueued += reports

    def stop(self, *, bye: bool = True) -> None:
        if not self._closed:
            self._closed = True
            self._says_bye = bye
            self._stopping.set()
            self.monitor.stop()

    def join(self, seconds: float = CLOSE_TIMEOUT_SECONDS) -> None:
        if self._thread is not None:
            self._thread.join(seconds)

    def after_fork(self) -> None:
        """The child starts afresh, and connects only if it reports."""
        self._connection.close()
        self.monitor.after_fork()
        self._reset()

    def _run(self) -> None:
        self.pacer.start_batch()
        while not self._closed:
            flushes = len(self._flushes)
            self._attempt(self._send_batch)
            for _ in range(flushes):
                self._flushes.popleft().set()
            self.monitor.pauses.sleep(BATCH_SECONDS, self._stopping)
            self.pacer.start_batch()
        self._retry_at = 0.0
        self._attempt(self._send_last)
        self._unsent += _count_reports(self._backlog.take())
        self._connection.close()
        self.monitor.close_files()

    def _attempt(self, send: Callable[[], None]) -> None:
        try:
            send()
            return
        except Refused as reason:
            warn_once(f"the watcher at {self._address} refused this {self._hello['role']}: {reason}")
        except Exception as error:  # noqa: BLE001 - the thread must outlive any failure
            message = f"cannot report to {self._address}, and will keep trying: {error}"
            warn_once(message, topic=str(self._address))
        self._unsent += _count_reports(self._connection.unsent)
        self._connection.close()
        self._retry_at = time.monotonic() + RETRY_SECONDS
        # The engine's log may have blocked.
        self.monitor.pauses.skip()

    def _send_batch(self) -> None:
        position = self._collect()
        self._connect()
        if not self._connection.is_open:
            return
        if self._connection.unsent:
            self._connection.write()
        else:
            lines = self._backlog.take() + self._alive(position)
            self.pacer.share_gil()
            self._connection.write(lines)

    def _send_last(self) -> None:
        position = self._collect()
        self._connect()
        bye = encode(("bye", {})) if self._says_bye else b""
        self._connection.finish(self._backlog.take() + self._alive(position) + bye, CLOSE_TIMEOUT_SECONDS)

    def _connect(self) -> None:
        if not self._connection.is_open and time.monotonic() >= self._retry_at:
            self._connection.open(self._address, self._hello | {"instance": self._instance})

    def _collect(self) -> Fields | None:
        """Moves the queue to the backlog, and returns the position."""
        gil_waits, holders_stack = self.monitor.take_gil_waits()
        self.pacer.share_gil()
        position = self._poll()
        self.pacer.share_gil()
        self._values = 0
        queued = len(self._queue)
        stack = self.monitor.take_stack()
        # The stalls that held up any of those reports have ended by now, and the watcher must hear of them first.
        for stall in gil_waits + self.monitor.take_stalls():
            self.pacer.share_gil()
            self._backlog.add(encode_stall(stall))
        for taken in filter(None, (stack, holders_stack)):
            self._backlog.add(encode(taken))
        for _ in range(queued):
            self.pacer.share_gil()
            report = self._queue.popleft()
            try:
                message = report() if callable(report) else report
                if message is not None:
                    self.pacer.share_gil()
                    self._backlog.add(encode(message))
            except Exception as error:  # noqa: BLE001 - the values are the caller's, and may be anything
                warn_once(f"a report was dropped: {error}", topic=f"report {type(error)}")
                self._unsent += 1
        self.pacer.share_gil()
        self._unsent += self._backlog.trim()
        return position

    def _alive(self, position: Fields | None) -> bytes:
        dropped = self.dropped
        fields = {"now": time.monotonic_ns(), "dropped": dropped - self._dropped_told or None}
        fields["blocked_ns"] = self.monitor.blocked_ns()
        self._dropped_told = dropped
        try:
            return encode(("alive", fields | {"position": position}))
        except (TypeError, ValueError, OverflowError):
            # The step's own report has the same bad number, and is warned about.
            return encode(("alive", fields))
