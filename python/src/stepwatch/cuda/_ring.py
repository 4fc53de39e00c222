"""Reading the ring of stamps that the device writes into host memory.

A stamp is one 64-bit word, so it is never seen half written: the writer's lap, a code, and a time or a step's serial.
"""

from collections.abc import Callable, Sequence

from .._marks import ACTIVITIES, OWN_MARKS, Mark
from .._spans import MAX_MARKS

SLOTS = 1 << 16
CODE_SHIFT = 48
LAP_SHIFT = 53
VALUE_MASK = (1 << CODE_SHIFT) - 1
HALF_RANGE = 1 << CODE_SHIFT - 1
CODE_MASK = (1 << LAP_SHIFT - CODE_SHIFT) - 1
LAP_MASK = (1 << 10) - 1
STAMPS_BETWEEN_YIELDS = 16

STEP = "<step>"
NAMES = (STEP, *OWN_MARKS, *ACTIVITIES)
CODES = {name: code for code, name in enumerate(NAMES)}


class RingReader:
    def __init__(self, words: Sequence[int]) -> None:
        self._words = words
        self._index = 0
        self._last_time = 0
        self._serial = -1
        # The stamps of each step that has not been taken, by its serial. The first is the step's beginning.
        self.steps: dict[int, list[Mark]] = {}

    def read(self, share_gil: Callable[[], None] = lambda: None) -> None:
        slots = len(self._words)
        for count in range(slots):
            if count % STAMPS_BETWEEN_YIELDS == 0:
                share_gil()
            lap, slot = divmod(self._index, slots)
            word = self._words[slot]
            # The writer's first lap is 1, so that zeroed memory reads as the lap before.
            laps_ahead = (word >> LAP_SHIFT) - (lap + 1) & LAP_MASK
            if laps_ahead == LAP_MASK:
                break
            # Stamps were overwritten, and some may have been the current step's.
            if laps_ahead:
                self.steps.pop(self._serial, None)
            self._index += laps_ahead * slots + 1
            self._add(NAMES[word >> CODE_SHIFT & CODE_MASK], word & VALUE_MASK)

    def take(self, serial: int) -> list[Mark] | None:
        """The stamps of a step that has ended, or None if any were lost. Earlier steps are forgotten."""
        marks = self.steps.get(serial)
        self.steps = {later: stamps for later, stamps in self.steps.items() if later > serial}
        return marks

    def _add(self, name: str, value: int) -> None:
        if name == STEP:
            self._serial = value
            self.steps[value] = []
            return
        marks = self.steps.get(self._serial)
        # Warm-up runs replay the graphs too.
        if marks is not None and len(marks) < MAX_MARKS:
            # A stamp holds only the clock's low bits, which wrap every three days. The difference is signed, since
            # kernels on two streams can take their slots in one order and read the clock in the other.
            self._last_time += ((value - self._last_time + HALF_RANGE) & VALUE_MASK) - HALF_RANGE
            marks.append((name, self._last_time))
