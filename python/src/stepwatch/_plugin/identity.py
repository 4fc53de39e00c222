"""Which engine a process belongs to."""

import os
from typing import TypedDict

from .._environment import variable

INHERITED_RUN = "STEPWATCH_PLUGIN_RUN"


class Identity(TypedDict):
    """Keyword arguments that every reporter takes."""

    run: str | None
    replica: int | None


def draw_run() -> None:
    """The first process to call this draws an id, which the processes that it starts inherit."""
    os.environ.setdefault(INHERITED_RUN, os.urandom(6).hex())


def inherited_run() -> str | None:
    """Report this only if all of the engine's processes, those of its other replicas too, have a common parent."""
    return variable(INHERITED_RUN)
