"""From a rank's marks to its spans and its position."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from ._environment import warn_once
from ._marks import ACROSS_REPLICAS, ACTIVITIES, BEGIN, INSIDE, LEAVE, MIXERS, PAUSE, Mark, known
from ._wire import HOUR_NS, MAX_SPANS, Fields, Message

COLLECTIVES = ("nccl", "gather", ACROSS_REPLICAS)

MAX_MARKS = 2 * MAX_SPANS
# A first span shorter than this is only the cost of calling `begin` and then `enter`, and is dropped.
MIN_LEAD_NS = 20_000

_PLAIN = frozenset(ACTIVITIES) - {*COLLECTIVES, "forward"} | {PAUSE}
_PHASE_INSIDE = {mark: phase for phase, mark in INSIDE.items()}
_COLLECTIVE_EDGES = frozenset(("nccl", ACROSS_REPLICAS, LEAVE))


class Layers(NamedTuple):
    """How many layers of the model have each phase, and whether the rank marks every collective."""

    counts: Mapping[str, int]
    every_collective: bool


class SpanBuilder:
    """Turns marks into spans, by naming the activity after each mark.

    `layout` gives the phase of each segment between a step's `nccl` collectives. It names what is otherwise only
    `forward`, in steps that have just that many segments before their logits. `layers` is set if only some may be timed.
    """

    def __init__(self, layout: Sequence[str] = ()) -> None:
        self.layout = layout
        self.layers: Layers | None = None
        self._last_step_fitted = False

    def report(
        self, step: int | None, marks: Sequence[Mark], graph: str | None = None, lockstep: tuple[int, int] | None = None
    ) -> Message | None:
        """The last mark ends the step."""
        if step is None and lockstep is None:
            return None
        total_ns = marks[-1][1] - marks[0][1]
        if total_ns > HOUR_NS:
            raise ValueError("a step took over an hour")
        is_cut_short = len(marks) > MAX_MARKS
        if self.layers is not None:
            marks = _place_phases(marks)
        self._last_step_fitted = bool(self.layout) and _count_segments(marks) == len(self.layout)
        names = self._names(marks)
        spans = [(name, end - start) for name, ((_, start), (_, end)) in zip(names, pairwise(marks)) if name != PAUSE]
        if len(spans) > 1 and spans[0][1] < MIN_LEAD_NS:
            del spans[0]
        if len(spans) > MAX_SPANS or is_cut_short:
            warn_once(f"a step with over {MAX_SPANS} spans is reported as one")
            spans = [("forward", total_ns)]
            marks = ()
        fields: Fields = {"step": step, "spans": spans, "sampled": self._sampled(marks), "graph": graph}
        if lockstep is not None:
            across_ns = sum(ns for name, ns in spans if name == ACROSS_REPLICAS)
            fields["lockstep"] = {"round": lockstep[0], "ns": across_ns, "tokens": lockstep[1]}
        if ACROSS_REPLICAS in names:
            fields["spans"] = [("nccl" if name == ACROSS_REPLICAS else name, ns) for name, ns in spans]
        return "spans", fields

    def position(self, step: int, marks: Sequence[Mark]) -> Fields:
        """Where a rank is, in a step that has not ended."""
        names = self._names(marks if self.layers is None else _place_phases(marks))
        activity = names[-1] if names and names[-1] != PAUSE else None
        return {
            "step": step,
            "activity": "nccl" if activity == ACROSS_REPLICAS else activity,
            "collectives": sum(name in COLLECTIVES for name in names),
        }

    def _sampled(self, marks: Sequence[Mark]) -> dict[str, tuple[int, int]] | None:
        """The timed layers are counted in the step's own marks, so that one whose marks are missing is not claimed."""
        if self.layers is None:
            return None
        names = [name for name, _ in marks]
        timed = {phase: names.count(phase) for phase in MIXERS}
        timed["mlp"] = sum(timed.values())
        counts = self.layers.counts
        if self.layers.every_collective and all(timed[phase] >= count for phase, count in counts.items()):
            return None
        return {phase: (min(timed[phase], count), count) for phase, count in counts.items() if timed[phase]}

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
                    computing = "forward" if name in (BEGIN, "forward") else known(name)
                name = known(layout[segment]) if computing == "forward" and segment < len(layout) else computing
            names.append(name)
        return names


def _count_segments(marks: Sequence[Mark]) -> int:
    names = [name for name, _ in marks]
    before_logits = names[: names.index("lm_head")] if "lm_head" in names else names
    return before_logits.count("nccl") + 1


def _place_phases(marks: Sequence[Mark]) -> list[Mark]:
    """Replaces the marks inside mixers with marks at the ends of the collectives around them.

    A mixer lies between the two collectives nearest to its mark, and its MLP between those that follow. A layer with
    fewer collectives than that has some that were not seen, and waiting would count as computing, so it has no phases.
    """
    names = [name for name, _ in marks]
    # Between two of these there are only collectives, with two marks each.
    bounds = [index for index, name in enumerate(names) if name not in _COLLECTIVE_EDGES]
    for previous, inside, following in zip(bounds, bounds[1:], bounds[2:]):
        phase = _PHASE_INSIDE.get(names[inside])
        if phase in MIXERS and inside - previous > 2 and following - inside > 4:
            names[inside - 1] = phase
            names[inside + 2] = "mlp"
            names[following - 1] = "forward"
    return [(name, ns) for name, (_, ns) in zip(names, marks) if name not in _PHASE_INSIDE]
