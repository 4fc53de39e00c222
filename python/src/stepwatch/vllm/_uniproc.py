"""A step's own end, where the scheduler's thread also launches the model.

With asynchronous scheduling, that thread launches the next step before it takes this one's tokens. If the device has
finished by then, the rest of the launch is the next step's time, though this one's tokens wait for it.
"""

from collections import deque
from collections.abc import Callable
from time import monotonic_ns

from .._loop import MAX_IN_FLIGHT


class Launches:
    """The worker writes this and the scheduler reads it, on one thread."""

    def __init__(self) -> None:
        self._latest_step = -1
        self._returned_at = 0
        self._durations: deque[tuple[int, Callable[[], int | None]]] = deque(maxlen=MAX_IN_FLIGHT)

    def returned(self, step: int, duration_ns: Callable[[], int | None] | None = None) -> None:
        """The worker has launched part of a step, or all of it if the step's duration can be asked for."""
        self._latest_step = step
        self._returned_at = monotonic_ns()
        if duration_ns is not None:
            self._durations.append((step, duration_ns))

    def early_end(self, step: int, running_since: int | None) -> int | None:
        """When the device ended this step, if a later one was still being launched then."""
        duration_ns = None
        while self._durations and self._durations[0][0] <= step:
            number, duration = self._durations.popleft()
            if number == step and self._latest_step > step:
                duration_ns = duration()
        if duration_ns is None or running_since is None or running_since + duration_ns >= self._returned_at:
            return None
        return running_since + duration_ns


launches = Launches()
