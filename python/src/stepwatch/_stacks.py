"""When a step is overdue, and the Python stack of the thread that it waits for."""

import os
import re
import sys
from collections import deque
from time import monotonic_ns
from types import FrameType

from ._wire import MAX_NAME_BYTES, Message

MIN_OVERDUE_NS = 100_000_000
OVERDUE_MEDIANS = 3
RECENT_STEPS = 64
MAX_FRAMES = 8
# One overdue step has a stack taken at each batch at first, and then once a second.
MAX_FREQUENT_STACKS = 20
INFREQUENT_INTERVAL_NS = 1_000_000_000

_OWN_FOLDER = os.path.dirname(__file__) + os.sep
_INSTALLATION = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")


class StackSampler:
    """The working thread only adds its steps' lengths to `recent_steps_ns`. The sender's thread does the rest."""

    def __init__(self) -> None:
        self.recent_steps_ns: deque[int] = deque(maxlen=RECENT_STEPS)
        self._overdue_since: int | None = None
        self._taken = 0
        self._taken_at = 0

    def sample(self, thread: int, since: int) -> Message | None:
        """The thread's stack, if the work that it began at `since` is overdue."""
        now = monotonic_ns()
        if now - since <= MIN_OVERDUE_NS or now - since <= OVERDUE_MEDIANS * self._median_ns():
            return None
        if since != self._overdue_since:
            self._overdue_since = since
            self._taken = 0
        if self._taken >= MAX_FREQUENT_STACKS and now - self._taken_at < INFREQUENT_INTERVAL_NS:
            return None
        self._taken += 1
        self._taken_at = now
        return stack_of(thread, now)

    def _median_ns(self) -> int:
        lengths = sorted(self.recent_steps_ns)
        return lengths[len(lengths) // 2] if lengths else 0


def stack_of(thread: int, at: int, *, holds_gil: bool = False) -> Message | None:
    frames = _describe(sys._current_frames().get(thread))
    return ("stack", {"at": at, "frames": frames, "holds_gil": holds_gil or None}) if frames else None


def _describe(frame: FrameType | None) -> list[str]:
    frames: list[str] = []
    while frame is not None and len(frames) < MAX_FRAMES:
        code = frame.f_code
        if not code.co_filename.startswith(_OWN_FOLDER):
            text = f"{_INSTALLATION.sub('', code.co_filename, count=1)}:{frame.f_lineno or 0} {code.co_name}"
            # The end of a long path says more than its start.
            frames.append(text.encode(errors="replace")[-MAX_NAME_BYTES:].decode(errors="ignore"))
        frame = frame.f_back
    return frames
