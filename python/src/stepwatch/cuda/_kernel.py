# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The kernel that writes a stamp. Triton reads annotations as types of its own, so the parameters have none."""

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from . import _ring

SLOTS = tl.constexpr(_ring.SLOTS)
CODE_SHIFT = tl.constexpr(_ring.CODE_SHIFT)
LAP_SHIFT = tl.constexpr(_ring.LAP_SHIFT)
VALUE_MASK = tl.constexpr(_ring.VALUE_MASK)
LAP_MASK = tl.constexpr(_ring.LAP_MASK)
STEP_CODE = tl.constexpr(_ring.CODES[_ring.STEP])


# One compiled form serves every call, so that none is compiled while a graph is being captured.
@triton.jit(do_not_specialize=["code", "step"])
def stamp(ring, cursor, code, step):
    # The cursor is on the device, so that each replay of a graph writes to new slots.
    index = tl.atomic_add(cursor, 1, sem="relaxed")
    lap = (index // SLOTS + 1) & LAP_MASK
    value = tl.where(code == STEP_CODE, step.to(tl.int64), globaltimer()) & VALUE_MASK
    tl.store(ring + index % SLOTS, (lap << LAP_SHIFT) | (code.to(tl.int64) << CODE_SHIFT) | value)
