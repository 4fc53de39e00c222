"""From a rank's marks to its spans and its position."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Final

from ._environment import warn_once
from ._wire import HOUR_NS, MAX_SPANS, Fields, Message

PHASES = ("embed", "full_attn", "linear_attn", "mlp", "nccl", "lm_head")
DELTA_PHASES = ("delta_proj", "delta_conv", "delta_gate", "delta_recurrent", "delta_out")
ACTIVITIES = (*PHASES, *DELTA_PHASES, "forward", "gather", "logits", "sample")
COLLECTIVES = ("nccl", "gather")

# Marks that are not activities.
BEGIN: Final = "<begin>"
LEAVE: Final = "<leave>"
PAUSE: Final = "<pause>"

MAX_MARKS = 2 * MAX_SPANS
# A first span shorter than this is only the cost of calling `begin` and then `enter`, and is dropped.
MIN_LEAD_NS = 20_000

# The activity that starts, and the clock's reading in nanoseconds.
Mark = tuple[str, int]

_PLAIN = frozenset(ACTIVITIES) - {*COLLECTIVES, "forward"} | {PAUSE}


def known(activity: object) -> str:
    if activity in ACTIVITIES:
        # Our own string, since the caller's may be an enum's member.
        return ACTIVITIES[ACTIVITIES.index(activity)]
    warn_once(f"{activity!r} is reported as forward, since it is not one of {', '.join(ACTIVITIES)}", topic="activity")
    return "forward"


class SpanBuilder:
    """Turns marks into spans, by naming the activity after each mark.

    `layout` gives the phase of each segment between a step's `nccl` collectives. It names what is otherwise only
    `forward`, in steps that have just that many segments before their logits.
    """

    def __init__(self, layout: Sequence[str] = ()) -> None:
        self.layout = layout
        self._last_step_fitted = False

    def report(self, step: int, marks: Sequence[Mark]) -> Message:
        """The last mark ends the step."""
        total_ns = marks[-1][1] - marks[0][1]
        if total_ns > HOUR_NS:
            raise ValueError("a step took over an hour")
        self._last_step_fitted = bool(self.layout) and _count_segments(marks) == len(self.layout)
        names = self._names(marks)
        spans = [(name, end - start) for name, ((_, start), (_, end)) in zip(names, pairwise(marks)) if name != PAUSE]
        if len(spans) > 1 and spans[0][1] < MIN_LEAD_NS:
            del spans[0]
        if len(spans) > MAX_SPANS or len(marks) > MAX_MARKS:
            warn_once(f"a step with over {MAX_SPANS} spans is reported as one")
            spans = [("forward", total_ns)]
        return "spans", {"step": step, "spans": spans}

    def position(self, step: int, marks: Sequence[Mark]) -> Fields:
        """Where a rank is, in a step that has not ended."""
        names = self._names(marks)
        activity = names[-1] if names and names[-1] != PAUSE else None
        return {"step": step, "activity": activity, "collectives": sum(name in COLLECTIVES for name in names)}

    def _names(self, marks: Sequence[Mark]) -> list[str]:
        layout = self.layout if self._last_step_fitted else ()
        names = []
        computing = "forward"
        segment = 0
        for name, _ in marks:
            if type(name) is str and name in _PLAIN:
                computing = name
            elif name in COLLECTIVES:
                segment += name == "nccl"
            else:
                if name != LEAVE:
                    computing = "forward" if name == BEGIN else known(name)
                name = known(layout[segment]) if computing == "forward" and segment < len(layout) else computing
            names.append(name)
        return names


def _count_segments(marks: Sequence[Mark]) -> int:
    names = [name for name, _ in marks]
    before_logits = names[: names.index("lm_head")] if "lm_head" in names else names
    return before_logits.count("nccl") + 1
