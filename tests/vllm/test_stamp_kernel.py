"""The device clock's kernel, as far as it can be checked without a GPU."""

import itertools
from typing import Any

import pytest
import torch
import triton
from stepwatch._marks import BEGIN, LEAVE
from stepwatch.cuda import _kernel, _ring
from stepwatch.cuda._stamps import compare
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.interpreter import InterpretedFunction


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_it_compiles_to_a_reading_of_the_global_timer(capability: int) -> None:
    signature = {"ring": "*i64", "cursor": "*i64", "code": "i32", "serial": "i32"}
    target = GPUTarget("cuda", capability, 32)
    compiled = triton.compile(ASTSource(_kernel.stamp, signature), target=target, options={"num_warps": 1})
    assert "%globaltimer" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]


def test_interpreted_it_writes_what_the_reader_reads(monkeypatch: pytest.MonkeyPatch) -> None:
    # The interpreter has no timer.
    ticks = itertools.count(1_800_000_000 * 10**9, 1000)
    monkeypatch.setattr(_kernel, "globaltimer", lambda: triton.language.full((), next(ticks), triton.language.int64))
    stamp: Any = InterpretedFunction(_kernel.stamp.fn)
    ring = torch.zeros(_ring.SLOTS, dtype=torch.int64)
    cursor = torch.zeros(1, dtype=torch.int64)
    for name in (BEGIN, "nccl", LEAVE):
        stamp[(1,)](ring, cursor, _ring.CODES[name], 41)

    reader = _ring.RingReader(ring.tolist())
    reader.read()
    marks = reader.take(41)
    assert [(name, ns - marks[0][1]) for name, ns in marks] == [(BEGIN, 0), ("nccl", 1000), (LEAVE, 2000)]
    assert compare(marks, 1010) == {"stamps_ns": 1000, "events_ns": 1010}
    with pytest.raises(RuntimeError, match="1000 ns where CUDA events gave 1100 ns"):
        compare(marks, 1100)
