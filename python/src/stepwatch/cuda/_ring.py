"""Reading the ring of stamps that the device writes into host memory.

A stamp is one 64-bit word, so it is never seen half written: the writer's lap, a code, and a time or a step's number.
"""

from collections.abc import Sequence

from .._spans import ACTIVITIES, BEGIN, LEAVE, MAX_MARKS, PAUSE, Mark

SLOTS = 1 << 16
CODE_SHIFT = 48
LAP_SHIFT = 53
VALUE_MASK = (1 << CODE_SHIFT) - 1
CODE_MASK = (1 << LAP_SHIFT - CODE_SHIFT) - 1
LAP_MASK = (1 << 10) - 1

STEP = "<step>"
END = "<end>"
NAMES = (STEP, BEGIN, END, LEAVE, PAUSE, *ACTIVITIES)
CODES = {name: code for code, name in enumerate(NAMES)}

MarkedStep = tuple[int, list[Mark]]


class RingReader:
    def __init__(self, words: Sequence[int]) -> None:
        self._words = words
        self._index = 0
        self._last_time = 0
        # The step that the device is in.
        self.current: MarkedStep | None = None

    def read(self) -> list[MarkedStep]:
        """The steps that have ended since the last call."""
        ended: list[MarkedStep] = []
        slots = len(self._words)
        for _ in range(slots):
            lap, slot = divmod(self._index, slots)
            word = self._words[slot]
            # The writer's first lap is 1, so that zeroed memory reads as the lap before.
            laps_ahead = (word >> LAP_SHIFT) - (lap + 1) & LAP_MASK
            if laps_ahead == LAP_MASK:
                break
            # Stamps were overwritten. The watcher counts the steps that never become whole.
            if laps_ahead:
                self.current = None
            self._index += laps_ahead * slots + 1
            self._take(NAMES[word >> CODE_SHIFT & CODE_MASK], word & VALUE_MASK, ended)
        return ended

    def _take(self, name: str, value: int, ended: list[MarkedStep]) -> None:
        if name == STEP:
            self.current = (value, [])
            return
        # Warm-up runs replay the graphs too.
        if self.current is None:
            return
        # A stamp holds only the clock's low bits, which wrap every three days.
        self._last_time += (value - self._last_time) & VALUE_MASK
        marks = self.current[1]
        if name == END:
            marks.append((PAUSE, self._last_time))
            ended.append(self.current)
            self.current = None
        elif len(marks) < MAX_MARKS:
            marks.append((name, self._last_time))
