# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The kernel that writes a stamp. Triton reads annotations as types of its own, so the parameters have none."""

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from .._marks import BEGIN
from . import _ring

SLOTS = tl.constexpr(_ring.SLOTS)
CODE_SHIFT = tl.constexpr(_ring.CODE_SHIFT)
LAP_SHIFT = tl.constexpr(_ring.LAP_SHIFT)
VALUE_MASK = tl.constexpr(_ring.VALUE_MASK)
LAP_MASK = tl.constexpr(_ring.LAP_MASK)
STEP_CODE = tl.constexpr(_ring.CODES[_ring.STEP])
BEGIN_CODE = tl.constexpr(_ring.CODES[BEGIN])


# One compiled form serves every call, so that none is compiled while a graph is being captured.
@triton.jit(do_not_specialize=["code", "serial"])
def stamp(ring, cursor, code, serial):
    # A step's beginning takes two slots, and the first has its serial.
    begins = code == BEGIN_CODE
    # The cursor is on the device, so that each replay of a graph writes to new slots.
    first = tl.atomic_add(cursor, 1 + begins.to(tl.int64), sem="relaxed")
    lap = (first // SLOTS + 1) & LAP_MASK
    tl.store(ring + first % SLOTS, (lap << LAP_SHIFT) | (STEP_CODE << CODE_SHIFT) | serial.to(tl.int64), mask=begins)
    index = first + begins.to(tl.int64)
    lap = (index // SLOTS + 1) & LAP_MASK
    time = globaltimer() & VALUE_MASK
    tl.store(ring + index % SLOTS, (lap << LAP_SHIFT) | (code.to(tl.int64) << CODE_SHIFT) | time)
