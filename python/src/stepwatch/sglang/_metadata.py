"""What the frontend tells the scheduler about a request, where the scheduler could not know it.

It travels as an attribute of the request's `time_stats`, which SGLang pickles and copies from process to process.
"""

import time
from collections.abc import Sequence
from typing import Any

from ._engine import Instrument

ATTRIBUTE = "stepwatch_metadata"
# Two processes whose offsets from the wall clock are this close have the same monotonic clock.
SAME_CLOCK_NS = 20_000_000


def install() -> None:
    def add_to_state(state: dict[str, Any], time_stats: Any) -> None:
        if metadata := getattr(time_stats, ATTRIBUTE):
            state[ATTRIBUTE] = metadata

    instrument = Instrument("several choices and data-parallel requests")
    time_stats = instrument.find("sglang.srt.observability.req_time_stats:ReqTimeStatsBase")
    # SGLang copies only the attributes that the class has.
    instrument.run(setattr, time_stats, ATTRIBUTE, None)
    instrument.watch(time_stats, "__getstate__", after=add_to_state)


def attach(tokenized: Any, keys: Sequence[str], arrival: dict[str, Any] | None = None) -> None:
    """`keys` are those that the request stands for. With `arrival`, its scheduler reports that."""
    metadata = {"keys": tuple(keys), "arrival": arrival, "clock_offset": _clock_offset()}
    setattr(tokenized.time_stats, ATTRIBUTE, metadata)


def keys(request: Any) -> tuple[str, ...]:
    """A prefill that several choices share has all their keys. Any other request has one."""
    metadata = getattr(request.time_stats, ATTRIBUTE, None)
    return (request.rid,) if metadata is None else tuple(metadata["keys"])


def arrival(request: Any) -> dict[str, Any] | None:
    """Arguments for `Loop.arrived`, with times on this machine's clock."""
    metadata = getattr(request.time_stats, ATTRIBUTE, None)
    if metadata is None or metadata["arrival"] is None:
        return None
    shift = metadata["clock_offset"] - _clock_offset()
    # The choices of a request must share their time, so the shift may not follow the jitter of the readings.
    shift = 0 if abs(shift) < SAME_CLOCK_NS else round(shift, -6)
    fields: dict[str, Any] = metadata["arrival"]
    return fields | {name: fields[name] + shift for name in ("at", "submitted")}


def _clock_offset() -> int:
    return time.time_ns() - time.monotonic_ns()
