"""Lines that wait for the watcher, bounded in size and in age."""

import time
from collections import deque

MOST_BYTES = 4 << 20
# Enough to ride out a reconnection. Older steps would be taken for the present.
MOST_SECONDS = 3.0


class Backlog:
    def __init__(self) -> None:
        self._lines: deque[tuple[float, bytes]] = deque()
        self._bytes = 0

    def add(self, line: bytes) -> None:
        self._lines.append((time.monotonic(), line))
        self._bytes += len(line)

    def trim(self) -> int:
        """Drops the oldest lines that are beyond the bounds, and says how many."""
        before = len(self._lines)
        expired = time.monotonic() - MOST_SECONDS
        while self._lines and (self._bytes > MOST_BYTES or self._lines[0][0] < expired):
            self._bytes -= len(self._lines.popleft()[1])
        return before - len(self._lines)

    def take(self) -> bytes:
        lines = b"".join(line for _, line in self._lines)
        self._lines.clear()
        self._bytes = 0
        return lines
