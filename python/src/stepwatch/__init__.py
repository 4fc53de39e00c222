"""Reports an engine's steps, ranks and requests to `stepwatch watch`.

The watcher's address comes from STEPWATCH_ADDR. Without it, nothing here does anything.
"""

from ._loop import Loop
from ._rank import Rank
from ._requests import Frontend

__all__ = ["Frontend", "Loop", "Rank"]
