"""The names that a rank's marks may have."""

from typing import Final

from ._environment import warn_once

PHASES = ("embed", "full_attn", "linear_attn", "mlp", "nccl", "lm_head")
DELTA_PHASES = ("delta_proj", "delta_conv", "delta_gate", "delta_recurrent", "delta_out")
ACTIVITIES = (*PHASES, *DELTA_PHASES, "forward", "gather", "logits", "sample", "draft")
MIXERS = ("full_attn", "linear_attn")

# Marks that are not activities.
BEGIN: Final = "<begin>"
LEAVE: Final = "<leave>"
PAUSE: Final = "<pause>"
# This starts a collective that is reported as `nccl`, and counts in a step's `lockstep` too.
ACROSS_REPLICAS: Final = "<across replicas>"
# These are made somewhere inside a mixer that has a collective on each side. `forward` is a mixer that is not timed.
INSIDE: Final = {phase: f"<inside {phase}>" for phase in (*MIXERS, "forward")}
OWN_MARKS = (BEGIN, LEAVE, PAUSE, ACROSS_REPLICAS, *INSIDE.values())

# The activity that starts, and the clock's reading in nanoseconds.
Mark = tuple[str, int]


def known(activity: object) -> str:
    if activity in ACTIVITIES:
        # Our own string, since the caller's may be an enum's member.
        return ACTIVITIES[ACTIVITIES.index(activity)]
    warn_once(f"{activity!r} is reported as forward, since it is not one of {', '.join(ACTIVITIES)}", topic="activity")
    return "forward"
